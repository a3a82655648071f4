"""The real kernels give the source's output, and do not once a fault is planted."""

import json
import subprocess
import sys

import pytest
import torch

import moeconv
from moeconv.checks.kernel import NEGLIGIBLE
from moeconv.formats.decode import token_errors
from tests.gpu import faults
from tests.gpu.cases import SM90, SM100, Case

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", SM90 + SM100, ids=str)
def test_right_shards(case, tmp_path, record_property):
    source, out = case.shard(tmp_path)
    report = moeconv.verify(out, source, methods=["kernel"])
    for note in sorted({m.note for m in report.measurements}):
        worst = max(m.error for m in report.measurements if m.note == note)
        record_property(f"error:{note}", worst)
    assert report.methods == ["kernel"] and report.gpu == torch.cuda.get_device_name()
    assert report.measurements and all(0 < m.error <= m.tolerance for m in report.measurements)
    if case.dead_expert or case.options.get("allow_lossy"):
        return  # these weights are no longer the producer's

    export = case.export()
    inputs = [export.answer[key] for key in ("hidden_states", "topk_ids", "topk_weights")]
    layers = [moeconv.load_rank(out, rank, "cuda")[export.prefix] for rank in report.ranks]
    got = sum(layer.run(*inputs) for layer in layers).cpu()
    error = float(token_errors(got, export.answer["output"], NEGLIGIBLE).max())
    record_property("error:against the producer", error)
    # A derived tolerance is for tokens that FP4 holds exactly. These are rounded as well, in both
    # gate and up, which doubles the error.
    derived = 2 * max(m.tolerance for m in report.measurements)
    assert error <= (layers[0].call.precision.tolerance or derived)


EVERYWHERE = (faults.gate_and_up_swapped, faults.padded_after_fusing)
GPT_OSS = (*EVERYWHERE, faults.scales_not_tiled, faults.down_bias_on_every_rank, faults.no_clamp)
BLOCK_FP8 = (*EVERYWHERE, faults.scales_transposed)
PLANTED = [
    (Case("sm90", "cutlass", "qwen3_moe-fp8", {"tp": 5}), EVERYWHERE),
    (Case("sm90", "cutlass", "qwen3_moe-fp8_block", {"tp": 2}), BLOCK_FP8),
    (Case("sm90", "cutlass", "gpt_oss-mxfp4", {"tp": 3}), GPT_OSS),
    (Case("sm90", "deepgemm", "qwen3_moe-fp8_block", {"tp": 2}), BLOCK_FP8),
    (Case("sm90", "cutile", "gemma4-nvfp4", {"tp": 4}), (*EVERYWHERE, faults.scales_tiled)),
    (Case("sm100", "trtllm", "gemma4-nvfp4", {"tp": 4}), (*EVERYWHERE, faults.scales_not_tiled)),
    (Case("sm100", "trtllm", "gpt_oss-mxfp4", {"tp": 3}), GPT_OSS),
    (Case("sm100", "trtllm", "qwen3_moe-fp8_block", {"tp": 2}), BLOCK_FP8),
    (Case("sm100", "cutlass", "gemma4-nvfp4", {"tp": 4}), (*EVERYWHERE, faults.scales_not_tiled)),
]


@pytest.mark.parametrize(
    ("case", "fault"),
    [(case, fault) for case, planted in PLANTED for fault in planted],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_planted_fault(case, fault, tmp_path, record_property):
    source, out = case.shard(tmp_path)
    prefix = case.export().prefix
    faults.plant(fault, out, prefix)
    with pytest.raises(moeconv.CheckFailed) as caught:
        moeconv.verify(out, source, methods=["checksums", "kernel"])
    report = caught.value.report
    record_property("error:worst", max(m.error for m in report.measurements))
    assert {(f.method, f.layer) for f in report.failures} == {("kernel", prefix)}


COMMAND_CASES = [
    Case("sm90", "cutlass", "gpt_oss-mxfp4", {"tp": 4, "ep": 2}),
    Case("sm90", "deepgemm", "qwen3_moe-fp8_block", {"tp": 4, "ep": 2}),
    Case("sm90", "cutile", "gemma4-nvfp4", {"tp": 4, "ep": 2}),
    Case("sm100", "trtllm", "gemma4-nvfp4", {"tp": 4, "ep": 2}),
]


@pytest.mark.parametrize("case", COMMAND_CASES, ids=str)
def test_the_command_names_the_faulty_expert(case, tmp_path):
    source, out = case.shard(tmp_path)
    export = case.export()
    faults.plant(faults.last_expert_has_anothers_scales, out, export.prefix, ranks=[3])
    command = ["verify", out, "--source", source, "--kernel", "--device", "cuda", "--json"]
    done = subprocess.run([sys.executable, "-m", "moeconv", *command], capture_output=True)
    assert done.returncode == 1, done.stderr
    last = export.answer["router_logits"].shape[1] - 1
    found = {
        tuple(f[key] for key in ("method", "layer", "rank", "expert"))
        for f in json.loads(done.stdout)["failures"]
    }
    assert found == {
        (method, export.prefix, 3, last) for method in ("bytes", "reference", "kernel")
    }


@pytest.mark.parametrize("case", COMMAND_CASES, ids=str)
def test_shard_ends_with_the_kernel_if_it_is_built(case, tmp_path):
    _, out = case.shard(tmp_path, verify=True)
    rank = moeconv.load_rank(out, 0)
    built = not rank[case.export().prefix].call.library.long_build(torch.device("cuda"))
    gpus = {v.method: v.gpu for v in rank.manifest.verification}
    assert gpus.get("kernel") == (torch.cuda.get_device_name() if built else None)
