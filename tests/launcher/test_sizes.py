"""The launcher finds a kernel for both GEMMs at every size that moeconv pads to."""

import dataclasses
import re

import pytest
import torch

import moeconv
from moeconv.parallel import ParallelConfig
from moeconv.testing.synthetic import Synthetic
from tests.launcher.launcher import UNTUNED, Refused
from tests.launcher.layers import MODELS, TRTLLM, Model, calls, last_rank, softmax, unwritten

SPLITS = [
    *(ParallelConfig(tp) for tp in range(1, 17)),
    *(ParallelConfig(ep, ep=ep) for ep in (3, 8, 16)),
    ParallelConfig(16, ep=4),
]
MOST_TOKENS = 16384
# How a kernel's name gives its activation. Block FP8's is a kernel of its own, between the GEMMs.
FUSED = {"swiglu": "_swiGlu_", "geglu": "_geGlu_", "relu2": "_relu2_"}

# What the launcher asks for and the older table has no kernel of, at any size. The tests below
# hold that these are refused, and that nothing else is.
GEGLU = ("geglu", "geglu_tanh")
LACKS_ACTIVATIONS = {"nvfp4": ("situ",), "mxfp4": (*GEGLU, "situ"), "mxfp8": GEGLU}
LACKS_TILE = 192
NOT_IN_TABLE = "No kernel found for the given options"
NO_TILE_192 = f"{NOT_IN_TABLE}.*mTileSize: {LACKS_TILE},"


def for_each_way(in_table=True, only=None):
    return pytest.mark.parametrize(
        ("target", "activation", "call"),
        [
            pytest.param(target, name, call, id=f"{target.name}-{name}-{call.precision.name}")
            for target in TRTLLM
            for name in target.activations
            for call in calls(target, name)
            if in_table != (name in LACKS_ACTIVATIONS.get(target.format.name, ()))
            and only in (None, name)
        ],
    )


def tiles_of(launcher, call, layer):
    """Every token tile that the launcher has for this call, whether or not the table does."""
    tiles = []
    for tile in range(8, 513, 8):
        try:
            launcher.launch(call, layer, 1, [tile, UNTUNED])
        except Refused as refusal:
            if "launcher for tile_N" in str(refusal):
                continue
            assert re.search(NO_TILE_192, str(refusal))
        tiles.append(tile)
    assert tiles[:4] == [8, 16, 32, 64]
    return tiles


def launch_on_tile(launcher, call, layer, tokens, tactic):
    """Both kernels must be of that tile, and the first must have the layer's activation."""
    kernels = launcher.launch(call, layer, tokens, tactic)
    assert all(re.search(rf"_t\d+x{tactic[0]}x", kernel) for kernel in kernels), kernels
    if layer.spec.format != "fp8_block":
        assert FUSED[layer.spec.activation.name.split("_")[0]] in kernels[0]


def launch_untuned(launcher, call, layer, tokens, tiles, from_logits=False):
    try:
        launcher.launch(call, layer, tokens, from_logits=from_logits)
    except Refused as refusal:
        assert LACKS_TILE in tiles and re.search(NO_TILE_192, str(refusal)), refusal


@for_each_way()
def test_published_models_launch_at_every_split_on_every_tile(launcher, target, activation, call):
    tiles = tiles_of(launcher, call, last_rank(target, MODELS["Qwen3-30B"], activation))
    for name, model in MODELS.items():
        assert not target.limits.problem(model.experts, model.routing.top_k), name
        layers = (last_rank(target, model, activation, split) for split in SPLITS)
        for layer in {(layer.spec, len(layer.experts)): layer for layer in layers}.values():
            for tokens in (1, MOST_TOKENS):
                launch_untuned(launcher, call, layer, tokens, tiles, call.routes_itself(layer.spec))
                for tile in set(tiles) - {LACKS_TILE}:
                    launch_on_tile(launcher, call, layer, tokens, [tile, UNTUNED])


