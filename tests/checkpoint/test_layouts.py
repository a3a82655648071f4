"""Other places for the experts and their settings: Step's, Mistral's, Ling's and unknown models'.

Each source is an ordinary one, rearranged. So its ranks must hold the ordinary one's bytes.
"""

import fnmatch
import json
import re

import numpy as np
import pytest

import moeconv
from moeconv.convert.draft_tensors import draft_tensors
from moeconv.experts import Activation, Routing
from moeconv.shards.reading import Shards
from tests.checkpoint.folders import EXPERTS, Source, ones, zeros
from tests.outputs import digests
from tests.upstream import read_tensors

NEW = {"model_type": "not_yet_released"}


def ranks(sharded):
    """Each rank's bytes, by layer number and short name."""
    return {
        (folder.name, re.findall("[0-9]+", name)[0], name.rpartition(".")[2]): (
            tensor.shape,
            bytes(tensor.clone().untyped_storage()),
        )
        for folder in sharded.path.glob("rank-*")
        for name, tensor in read_tensors(folder).items()
    }


def ordinary(source, **options):
    sharded = moeconv.shard(source.path, source.path.with_name("ordinary"), verify=False, **options)
    return ranks(sharded)


def round_trip(source, **options):
    """Sharded, verified in full and merged."""
    sharded = source.shard(**options)
    assert moeconv.verify(sharded.path, source.path).ok
    merged = moeconv.merge(sharded.path, source.path.with_name("merged")).path
    assert digests(merged) == digests(source.path)
    return sharded


def served(sharded, name="config.json"):
    return json.loads((sharded.path / name).read_text())


def stack(source, module, transposed=False):
    """Give each projection one tensor for all experts, under this module of its layer."""
    tensors, stacks = {}, {}
    for name, tensor in source.tensors().items():
        if match := re.fullmatch(r"(.*)\.mlp\.experts\.[0-9]\.(.*)", name):
            stacks.setdefault(f"{match[1]}.{module}.{match[2]}", []).append(tensor)
        else:
            tensors[name.replace("mlp", module.partition(".")[0])] = tensor
    for name, each in stacks.items():
        dtype, shape, data = each[0][0], [len(each), *each[0][1]], b"".join(t[2] for t in each)
        if transposed and len(shape) == 3:
            data = np.frombuffer(data, np.uint8).reshape(*shape, -1).swapaxes(1, 2).tobytes()
            shape = [shape[0], shape[2], shape[1]]
        tensors[name] = dtype, shape, data
    source.store({"model.safetensors": tensors}, index=False)


def test_steps_nvfp4_stacks_have_a_limit_in_some_layers(source):
    wanted = ordinary(source, tp=4, backend="portable")
    stack(source, "moe")
    source.change({"model.layers.1.share_expert.up_proj.weight": ones(96, 64)})
    source.configure(model_type="step3p5", num_experts=None, moe_num_experts=2, share_expert_dim=96)
    source.configure(swiglu_limits=[0.0, 7.0, 0.0], swiglu_limits_shared=[0.0, 16.0, 0.0])
    sharded = round_trip(source, tp=4)
    assert ranks(sharded) == wanted
    assert {p: spec.activation for p, spec in sharded.manifest.layers.items()} == {
        "model.layers.0.moe.experts": Activation("swiglu"),
        "model.layers.1.moe.experts": Activation("swiglu_step", limit=7),
    }
    assert sharded.manifest.passed_through == {"model.layers.1.share_expert": "shared"}
    assert not sharded.manifest.widened and served(sharded)["share_expert_dim"] == 96


def test_a_draft_layers_stacks_grow_with_the_others(source):
    stack(source, "moe")
    source.configure(model_type="step3p5", num_hidden_layers=1, num_nextn_predict_layers=1)
    sharded = round_trip(source, tp=4, backend="portable")
    down = dict(draft_tensors(Shards.open(sharded.path)))["model.layers.1.moe.down_proj.weight"]
    assert 2 * down.shape[2] == served(sharded)["moe_intermediate_size"] > 96


def test_lings_routed_experts_have_their_own_format_and_a_short_list_of_limits(tmp_path):
    source = Source.make(tmp_path / "source", "mxfp4", layers=3, intermediate=256)
    source.rename(".weight_scale", ".weight_scale_inv")
    section = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source.configure(
        model_type="bailing_hybrid",
        quantization_config=section | {"routed_experts_quant_method": "mxfp4"},
        expert_swiglu_limit_list=[0, 4],
        share_expert_swiglu_limit_list=[5, 5],
    )
    assert "expert_swiglu_limit_list" in source.refusal(backend="cutlass")
    sharded = round_trip(source)
    layers = sharded.manifest.layers.values()
    assert [(x.format, x.activation.limit) for x in layers] == [
        ("mxfp4", n) for n in (None, 4, None)
    ]
    assert not sharded.warnings


