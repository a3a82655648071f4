"""A layout that is not understood is described. A file or a tool is blamed only on evidence."""

import pytest

import moeconv
from tests.checkpoint.folders import EXPERTS, Source, ones, zeros

BLAME = ("no routed experts", "one revision", "contradicts", "again", "ModelOpt")


def assert_describes(message, *seen):
    assert "not supported" in message and all(words in message for words in seen), message
    assert not [words for words in BLAME if words in message], message


def keep_only(source, tensors):
    source.store({"model.safetensors": tensors}, index=False)


def test_a_dense_model_has_no_experts(source):
    keep_only(source, {"model.layers.0.mlp.up_proj.weight": ones(96, 64)})
    source.configure(num_experts=None, num_experts_per_tok=None, moe_intermediate_size=None)
    assert "no routed experts" in (refusal := source.refusal()) and "[96, 64]" in refusal
    assert moeconv.inspect(source.path).warnings == []


def test_experts_that_cannot_be_found_are_not_said_to_be_absent(source):
    stacks = {f"h.{n}.ffn.bank_{p}": zeros("F8_E4M3", 2, 96, 64) for n in (0, 1) for p in "ab"}
    keep_only(source, stacks | {"norm.weight": ones(64)})
    source.configure(moe_bank_order="ab")
    refusal = source.refusal()
    assert_describes(refusal, "h.0.ffn.bank_a (F8_E4M3 [2, 96, 64])", "bank_b", "moe_bank_order")
    assert moeconv.inspect(source.path).warnings == [refusal]


@pytest.mark.parametrize(
    ("old", "new"), [("up_proj", "fc1"), ("weight_scale_2", "alpha"), (".weight", ".q")]
)
def test_unknown_names_under_the_experts(source, old, new):
    source.rename(old, new)
    assert_describes(source.refusal(), new, "Largest tensors: model.layers.0.mlp.experts.")


def test_scales_that_lie_elsewhere_are_not_called_lost(source):
    source.change({name: None for name in source.tensors() if "scale" in name})
    assert_describes(source.refusal(), "no weight_scale")


def test_a_producer_is_named_only_if_the_config_names_it(tmp_path):
    source = Source.make(tmp_path / "source", "mxfp4", model_type="llama4")
    shapes = {"gate_up_proj": (64, 192), "down_proj": (96, 64)}
    tensors = {}
    for stem, (rows, columns) in shapes.items():
        tensors[f"{EXPERTS}.{stem}"] = zeros("U8", 2, rows, columns // 2)
        tensors[f"{EXPERTS}.{stem}_weight_scale"] = zeros("U8", 2, rows, columns // 32)
    keep_only(source, tensors)
    assert "ModelOpt 0.49" in source.refusal()
    source.configure(quantization_config={"quant_method": "quark"})
    assert_describes(source.refusal(), "along the output axis")


def test_a_config_with_unread_keys_is_not_called_contradictory(source):
    source.configure(quantization_config={"quant_method": "fp8", "ffn_bits": 4})
    assert_describes(source.refusal(), "quant_method is 'fp8'", "ffn_bits")


def test_nor_is_an_unknown_models(source):
    source.configure(model_type="not_yet_released", num_experts=3, copy_experts=1)
    assert_describes(source.refusal(), "num_experts is 3", "copy_experts")


def test_unknown_routing_is_shown_with_nulls(source):
    source.configure(model_type="not_yet_released", norm_topk_prob=True, routed_scaling_factor=1.5)
    for result in (moeconv.inspect(source.path), moeconv.plan(source.path, tp=1), source.shard()):
        routing = result.to_json()["layers"][EXPERTS]["routing"]
        assert (routing["method"], routing["renormalize"], routing["scale"]) == (
            "unknown",
            None,
            None,
        )