@for_each_way()
def test_every_tactic_that_the_autotuner_is_offered_launches(launcher, target, activation, call):
    """On one padded rank, at each of its batch sizes and just below."""
    layer = last_rank(target, MODELS["Gemma-4-26B"], activation, ParallelConfig(4))
    tiles, tried = tiles_of(launcher, call, layer), set()
    for tokens in sorted({2**n - less for n in range(1, 15) for less in (0, 1)}):
        launch_untuned(launcher, call, layer, tokens, tiles)
        # The launcher offers nothing where it would include tile 192, so every tile is tried.
        offered, defaults = launcher.offered(), {(t, UNTUNED) for t in tiles if t != LACKS_TILE}
        for tactic in defaults | (offered - tried):
            launch_on_tile(launcher, call, layer, tokens, list(tactic))
        tried |= offered
    assert {tile for tile, _ in tried} <= set(tiles)
    # FlashInfer runs this one untuned: it refuses to list tactics for it.
    assert bool(tried) == ((target.format.name, activation) != ("fp8_tensor", "relu2"))


@for_each_way(in_table=False)
def test_the_older_table_has_no_kernel_for_these_activations(launcher, target, activation, call):
    """So their sizes are not shown. The call does pass the launcher's checks, which come first."""
    layer = last_rank(target, MODELS["Kimi-K3"], activation, ParallelConfig(8))
    for tile in tiles_of(launcher, call, last_rank(target, MODELS["Kimi-K3"])):
        with pytest.raises(Refused, match=f"{NOT_IN_TABLE}.*mActType: [12],"):
            launcher.launch(call, layer, 64, [tile, UNTUNED])


@for_each_way(only="swiglu")
def test_the_older_table_has_no_tile_192_which_two_calls_ask_for(
    launcher, target, activation, call
):
    asks = (target.format.name, call.precision.name) in (("nvfp4", "NVFP4"), ("mxfp4", "MXFP8"))
    with pytest.raises(Refused, match=NO_TILE_192 if asks else "launcher for tile_N"):
        launcher.launch(call, last_rank(target, MODELS["Qwen3-30B"]), 64, [LACKS_TILE, UNTUNED])


def unpadded(target, activation, intermediate):
    """moeconv's layouts refuse such a size, so the shapes are scaled from two that they take."""
    narrow, wide = (
        last_rank(target, Model(8, 2816, size, softmax(2)), activation) for size in (256, 512)
    )
    tensors = {}
    for name, (dtype, shape) in narrow.rank_tensors.inventory(8).items():
        axes = zip(shape, wide.tensors[name].shape, strict=True)
        scaled = tuple(a if a == b else -(-a * intermediate // 256) for a, b in axes)
        tensors[name] = unwritten(dtype, scaled)
    spec = dataclasses.replace(narrow.spec, rank_intermediate=intermediate)
    rank_tensors = dataclasses.replace(narrow.rank_tensors, spec=spec)
    return dataclasses.replace(narrow, rank_tensors=rank_tensors, tensors=tensors)


@for_each_way()
def test_704_over_four_ranks_is_refused_unless_padded(launcher, target, activation, call):
    padded = last_rank(target, MODELS["Gemma-4-26B"], activation, ParallelConfig(4))
    sizes = padded.spec.rank_intermediate, 176
    fits, does_not = (unpadded(target, activation, size) for size in sizes)
    for tile in set(tiles_of(launcher, call, padded)) - {LACKS_TILE}:
        launcher.launch(call, fits, 8, [tile, UNTUNED])
        with pytest.raises(Refused, match="No valid config found|intermediate_size must be a mul"):
            launcher.launch(call, does_not, 8, [tile, UNTUNED])


@pytest.mark.parametrize("target", TRTLLM, ids=lambda target: target.name)
def test_shards_as_written_and_loaded_launch(launcher, target, tmp_path):
    source = Synthetic(target.format.name, 8, 384, 704, layers=1).write(tmp_path / "source")
    engine = (target.engines or ("vllm",))[0]
    options = {"tp": 4, "backend": "trtllm", "engine": engine, "verify": False}
    out = moeconv.shard(source, tmp_path / "out", **options).path
    (layer,) = moeconv.load_rank(out, 3).values()
    # The other tests' layers are what `shard` would write.
    made = last_rank(target, Model(8, 384, 704, layer.spec.routing), parallel=ParallelConfig(4))
    assert (made.target, made.spec) == (layer.target, layer.spec)
    hidden, ids = torch.ones(3, 384), torch.tensor([[0, 7]] * 3)
    for call in calls(target, "swiglu"):
        launcher.watch(call, layer, hidden, ids, torch.ones(3, 2))
        launcher.watch(call.from_logits, layer, hidden, torch.ones(3, 8))
