"""What is read from published models' configs and names: the maths, and what is not converted."""

import copy
import dataclasses
import json

import pytest

import moeconv
from moeconv.checkpoint.model import read_model
from moeconv.convert.options import Options
from moeconv.convert.planning import make_plan
from moeconv.convert.prescan import prescan
from moeconv.errors import Refusal
from moeconv.experts import Activation, Routing
from moeconv.io.writer import FileRecord
from moeconv.shards.manifest import parse_manifest
from moeconv.stores.store import Folder
from tests.checkpoint.folders import EXPERTS, Source, shards, zeros

BLOCK = EXPERTS.removesuffix(".experts")
OPTIONS = Options.of(".", sizes=(2, None, None), backend="trtllm")
SWIGLU = Activation("swiglu")
GROUPED = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
RENORMALIZED = Routing("softmax_topk", 2, renormalize=True)
DEEPSEEK = Routing(
    "grouped_sigmoid", 2, True, 2, 1, 2.5, bias=f"{BLOCK}.gate.e_score_correction_bias"
)


def layer_of(source, **options):
    return source.shard(**options).manifest.layers[EXPERTS]


@pytest.mark.parametrize(
    ("model_type", "settings", "activation", "routing"),
    [
        ("qwen3_moe", {}, SWIGLU, Routing("softmax_topk", 2)),
        ("qwen3_moe", {"norm_topk_prob": True}, SWIGLU, RENORMALIZED),
        ("qwen3_next", {}, SWIGLU, RENORMALIZED),
        ("kimi_k2", GROUPED | {"top_k": 50}, SWIGLU, DEEPSEEK),
        ("glm4v_moe", GROUPED, SWIGLU, DEEPSEEK),
        ("deepseek_v3", {"scoring_func": "softmax"}, SWIGLU, Routing("unknown", 2)),
        (
            "deepseek_v4",
            {"hidden_act": "silu", "swiglu_limit": 10.0},
            Activation("swiglu_clamped", 1, 0, 10),
            Routing(
                "sqrtsoftplus_topk",
                2,
                True,
                scale=1.5,
                hash_layers=3,
                hash_table=f"{BLOCK}.gate.tid2eid",
            ),
        ),
        # The class's default is 8 groups, which 2 experts cannot have. The config is not to blame.
        ("deepseek_v3", {}, SWIGLU, Routing("unknown", 2)),
        (
            "deepseek_v41",
            {},
            Activation("swiglu_clamped", 1, 0, 10),
            Routing(
                "sqrtsoftplus_topk", 2, True, scale=1.5, bias=f"{BLOCK}.gate.bias", hash_layers=0
            ),
        ),
        (
            "minimax_m3_vl",
            {"hidden_act": "swigluoai", "swiglu_limit": 7.0, "routed_scaling_factor": 2.0},
            Activation("swiglu_clamped", 1.702, 1, 7),
            Routing("sigmoid_topk", 2, True, scale=2, bias=f"{BLOCK}.e_score_correction_bias"),
        ),
        (
            "hunyuan_v1_moe",
            {"hidden_act": "silu", "moe_intermediate_size": [96, 96]},
            SWIGLU,
            Routing("unknown", 2),
        ),
    ],
)
def test_the_config_and_the_family_give_the_maths(
    source, model_type, settings, activation, routing
):
    source.configure(model_type=model_type, **settings)
    layer = layer_of(source, backend="trtllm")
    assert (layer.activation, layer.routing) == (activation, routing)


def test_naming_the_models_own_activation_keeps_its_constants(source):
    source.configure(model_type="deepseek_v4", swiglu_limit=10.0)
    activation = layer_of(source, activation="swiglu_clamped").activation
    assert activation == Activation("swiglu_clamped", 1, 0, 10)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_act": "situ"}, "situ"),
        ({}, "names no activation"),
        ({"hidden_act": "silu", "swiglu_limits": [0, 7.0]}, "swiglu_limits"),
    ],
)
def test_an_activation_is_never_guessed(source, settings, cause):
    source.configure(model_type="not_yet_released", **settings)
    assert cause in source.refusal(backend="trtllm")
    assert moeconv.plan(source.path, tp=2).manifest.layers[EXPERTS].activation.name == "unknown"
    assert layer_of(source, backend="trtllm", activation="geglu").activation == Activation("geglu")


@pytest.mark.parametrize(
    "keys", [["text_config"], ["llm_config"], ["thinker_config", "text_config"]]
)
def test_a_multimodal_model_is_read_from_its_language_models_settings(source, clean, keys):
    config = source.json()
    for key in reversed(keys):
        config = {key: config, "model_type": "wrapper", "hidden_size": 7, "hidden_act": "gelu"}
    (source / "config.json").write_text(json.dumps(config))
    assert shards(source.shard()) == clean


@pytest.mark.parametrize("key", ["moe_latent_size", "routed_expert_hidden_size"])
def test_experts_may_work_in_a_narrower_width_than_the_model(source, key):
    source.configure(hidden_size=256, **{key: 64})
    assert layer_of(source).hidden == 64


