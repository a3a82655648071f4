"""A source whose index agrees with its files may still lack some, or misdescribe a layer."""

import re

import pytest

import moeconv
from tests.checkpoint.folders import EXPERTS, Source, ones, zeros
from tests.conversions import write_variant
from tests.outputs import edit_json
from tests.producers import exported
from tests.upstream import read_tensors

TABLE = zeros("BF16", 8, 64)
ROUTER = "model.layers.1.mlp.gate.weight"


@pytest.fixture
def source(tmp_path):
    """Of sizes that need no padding, which would be warned of."""
    return Source.make(tmp_path / "source", hidden=256, intermediate=128)


def warnings(source):
    """The same for `plan` and `pad`."""
    found = moeconv.plan(source.path, tp=1, backend="cutlass").warnings
    out = source.path.with_name(f"padded {len(list(source.path.parent.iterdir()))}")
    assert moeconv.pad(source.path, out, backend="cutlass", workers=1).warnings == found
    return found


def lacks(folder):
    """The cause that every conversion gives, and that `inspect` shows."""
    out, problems = folder.with_name("refused"), set()
    for verb, tp in ((moeconv.shard, 1), (moeconv.pad, 1), (moeconv.plan, 1), (moeconv.plan, None)):
        with pytest.raises(moeconv.Refusal) as caught:
            verb(folder, out, tp=tp)
        problems.add(caught.value.problem)
    (problem,) = problems
    assert problem.code == "incomplete_checkpoint" and not out.exists()
    assert problem.cause in moeconv.inspect(folder).warnings[0]
    return problem.cause


def remove(source, start):
    source.change(dict.fromkeys(name for name in source.tensors() if name.startswith(start)))


@pytest.mark.parametrize(
    ("pattern", "numbers", "absent"),
    [
        ("model-{:05}-of-00003", (1, 3), "model-00002-of-00003"),
        ("model-{:05}-of-00003", (1, 2), "model-00003-of-00003"),
        ("model-{:05}-of-000004", (2, 3), "model-00001-of-000004.safetensors, nor 1 more"),
        ("weights/part{}-of-3", (0, 2), "weights/part1-of-3"),
        ("model-{:05}-of-00003", (0, 1), None),
        ("model-{:05}-of-00002", (0, 1, 2), None),
        ("model-{}-of-2", (1, 2), None),
    ],
)
def test_a_gap_in_the_files_numbers_is_named(source, pattern, numbers, absent):
    tensors = list(source.tensors().items())
    parts = {n: dict(tensors[at :: len(numbers)]) for at, n in enumerate(numbers)}
    source.store({f"{pattern.format(n)}.safetensors": part for n, part in parts.items()})
    found = moeconv.plan(source.path, tp=1, backend="cutlass").warnings
    assert [absent in warning for warning in found] == ([True] if absent else [])


@pytest.mark.parametrize(
    ("router", "experts"),
    [
        (".mlp.gate.weight", ".mlp.experts"),
        (".block_sparse_moe.router.layer.weight", ".block_sparse_moe.experts"),
        (".router.proj.weight", ".experts"),
        (".router.proj.weight", ".moe.experts"),
    ],
)
def test_a_router_with_no_experts_is_named(source, router, experts):
    source.rename(".mlp.gate.weight", router)
    source.rename(".mlp.experts", experts)
    assert warnings(source) == []
    remove(source, f"model.layers.1{experts}")
    assert f"no experts beside the router model.layers.1{router}" in lacks(source.path)


def test_experts_that_lost_their_router_are_named(source):
    remove(source, ROUTER)
    assert f"no router beside {EXPERTS}" in lacks(source.path)
    allowed = ["incomplete_checkpoint"]
    assert source.shard(allow=allowed).manifest.allowed == allowed


