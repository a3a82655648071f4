"""The kernel check's own logic, with stand-ins for the kernels."""

import dataclasses
import json
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from flashinfer import fused_moe
from flashinfer.jit import env

import moeconv
from moeconv.checkpoint.model import read_model
from moeconv.checks import kernel
from moeconv.checks.kernel_tokens import answers, make_trial
from moeconv.checks.scope import every_expert, sharders_for
from moeconv.kernels import cutlass, libraries, precision
from moeconv.runtime.progress import ignore
from moeconv.shards.reading import Shards
from moeconv.stores.open import open_store
from tests.gpu import faults
from tests.gpu.cases import Case
from tests.kernels import standins

NVFP4 = Case("sm100", "trtllm", "granitemoe-nvfp4", {"tp": 4, "ep": 2})
GPT_OSS = Case("sm100", "cutlass", "gpt_oss-mxfp4", {"tp": 3})
FP8 = Case("sm100", "cutlass", "qwen3_moe-fp8", {"tp": 1})


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    def shard(case, standin=True):
        source, out = case.shard(tmp_path)
        prefix = case.export().prefix
        seen = standins.install(monkeypatch, out, prefix) if standin else None
        return SimpleNamespace(source=source, out=out, prefix=prefix, seen=seen)

    return shard


def failures(shards, methods):
    with pytest.raises(moeconv.CheckFailed) as caught:
        moeconv.verify(shards.out, shards.source, methods=methods)
    return {(f.method, f.layer, f.rank, f.expert) for f in caught.value.report.failures}


def test_the_report(sharded):
    shards = sharded(NVFP4)
    report = moeconv.verify(shards.out, shards.source, methods=["kernel"]).to_json()
    assert json.dumps(report) and report["gpu"] == "stand-in"
    assert set(report["libraries"]) == {"torch", "flashinfer"}
    assert len(report["measurements"]) == 2
    for measurement in report["measurements"]:
        assert "derived" in measurement["note"] and 0.1 < measurement["tolerance"] < 0.3
    assert {1, 7, 300} < {len(arguments["hidden_states"]) for _, arguments in shards.seen}
    assert len({name for name, _ in shards.seen}) == 2  # given routes, and from logits


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        (NVFP4, faults.gate_and_up_swapped),
        (NVFP4, faults.padded_after_fusing),
        (NVFP4, faults.scales_not_tiled),
        (GPT_OSS, faults.down_bias_on_every_rank),
        (GPT_OSS, faults.no_clamp),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_planted_fault_fails(sharded, case, fault):
    shards = sharded(case)
    faults.plant(fault, shards.out, shards.prefix)
    assert {f[:2] for f in failures(shards, ["checksums", "kernel"])} == {("kernel", shards.prefix)}


def test_a_failure_names_the_rank_and_the_expert(sharded):
    shards = sharded(NVFP4)
    faults.plant(faults.last_expert_has_anothers_scales, shards.out, shards.prefix, ranks=[2])
    assert failures(shards, ["kernel"]) == {("kernel", shards.prefix, 2, 7)}


def test_nan_from_the_kernel_fails(sharded, monkeypatch):
    shards = sharded(FP8)
    monkeypatch.setattr(fused_moe, "cutlass_fused_moe", lambda output, **_: output.fill_(torch.nan))
    assert {f[0] for f in failures(shards, ["kernel"])} == {"kernel"}


@pytest.mark.parametrize(
    "fault",
    [
        faults.last_expert_has_a_moved_row,
        faults.last_expert_has_anothers_scales,
        faults.last_expert_has_a_scalar_off_by_a_hundredth,
    ],
)
def test_a_cpu_catches_what_fitting_checksums_hide(sharded, fault):
    shards = sharded(NVFP4, standin=False)
    faults.plant(fault, shards.out, shards.prefix, ranks=[2])
    assert moeconv.verify(shards.out).ok
    assert failures(shards, None) == {(m, shards.prefix, 2, 7) for m in ("bytes", "reference")}


