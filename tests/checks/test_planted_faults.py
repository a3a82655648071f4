"""Each method of `verify` fails on a planted fault, and says where it is."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch

import moeconv
from moeconv import targets as kernels
from moeconv.layouts.gate_up import GATE_THEN_UP
from moeconv.layouts.layout import Chain
from moeconv.layouts.tiles import SHUFFLE_32
from moeconv.targets import TARGETS, storage
from moeconv.targets.trtllm.epilogue import BiasBeforeScales
from moeconv.testing.synthetic import Synthetic
from tests.outputs import edit_json, edit_manifest, flip_last_bit, tamper

PREFIX = "model.layers.1.mlp.experts"
FILE = "rank-3/layer-001.safetensors"  # experts 2 and 3, columns 128 to 207, then padding


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Synthetic("nvfp4", 4, 256, 208, model_type="gpt_oss").write(
        tmp_path_factory.mktemp("source")
    )


@pytest.fixture(scope="module")
def clean(source, tmp_path_factory):
    return moeconv.shard(
        source, tmp_path_factory.mktemp("clean"), tp=4, ep=2, backend="trtllm", verify=False
    ).path


@pytest.fixture
def out(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "out")


def failures(out, source, *methods):
    with pytest.raises(moeconv.CheckFailed) as raised:
        moeconv.verify(out, source, methods=methods)
    return raised.value.report.failures


def move_a_row(name):
    def plant(tensors):
        rows = tensors[f"{PREFIX}.{name}"].view(torch.uint8)[1]
        rows[[0, 1]] = rows[[1, 0]]

    return plant


def take_the_neighbours(name):
    return lambda tensors: tensors[f"{PREFIX}.{name}"][1].copy_(tensors[f"{PREFIX}.{name}"][0])


def add_one_percent(name):
    return lambda tensors: tensors[f"{PREFIX}.{name}"][1].mul_(1.01)


FAULTS = {
    "a moved gate row": move_a_row("gemm1_weights"),
    "a moved down row": move_a_row("gemm2_weights"),
    "another expert's gate and up scales": take_the_neighbours("gemm1_weights_scale"),
    "another expert's down scales": take_the_neighbours("gemm2_weights_scale"),
    "another expert's bias": take_the_neighbours("gemm1_bias"),
    "a down bias on a second rank": lambda tensors: tensors[f"{PREFIX}.gemm2_bias"][1].fill_(1e4),
    **{
        f"{name} off by 1%": add_one_percent(name)
        for name in (
            "output1_scale_scalar",
            "output1_scale_gate_scalar",
            "output2_scale_scalar",
            "gemm1_alpha",
            "gemm1_beta",
            "gemm1_clamp_limit",
        )
    },
}


def test_clean_shards_pass_every_method(clean, source):
    report = moeconv.verify(clean, source)
    assert report.methods == ["checksums", "bytes", "reference"]
    assert report.sampled == ["reference"]
    assert [0 < measurement.error < 1e-5 for measurement in report.measurements] == [True, True]
    assert moeconv.verify(clean, source, methods=["reference"]).sampled == []


@pytest.mark.parametrize("method", ["bytes", "reference"])
@pytest.mark.parametrize("fault", FAULTS)
def test_with_fitting_checksums_a_fault_is_traced_to_its_expert(out, source, fault, method):
    tamper(out, FILE, FAULTS[fault])
    found = failures(out, source, "checksums", method)
    assert [(f.method, f.layer, f.rank, f.expert) for f in found] == [(method, PREFIX, 3, 3)]


@pytest.mark.parametrize("fault", FAULTS)
def test_the_default_finds_a_fault_in_a_layer_that_the_reference_hardly_samples(out, source, fault):
    def in_layer_0(tensors):
        FAULTS[fault]({name.replace("layers.0", "layers.1"): t for name, t in tensors.items()})

    tamper(out, FILE.replace("001", "000"), in_layer_0)
    assert [(f.method, f.rank, f.expert) for f in failures(out, source)] == [("bytes", 3, 3)]


@pytest.mark.parametrize("name", ["a1_gscale", "a2_gscale"])
def test_an_input_scale_that_is_off_on_one_rank_is_caught(out, source, name):
    tamper(out, FILE, lambda tensors: tensors[f"{PREFIX}.{name}"].mul_(1.01))
    assert [(f.rank, name in f.message) for f in failures(out, source, "bytes")] == [(3, True)]


def test_bytes_in_the_padding_are_caught_although_they_change_no_output(out, source):
    tamper(out, FILE, lambda tensors: tensors[f"{PREFIX}.gemm2_weights"][0, :, -1].fill_(0x11))
    moeconv.verify(out, source, methods=["reference"])
    assert [f.expert for f in failures(out, source, "bytes")] == [2]


def test_a_scale_that_deepgemm_repeats_is_checked_in_every_row(tmp_path):
    source = Synthetic("fp8_block", 2, 256, 128).write(tmp_path / "source")
    out = moeconv.shard(source, tmp_path / "out", backend="deepgemm", allow_lossy=True).path
    tamper(
        out,
        "rank-0/layer-001.safetensors",
        lambda t: t[f"{PREFIX}.gemm1_weights_scale"][1, 0, 77].add_(1),
    )
    assert [f.expert for f in failures(out, source, "bytes")] == [1]


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("common/model-00001.safetensors", "model.layers.1.mlp.gate.weight"),
        ("origin/scalars-00001.safetensors", f"{PREFIX}.down_proj_bias"),
    ],
)
def test_a_changed_or_dropped_copy_is_caught(out, source, file, name):
    for change in (lambda tensors: tensors[name][0, 0].add_(1), lambda tensors: tensors.pop(name)):
        tamper(out, file, change)
        assert [name in f.message for f in failures(out, source, "bytes")] == [True]


DAMAGE = {
    "is missing": lambda path: path.unlink(),
    "were written": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "does not match its checksum": flip_last_bit,
}


@pytest.mark.parametrize("file", [FILE, "config.json", "common/model-00001.safetensors"])
@pytest.mark.parametrize("message", DAMAGE)
def test_checksums_catch_a_damaged_file(out, file, message):
    DAMAGE[message](out / file)
    with pytest.raises(moeconv.CheckFailed, match=f"{file}.* {message}"):
        moeconv.verify(out)


def test_weights_in_the_top_folder_fail(out):
    (out / "model.safetensors").touch()
    assert "an engine would read it" in failures(out, None)[0].message


def test_a_source_with_another_config_fails(clean, source, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    edit_json(other / "config.json", lambda config: config.update(rms_norm_eps=0.5))
    with pytest.raises(moeconv.CheckFailed, match="not as the source has them: config.json"):
        moeconv.verify(clean, other, methods=["bytes"])


def test_a_deleted_rank_is_damage_and_not_a_partial_output(out):
    shutil.rmtree(out / "rank-2")
    assert {failure.rank for failure in failures(out, None)} == {2}


def test_a_missing_tensor_is_caught_without_the_source(out):
    tamper(out, FILE, lambda tensors: tensors.pop(f"{PREFIX}.a1_gscale"))
    assert "a1_gscale of rank 3 is missing" in failures(out, None)[0].message


def test_load_rank_refuses_a_damaged_layer(out):
    flip_last_bit(out / FILE)
    with pytest.raises(moeconv.CheckFailed, match="checksum"):
        moeconv.load_rank(out, 3)[PREFIX]


def test_a_manifest_with_another_activation_does_not_pass(out, source):
    edit_manifest(out, lambda m: m["layers"][PREFIX]["activation"].update(alpha=1.0))
    with pytest.raises(moeconv.CheckFailed, match="activation"):
        moeconv.verify(out, source)


def test_another_model_of_the_same_shape_fails(clean, tmp_path):
    other = Synthetic("nvfp4", 4, 256, 208, model_type="gpt_oss", seed=1).write(tmp_path)
    assert {failure.method for failure in failures(clean, other)} == {"bytes", "reference"}


def test_a_layout_that_is_wrong_in_both_directions_fails_the_sample(monkeypatch, source, tmp_path):
    gate_first = dataclasses.replace(storage.shuffled("U8"), layout=Chain(GATE_THEN_UP, SHUFFLE_32))
    monkeypatch.setattr(
        kernels,
        "TARGETS",
        [dataclasses.replace(TARGETS[0], parts=TARGETS[0].parts | {"codes": gate_first})],
    )
    with pytest.raises(moeconv.CheckFailed) as raised:
        moeconv.shard(source, tmp_path / "out", tp=2, backend="trtllm")
    assert {failure.method for failure in raised.value.report.failures} == {"bytes", "reference"}
    assert not (tmp_path / "out").exists()  # or --no-verify could finish it


@pytest.mark.parametrize(
    ("backend", "activation"), [("cutlass", None), ("trtllm", "swiglu_clamped")]
)
def test_unequal_scales_left_unmerged_fail_where_the_kernel_has_one(
    monkeypatch, tmp_path, backend, activation
):
    monkeypatch.setattr(
        kernels, "TARGETS", [dataclasses.replace(t, transforms=()) for t in TARGETS]
    )
    source = Synthetic("nvfp4", 2, 256, 128, layers=1, up_gain=1.5).write(tmp_path / "source")
    with pytest.raises(moeconv.CheckFailed, match="reference"):
        moeconv.shard(source, tmp_path / "out", backend=backend, activation=activation)


def test_the_manifest_says_which_methods_ran(out, source):
    assert moeconv.inspect(out).manifest.verification == []
    moeconv.verify(out, source, record=True)
    recorded = [(v.method, v.scope, v.ranks) for v in moeconv.inspect(out).manifest.verification]
    assert recorded == [
        ("checksums", "all", "0-3"),
        ("bytes", "all", "0-3"),
        ("reference", "sample", "0-3"),
    ]


@pytest.mark.parametrize(
    "name",
    [
        *("output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar"),
        *("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "bias"),
    ],
)
def test_a_writer_that_errs_in_one_expert_outside_the_sample_is_caught(
    monkeypatch, source, tmp_path, name
):
    """It errs again when it is asked what the file should hold."""

    def nudge(global_scale):
        return np.where(np.arange(len(global_scale)) == 1, 1.00001, 1).astype(np.float32)

    class Erring(BiasBeforeScales):
        def expert_scalars(self, spec, gemm, global_scale, inputs):
            found = BiasBeforeScales().expert_scalars(spec, gemm, global_scale, inputs)
            if name in found:
                found[name] = found[name] * nudge(global_scale)
            return found

        def bias_unit(self, gemm, global_scale, inputs):
            unit = super().bias_unit(gemm, global_scale, inputs)
            return unit * nudge(global_scale)[:, None] if name == "bias" else unit

    monkeypatch.setattr(kernels, "TARGETS", [dataclasses.replace(TARGETS[0], epilogue=Erring())])
    out = moeconv.shard(source, tmp_path / "out", backend="trtllm").path
    with pytest.raises(moeconv.CheckFailed) as raised:
        moeconv.verify(out, source, workers=1)  # in the same batches
    found = raised.value.report.failures
    assert {(f.expert, "makes of its scalars" in f.message) for f in found} == {(1, True)}


@pytest.mark.parametrize("verb", [moeconv.shard, moeconv.pad])
def test_an_output_is_not_its_own_source(tmp_path, verb):
    out = verb(Synthetic(layers=1).write(tmp_path / "source"), tmp_path / "out", tp=2).path
    with pytest.raises(moeconv.Refusal, match="that output itself"):
        moeconv.verify(out, out)
