"""The kernel check on a synthetic checkpoint, so that the quick tier has it: no exporter runs."""

import pytest

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.gpu import faults
from tests.kernels import standins

PREFIX = "model.layers.0.mlp.experts"


@pytest.mark.parametrize("backend", ["trtllm", "cutlass"])
def test_shards_pass_until_gate_and_up_are_swapped(tmp_path, monkeypatch, backend):
    source = Synthetic("nvfp4", 4, 256, 192, layers=1).write(tmp_path / "source")
    out = moeconv.shard(source, tmp_path / "out", tp=2, backend=backend, verify=False).path
    standins.install(monkeypatch, out, PREFIX)
    assert moeconv.verify(out, source, methods=["kernel"]).ok
    faults.plant(faults.gate_and_up_swapped, out, PREFIX)
    with pytest.raises(moeconv.CheckFailed) as raised:
        moeconv.verify(out, source, methods=["checksums", "kernel"])
    assert {(f.method, f.layer) for f in raised.value.report.failures} == {("kernel", PREFIX)}