@pytest.mark.parametrize("inside", [True, False], ids=["store_dtype", "expert_dtype"])
def test_fp4_experts_may_lie_in_a_model_that_is_otherwise_fp8(tmp_path, inside):
    source = Source.make(tmp_path / "source", "mxfp4")
    source.rename(".weight_scale", ".scale")
    section = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source.configure(quantization_config=section)
    assert "contradicts" in source.refusal()
    if inside:
        source.configure(quantization_config=section | {"store_dtype": "mxfp4"})
    else:
        source.configure(expert_dtype="fp4")
    assert layer_of(source).format == "mxfp4"


def test_each_layer_has_the_format_of_its_own_tensors(source, tmp_path):
    other = Source.make(tmp_path / "other", "fp8_tensor").tensors()
    source.change(dict.fromkeys(n for n in source.tensors() if n.startswith(EXPERTS)))
    source.change({name: tensor for name, tensor in other.items() if name.startswith(EXPERTS)})
    by_module = {f"{EXPERTS}.{e}.up_proj": {"quant_algo": "FP8"} for e in range(2)}
    by_module["model.layers.0.mlp.experts"] = {"quant_algo": "NVFP4"}
    source.configure(
        quantization_config={"quant_algo": "MIXED_PRECISION", "quantized_layers": by_module}
    )
    layers = source.shard().manifest.layers
    assert [layer.format for layer in layers.values()] == ["nvfp4", "fp8_tensor"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("model.layers.1.", {"num_nextn_predict_layers": 1}),
        ("model.layers.1.", {"num_nextn_predict_layers": 0}),
        ("mtp.layers.0.", {}),
        ("model.mtp_layers.0.", {}),
    ],
)
def test_a_draft_layer_is_told_from_the_models(source, name, settings):
    source.rename("model.layers.1.", name)
    source.configure(num_hidden_layers=1, **settings)
    assert source.shard().manifest.drafts == [f"{name}mlp.experts"]


def test_a_stale_layer_count_does_not_turn_layers_into_drafts(tmp_path):
    source = Source.make(tmp_path / "source", layers=3)
    source.configure(num_hidden_layers=1, num_nextn_predict_layers=1)
    assert "model.layers.2.mlp.experts" in source.refusal()


def test_only_experts_are_listed_as_passed_through(source):
    source.change(
        {
            f"{BLOCK}.shared_expert.up_proj.weight": zeros("BF16", 32, 64),
            f"{BLOCK}.shared_expert_gate.weight": zeros("BF16", 1, 64),
            "model.layers.1.shared_mlp.input_linear.weight": zeros("BF16", 64, 64),
            "audio.output_linear.weight": zeros("BF16", 8, 8),
        }
    )
    assert moeconv.inspect(source.path).to_json()["passed_through"] == {
        f"{BLOCK}.shared_expert": "shared",
        "model.layers.1.shared_mlp": "shared",
    }


def test_the_order_of_fused_gate_and_up_is_never_guessed(tmp_path):
    source = Source.make(tmp_path / "source", "mxfp4", model_type="llama4")
    source.configure(model_type="not_yet_released", hidden_act="silu")
    assert "model_type is unknown" in source.refusal()
    shapes = {"gate_up_proj": (192, 64), "down_proj": (64, 96)}
    tensors = {}
    for stem, (rows, columns) in shapes.items():
        tensors[f"{EXPERTS}.0.{stem}.weight"] = zeros("U8", rows, columns // 2)
        tensors[f"{EXPERTS}.0.{stem}.weight_scale"] = zeros("U8", rows, columns // 32)
    source.store({"model.safetensors": tensors})
    assert "model_type is unknown" in source.refusal()


def test_the_fingerprint_follows_the_experts_codes_but_not_the_files(tmp_path):
    sources = [Source.make(tmp_path / name, "mxfp4") for name in ("base", "repacked", "tuned")]
    sources[1].change({})
    codes = {n: t for n, t in sources[2].tensors().items() if n.endswith("_proj.weight")}
    sources[2].change({name: zeros(dtype, *shape) for name, (dtype, shape, _) in codes.items()})
    base, repacked, tuned = (source.shard().manifest.source.fingerprint for source in sources)
    assert base == repacked != tuned


@pytest.mark.parametrize("model_type", ["deepseek_v3", "not_yet_released"])
def test_any_setting_of_any_type_is_refused_or_gives_a_readable_manifest(source, model_type):
    source.configure(model_type=model_type, hidden_act="silu", swiglu_limit=7, **GROUPED)
    config, outcomes = source.json(), set()
    section = ["quant_algo", "group_size", "quantized_layers", "format", "expert_dtype"]
    for key in (*config, *section, "text_config", "swiglu_alpha", "num_nextn_predict_layers"):
        for value in (None, 0, -1, 1e-60, 10**400, True, "x", [], [[1]], {EXPERTS: 1}):
            changed = copy.deepcopy(config)
            (changed["quantization_config"] if key in section else changed)[key] = value
            (source / "config.json").write_text(json.dumps(changed))
            try:
                model = read_model(Folder(source.path))
                draft = prescan(make_plan(model, OPTIONS), False).manifest
            except Refusal:
                outcomes.add("refused")
                continue
            files = {"rank-0/x.safetensors": FileRecord(1, "0" * 32)}
            parse_manifest(dataclasses.replace(draft, files=files).to_bytes())
            outcomes.add("planned")
    assert outcomes == {"refused", "planned"}
