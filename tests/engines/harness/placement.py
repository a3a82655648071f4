"""One set of shards under any expert placement. Each engine's folder has a subclass."""

import shutil

import pytest
import torch

import moeconv
from moeconv.engines.serving import serve_command
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe
from tests.engines.harness.portable import differences_from_stock
from tests.engines.harness.stock import stock_command
from tests.outputs import edit_manifest

NVFP4 = Recipe("nvfp4", "deepseek_v3", intermediate=256, quantized=())
FP8_BLOCK = Recipe("fp8_block", "deepseek_v3", intermediate=256, quantized=())


class PlacementTests:
    engine: str
    rank: object  # the engine's module of the harness
    ep: str  # the flags for an EP size, with {0} for it
    balanced: str  # those for EPLB, with four redundant experts

    def shards(self, sharded, recipe=NVFP4, ep=8, **options):
        return sharded(recipe, engine=self.engine, tp=ep, ep=ep, **options)

    def every_rank(self, command, ep):
        return [self.rank.kernel_calls(f"{command} {self.ep.format(ep)}", r) for r in range(ep)]

    def assert_as_stock(self, model, out, flags, rank):
        stock = stock_command(out.manifest, model.folder)
        commands = [f"{command} {flags}" for command in (out.serve_command, stock)]
        if out.manifest.kernel_ready:
            pairs = zip(*(self.rank.kernel_calls(each, rank) for each in commands), strict=True)
            assert [kernels.differences(*pair) for pair in pairs] == [[], []]
        else:
            assert differences_from_stock(self.rank, out.manifest, commands, rank) == []

    @pytest.mark.parametrize(("made", "served"), [(8, 4), (2, 4)])
    @pytest.mark.parametrize("recipe", [NVFP4, FP8_BLOCK], ids=["nvfp4", "fp8_block"])
    def test_another_ep_size(self, model, sharded, recipe, made, served):
        command = self.shards(sharded, recipe, made).serve_command
        assert kernels.error(model(recipe), self.every_rank(command, served)) < 1e-5

    @pytest.mark.parametrize("backend", ["trtllm", "portable"])
    def test_redundant_experts_are_where_the_engine_puts_them(self, model, sharded, backend):
        """Not NVFP4: a stock vLLM leaves the redundant experts' input scales uninitialised."""
        out = self.shards(sharded, FP8_BLOCK, backend=backend)
        self.assert_as_stock(model(FP8_BLOCK), out, f"{self.ep.format(4)} {self.balanced}", rank=2)

    @pytest.mark.parametrize(
        ("recipe", "backend"),
        [(NVFP4, "trtllm"), (NVFP4, "cutlass"), (FP8_BLOCK, "trtllm")],
        ids=["nvfp4-trtllm", "nvfp4-cutlass", "fp8_block-trtllm"],
    )
    def test_a_rebalancing_moves_every_scalar_with_its_weights(
        self, model, sharded, recipe, backend
    ):
        command = self.shards(sharded, recipe, backend=backend).serve_command
        with self.rank.started(f"{command} {self.ep.format(2)} {self.balanced}", rank=1) as loaded:
            for tensors in self.rank.moved_by_eplb(loaded):
                rows = [tensor.data.view(len(tensor), -1).view(torch.uint8) for tensor in tensors]
                for each, moved in [(each, each.roll(1, 0)) for each in rows]:
                    each.copy_(moved)  # in place, as EPLB does
            calls = [self.rank.kernel_call(layer) for layer in self.rank.expert_layers(loaded)]
        assert kernels.slot_error(model(recipe), calls, experts=[3, 6, 7, 0, 1, 2]) < 1e-5

    def test_from_the_hub_a_rank_downloads_only_its_experts(self, sharded, hub):
        command = moeconv.push(self.shards(sharded).path, f"owner/ep-{self.engine}").serve_command
        self.rank.kernel_calls(f"{command} {self.ep.format(4)}", rank=1)
        weights = (hub.home / "hub").glob("*/snapshots/*/**/*.safetensors")
        assert {path.parent.name for path in weights} == {"common", "rank-2", "rank-3"}

    @pytest.mark.parametrize("blocks", [True, False], ids=["by blocks", "version 1"])
    def test_a_rank_checks_what_it_reads(self, sharded, tmp_path, blocks):
        """Files from before block checksums are hashed whole."""
        out = self.shards(sharded, ep=2)
        folder = shutil.copytree(out.path, tmp_path / "copy")
        if not blocks:
            edit_manifest(folder, lambda m: [f.pop("blocks", None) for f in m["files"].values()])
        command = f"{serve_command(out.manifest, str(folder))} {self.ep.format(4)}"
        assert self.rank.kernel_calls(command, rank=0)
        file = next((folder / "rank-0").glob("layer-*"))
        data = bytearray(file.read_bytes())
        data[20_000] ^= 1  # in the first expert
        file.write_bytes(data)
        for rank in (0,) if blocks else (0, 1):
            with pytest.raises(moeconv.CheckFailed, match="does not match its checksum"):
                self.rank.kernel_calls(command, rank)
        assert self.rank.kernel_calls(command, rank=1 if blocks else 2)
