"""Padding grows what the language model's intermediate size sizes, and nothing else."""

import math

import pytest
import safetensors

import moeconv
from moeconv.errors import Refusal
from tests.checkpoint.folders import Source, zeros

HIDDEN, OLD, NEW = 64, 96, 128  # at TP 2
THINKER = "thinker.model.layers.1.mlp"
# Only in a draft may a tensor be without the rest of its linear.
DRAFT, ALONE = "mtp.layers.0.mlp.shared_experts", {"allow": ["module_mismatch"]}


@pytest.fixture
def source(tmp_path):
    return Source.make(tmp_path / "source")


def filled(dtype, *shape):
    return dtype, list(shape), b"\x3c" * len(zeros(dtype, *shape)[2])


def mlp(prefix, size=OLD):
    shapes = {"gate": (size, HIDDEN), "up": (size, HIDDEN), "down": (HIDDEN, size)}
    return {f"{prefix}.{role}_proj.weight": filled("BF16", *s) for role, s in shapes.items()}


def tensors_in(folder):
    return {
        name: (tensor["dtype"], tensor["shape"], bytes(tensor["data"]))
        for file in folder.glob("*.safetensors")
        for name, tensor in safetensors.deserialize(file.read_bytes())
    }


@pytest.fixture(params=["shard", "pad"])
def written(request):
    """The config that a command writes for a source, and the tensors that it does not convert."""

    def write(source, **options):
        if request.param == "pad":
            out = moeconv.pad(source.path, source.path.with_name("padded"), tp=2, **options)
        else:
            out = source.shard(**options)
        weights = out.path / "common" if request.param == "shard" else out.path
        return Source(out.path).json(), tensors_in(weights)

    return write


