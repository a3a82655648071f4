"""The rest of the model is held against the config. in_*/test_repairs.py ask the engines."""

import json

import pytest
import xxhash

import moeconv
from moeconv import CheckFailed, Refusal
from tests.checkpoint.folders import EXPERTS, Source, ones
from tests.outputs import digests, edit_json, edit_manifest

LAYER = "model.layers.1"
O_PROJ, ROUTER = f"{LAYER}.self_attn.o_proj", f"{LAYER}.mlp.gate"
ROUTERS = ["model.layers.0.mlp.gate", ROUTER]
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ROUTERS}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8 |= {"modules_to_not_convert": ROUTERS}
_FP4 = {"num_bits": 4, "type": "float", "group_size": 16}
_GROUP = {"targets": ["Linear"], "weights": _FP4, "input_activations": _FP4 | {"dynamic": "local"}}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"all": _GROUP}}
COMPRESSED |= {"ignore": ["re:.*gate$"]}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}
QUARK |= {"exclude": ROUTERS}
MXFP8 = {"quant_method": "mxfp8", "ignored_layers": ROUTERS}
AUTO_ROUND = {"quant_method": "auto-round", "data_type": "mx_fp", "bits": 4, "group_size": 32}
AUTO_ROUND |= {"extra_config": {r".*mlp\.gate$": {"bits": 16}}}

# The experts' format and dialect, the section, and its list.
DIALECTS = {
    "modelopt": ("nvfp4", "modelopt", MODELOPT, "ignore"),
    "compressed": ("nvfp4", "compressed_tensors", COMPRESSED, "ignore"),
    "fp8": ("fp8_block", "deepseek", FP8, "modules_to_not_convert"),
    "quark": ("mxfp4", "quark", QUARK, "exclude"),
    "mxfp8": ("mxfp8", "modelopt", MXFP8, "ignored_layers"),
    "auto-round": ("mxfp4", "quark", AUTO_ROUND, "extra_config"),
}
OPTIONS = {"tp": 1, "backend": "portable", "gpu": "B200"}


def made(tmp_path, name="modelopt", model_type="qwen3_moe", intermediate=128, **changes):
    format, dialect, section, _ = DIALECTS[name]
    sizes = {"hidden": 128, "intermediate": intermediate, "experts": 4}
    source = Source.make(
        tmp_path / "source", format, dialect=dialect, model_type=model_type, **sizes
    )
    source.configure(quantization_config=section | changes, architectures=["SomeForCausalLM"])
    return source


def quantized(source, module):
    """A linear that is stored as an expert's down is."""
    stem = f"{EXPERTS}.0.down_proj"
    return {n.replace(stem, module): t for n, t in source.tensors().items() if n.startswith(stem)}


def plain(*modules):
    return {f"{module}.weight": ones(128, 128) for module in modules}


def steps(out):
    return [repair.step for repair in out.manifest.repairs]


def refusal(source, **options):
    with pytest.raises(Refusal) as caught:
        source.shard(**OPTIONS | options)
    return caught.value


def launched(source, flags, program="vllm serve", **options):
    launch = f"{program} {source.path} {flags}"
    return moeconv.plan(source.path, gpu="B200", launch=launch, **options)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_sound_config_is_written_as_it_is(tmp_path, dialect):
    source = made(tmp_path, dialect)
    source.change(quantized(source, O_PROJ))
    out = source.shard(**OPTIONS)
    assert steps(out) == [] and Source(out.path).json() == source.json()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_linear_that_lacks_any_of_its_tensors_is_refused(tmp_path, dialect):
    source = made(tmp_path, dialect)
    linear = quantized(source, O_PROJ)
    for name in linear:
        source.change(linear | {name: None})
        error = refusal(source, allow=["module_mismatch"])
        assert error.code == "missing_tensor" and f"{name} is missing" in str(error)
    with pytest.raises(Refusal, match="is missing"):
        moeconv.pad(source.path, tmp_path / "padded", tp=1)


def test_a_weight_only_linear_needs_no_input_scale(tmp_path):
    source = made(tmp_path, quant_algo="W4A16_NVFP4")
    source.change(quantized(source, O_PROJ) | {f"{O_PROJ}.input_scale": None})
    assert source.shard(**OPTIONS).serve_command


def test_a_drafts_missing_tensor_counts_if_the_command_may_draft(tmp_path):
    source, draft = made(tmp_path), "mtp.layers.0.self_attn.o_proj"
    source.change(quantized(source, draft) | {f"{draft}.weight_scale_2": None})
    assert launched(source, "").serve_command
    assert refusal(source).code == "module_mismatch"
    with pytest.raises(Refusal) as caught:
        launched(source, """--speculative-config '{"method": "mtp"}'""")
    assert caught.value.code == "missing_tensor"