@pytest.mark.parametrize(("a1", "a2"), [(1, 1), (1e-2, 1e-4), (1, 1e-3), (1e2, 1e3)])
def test_tokens_reach_every_expert_within_the_input_scales(sharded, a1, a2):
    shards, call = sharded(FP8, standin=False), cutlass.FP8_TENSOR
    sharder = sharders_for(Shards.open(shards.out), read_model(open_store(shards.source)))[
        shards.prefix
    ]
    scales = sharder.tensors.input_scales
    scales = dataclasses.replace(scales, a1=scales.a1 * a1, a2=scales.a2 * a2)
    sharder = dataclasses.replace(
        sharder, tensors=dataclasses.replace(sharder.tensors, input_scales=scales)
    )
    trial = make_trial(every_expert({shards.prefix: sharder}, [0]), call, torch.device("cpu"))
    assert trial.batches[-1].topk.ids.unique().tolist() == list(range(sharder.spec.experts))
    exact, rounded = answers(trial, call.precision, ignore)
    assert exact.norm(dim=1).min() > 0
    assert 0.02 < kernel.token_errors(rounded, exact, kernel.NEGLIGIBLE).max() < 0.06


def test_no_gpu_is_exit_3(sharded, monkeypatch):
    shards = sharded(FP8, standin=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(moeconv.Unavailable, match=r"needs an sm100 GPU .* finds no GPU") as caught:
        moeconv.verify(shards.out, shards.source, kernel=True)
    assert caught.value.exit_code == 3


@pytest.mark.parametrize(
    ("capability", "fits"), [((10, 3), True), ((9, 0), False), ((12, 0), False)]
)
def test_the_architecture_must_match(sharded, monkeypatch, capability, fits):
    manifest = moeconv.plan(sharded(FP8).source, tp=1, backend="trtllm").manifest
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")
    reason = libraries.gpu_problem("sm100", torch.device("cuda"), manifest.runs_on)
    assert reason is None if fits else reason.endswith("the card is sm{}{}".format(*capability))


def test_a_missing_library_is_named(sharded, monkeypatch):
    shards = sharded(FP8)
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(
        moeconv.Unavailable, match=r"needs FlashInfer.*pip install 'flashinfer-python"
    ):
        moeconv.verify(shards.out, shards.source, kernel=True)


def test_a_compile_is_announced_first_and_never_started_unasked(
    sharded, tmp_path, monkeypatch, caplog
):
    shards = sharded(FP8)
    monkeypatch.setattr(env, "get_aot_artifacts", lambda name: ())
    again = moeconv.shard(shards.source, tmp_path / "again", backend="cutlass")
    assert "kernel" not in again.report.methods and not shards.seen

    def failing_build(**_):
        assert "fused_moe_100 is not installed ready-built" in caplog.text
        raise RuntimeError("nvcc not found")

    monkeypatch.setattr(fused_moe, "cutlass_fused_moe", failing_build)
    with pytest.raises(moeconv.Unavailable, match="RuntimeError: nvcc not found"):
        moeconv.verify(shards.out, shards.source, methods=["kernel"])


def test_shard_uses_a_ready_built_kernel(sharded, tmp_path, monkeypatch, caplog):
    shards = sharded(FP8)
    monkeypatch.setattr(env, "get_aot_artifacts", lambda name: name == "fused_moe_100")
    checked = moeconv.shard(shards.source, tmp_path / "checked", backend="cutlass")
    assert [v.gpu for v in checked.manifest.verification if v.method == "kernel"] == ["stand-in"]

    def refusing_to_build(**_):
        raise RuntimeError(f"disabled: {os.environ['FLASHINFER_DISABLE_JIT']}")

    monkeypatch.setattr(fused_moe, "cutlass_fused_moe", refusing_to_build)
    unchecked = moeconv.shard(shards.source, tmp_path / "unchecked", backend="cutlass")
    assert [v.method for v in unchecked.manifest.verification] == ["bytes", "reference"]
    assert "disabled: 1" in caplog.text and "by the reference alone" in caplog.text


def test_a_failure_says_when_rounding_alone_explains_it(sharded, monkeypatch):
    shards = sharded(Case("sm100", "deepgemm", "qwen3_moe-mxfp8", {"tp": 1}))
    monkeypatch.setitem(vars(precision.MXFP8), "tolerance", 0.01)
    with pytest.raises(moeconv.CheckFailed, match=r"Rounding the activations alone gives 0\.0"):
        moeconv.verify(shards.out, shards.source, methods=["kernel"])
