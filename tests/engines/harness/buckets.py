"""Serving from a real S3 server. Each engine's folder has a subclass."""

import shutil
import threading
from itertools import pairwise

import pytest
from safetensors.torch import load_file, save_file

import moeconv
from moeconv.engines.serving import serve_command
from moeconv.serve import node_cache
from moeconv.shards import shared_files
from tests.bucket.objects import upload
from tests.engines.harness import kernels
from tests.engines.harness.either_engine import WITH_DRAFT
from tests.engines.harness.models import Recipe
from tests.outputs import flip_last_bit

EVEN = Recipe("nvfp4", intermediate=512)


def fetched_twice(relay):
    """The files of which some byte was."""
    spans = sorted((r.path, r.range) for r in relay.matching("GET", ".safetensors"))
    pairs = pairwise(spans)
    return {path for (path, one), (other, two) in pairs if path == other and two[0] < one[1]}


class BucketTests:
    engine: str
    rank: object  # the engine's module of the harness
    stock: str  # its command at TP 2, with {} for the model
    ep: str  # the flags for an EP size, with {0} for it
    with_draft: str

    @pytest.fixture(autouse=True)
    def cache(self, tmp_path, monkeypatch):
        for name in (node_cache.VARIABLE, "SGLANG_CACHE_DIR", "VLLM_ASSETS_CACHE"):
            monkeypatch.setenv(name, str(tmp_path / name))
        return tmp_path / node_cache.VARIABLE

    def both_ranks(self, command):
        return [self.rank.kernel_calls(command, rank) for rank in range(2)]

    @pytest.mark.parametrize("backend", ["trtllm", "portable"])
    def test_a_node_fetches_each_byte_once_and_keeps_only_common(
        self, model, sharded, bucket, relay, cache, backend
    ):
        out = sharded(EVEN, engine=self.engine, tp=2, backend=backend)
        command = (
            f"MOECONV_SHARDS={upload(out.path, bucket)} {self.stock.format(model(EVEN).folder)}"
        )
        assert kernels.error(model(EVEN), self.both_ranks(command)) < 1e-5
        assert not fetched_twice(relay) and not relay.fetched("origin/")
        own = sum(f.bytes for n, f in out.manifest.files.items() if not n.startswith("origin/"))
        assert own <= relay.fetched() <= 1.05 * own
        assert {path.parent.name for path in cache.rglob("*.safetensors")} == {"common"}

    def test_every_layers_header_and_scalars_are_asked_for_at_once(self, sharded, bucket, relay):
        out = sharded(EVEN, engine=self.engine, tp=2)
        command = serve_command(out.manifest, upload(out.path, bucket))
        together = threading.Barrier(2 * len(out.manifest.layers), timeout=20)

        def meet(request):
            file = out.manifest.files.get(request.path.partition(f"{bucket[-8:]}/")[2])
            if "rank-" in request.path and request.range[1] in (4096, file.bytes):
                together.wait()

        relay.hook = meet
        assert self.rank.kernel_calls(command, rank=0) and not together.broken

    def test_the_output_replaces_the_model_at_another_ep_size(self, model, sharded, bucket, relay):
        out = sharded(EVEN, engine=self.engine, tp=4, ep=4)
        command = f"{serve_command(out.manifest, upload(out.path, bucket))} {self.ep.format(2)}"
        first = self.rank.kernel_calls(command, rank=0)
        folders = {r.path.split("/")[-2] for r in relay.matching("GET", ".safetensors")}
        assert folders == {"common", "rank-0", "rank-1"}
        assert kernels.error(model(EVEN), [first, self.rank.kernel_calls(command, rank=1)]) < 1e-5

    def test_a_draft_is_fetched_only_by_a_server_that_drafts(self, model, sharded, bucket, relay):
        out = sharded(WITH_DRAFT, engine=self.engine, tp=2)
        command = serve_command(out.manifest, upload(out.path, bucket))
        calls = self.both_ranks(command)
        assert relay.fetched("layer-001") and not relay.fetched("layer-002")
        for rank, own in enumerate(calls):
            own += self.rank.kernel_calls(f"{command} {self.with_draft}", rank, draft=True)
        assert kernels.error(model(WITH_DRAFT), calls) < 1e-5

    @pytest.mark.parametrize("file", ["rank-1/layer-001", "common/model-00001"])
    def test_damage_in_the_bucket_stops_the_start(self, sharded, bucket, tmp_path, file):
        out = sharded(EVEN, engine=self.engine, tp=2)
        folder = shutil.copytree(out.path, tmp_path / "copy")
        flip_last_bit(folder / f"{file}.safetensors", 10**5)
        with pytest.raises(moeconv.CheckFailed, match=f"{file}.safetensors does not match"):
            self.rank.kernel_calls(serve_command(out.manifest, upload(folder, bucket)), rank=1)

    def test_damage_on_the_nodes_disk_stops_one_start(self, sharded, bucket, cache, monkeypatch):
        monkeypatch.setattr(shared_files, "SMALL_BYTES", 10**5)
        out = sharded(EVEN, engine=self.engine, tp=1)
        command = serve_command(out.manifest, upload(out.path, bucket))
        assert self.rank.kernel_calls(command, rank=0)
        flip_last_bit(next(cache.rglob("*.safetensors")))
        with pytest.raises(moeconv.CheckFailed, match="Start again"):
            self.rank.kernel_calls(command, rank=0)
        assert self.rank.kernel_calls(command, rank=0)

    def test_a_source_in_a_bucket_is_only_sampled(
        self, model, sharded, server, relay, tmp_path, pulls_configs
    ):
        out, source = sharded(EVEN, engine=self.engine, tp=2), model(EVEN).folder
        url = upload(source, f"{server.new_prefix()}/source")
        command = f"MOECONV_SHARDS={upload(out.path, server.new_prefix())} {self.stock}"
        pulls_configs(source)
        calls = [self.rank.kernel_calls(command.format(url), rank=0)]
        asked = len(relay.matching("GET", "source/"))
        calls.append(self.rank.kernel_calls(command.format(url), rank=1))
        assert kernels.error(model(EVEN), calls) < 1e-5
        assert len(relay.matching("GET", "source/model")) < asked < 100
        assert relay.fetched("source/") < (source / "model.safetensors").stat().st_size / 5

        tuned = shutil.copytree(source, tmp_path / "tuned")
        tensors = load_file(tuned / "model.safetensors")
        tensors["model.layers.1.self_attn.o_proj.weight"] *= 2
        save_file(tensors, tuned / "model.safetensors")
        with pytest.raises(moeconv.Refusal, match="was not made from .* as it is now"):
            self.rank.kernel_calls(command.format(upload(tuned, url)), rank=0)
