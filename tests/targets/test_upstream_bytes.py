"""Every stored tensor is, byte for byte, what FlashInfer's own functions make of the source."""

import dataclasses

import pytest
import torch

import moeconv
from moeconv.targets import TARGETS
from moeconv.testing.synthetic import Synthetic
from tests.conversions import EXACT, LOSSY, differences_from_upstream, for_each, plant, stored
from tests.upstream import read_layer

ONE_FOR_EACH_TARGET = list({pair.target.name: pair for pair in reversed(EXACT)}.values())


def differences(sharded, source):
    return [
        (prefix, *difference)
        for prefix, spec in sharded.manifest.layers.items()
        for difference in differences_from_upstream(
            sharded, prefix, read_layer(source, prefix, spec.format)
        )
    ]


@for_each(EXACT)
@pytest.mark.parametrize("split", ["whole", "tp and ep"])
def test_exports_give_flashinfers_bytes(pair, split, tmp_path):
    parallel = {} if split == "whole" else {"tp": pair.awkward_tp(), "dp": 3, "ep": 3}
    assert differences(pair.shard(tmp_path / "out", **parallel), pair.case.path) == []


@for_each(LOSSY)
def test_changed_values_are_laid_out_like_any_others(pair, tmp_path):
    sharded = pair.shard(tmp_path / "out", tp=2, allow_lossy=True)
    assert differences(sharded, moeconv.merge(sharded.path, tmp_path / "merged").path) == []


@pytest.mark.parametrize(
    ("target", "model_type"),
    [
        pytest.param(target, model_type, id=f"{target.name}-{model_type}")
        for target in TARGETS
        for model_type, activation in (("qwen3_moe", "swiglu"), ("nemotron_h", "relu2"))
        if activation in target.activations
    ],
)
def test_padded_hidden_sizes_and_ungated_experts_give_flashinfers_bytes(
    target, model_type, tmp_path
):
    format = target.format.name
    hidden = {"fp8_block": 384}.get(format, 768 if "int4_g" in format else 352)
    source = Synthetic(format, 4, hidden, 768 if "g256" in format else 640, 1, model_type).write(
        tmp_path / "source"
    )
    flags = {
        "backend": target.backend,
        "arch": target.archs[0],
        "engine": (target.engines or ("sglang",))[0],
    }
    sharded = moeconv.shard(source, tmp_path / "out", tp=2, allow_lossy=True, **flags)
    if sharded.manifest.lossy:
        source = moeconv.merge(sharded.path, tmp_path / "merged").path
    assert differences(sharded, source) == []


@for_each(ONE_FOR_EACH_TARGET)
def test_one_wrong_bit_in_any_tensor_is_found(pair, tmp_path):
    case = pair.case
    sharded = pair.shard(tmp_path / "out", tp=2)
    tensors = {name: t.clone() for name, t in stored(sharded.path, 1, case.prefix).items()}
    for tensor in tensors.values():
        tensor.view(-1).view(torch.uint8)[-tensor.element_size()] ^= 1
    plant(sharded.path, 1, case.prefix, tensors)
    assert differences(sharded, case.path) == [(case.prefix, 1, name) for name in sorted(tensors)]


@for_each(ONE_FOR_EACH_TARGET)
def test_gate_and_up_in_the_wrong_order_are_found(pair, tmp_path):
    case = pair.case
    layer = read_layer(case.path, case.prefix, case.format)
    swapped = dataclasses.replace(layer, gate=layer.up, up=layer.gate)
    found = differences_from_upstream(pair.shard(tmp_path / "out"), case.prefix, swapped)
    assert (0, "gemm1_weights") in found
    assert (0, "gemm2_weights") not in found
