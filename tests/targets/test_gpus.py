import json

import pytest

import moeconv
from moeconv.targets import TARGETS
from moeconv.targets.gpus import ARCHS, Arch, find_gpu
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests, edit_tensors, run


def model(tmp_path, format="nvfp4"):
    return Synthetic(format, 4, 256, 192 if "fp4" in format else 256, 1).write(tmp_path / "model")


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("h200", ("H200", "sm90", 141)),
        ("H20", ("H20", "sm90", 96)),
        ("NVIDIA H100 80GB HBM3", ("H100", "sm90", 80)),
        ("H100 NVL", ("H100 NVL", "sm90", 94)),
        ("A100-SXM4-40GB", ("A100", "sm80", 40)),
        ("GB300", ("GB300", "sm103", 279)),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", ("RTX PRO 6000", "sm120", 96)),
        ("rtxpro6000", ("RTX PRO 6000", "sm120", 96)),
        ("dgx-spark", ("DGX Spark", "sm121", 128)),
    ],
)
def test_a_card_is_found_as_people_name_it(text, found):
    assert tuple(vars(find_gpu(text)).values()) == found


def test_every_target_s_architectures_are_in_the_table():
    assert {arch for target in TARGETS for arch in target.archs} <= {*ARCHS, "any"}


@pytest.mark.parametrize(
    ("format", "options", "chosen"),
    [
        ("nvfp4", {"gpu": "B300"}, ("trtllm", "sm103")),
        ("nvfp4", {"arch": "sm121"}, ("cutlass", "sm121")),
        ("nvfp4", {"gpu": "H100"}, ("portable", "any")),  # no engine runs cutile
        ("nvfp4", {"gpu": "A100"}, ("portable", "any")),
        ("mxfp8", {"arch": "sm120"}, ("portable", "any")),
        ("fp8_channel", {}, ("portable", "any")),
        ("fp8_block", {"gpu": "H200"}, ("cutlass", "sm90")),
        ("fp8_block", {"gpu": "H200", "engine": "sglang"}, ("deepgemm", "sm90")),
        ("fp8_block", {"gpu": "H200", "backend": "deepgemm"}, ("deepgemm", "sm90")),
    ],
)
def test_a_gpu_alone_picks_a_backend_that_runs_there(tmp_path, format, options, chosen):
    preview = moeconv.plan(model(tmp_path, format), tp=2, ep=2, **options)
    assert (preview.manifest.backend, preview.manifest.arch) == chosen
    assert preview.path.name == f"model-{chosen[0]}-tp2"


def test_the_commands_tell_a_backend_that_was_asked_for_from_the_default(tmp_path):
    command = "shard", model(tmp_path), "-o", tmp_path / "out", "--gpu=GB10", "--no-verify"
    assert "no trtllm kernel for nvfp4 on sm121" in run(*command, "--backend=trtllm").stderr
    assert json.loads(run(*command, "--json").stdout)["backend"] == "cutlass"


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("nvfp4", {"gpu": "A100", "backend": "cutlass"}, "no cutlass kernel for nvfp4 on sm80"),
        ("nvfp4", {"gpu": "H1000"}, "unknown. Choose from B200"),
        ("nvfp4", {"gpu": "H100", "arch": "sm100"}, "H100 is sm90"),
    ],
)
@pytest.mark.parametrize("tp", [None, 2])
def test_a_gpu_that_does_not_fit_is_refused(tmp_path, format, options, message, tp):
    with pytest.raises(moeconv.Refusal, match=message):
        moeconv.plan(model(tmp_path, format), tp=tp, **options)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_tensor"])
def test_newer_blackwells_get_the_bytes_and_the_command_of_sm100(tmp_path, format):
    source, seen = model(tmp_path, format), set()
    for arch in ("sm100", "sm103", "sm120", "sm121"):
        result = moeconv.shard(source, tmp_path / arch, tp=2, backend="cutlass", arch=arch)
        seen.add((str(digests(result.path / "rank-1")), result.serve_command.replace(arch, "")))
        runs = [result.manifest.runs_on(other) for other in ("sm100", "sm121", "sm89", "sm150")]
        assert runs == [True, True, False, False]
    assert len(seen) == 1


def test_a_new_architecture_is_one_row(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHS, "sm107", Arch({"R200": 288}, runs_like="sm100"))
    result = moeconv.shard(source := model(tmp_path), tmp_path / "out", arch="sm107")
    assert result.serve_command and moeconv.verify(result.path, source).ok


def test_plan_sizes_for_the_card_s_memory(tmp_path):
    source = Synthetic("fp8_block", 256, 7168, 2048, layers=12).write(tmp_path, sparse=True)
    sizes = [moeconv.plan(source, gpu=gpu).recommended.tp for gpu in ("H100", "H200", "B300")]
    assert sizes == [4, 2, 1]  # for 135 GB


def test_the_table_and_a_plan_agree_on_what_can_be_served(tmp_path):
    source = model(tmp_path)
    (source / "model.safetensors.index.json").unlink()
    odd = "model.layers.0.mlp.shared_experts.up_proj.weight"  # no padding can widen it
    edit_tensors(
        source / "model-00001-of-00001.safetensors",
        lambda tensors: tensors.update({odd: tensors["model.layers.0.mlp.gate.weight"].clone()}),
    )
    table = moeconv.plan(source).options
    assert {option.servable for option in table} == {True, False}
    for o in table:
        preview = moeconv.plan(source, tp=o.tp, ep=o.ep, backend=o.backend, arch=o.arch)
        assert o.servable == bool(preview.serve_command)
