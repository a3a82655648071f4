"""Each family's names and maths, against the model's own code in transformers."""

import pytest
import torch
import transformers

import moeconv
from moeconv.checkpoint.describe import stated_routing
from moeconv.checkpoint.families import FAMILIES, find_family
from moeconv.checkpoint.families.family import top_k
from moeconv.checkpoint.files.config import CONFIG, Config
from moeconv.kernels.routing import Logits, route
from tests.conversions import TOLERANCE, error_of
from tests.outputs import digests
from tests.producers import FAMILY_NAMES, exported
from tests.producers.answer import TOKENS
from tests.test_producer_answers import producers_routes
from tests.upstream import read_tensors

MODEL_TYPES = [name for family in FAMILIES for name in family.model_types]
# `mistral` there is the dense model, and no class reads params.json.
IN_TRANSFORMERS = [n for n in MODEL_TYPES if n in transformers.CONFIG_MAPPING and n != "mistral"]


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_a_familys_shards_give_its_own_routes_and_output(name, tmp_path):
    case = exported(name)
    # TP 5 pads, so the config is rewritten and any shared expert that follows it grows.
    sharded = moeconv.shard(case.path, tmp_path / "out", tp=5, backend="portable")
    untrained = "attn.compressor.ape"  # starts as zeros, and is rightly warned of
    assert [w for w in sharded.warnings if "Padding adds" not in w and untrained not in w] == []
    assert error_of(sharded, case.prefix, case.answer) < TOLERANCE

    routing = sharded.manifest.layers[case.prefix].routing
    common = read_tensors(sharded.path / "common")
    bias = routing.bias and common[routing.bias]
    chosen = routing.hash_table and common[routing.hash_table][:TOKENS]
    ids, weights = route(routing, Logits(case.answer["router_logits"], bias, chosen=chosen))
    routes = torch.zeros_like(case.answer["router_logits"]).scatter(1, ids.long(), weights)
    torch.testing.assert_close(routes, producers_routes(case.answer), rtol=TOLERANCE, atol=0)

    assert moeconv.verify(sharded.path, case.path).methods == ["checksums", "bytes", "reference"]
    assert digests(moeconv.merge(sharded.path, tmp_path / "merged").path) == digests(case.path)


@pytest.mark.parametrize(
    "name", ["deepseek_v4-fp8_native", "glm5_next-fp8_native", "minimax_m3_vl-fp8_native"]
)
def test_a_clamp_is_laid_out_for_a_kernel(name, tmp_path):
    case = exported(name)
    sharded = moeconv.shard(case.path, tmp_path / "out", tp=3, backend="trtllm")
    assert error_of(sharded, case.prefix, case.answer) < TOLERANCE


@pytest.mark.parametrize("name", ["deepseek_v4-fp8_native", "step3p7-fp8_native"])
def test_a_dropped_clamp_would_show(name, tmp_path):
    case = exported(name)
    sharded = moeconv.shard(
        case.path, tmp_path / "out", backend="trtllm", activation="swiglu", verify=False
    )
    assert error_of(sharded, case.prefix, case.answer) > 100 * TOLERANCE


@pytest.mark.parametrize("model_type", IN_TRANSFORMERS)
def test_an_omitted_key_has_the_default_of_its_config_class(model_type):
    text = transformers.AutoConfig.for_model(model_type).get_text_config()
    full = Config({CONFIG: text.to_dict() | {"model_type": model_type}})
    bare = Config({CONFIG: {"model_type": model_type}})
    family = find_family(bare)
    stripped = type(family)(**vars(family) | {"defaults": {}})  # so the class's values decide
    for layer in (0, 3):
        prefix = f"model.layers.{layer}.mlp.experts"
        assert stated_routing(family, bare, prefix) == stated_routing(stripped, full, prefix)
        ours, theirs = family.view(bare, layer), stripped.view(full, layer)
        assert family.activation(ours) == family.activation(theirs)
        assert top_k(ours) == getattr(text, "num_experts_per_tok", None)
        assert ours.value("moe_intermediate_size") == getattr(text, "moe_intermediate_size", None)
