"""A draft (MTP) whose experts are sliced. Each engine's folder has a subclass."""

import dataclasses
import shutil
from pkgutil import resolve_name

import pytest
import torch

import moeconv
from moeconv.engines.serving import serve_command
from tests.engines.harness import kernels
from tests.engines.harness.either_engine import WITH_DRAFT
from tests.outputs import flip_last_bit
from tests.promises import released

EVEN = dataclasses.replace(WITH_DRAFT, intermediate=256)
DRAFTS_FILE = "layer-002.safetensors"


class DraftTests:
    engine: str
    rank: object  # the engine's module of the harness
    with_draft: str
    stock: str  # its command at TP 2, with {} for the model
    draft_class: str
    kernel: str  # the flag that chooses one

    def parameters(self, command):
        command = f"{command} {self.with_draft}"
        with self.rank.only_experts_laid_out(), self.rank.started(command, 1, draft=True) as draft:
            (layer,) = self.rank.expert_layers(draft)
            named = layer.named_parameters(recurse=False)
            return {name: p.data.flatten().view(torch.uint8) for name, p in named}

    def error(self, model, command):
        command = f"{command} {self.with_draft}"
        calls = [
            self.rank.kernel_calls(command, rank) + self.rank.kernel_calls(command, rank, True)
            for rank in range(2)
        ]
        return kernels.error(model, calls)

    @pytest.mark.parametrize(
        ("backend", "kernel"),
        [("trtllm", "flashinfer_trtllm"), ("portable", "triton"), ("trtllm", "triton")],
    )
    def test_a_rank_has_a_stock_loads_parameters_from_its_own_file(
        self, model, sharded, tmp_path, backend, kernel
    ):
        out = sharded(EVEN, engine=self.engine, tp=2, backend=backend)
        assert len(out.manifest.drafts) == 1
        others = shutil.ignore_patterns("origin", "rank-0", "layer-001.*")
        folder = shutil.copytree(out.path, tmp_path / "copy", ignore=others)
        stock = f"{self.stock.format(model(EVEN).folder)} {self.kernel} {kernel}"
        ours = self.parameters(f"MOECONV_SHARDS={folder} {stock}")
        torch.testing.assert_close(ours, self.parameters(stock), rtol=0, atol=0)

    def test_at_another_tp_size_it_has_a_stock_loads_parameters(self, model, sharded):
        out = sharded(EVEN, engine=self.engine, tp=2, ep=2)
        stock = f"{self.stock.format(model(EVEN).folder)} {self.kernel} flashinfer_trtllm"
        ours = self.parameters(f"MOECONV_SHARDS='{out.path}' {stock}")
        torch.testing.assert_close(ours, self.parameters(stock), rtol=0, atol=0)

    @pytest.mark.parametrize("strict", [False, True])
    def test_padded_it_gives_the_sources_output(self, model, sharded, monkeypatch, strict):
        """The code of some drafts, such as Hy4's, insists on being given its experts."""
        load = resolve_name(self.draft_class).load_weights

        def insist(draft, weights):
            weights = list(weights)
            if not any(".2.mlp.experts." in name for name, _ in weights):
                raise ValueError("Missing MTP checkpoint weight scales")
            return load(draft, weights)

        if strict:
            monkeypatch.setattr(resolve_name(self.draft_class), "load_weights", insist)
        out = sharded(WITH_DRAFT, engine=self.engine, tp=2)
        assert self.error(model(WITH_DRAFT), out.serve_command) < 1e-5

    def test_only_a_server_that_drafts_reads_its_file(self, sharded, tmp_path):
        out = sharded(WITH_DRAFT, engine=self.engine, tp=2)
        folder = shutil.copytree(out.path, tmp_path / "copy")
        command, file = serve_command(out.manifest, str(folder)), folder / "rank-0" / DRAFTS_FILE
        flip_last_bit(file, 10**5)
        with pytest.raises(moeconv.CheckFailed, match=f"{DRAFTS_FILE} does not match"):
            self.rank.kernel_calls(f"{command} {self.with_draft}", 0, draft=True)
        file.unlink()
        assert self.rank.kernel_calls(command, 0)

    def test_a_releases_shards_have_it_in_common(self, model, tmp_path):
        release = released.unpack(released.RELEASES[-1], tmp_path / "release")
        options = {"engine": self.engine, "tp": 2, "backend": "trtllm", "verify": False}
        released.call(
            release, ("shard", [model(WITH_DRAFT).folder, out := tmp_path / "out"], options)
        )
        command = serve_command(moeconv.load_rank(out, 0).manifest, str(out))
        assert self.error(model(WITH_DRAFT), command) < 1e-5