def test_a_dense_layer_and_its_other_gates_are_no_routers(source):
    remove(source, "model.layers.1.")
    gates = ("mlp.gate_proj", "self_attn.gate", "attn.compressor.gate", "mlp.shared_expert_gate")
    source.change({f"model.layers.1.{gate}.weight": ones(96, 64) for gate in gates})
    assert warnings(source) == []


@pytest.mark.parametrize(("model_type", "lost"), [("qwen3_moe", 2), ("not_yet_released", 1)])
def test_a_lost_layer_is_named_though_a_vision_tower_has_its_number(tmp_path, model_type, lost):
    source = Source.make(tmp_path / "source", intermediate=128, layers=3)
    source.configure(model_type=model_type, hidden_act="silu")
    source.change({f"visual.blocks.{n}.norm.weight": zeros("BF16", 8) for n in range(3)})
    remove(source, f"model.layers.{lost}.")
    assert f"no tensor of model.layers.{lost}" in lacks(source.path)


def test_a_layer_may_be_empty_where_the_config_describes_each(tmp_path):
    source = Source.make(tmp_path / "source", hidden=256, intermediate=128, layers=3)
    blocks = [{"block_type": kind} for kind in ("moe", "no_op", "moe")]
    source.configure(model_type="not_yet_released", hidden_act="silu", block_configs=blocks)
    remove(source, "model.layers.1.")
    assert moeconv.plan(source.path, tp=1).serve_command


def without(name, lost, tmp_path):
    source = exported(name).path
    kept = {n: t for n, t in read_tensors(source).items() if not re.search(lost, n)}
    return write_variant(source, tmp_path / "lost", kept)


@pytest.mark.parametrize(
    ("name", "lost", "named"),
    [
        ("qwen3_moe-nvfp4", r"layers\.1\.self_attn", "model.layers.1 has no self_attn"),
        ("qwen3_moe-nvfp4_ct", r"layers\.0\.self_attn\.v_proj", "no self_attn.v_proj"),
        ("qwen3_moe-nvfp4", r"layers\.0\.input_layernorm", "no input_layernorm"),
        ("qwen3_moe-nvfp4", r"layers\.0\.mlp", "model.layers.0 has no "),
        ("qwen2_moe-nvfp4", r"layers\.1\.mlp\.shared_expert\.", "no mlp.shared_expert."),
        ("deepseek_v3-nvfp4", r"layers\.0\.mlp", "model.layers.0 has no "),
        ("deepseek_v3-nvfp4", r"layers\.0\.self_attn\.o_proj", "no self_attn.o_proj"),
        ("qwen3_5_moe-nvfp4", r"layers\.0\.linear_attn", "layers.0 has no self_attn"),
        ("gemma4-nvfp4", "embed_tokens", "no embed_tokens"),
    ],
)
def test_a_module_that_was_lost_with_a_file_is_named(tmp_path, name, lost, named):
    assert named in lacks(without(name, lost, tmp_path))


def test_a_family_that_does_not_tie_its_tables_needs_lm_head_unless_told(tmp_path):
    folder = without("qwen3_moe-nvfp4", "lm_head", tmp_path)
    edit_json(folder / "config.json", lambda config: config.pop("tie_word_embeddings"))
    assert "no lm_head" in lacks(folder)
    edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert moeconv.plan(folder, tp=1).serve_command


@pytest.mark.parametrize(
    ("settings", "tables", "absent"),
    [
        ({"tie_word_embeddings": False}, ["model.embed_tokens"], "lm_head"),
        ({"tie_word_embeddings": False}, ["model.embed_tokens", "mtp.0.head"], "lm_head"),
        ({"tie_word_embeddings": False}, ["lm_head"], "embed_tokens"),
        ({"tie_word_embeddings": False}, ["backbone.embeddings", "language_model.lm_head"], None),
        ({"tie_word_embeddings": False}, ["embed", "head"], None),
        ({"tie_word_embeddings": True}, ["model.embed_tokens"], None),
        ({}, ["model.embed_tokens"], None),
        ({"tie_word_embeddings": False, "architectures": ["Qwen3MoeModel"]}, ["embed"], None),
    ],
)
def test_an_untied_model_needs_both_of_its_tables(source, settings, tables, absent):
    source.configure(**settings)
    source.change({f"{table}.weight": TABLE for table in tables})
    assert f"no {absent}" in lacks(source.path) if absent else warnings(source) == []


MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def compressed(target="Linear", ignore=()):
    groups = {"group_0": {"targets": [target]}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": [*ignore]}


def listing(*layers):
    algorithm = {"quant_algo": "NVFP4"}
    return {"quantized_layers": {f"model.layers.{n}.mlp.experts": algorithm for n in layers}}


def with_bf16_layer(tmp_path, section):
    format = {"fp8": "fp8_block", "mxfp4": "mxfp4"}.get(section["quant_method"], "nvfp4")
    source = Source.make(tmp_path / "source", format, hidden=128, intermediate=128)
    remove(source, EXPERTS)
    names = (f"{EXPERTS}.{e}.{role}_proj.weight" for e in (0, 1) for role in ("gate", "up", "down"))
    source.change(dict.fromkeys(names, ones(128, 128)))
    source.configure(quantization_config=section)
    return source


@pytest.mark.parametrize(
    "section",
    [
        MODELOPT,
        MODELOPT | {"ignore": ["model.layers.1.mlp.gate", "model.layers.10*"]},
        MIXED | listing(0, 1),
        FP8 | {"modules_to_not_convert": ["model.layers.1.*"]},  # it has no globs
        FP8 | {"ignored_layers": ["lm_head"]},
        compressed(ignore=[EXPERTS]),  # it goes by the matrices' names
        compressed(r"re:.*experts\.\d+\..*", ignore=["re:(", "re:(.*)*x"]),
    ],
)
def test_bf16_experts_that_are_called_quantized_are_listed(tmp_path, section):
    out = with_bf16_layer(tmp_path, section).shard(tp=1, backend="cutlass")
    assert [repair.step for repair in out.manifest.repairs] == ["exclude_experts"]
    assert out.serve_command and EXPERTS in out.manifest.warnings[0]
    repaired = Source(out.path).json()["quantization_config"]
    again = with_bf16_layer(tmp_path / "again", repaired).shard(tp=1, backend="cutlass")
    assert again.manifest.repairs == []


@pytest.mark.parametrize(
    "section",
    [
        MODELOPT | {"ignore": ["model.layers.1.mlp*"]},
        MODELOPT | {"ignore": ["model.layers.1"]},
        MIXED | listing(0),
        FP8 | {"modules_to_not_convert": [f"{EXPERTS}.0.up_proj"]},
        compressed(ignore=[r"re:model\.layers\.1\..*"]),
        compressed(r"re:.*layers\.0\..*_proj$"),
    ],
)
def test_bf16_experts_that_the_config_leaves_out_are_served(tmp_path, section):
    preview = moeconv.plan(with_bf16_layer(tmp_path, section).path, tp=1, backend="cutlass")
    assert preview.warnings == [] and preview.serve_command


def test_no_list_lets_an_engine_load_bf16_experts_among_mxfp4_ones(tmp_path):
    section = {"quant_method": "mxfp4", "modules_to_not_convert": [EXPERTS]}
    preview = moeconv.plan(with_bf16_layer(tmp_path, section).path, tp=1)
    assert preview.serve_command is None and "whatever is listed" in preview.warnings[0]


def test_a_bf16_draft_layer_does_not_stop_the_serve_command(tmp_path):
    source = with_bf16_layer(tmp_path, MODELOPT)
    source.configure(num_hidden_layers=1, num_nextn_predict_layers=1)
    preview = moeconv.plan(source.path, tp=1)
    assert preview.warnings == [] and preview.serve_command
