"""Where the engine is right with the source, shards keep its config and its split."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import moeconv
from moeconv.convert.slicing import LayerSharder
from moeconv.shards.reading import Shards
from moeconv.targets.rank_tensors import pack_input_scales
from moeconv.testing.synthetic import Synthetic
from tests.conversions import TOLERANCE, error_of
from tests.promises import released
from tests.upstream import read_layer
from tests.upstream.plain import plain_answer

PREFIX = "model.layers.0.mlp.experts"


def write(folder, format, intermediate, model_type="qwen3_moe"):
    Synthetic(format, 4, 256, intermediate, 1, model_type).write(folder)
    return folder


def config(folder):
    return json.loads((folder / "config.json").read_text())


def weights(folder):
    return [path.read_bytes() for path in sorted(folder.glob("*.safetensors"))]


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    return write(tmp_path_factory.mktemp("fp8"), "fp8_block", 384)


@pytest.fixture(scope="module")
def refined(fp8, tmp_path_factory):
    return moeconv.shard(fp8, tmp_path_factory.mktemp("refined") / "out", tp=2, gpu="H200")


@pytest.mark.parametrize(
    ("format", "model_type", "size", "options", "backend", "columns"),
    [
        ("fp8_block", "qwen3_moe", 384, {"tp": 2, "gpu": "H200"}, "portable", 192),
        ("fp8_block", "qwen3_moe", 384, {"tp": 4, "gpu": "B200"}, "portable", 96),
        (
            "fp8_block",
            "qwen3_moe",
            384,
            {"tp": 4, "gpu": "B200", "engine": "sglang"},
            "trtllm",
            128,
        ),
        ("nvfp4", "qwen3_moe", 704, {"tp": 4, "gpu": "B200"}, "portable", 176),
        ("mxfp4", "gpt_oss", 320, {"tp": 4, "gpu": "B200"}, "portable", 96),
        ("mxfp4", "gpt_oss", 320, {"tp": 1, "gpu": "B200", "engine": "sglang"}, "trtllm", 384),
    ],
)
def test_such_shards_are_the_source(tmp_path, format, model_type, size, options, backend, columns):
    source = write(tmp_path / "source", format, size, model_type)
    out = moeconv.shard(source, tmp_path / "out", strict=True, **options)
    assert (out.manifest.backend, out.manifest.layers[PREFIX].rank_intermediate) == (
        backend,
        columns,
    )
    assert config(out.path) == config(source)
    assert moeconv.verify(out.path, source=source).ok
    assert error_of(out, PREFIX, plain_answer(read_layer(source, PREFIX, format))) < TOLERANCE
    assert weights(moeconv.merge(out.path, tmp_path / "merged").path) == weights(source)


@pytest.mark.parametrize("named", [{"backend": "cutlass"}, {"backend": "portable"}, {"align": 128}])
def test_a_named_backend_or_alignment_still_pads(fp8, named):
    planned = moeconv.plan(fp8, tp=2, gpu="H200", **named)
    assert planned.manifest.layers[PREFIX].config_intermediate(2) == 512


def test_a_split_that_the_engine_gets_wrong_is_still_padded(tmp_path):
    planned = moeconv.plan(write(tmp_path, "nvfp4", 704), tp=8, gpu="B200")
    assert planned.manifest.layers[PREFIX].config_intermediate(8) == 1024


def test_unequal_gate_and_up_scales_get_the_kernel_that_keeps_both(tmp_path):
    source = write(tmp_path / "source", "nvfp4", 704)
    (file,) = source.glob("*.safetensors")
    tensors = load_file(file)
    tensors[f"{PREFIX}.1.up_proj.weight_scale_2"] *= 2
    save_file(tensors, file)
    out = moeconv.shard(source, tmp_path / "out", tp=4, gpu="B200", verify=False)
    assert (out.manifest.backend, out.manifest.lossy) == ("trtllm", [])


def test_finer_blocks_reshard_as_the_source_does(fp8, refined, tmp_path):
    direct, again = (
        moeconv.shard(source, tmp_path / name, tp=3, backend="trtllm", verify=False).path
        for name, source in (("direct", fp8), ("again", refined.path))
    )
    assert weights(again / "rank-1") == weights(direct / "rank-1") != []


def test_a_finer_block_with_its_neighbours_scale_is_found(fp8, tmp_path, monkeypatch):
    refine = LayerSharder._refined

    def shifted(self, part, array):
        return np.roll(refine(self, part, array), part == "scales", -1)

    monkeypatch.setattr(LayerSharder, "_refined", shifted)
    with pytest.raises(moeconv.CheckFailed, match="relative error"):
        moeconv.shard(fp8, tmp_path / "out", tp=2, gpu="H200")


def test_the_last_release_refuses_finer_blocks(refined, tmp_path):
    script = """
import sys, moeconv
try:
    moeconv.merge(*sys.argv[1:])
except moeconv.Refusal as error:
    print(error)
"""
    release = released.unpack(released.RELEASES[-1], tmp_path / "release")
    said = released.run_python(release, script, refined.path, tmp_path / "merged")
    assert said.endswith("Upgrade moeconv.\n")


class TestInputScales:
    @pytest.fixture
    def out(self, tmp_path):
        source = write(tmp_path / "source", "nvfp4", 128)
        (file,) = source.glob("*.safetensors")
        tensors = load_file(file)
        for expert, scale in enumerate([0.5, 0.0, 0.25, 0.125]):
            tensors[f"{PREFIX}.{expert}.down_proj.input_scale"] = torch.tensor(scale)
        save_file(tensors, file)
        return moeconv.shard(source, tmp_path / "out", backend="portable", ep=2, verify=False).path

    def rewrite(self, out, packed):
        manifest = replace(Shards.open(out).manifest, expert_input_scales=packed)
        (out / "moeconv.json").write_bytes(manifest.to_bytes())

    def downs(self, out):
        _, down = moeconv.load_rank(out, 1)[PREFIX].rank_tensors.expert_input_scales.values()
        return down.ravel().tolist()

    def test_each_expert_keeps_its_own_if_that_is_usable(self, out):
        assert self.downs(out) == [0.5, 0.5, 0.25, 0.125]

    def test_shards_that_have_none_give_the_layers_largest(self, out):
        self.rewrite(out, {})
        assert self.downs(out) == [0.5] * 4
        assert moeconv.verify(out, source=out.with_name("source")).ok

    def test_other_ones_fail_the_check(self, out):
        self.rewrite(out, {PREFIX: pack_input_scales([np.full((4, 3), 0.5)])})
        with pytest.raises(moeconv.CheckFailed, match="expert_input_scales differs"):
            moeconv.verify(out, source=out.with_name("source"))

    @pytest.mark.parametrize("packed", ["?", "AAAA", pack_input_scales([np.zeros((4, 3))])])
    def test_unusable_ones_are_damage(self, out, packed):
        self.rewrite(out, {PREFIX: packed})
        with pytest.raises(moeconv.MoeconvError, match="expert_input_scales.* is not valid"):
            moeconv.load_rank(out, 0)
