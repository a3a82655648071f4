import shutil

import pytest
from sglang.srt.managers.io_struct import UpdateWeightFromDiskReqInput
from sglang.srt.utils.runai_utils import ObjectStorageModel

from moeconv.engines.serving import serve_command
from tests.bucket.conftest import bucket, minio, relay, server  # noqa: F401
from tests.bucket.objects import upload
from tests.engines.harness import sglang_rank
from tests.engines.harness.buckets import EVEN, BucketTests
from tests.engines.in_sglang.test_reloads import discard, error, scheduler  # noqa: F401


@pytest.fixture
def pulls_configs(monkeypatch):
    """As Run:ai's library does, which SGLang needs for a source in a bucket."""

    def pull(folder):
        def download(url):
            to, ignored = ObjectStorageModel.get_path(url), shutil.ignore_patterns("*.safetensors")
            return shutil.copytree(folder, to, ignore=ignored, dirs_exist_ok=True)

        monkeypatch.setattr(ObjectStorageModel, "download_and_get_path", download)

    return pull


class TestBuckets(BucketTests):
    engine, rank = "sglang", sglang_rank
    stock = "sglang serve --model-path '{}' --tp-size 2"
    ep = "--tp-size {0} --ep-size {0}"
    with_draft = "--speculative-algorithm NEXTN"

    def test_a_reload_brings_back_discarded_weights(self, model, sharded, bucket, scheduler):  # noqa: F811
        out = sharded(EVEN, engine="sglang", tp=1)
        command = serve_command(out.manifest, upload(out.path, bucket))
        with sglang_rank.only_experts_laid_out(), sglang_rank.started(command, 0) as loaded:
            discard(loaded)
            request = UpdateWeightFromDiskReqInput(model_path=bucket, load_format="runai_streamer")
            reply = scheduler(loaded).update_weights_from_disk(request)
            assert reply.success, reply.message
            assert error(model(EVEN), loaded) < 1e-5
