"""The reference takes experts in batches, on any device, and judges each one by itself."""

import pytest
import torch

import moeconv
from moeconv.checks import reference
from moeconv.formats.decode import token_errors
from moeconv.serve import transport
from moeconv.targets import TARGETS
from moeconv.testing.synthetic import Synthetic
from tests.outputs import tamper

PREFIX = "model.layers.0.mlp.experts"


@pytest.fixture(params=[1, 3], ids="{} at a time".format)
def convert(request, monkeypatch, tmp_path):
    """Eight experts on two ranks: three at a time leaves a last batch of two."""

    def run(target, **options):
        source = Synthetic(target.format.name, 8, 256, 512, 1, **options).write(tmp_path / "source")
        chosen = {"backend": target.backend, "arch": target.archs[0]}
        chosen |= {"engine": target.engines[0]} if target.engines else {}
        result = moeconv.shard(
            source, tmp_path / "out", tp=2, allow_lossy=True, verify=False, **chosen
        )
        assert result.manifest.target(PREFIX) is target
        budget = request.param * 2 * result.manifest.rank_tensors(PREFIX).nbytes(1)
        monkeypatch.setattr(reference, "_CPU_BATCH_BYTES", budget)
        monkeypatch.setattr(reference, "_GPU_BATCH_BYTES", budget)
        monkeypatch.setattr(transport, "PIECE_BYTES", 50_000)
        return source, result.path

    return run


def check(out, source, device):
    return moeconv.verify(out, source, methods=["reference"], device=str(device), workers=1)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_only_the_faulty_experts_are_named(convert, device, target):
    source, out = convert(target)
    assert check(out, source, device).measurements[0].error < reference.TOLERANCE

    def swap(tensors):
        codes = tensors[f"{PREFIX}.gemm2_weights"].view(torch.uint8)
        codes[[4, 7]] = codes[[7, 4]]

    tamper(out, "rank-1/layer-000.safetensors", swap)
    with pytest.raises(moeconv.CheckFailed) as raised:
        check(out, source, device)
    assert [(f.rank, f.expert) for f in raised.value.report.failures] == [(1, 4), (1, 7)]


def test_a_loss_is_measured_over_every_expert(convert, device):
    target = next(target for target in TARGETS if target.name == "cutlass-nvfp4-sm100")
    source, out = convert(target, up_gain=1.5)
    (loss,) = [m for m in check(out, source, device).measurements if m.method == "lossy"]
    (recorded,) = moeconv.inspect(out).manifest.lossy
    assert loss.error == pytest.approx(recorded.relative_error, rel=1e-4) and loss.error > 0.01


def test_an_expert_that_overflows_does_not_fail_its_neighbours():
    want = torch.ones(3, 2, 4)
    want[1] = torch.inf
    errors = token_errors(want * (1 + 2**-20), want).amax(1).tolist()
    assert errors == [2**-20, torch.inf, 2**-20]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_a_full_gpu_is_not_a_failed_check(source, out, monkeypatch, error):
    def full(*arguments):
        raise error

    moeconv.shard(source, out, verify=False)
    monkeypatch.setattr(reference, "run_experts", full)
    with pytest.raises(moeconv.Unavailable, match="fewer --workers"):
        check(out, source, "cpu")
