import shutil

import pytest
from vllm.transformers_utils import runai_utils

from moeconv.engines.serving import serve_command
from tests.bucket.conftest import bucket, minio, relay, server  # noqa: F401
from tests.bucket.objects import upload
from tests.engines.harness import kernels, vllm_rank
from tests.engines.harness.buckets import EVEN, BucketTests


@pytest.fixture
def pulls_configs(monkeypatch):
    """As Run:ai's library does, which vLLM needs for a source in a bucket."""

    def pull(folder):
        def pull_files(url, to, *patterns):
            shutil.copytree(folder, to, ignore=ignored, dirs_exist_ok=True)

        ignored = shutil.ignore_patterns("*.safetensors")
        monkeypatch.setattr(runai_utils, "runai_pull_files", pull_files)

    return pull


class TestBuckets(BucketTests):
    engine, rank = "vllm", vllm_rank
    stock = "vllm serve '{}' --tensor-parallel-size 2"
    ep = "--tensor-parallel-size {0} --enable-expert-parallel"
    with_draft = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""

    def test_a_reload_brings_back_discarded_weights(self, model, sharded, bucket):  # noqa: F811
        out = sharded(EVEN, engine="vllm", tp=1)
        with vllm_rank.started(serve_command(out.manifest, upload(out.path, bucket)), 0) as loaded:
            for parameter in loaded.parameters():
                parameter.data.untyped_storage().fill_(0)
            vllm_rank.reload(loaded)
            calls = [vllm_rank.kernel_call(layer) for layer in vllm_rank.expert_layers(loaded)]
        assert kernels.error(model(EVEN), [calls]) < 1e-5