def test_an_unlisted_draft_is_repaired_unless_the_command_does_not_draft(tmp_path):
    source = made(tmp_path)
    source.change(plain("mtp.layers.0.self_attn.o_proj"))
    out = source.shard(**OPTIONS)
    assert steps(out) == ["exclude_draft"] and moeconv.verify(out.path).ok
    launch = f"vllm serve {source.path}"
    assert steps(moeconv.shard(source.path, tmp_path / "plain", gpu="B200", launch=launch)) == []


@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_unlisted_linear_is_listed_and_merge_undoes_that(tmp_path, dialect):
    source, key = made(tmp_path, dialect), DIALECTS[dialect][3]
    source.change(plain(O_PROJ))
    out = source.shard(**OPTIONS)
    listed = Source(out.path).json()["quantization_config"][key]
    assert [*listed] == [*source.json()["quantization_config"][key], O_PROJ]
    assert steps(out) == ["exclude_linears"] and moeconv.verify(out.path, source.path).ok
    assert digests(moeconv.merge(out.path, tmp_path / "merged").path) == digests(source.path)
    padded = moeconv.pad(source.path, tmp_path / "padded", **OPTIONS).path
    assert Source(padded).json()["quantization_config"][key] == listed
    assert moeconv.verify(padded, source.path).ok


@pytest.mark.parametrize(
    ("model_type", "modules", "listed"),
    [
        ("deepseek_v3", [], []),  # its code never quantizes the router
        ("qwen3_moe", ["model.embed_tokens", f"{LAYER}.mlp.shared_expert_gate"], ROUTERS),
        ("qwen3_moe", ["talker.model.layers.0.self_attn.o_proj"], ROUTERS),
        ("qwen3_moe", [f"{LAYER}.self_attn.{n}_proj" for n in "qkv"], [*ROUTERS, "*.qkv_proj"]),
    ],
)
def test_a_module_that_the_engine_leaves_alone_is_not_listed(tmp_path, model_type, modules, listed):
    source = made(tmp_path, model_type=model_type, ignore=listed)
    source.change(plain(*modules))
    assert steps(source.shard(**OPTIONS)) == []


def test_a_list_may_name_a_multimodal_models_layers_as_its_language_model_does(tmp_path):
    source = made(tmp_path, "fp8", modules_to_not_convert=[*ROUTERS, O_PROJ])
    source.change(plain(O_PROJ))
    source.rename("model.layers.", "model.language_model.layers.")
    assert steps(source.shard(**OPTIONS)) == []


def test_the_list_is_repaired_in_the_file_that_the_engine_reads(tmp_path):
    source = made(tmp_path)
    source.configure(quantization_config=None)
    own = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}
    (source / "hf_quant_config.json").write_text(json.dumps(own))
    out = source.shard(**OPTIONS)
    written = Source(out.path).json("hf_quant_config.json")["quantization"]
    assert written["exclude_modules"] == ["lm_head", *ROUTERS] and moeconv.verify(out.path).ok


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"ignore": [*ROUTERS, "*self_attn*"]}, "'*self_attn*' in config.json leaves it out"),
        ({"ignore": [*ROUTERS, EXPERTS]}, f"{EXPERTS} is quantized"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {}}, "builds it unquantized"),
    ],
)
def test_a_quantized_module_that_the_config_leaves_out_is_refused(tmp_path, changes, said):
    source = made(tmp_path, **changes)
    source.change(quantized(source, O_PROJ))
    error = refusal(source)
    assert error.code == "module_mismatch" and said in str(error)
    out = source.shard(**OPTIONS, allow=["module_mismatch"])
    assert out.manifest.allowed == ["module_mismatch"]


def test_linears_that_the_engine_cannot_build_as_stored_are_refused(tmp_path):
    source, attention = made(tmp_path), f"{LAYER}.self_attn"
    half = quantized(source, f"{attention}.q_proj") | plain(f"{attention}.k_proj")
    source.change(half)
    assert "fuses them" in str(refusal(source))
    source.change(dict.fromkeys(half) | quantized(made(tmp_path / "other", "mxfp8"), O_PROJ))
    assert f"{O_PROJ} is mxfp8, but by config.json it is nvfp4" in str(refusal(source))


def test_a_quantized_router_is_refused_where_the_engine_never_quantizes_one(tmp_path):
    source = made(tmp_path, ignore=ROUTERS[:1])
    source.change(quantized(source, ROUTER))
    assert "Or give --engine vllm" in str(refusal(source, engine="sglang"))
    assert source.shard(**OPTIONS).serve_command