def test_quarks_mxfp4_is_modelopts_under_another_config(tmp_path):
    wanted = ordinary(Source.make(tmp_path / "modelopt", "mxfp4", intermediate=256), tp=2)
    quark = Source.make(tmp_path / "quark", "mxfp4", intermediate=256, dialect="quark")
    assert ranks(quark.shard(backend="trtllm")) == wanted


def as_mistral(source, **moe):
    section, tensors = source.json()["quantization_config"], {}
    for name, tensor in source.tensors().items():
        for old, new in (("model.", ""), ("mlp.", ""), ("gate_proj", "w1"), ("down_proj", "w2")):
            name = name.replace(old, new)
        tensors[name.replace("up_proj", "w3")] = tensor
    tensors["layers.1.shared_experts.w2.weight"] = ones(64, 96)
    source.store({"consolidated-00001-of-00001.safetensors": tensors})
    (source / "model.safetensors.index.json").rename(source / "consolidated.safetensors.index.json")
    (source / "config.json").unlink()
    moe = {"num_experts": 2, "num_experts_per_tok": 2, "expert_hidden_dim": 96} | moe
    params = {"dim": 64, "n_layers": 2, "hidden_dim": 512, "moe": moe}
    (source / "params.json").write_text(json.dumps(params := params | {"quantization": section}))
    return params


def test_mistrals_format_stays_mistrals(source, tmp_path):
    wanted = ordinary(source, tp=2)
    params = as_mistral(source, num_shared_experts=1, routed_scale=2.0)
    (source / "tekken.json").write_text("{}")
    sharded = round_trip(source)
    assert ranks(sharded) == wanted and sharded.serve_command
    routing = sharded.manifest.layers["layers.1.experts"].routing
    assert routing == Routing("softmax_topk", 2, renormalize=True, scale=2)
    params["moe"]["expert_hidden_dim"] = 128
    assert served(sharded, "params.json") == params
    assert list(sharded.manifest.widened) == ["layers.1.shared_experts.w2.weight"]
    # vLLM's test for the format: params.json, and such a file at any depth.
    names = [path.name for path in sharded.path.rglob("*")]
    assert fnmatch.filter(names, "consolidated*.safetensors") and "config.json" not in names
    assert "tekken.json" in sharded.manifest.files

    padded = moeconv.pad(sharded.path, tmp_path / "padded", tp=2)
    assert served(padded, "params.json") == params
    assert (padded.path / "consolidated.safetensors.index.json").exists()
    assert moeconv.verify(padded.path, source.path).ok


def test_mixtral_in_mistrals_format_has_one_size_and_its_own_router(source):
    params = as_mistral(source, expert_hidden_dim=None) | {"hidden_dim": 96}
    (source / "params.json").write_text(json.dumps(params))
    sharded = round_trip(source)
    assert served(sharded, "params.json") == params | {"hidden_dim": 128}
    assert sharded.manifest.layers["layers.1.experts"].routing.method == "topk_softmax"


def test_a_refusal_spells_a_key_as_params_json_does(source):
    as_mistral(source, expert_hidden_dim=32)
    assert "params.json contradicts the tensors: moe.expert_hidden_dim is 32" in source.refusal()


def test_a_release_in_both_formats_is_read_in_transformers(source):
    (source / "params.json").write_text('{"dim": 1}')
    (source / "consolidated.safetensors").write_bytes(b"")
    assert "origin/files/config.json" in source.shard().manifest.files