@pytest.fixture
def omni(source):
    """As Qwen3-Omni nests its language model."""
    text = source.json()
    source.rename("model.layers.", "thinker.model.layers.")
    source.configure(
        **dict.fromkeys(set(text) - {"quantization_config"}) | {"model_type": "qwen3_omni_moe"},
        thinker_config={"text_config": text},
        talker_config={"text_config": {"moe_intermediate_size": OLD // 2}},
    )
    return source


@pytest.mark.parametrize("size", [OLD // 2, OLD, 40], ids=["as if packed", "the same", "another"])
def test_another_towers_experts_keep_their_bytes(omni, written, size):
    others = mlp("talker.model.layers.1.mlp.experts.0", size)
    others |= mlp("talker.model.layers.1.mlp.shared_expert", size)
    others |= mlp("talker.mtp.layers.0.mlp.experts.0", size)
    omni.change(others | mlp(f"{THINKER}.shared_experts"))
    config, tensors = written(omni)
    assert {name: tensors[name] for name in others} == others
    assert tensors[f"{THINKER}.shared_experts.down_proj.weight"][1] == [HIDDEN, NEW]
    assert config["thinker_config"]["text_config"]["moe_intermediate_size"] == NEW
    assert config["talker_config"] == omni.json()["talker_config"]


@pytest.mark.parametrize(
    "tower", ["model.visual", "audio_tower", "code2wav.pre_transformer", "model.encoder"]
)
def test_only_the_language_models_dense_layers_grow(source, written, tower):
    source.configure(moe_intermediate_size=None, intermediate_size=OLD)
    others = mlp(f"{tower}.layers.0.mlp")
    source.change(others | mlp("model.layers.0.feed_forward"))
    _, tensors = written(source)
    assert {name: tensors[name] for name in others} == others
    assert tensors["model.layers.0.feed_forward.up_proj.weight"][1] == [NEW, HIDDEN]


@pytest.mark.parametrize("draft", ["mtp.layers.0", "thinker.mtp.0", "thinker.model.mtp_layers.0"])
def test_a_draft_grows_with_its_model(omni, written, draft):
    omni.change(mlp(f"{draft}.mlp.experts.0"))
    assert written(omni)[1][f"{draft}.mlp.experts.0.gate_proj.weight"][1] == [NEW, HIDDEN]


def test_another_towers_quantized_experts_are_never_padded(omni):
    experts = {n: t for n, t in omni.tensors().items() if n.startswith(f"{THINKER}.experts")}
    talkers = {name.replace("thinker", "talker"): tensor for name, tensor in experts.items()}
    omni.change(talkers)
    padded = tensors_in(moeconv.pad(omni.path, omni.path.with_name("padded"), tp=2).path)
    assert {name: padded[name] for name in talkers} == talkers
    omni.configure(talker_config=None)  # then nothing says which size is the talker's
    with pytest.raises(Refusal, match=r"talker\.model\.layers\.1.* no part of the language model"):
        moeconv.pad(omni.path, omni.path.with_name("again"), tp=2, allow=["incomplete_checkpoint"])


@pytest.mark.parametrize(
    ("suffix", "dtype", "shape", "grown"),
    [
        ("down_proj.weight", "F8_E4M3", (HIDDEN, OLD), (HIDDEN, NEW)),
        ("down_proj.weight", "U8", (HIDDEN, OLD // 2), (HIDDEN, NEW // 2)),
        ("down_proj.weight_scale", "F8_E4M3", (HIDDEN, OLD // 16), (HIDDEN, NEW // 16)),
        ("down_proj.weight_scale", "U8", (HIDDEN, OLD // 32), (HIDDEN, NEW // 32)),
        ("down_proj.weight_scale", "F32", (HIDDEN, 1), (HIDDEN, 1)),
        ("down_proj.weight_scale", "F32", (HIDDEN,), (HIDDEN,)),
        ("down_proj.bias", "BF16", (HIDDEN,), (HIDDEN,)),
        ("up_proj.weight_scale", "F32", (OLD, 1), (NEW, 1)),
        ("up_proj.weight_scale", "F32", (OLD,), (NEW,)),
        ("up_proj.weight_scale", "F32", (1,), (1,)),
        ("up_proj.bias", "BF16", (OLD,), (NEW,)),
    ],
)
def test_a_tensor_grows_as_its_dtype_and_kind_say(source, written, suffix, dtype, shape, grown):
    name = f"{DRAFT}.{suffix}"
    source.change({name: filled(dtype, *shape)})
    _, found, data = written(source, **ALONE)[1][name]
    assert found == list(grown)
    row = len(data) // math.prod(grown) * shape[-1]
    assert data[:row] == b"\x3c" * row


@pytest.mark.parametrize(
    ("suffix", "dtype", "shape"),
    [
        ("down_proj.weight", "BF16", (HIDDEN, OLD // 2)),
        ("up_proj.weight", "U8", (OLD // 2, HIDDEN)),
        ("up_proj.weight", "BF16", (OLD // 16, HIDDEN)),
        ("down_proj.weight_scale", "F8_E4M3", (HIDDEN, OLD // 32)),
    ],
)
def test_a_size_that_fits_only_another_dtype_is_not_guessed_at(source, suffix, dtype, shape):
    name = f"{DRAFT}.{suffix}"
    source.change({name: filled(dtype, *shape)})
    assert (
        f"{name} ({dtype} {list(shape)}) must grow"
        in source.shard(backend="trtllm", **ALONE).manifest.unservable
    )


@pytest.mark.parametrize(
    ("settings", "size"),
    [({"n_shared_experts": 1}, NEW), ({"dense_intermediate_size": 256}, NEW), ({}, OLD)],
    ids=["MiniMax-M3", "as transformers saves it", "a size of its own"],
)
def test_a_shared_size_that_is_stated_twice_changes_twice(source, written, settings, size):
    source.configure(
        moe_intermediate_size=None, intermediate_size=OLD, shared_intermediate_size=OLD, **settings
    )
    source.change(mlp("model.layers.1.mlp.shared_experts"))
    config, tensors = written(source)
    assert (config["intermediate_size"], config["shared_intermediate_size"]) == (NEW, size)
    assert tensors["model.layers.1.mlp.shared_experts.up_proj.weight"][1] == [size, HIDDEN]