@pytest.mark.parametrize(
    ("dialect", "changes", "engine", "said"),
    [
        ("modelopt", {"quant_algo": "W4A8_NVFP4_FP8"}, "vllm", "W4A8_NVFP4_FP8"),
        ("fp8", {"quant_method": "homemade"}, "vllm", "homemade"),
        ("auto-round", {}, "sglang", "mx_fp"),
        ("quark", {"global_quant_config": {"weight": {"dtype": "fp8_e4m3"}}}, "vllm", "is mxfp4"),
    ],
)
def test_a_method_that_is_not_the_tensors_is_unservable(tmp_path, dialect, changes, engine, said):
    source = made(tmp_path, dialect, **changes)
    preview = moeconv.plan(source.path, engine=engine, allow=["doubtful_setting"], **OPTIONS)
    assert preview.serve_command is None and said in preview.to_json()["unservable"]


@pytest.mark.parametrize(("engine", "marked"), [("vllm", "fp8"), ("sglang", None)])
def test_deepseek_v4s_fp8_experts_are_marked_for_the_engine_that_asks(tmp_path, engine, marked):
    out = made(tmp_path, "fp8", "deepseek_v4").shard(**OPTIONS, engine=engine)
    assert Source(out.path).json().get("expert_dtype") == marked and moeconv.verify(out.path).ok


def test_deepseek_v4s_mxfp4_experts_need_no_mark(tmp_path):
    source = made(tmp_path, "quark", "deepseek_v4")
    source.configure(quantization_config=FP8)
    out = source.shard(**OPTIONS)
    assert steps(out) == [] and out.serve_command


def edit_list(folder, edit):
    """Returns the record that the file then needs."""
    edit_json(folder / "config.json", lambda config: edit(config["quantization_config"]["ignore"]))
    data = (folder / "config.json").read_bytes()
    return {"config.json": {"bytes": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}}


@pytest.mark.parametrize("edit", [lambda x: x.append("lm_head"), list.pop], ids=["more", "fewer"])
def test_verify_takes_no_other_edit_for_a_repair(tmp_path, edit):
    source = made(tmp_path, ignore=[])
    out = source.shard(**OPTIONS).path
    edit_manifest(out, lambda manifest: manifest["files"].update(edit_list(out, edit)))
    with pytest.raises(CheckFailed, match="quantization_config.ignore"):
        moeconv.verify(out)
    padded = moeconv.pad(source.path, tmp_path / "padded", **OPTIONS).path
    (record,) = padded.glob("moeconv*.json")
    edit_json(record, lambda document: document["files"].update(edit_list(padded, edit)))
    with pytest.raises(CheckFailed, match="quantization_config.ignore"):
        moeconv.verify(padded, source.path)


def test_verify_takes_a_repair_only_with_its_record(tmp_path):
    out = made(tmp_path, ignore=[]).shard(**OPTIONS).path
    edit_manifest(out, lambda manifest: manifest.update(repairs=[]))
    with pytest.raises(CheckFailed, match="quantization_config.ignore"):
        moeconv.verify(out)
    edit_manifest(out, lambda manifest: manifest["files"].update(edit_list(out, list.clear)))
    assert moeconv.verify(out).ok  # as a release that made no repairs wrote it


def with_shared_expert(tmp_path, model_type, **settings):
    """It has three blocks."""
    source = made(tmp_path, "fp8", model_type, intermediate=384)
    source.change(quantized(source, f"{LAYER}.mlp.shared_experts.down_proj"))
    source.configure(**settings)
    return source


def rank_sizes(source, *launch):
    return {spec.rank_intermediate for spec in launched(source, *launch).manifest.layers.values()}


def test_a_family_that_pads_its_shared_expert_takes_any_tp_size(tmp_path):
    flags = "-tp 2 --enable-expert-parallel"
    assert rank_sizes(with_shared_expert(tmp_path / "v4", "deepseek_v4"), flags) == {384}
    assert rank_sizes(with_shared_expert(tmp_path / "v3", "deepseek_v3"), flags) == {512}


def test_sglang_can_be_told_to_keep_the_shared_expert_whole(tmp_path):
    source, flags = with_shared_expert(tmp_path, "deepseek_v3"), "--tp-size 2 --ep-size 2"
    program = "sglang serve --model-path"
    assert rank_sizes(source, flags, f"SGLANG_SHARED_EXPERT_TP1=1 {program}") == {384}
    assert rank_sizes(source, flags, program) == {512}


def test_a_shared_expert_whose_size_no_key_gives_is_not_padded(tmp_path):
    source = with_shared_expert(tmp_path, "deepseek_v3", share_expert_dim=192)
    with pytest.raises(Refusal, match="cannot split the 3 FP8 blocks"):
        launched(source, "-tp 2")
    source.configure(share_expert_dim=384)
    assert launched(source, "-tp 2").serve_command
