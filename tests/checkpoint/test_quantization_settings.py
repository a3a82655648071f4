"""A quantization setting is understood, known to be harmless, or named."""

import json

import pytest

import moeconv
from tests.checkpoint.folders import Source
from tests.producers import NAMES, exported

MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
FP4 = {"num_bits": 4, "type": "float", "group_size": 16, "symmetric": True, "actorder": None}
QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "round_method": "half_even"}


@pytest.fixture
def source(tmp_path):
    """Of sizes that need no padding, which would be warned of."""
    return Source.make(tmp_path / "source", hidden=256, intermediate=128)


def group(targets="Linear", **weights):
    return {"config_groups": {"group_0": {"targets": [targets], "weights": FP4 | weights}}}


def transform(location, target="re:.*down_proj$"):
    steps = [{"targets": [target], "location": at} for at in ("weight_input", location)]
    return {"transform_config": {"config_groups": {"R": {"type": "hadamard", "apply": steps}}}}


def warnings(source):
    return moeconv.plan(source.path, tp=1, backend="cutlass").warnings


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"nibble_order": "high_first"}, 'quantization_config.nibble_order = "high_first"'),
        ({"scales_multiply": False}, "scales_multiply = false"),
        ({"quantized_layers": {"layers.0.mlp.experts": {"weight_scale_encoding": "x"}}}, "encod"),
        (group("re:.*self_attn.*", codebook="nf4"), "codebook"),
        ({"global_quant_config": {"weight": [QUARK_FP4 | {"shuffled": True}]}}, "weight.shuffled"),
    ],
)
def test_an_unknown_key_is_named_and_stops_a_strict_run(source, settings, named):
    source.configure(quantization_config=MODELOPT | settings)
    (warning,) = warnings(source)
    assert named in warning
    assert named in source.refusal(strict=True, tp=1)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "fp_quant"}, "fp_quant"),
        ({"quant_algo": "NVFP4_SVD"}, "NVFP4_SVD"),
        ({"pre_quant_scale": True}, "pre_quant_scale"),
        ({"hadamard_group_size": 32}, "hadamard_group_size"),
        ({"fmt": "e5m2"}, "e5m2"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (group(actorder="group"), "config_groups.*.weights.actorder"),
        (group(symmetric=False), "symmetric"),
        (group("re:.*(o_proj|down_proj)", symmetric=False), "weights.symmetric"),
        ({"export": {"weight_format": "fake_quantized"}}, "export.weight_format"),
        ({"algo_config": [{"name": "awq"}, {"name": "rotation", "r4": True}]}, "rotation"),
        ({"config_groups": "all"}, "config_groups"),
    ],
)
def test_a_value_that_may_change_the_weights_meaning_is_refused(source, settings, named):
    source.configure(quantization_config=MODELOPT | settings)
    refusal = source.refusal()
    assert named in refusal and "--allow doubtful_setting" in refusal
    preview = moeconv.plan(source.path, tp=1, allow=["doubtful_setting"])
    assert preview.manifest.allowed == ["doubtful_setting"]


@pytest.mark.parametrize(
    "settings",
    [
        {"rotation_config": None, "use_hadamard": False, "transform_config": {}, "new": []},
        {"Activation_Scheme": "Dynamic", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
        {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}},
        {"global_quant_config": {"weight": QUARK_FP4, "bias": None}, "algo_config": None},
        {"layer_quant_config": {"*k_proj": {"output_tensors": {"dtype": "fp8_e4m3"}}}},
        {"bits": 4, "data_type": "nv_fp", "iters": 0, "extra_config": {"lm_head": {"bits": 16}}},
        group(actorder="weight"),
        group("re:.*self_attn.*", type="int", symmetric=False),
        transform("weight_output"),
        transform("k_cache", "re:.*self_attn$"),
        transform("input", "re:.*o_proj$"),
    ],
)
def test_what_leaves_the_experts_alone_passes_in_silence(source, settings):
    source.configure(quantization_config=MODELOPT | settings)
    assert warnings(source) == []


@pytest.mark.parametrize(
    "settings",
    [
        transform("input"),
        transform("output", "Linear"),
        {"rotation_config": {"hadamard_type": "hadamard", "block_size": 32}},
        {"hadamard_config": {"block_size": 32}},
    ],
)
def test_a_rotation_at_run_time_is_refused_by_every_conversion(source, tmp_path, settings):
    source.configure(quantization_config=MODELOPT | settings)
    (key,) = settings
    assert key in source.refusal()
    for convert in (moeconv.plan, moeconv.pad):
        with pytest.raises(moeconv.Refusal, match=f"{key}.*rotated at run time"):
            convert(source.path, tmp_path / "out")
    assert key in moeconv.inspect(source.path).warnings[0]


@pytest.mark.parametrize(
    ("file", "place"),
    [
        ("config.json", lambda config, odd: {"text_config": config | {"quantization_config": odd}}),
        ("config.json", lambda config, odd: {"text_config": config, "quantization_config": odd}),
        ("config.json", lambda config, odd: config | {"quant_config": odd}),
        ("hf_quant_config.json", lambda config, odd: {"quantization": odd}),
        ("hf_quant_config.json", lambda config, odd: {"quantization": MODELOPT, "odd": 1}),
        ("hf_quant_config.json", lambda config, odd: odd),
    ],
)
def test_every_place_for_a_setting_is_read(source, file, place):
    (source / file).write_text(json.dumps(place(source.json(), {"odd": 1} | MODELOPT)))
    (warning,) = warnings(source)
    assert warning.startswith(file) and "odd" in warning
    assert moeconv.plan(source.path).to_json()["warnings"] == [warning]


def test_shards_made_before_a_guard_still_verify_and_merge(source, tmp_path, monkeypatch):
    source.configure(quantization_config=MODELOPT | transform("input"), activation_clamp_value=4)
    with monkeypatch.context() as before:
        before.setattr(
            "moeconv.checkpoint.guards.warnings.quantization_problems", lambda config: []
        )
        before.setattr("moeconv.checkpoint.activation_config.unfollowed", lambda config, taken: [])
        out = source.shard().path
    assert moeconv.verify(out, source.path).ok
    assert Source(moeconv.merge(out, tmp_path / "merged").path).tensors() == source.tensors()


def test_a_warning_is_short_and_printable_whatever_the_config_holds(source):
    odd = {f"\x1b[2J{n}{'k' * 999}": "\n" * 999 for n in range(999)}
    source.configure(quantization_config=MODELOPT | odd)
    (warning,) = warnings(source)
    assert warning.isprintable() and len(warning) < 3000 and "979 more" in warning


@pytest.mark.parametrize("name", NAMES)
def test_no_real_export_is_warned_of(name):
    assert moeconv.inspect(exported(name).path).warnings == []
