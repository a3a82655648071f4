"""As docs/extending.md says, a format, placement or store adds, and changes no shared code."""

import dataclasses

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import moeconv
from moeconv import targets
from moeconv.checkpoint.dialects import SUFFIXES
from moeconv.checkpoint.dialects.dialect import Suffix
from moeconv.checkpoint.experts import names
from moeconv.formats import FORMATS, Format, PartFormat
from moeconv.formats.format import WHOLE_ROW
from moeconv.parallel import ParallelConfig
from moeconv.stores import open as stores
from moeconv.stores.store import Folder
from moeconv.targets import storage
from moeconv.targets.target import Alignment, Target
from moeconv.testing.synthetic import Synthetic
from moeconv.transfer.folder import FolderSink
from tests.conversions import TOLERANCE, error_of
from tests.outputs import digests
from tests.producers import exported

PREFIX = "model.layers.0.mlp.experts"

# Unsigned bytes, with a zero point for every 32 and a scale for each row.
AFFINE = Format(
    name="affine",
    parts={
        "codes": PartFormat(("U8",), (1, 1), np.arange(256, dtype=np.float32), pad=0),
        "zero_points": PartFormat(("F32",), (1, 32), None, pad=0, combine="subtract"),
        "scales": PartFormat(("F32",), (1, WHOLE_ROW), None, pad=0),
    },
    has_global_scale=False,
)
AFFINE_TARGET = Target(
    name="deepgemm-affine",
    backend="deepgemm",
    format=AFFINE,
    archs=("sm90",),
    alignment=Alignment(gated=32, ungated=32, hidden=32),
    call="moeconv.kernels.deepgemm:MXFP8",  # never run here
    parts={
        "codes": storage.gate_first("U8"),
        "zero_points": storage.gate_first("F32"),
        "scales": storage.gate_first("F32"),
    },
)


@pytest.fixture
def affine(monkeypatch, tmp_path):
    """The format, its target and its suffix, added as their files would add them."""
    monkeypatch.setitem(FORMATS, AFFINE.name, AFFINE)
    monkeypatch.setitem(SUFFIXES, "zeros", Suffix("zero_points"))
    monkeypatch.setattr(targets, "TARGETS", (*targets.TARGETS, AFFINE_TARGET))
    names.parse.cache_clear()
    model = Synthetic("fp8_block", experts=2, hidden=128, intermediate=96, layers=1)
    folder = model.write(tmp_path / "source")
    (folder / "model.safetensors.index.json").unlink()
    config = folder / "config.json"
    config.write_text(config.read_text().replace("quantization_config", "unread"))
    (file,) = folder.glob("*.safetensors")
    random = torch.Generator().manual_seed(0)
    tensors = {n: t for n, t in load_file(file).items() if not n.endswith("scale_inv")}
    weights = {}
    for name in [name for name in tensors if name.startswith(PREFIX)]:
        rows, columns = tensors[name].shape
        codes = torch.randint(256, (rows, columns), dtype=torch.uint8, generator=random)
        zeros = 120 + 16 * torch.rand(rows, columns // 32, generator=random)
        scales = (1 + torch.rand(rows, 1, generator=random)) / 1000
        stem = name.removesuffix(".weight")
        tensors |= {name: codes, f"{stem}.zeros": zeros, f"{stem}.weight_scale": scales}
        weights[stem.removeprefix(PREFIX)] = (codes - zeros.repeat_interleave(32, 1)) * scales
    save_file(tensors, file)
    yield folder, weights
    names.parse.cache_clear()


def test_a_format_with_a_part_of_its_own_converts_verifies_and_merges(affine, out, tmp_path):
    source, weights = affine
    moeconv.shard(source, out, tp=2, backend="deepgemm", arch="sm90")
    assert moeconv.verify(out, source).methods == ["checksums", "bytes", "reference"]
    assert digests(moeconv.merge(out, tmp_path / "merged").path) == digests(source)

    x = torch.randn(4, 128, generator=torch.Generator().manual_seed(1))
    gate, up, down = (weights[f".1.{role}_proj"] for role in ("gate", "up", "down"))
    want = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
    routes = torch.ones(4, 1, dtype=torch.int32), torch.ones(4, 1)
    got = sum(moeconv.load_rank(out, rank)[PREFIX].run(x, *routes) for rank in range(2))
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < 1e-5


@pytest.fixture
def round_robin(monkeypatch):
    def experts(parallel, rank, spec):
        return list(range(parallel.ep_rank(rank), spec.experts, parallel.ep))

    monkeypatch.setattr(ParallelConfig, "experts", experts)


def test_another_placement_converts_verifies_merges_and_runs(round_robin, out, tmp_path):
    case = exported("qwen3_moe-nvfp4")
    sharded = moeconv.shard(case.path, out, tp=6, ep=3, backend="trtllm")
    held = sharded.manifest.to_json()["ranks"]["2"]["layers"][case.prefix]["slots"]
    assert held[:2] == [1, 4] and moeconv.load_rank(out, 2)[case.prefix].experts == held
    assert error_of(sharded, case.prefix, case.answer) < TOLERANCE
    moeconv.verify(out, case.path)
    assert digests(moeconv.merge(out, tmp_path / "merged").path) == digests(case.path)


def test_a_kernel_is_given_consecutive_ids_whatever_the_placement(round_robin, source, out):
    moeconv.shard(source, out, ep=3, backend="trtllm", verify=False)
    layer, seen = moeconv.load_rank(out, 1)[PREFIX], []

    def launch(layer, tokens, routes):
        seen.append((layer.experts, routes.ids.tolist()))
        return tokens.values

    call = dataclasses.replace(layer.call, launch=launch)
    call(layer, torch.ones(1, 256), torch.tensor([[7, 0, 1, 9]]), torch.ones(1, 4))
    assert layer.experts == [1, 4, 7] and seen == [(range(3), [[2, 3, 0, 9]])]


class Shelf(Folder):
    """`shelf://NAME`, which is kept under the current folder."""

    @classmethod
    def open(cls, location, revision, *, in_engine=False):
        return super().open(location.replace("://", "/"), revision)


class ShelfSink(FolderSink):
    def __init__(self, location, options):
        super().__init__(location.replace("://", "/"), options)


def test_another_store_is_pushed_to_pulled_from_verified_and_loaded(source, out, monkeypatch):
    monkeypatch.chdir(out.parent)
    moeconv.shard(source, out, tp=2, verify=False)
    with pytest.raises(moeconv.Refusal, match="is a URL"):
        moeconv.push(out, "shelf://a")
    names = f"{__name__}:Shelf", f"{__name__}:ShelfSink"
    kind = stores.Kind(lambda location: str(location).startswith("shelf://"), *names)
    monkeypatch.setattr(stores, "KINDS", (kind, *stores.KINDS))
    pushed = moeconv.push(out, "shelf://a", launch=f"vllm serve {source} -tp 2")
    assert "shelf://a " in pushed.serve_command
    assert moeconv.verify("shelf://a", source, methods=["checksums", "bytes"]).ok
    assert [*moeconv.load_rank("shelf://a", 1, "cpu")] == [*moeconv.load_rank(out, 1, "cpu")]
    assert digests(moeconv.pull("shelf://a", "pulled").path) == digests(out)
