"""No setting of the activation is dropped in silence, and no advice leads to another model."""

import json

import pytest

import moeconv
from moeconv.experts import Activation
from tests.checkpoint.folders import EXPERTS, Source

NEW = {"model_type": "not_yet_released"}
BEYOND_EVERY_CHOICE = [
    (NEW | {"hidden_act": "situ", "activation_situ_beta": 4.0}, "activation_situ_beta = 4.0"),
    ({"hidden_act": "xielu"}, "xielu"),
    ({"hidden_act": ["silu", "xielu"]}, "hidden_act"),
    (NEW | {"activation_function": "poly_norm"}, "poly_norm"),
    (NEW | {"hidden_act": "silu", "expert_swiglu_limit_list": [0, 4]}, "expert_swiglu_limit_list"),
    ({"activation_clamp_value": 4.0}, "activation_clamp_value"),
    ({"hidden_act_alpha": 1.702}, "hidden_act_alpha"),
    ({"moe_config": {"clamp": 7}}, "moe_config.clamp"),
    ({"model_type": "minimax_m3", "swiglu_limits": [7, 9]}, "swiglu_limits"),
]


@pytest.fixture
def source(tmp_path):
    """Of sizes that need no padding, which would be warned of."""
    return Source.make(tmp_path / "source", hidden=256, intermediate=128)


def planned(source, **options):
    return moeconv.plan(source.path, tp=1, backend="cutlass", **options)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *BEYOND_EVERY_CHOICE,
        ({"hidden_act": "gelu", "swiglu_limit": 7}, "swiglu_limit"),
        ({"swiglu_alpha": 1.702}, "swiglu_alpha"),
    ],
)
def test_a_function_that_moeconv_lacks_is_refused_with_no_override_advised(source, settings, named):
    source.configure(**settings)
    refusal = source.refusal(backend="trtllm")
    assert named in refusal and "--activation" not in refusal
    summary = moeconv.inspect(source.path)
    assert (summary.layers[EXPERTS].activation, summary.warnings) == (None, [refusal])
    assert "--backend portable" in refusal
    result = source.shard(backend="portable", verify=True)
    assert result.serve_command and named in result.warnings[0]
    assert (result.report.methods, result.report.bytes_only[-1]) == (["bytes"], EXPERTS)


@pytest.mark.parametrize(("settings", "named"), BEYOND_EVERY_CHOICE)
@pytest.mark.parametrize("verb", [moeconv.shard, moeconv.pad])
def test_an_override_names_what_it_drops_and_is_not_served(source, tmp_path, verb, settings, named):
    source.configure(**settings)
    options = {"activation": "swiglu", "backend": "cutlass", "workers": 1}
    with pytest.raises(moeconv.Refusal, match=named):
        verb(source.path, tmp_path / "strict", strict=True, **options)
    preview = planned(source, activation="swiglu")
    assert preview.serve_command is None and named in preview.manifest.unservable


@pytest.mark.parametrize(
    ("settings", "override", "named"),
    [
        ({"model_type": "deepseek_v4", "swiglu_limit": 10}, "swiglu", "swiglu_limit = 10"),
        (NEW | {"hidden_act": "gelu"}, "swiglu", 'hidden_act = "gelu"'),
        ({}, "geglu", "its own swiglu"),
    ],
)
def test_an_override_names_a_known_activation_that_it_replaces(source, settings, override, named):
    source.configure(**settings)
    assert named in planned(source, activation=override).warnings[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"gate_up_limit": 7},
        {"expertClipValue": 7},
        {"alpha": 1.7},
        {"use_clamp": True},
        {"moe_activation": "gelu"},
        {"mlp_gate_softcap": 30},
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_what_only_looks_like_an_activations_setting_is_left_to_the_engine(
    source, settings, nested
):
    config = {"text_config": source.json()} if nested else source.json()
    (source / "config.json").write_text(json.dumps(config | settings))
    for options in ({"tp": 1}, {"gpu": "B200", "launch": "vllm serve m"}):
        preview = moeconv.plan(source.path, **options)
        assert preview.manifest.backend == "portable" and preview.serve_command
    assert moeconv.plan(source.path).recommended.backend == "portable"
    with pytest.raises(moeconv.Refusal, match=f"{next(iter(settings))}.*--backend portable") as e:
        planned(source)
    assert e.value.code == "doubtful_setting"
    assert planned(source, allow=[e.value.code]).manifest.allowed == [e.value.code]


def test_an_unknown_model_gets_a_kernels_layout_only_if_that_or_its_activation_is_named(source):
    source.configure(**NEW, hidden_act="silu")
    for options in ({"tp": 1}, {"tp": 1, "gpu": "B200"}, {"gpu": "B200", "launch": "vllm serve m"}):
        assert moeconv.plan(source.path, **options).manifest.backend == "portable"
        told = moeconv.plan(source.path, activation="swiglu", **options)
        assert told.manifest.backend == "trtllm"
    assert moeconv.plan(source.path).recommended.backend == "portable"
    assert "--activation" in planned(source).warnings[0]
    source.configure(gate_up_limit=7)
    assert "--activation" not in source.refusal(backend="cutlass")


def test_a_family_with_one_activation_names_a_config_that_gives_another(source):
    source.configure(model_type="minimax_m3", hidden_act="silu", swiglu_beta=1.0)
    assert "hidden_act" not in " ".join(planned(source).warnings)
    source.configure(hidden_act="gelu")
    assert "hidden_act" in source.refusal(backend="cutlass")


def test_settings_of_other_parts_and_those_that_are_off_pass_in_silence(source):
    source.configure(
        hidden_act="silu",
        activation_function="swiglu",
        use_swiglu=True,
        swiglu_limit=0,
        swiglu_limits=[0, 0],
        activation_clamp_value=0.0,
        activation_dropout=0.1,
        aux_loss_alpha=0.001,
        clip_qkv=8,
        final_logit_softcapping=30.0,
        layernorm_mlp_beta=1.0,
        linear_lower_bound=-5.0,
        mamba_hidden_act="gelu",
        moe_router_activation_func="sigmoid",
        num_activated_experts=2,
        partial_rotary_factor=0.5,
        rope_scaling={"beta_fast": 32},
        time_step_limit=[0.0, 1e308],
        vision_config={"hidden_act": "gelu", "swiglu_limit": 7},
    )
    assert planned(source).warnings == []


def test_the_advice_for_a_config_that_names_no_activation_works(source):
    source.configure(**NEW)
    assert "--activation" in source.refusal(backend="trtllm")
    assert planned(source, activation="swiglu").warnings == []
    source.configure(swiglu_limit=10)
    assert 'hidden_act: "silu"' in source.refusal(backend="trtllm")
    source.configure(hidden_act="silu")
    assert planned(source).manifest.layers[EXPERTS].activation == Activation(
        "swiglu_clamped", 1, 0, 10
    )


def test_an_ungated_silu_is_not_advised_to_become_relu2(tmp_path):
    source = Source.make(tmp_path / "source", model_type="nemotron_h")
    source.configure(mlp_hidden_act="silu")
    assert "no gate" in source.refusal() and "--activation" not in source.refusal()