@pytest.mark.parametrize("module", ["moe", "ffn.experts", "mlp.routed_experts"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_an_unknown_models_stacks_are_read_as_its_sizes_demand(
    tmp_path, module, transposed, format
):
    source = Source.make(tmp_path / "source", format)
    wanted = ordinary(source, tp=4, backend="portable")
    stack(source, module, transposed)
    source.configure(**NEW)
    assert ranks(round_trip(source, tp=4)) == wanted


def test_square_stacks_of_an_unknown_model_are_not_guessed_at(tmp_path):
    source = Source.make(tmp_path / "source", "fp8_tensor", intermediate=64)
    stack(source, "moe")
    source.configure(**NEW)
    assert "do not tell whether the stacks" in source.refusal()


def test_nor_are_stacks_whose_intermediate_size_is_the_models_width(tmp_path):
    source = Source.make(tmp_path / "source", "fp8_tensor")
    stack(source, "moe")
    source.configure(hidden_size=96, moe_intermediate_size=None, moe_ffn_dim=96, **NEW)
    assert "do not tell whether the stacks" in source.refusal()


@pytest.mark.parametrize("module", ["mlp.routed_experts", "mlp.expert", "moe", "moe.mlps"])
def test_an_unknown_models_experts_may_have_another_name(source, module):
    wanted = ordinary(source, tp=4, backend="portable")
    source.rename("mlp.experts", module)
    source.configure(**NEW)
    sharded = round_trip(source, tp=4)
    assert ranks(sharded) == wanted and sharded.serve_command
    assert any("bytes alone" in warning for warning in sharded.warnings)


def test_no_tensor_of_such_an_expert_is_left_behind(source):
    source.change({f"{EXPERTS}.0.norm.weight": zeros("BF16", 96)})
    source.rename("mlp.experts", "moe")
    assert "moe.0.norm.weight" in source.refusal()


def test_numbered_dense_mlps_are_not_taken_for_experts(source):
    source.change({f"model.layers.1.mlps.{n}.up_proj.weight": ones(8, 64) for n in (0, 1)})
    assert len(moeconv.inspect(source.path).layers) == 2


def test_an_unknown_models_own_key_for_the_size_is_found_and_rewritten(source):
    source.configure(moe_intermediate_size=None, intermediate_size=512, moe_ffn_dim=96, **NEW)
    source.configure(shared_expert_dim=96)
    config = served(round_trip(source, tp=2, backend="portable", align=64))
    assert config == source.json() | {"moe_ffn_dim": 128}


@pytest.mark.parametrize("keys", [{}, {"moe_ffn_dim": 96, "expert_width": 96}])
def test_a_size_with_no_one_key_is_not_rewritten(source, keys):
    source.configure(moe_intermediate_size=None, intermediate_size=512, **keys, **NEW)
    sharded = round_trip(source, tp=4, backend="portable")
    assert (
        served(sharded) == source.json() and "cannot tell which key" in sharded.manifest.unservable
    )
    with pytest.raises(moeconv.Refusal, match="cannot tell which key"):
        moeconv.pad(source.path, source.path.with_name("padded"), tp=4)


def test_an_omitted_size_is_the_config_classs_not_the_dense_layers(tmp_path):
    source = Source.make(tmp_path / "source", intermediate=768)
    source.configure(moe_intermediate_size=None, intermediate_size=6144)
    config = served(round_trip(source, tp=5))
    assert config == source.json() | {"moe_intermediate_size": 960}


def test_an_unlisted_key_may_give_the_experts_format(source):
    source.configure(quantization_config={"quant_method": "fp8", "expert_format": "nvfp4"})
    assert "expert_format" in source.shard(backend="trtllm").warnings[0]


@pytest.fixture
def uneven(source, tmp_path):
    """Layer 1 has 3 experts of 160, and layer 0 has 2 of 96. Each has a shared one of its size."""
    other = Source.make(tmp_path / "other", experts=3, intermediate=160).tensors()
    source.change({name: tensor for name, tensor in other.items() if "layers.1." in name})
    shared = "model.layers.{}.mlp.shared_experts.up_proj.weight"
    source.change({shared.format(0): ones(96, 64), shared.format(1): ones(160, 64)})
    return source


@pytest.mark.parametrize(
    "by_layer",
    [
        lambda a, b: {"moe_intermediate_size": [a, b], "num_experts": [2, 3]},
        lambda a, b: {
            "moe_intermediate_size": a,
            "per_layer_config": {"01": {"moe_intermediate_size": b, "num_experts": 3}},
        },
    ],
    ids=["lists", "per_layer_config"],
)
def test_each_layer_is_padded_from_its_own_size(uneven, tmp_path, by_layer):
    section = uneven.json()["quantization_config"] | {"ignore": ["*shared_experts*"]}
    uneven.configure(**by_layer(96, 160), quantization_config=section)
    sharded, wanted = round_trip(uneven), uneven.json() | by_layer(128, 256)
    assert served(sharded) == wanted
    common = read_tensors(sharded.path / "common")
    assert [len(t) for name, t in sorted(common.items()) if "shared" in name] == [128, 256]
    padded = moeconv.pad(uneven.path, tmp_path / "padded", tp=2)
    assert served(padded) == wanted and moeconv.verify(padded.path, uneven.path).ok


def test_a_list_of_sizes_is_checked_layer_by_layer(uneven):
    uneven.configure(moe_intermediate_size=[160, 96], num_experts=[2, 3])
    assert "moe_intermediate_size is 160, but model.layers.0" in uneven.refusal()


def test_each_layer_has_its_own_activation_and_top_k(source):
    source.configure(swiglu_limit=[0, 7], num_experts_per_tok=[1, 2])
    layers = round_trip(source, backend="cutlass").manifest.layers.values()
    assert [(x.activation, x.routing.top_k) for x in layers] == [
        (Activation("swiglu"), 1),
        (Activation("swiglu_clamped", 1, 0, 7), 2),
    ]


def test_a_list_with_too_few_entries_is_left_to_the_engine(tmp_path):
    source = Source.make(tmp_path / "source", layers=3)
    source.configure(swiglu_limit=[0, 7])
    assert "swiglu_limit = [0, 7]" in source.refusal(backend="cutlass")
    assert {x.activation.name for x in source.shard().manifest.layers.values()} == {"unknown"}
