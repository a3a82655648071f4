"""For any geometry, dialect, target and split: a refusal with cause, or the source's layer."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import moeconv
from moeconv.errors import Refusal
from moeconv.experts import round_up
from moeconv.targets import TARGETS
from tests.checkpoint.dialects import BLOCKS, FAMILIES, PREFIX, PRODUCERS, Layer
from tests.outputs import edit_manifest

TOLERANCE = 1e-5
EXAMPLES = 10  # for each target

_ACTIVATIONS = {
    "gemma4": "geglu_tanh",
    "kimi_linear": "situ",
    "nemotron_h": "relu2",
    "not_yet_released": "geglu",
    **dict.fromkeys(("deepseek_v4", "minimax_m3_vl", "gpt_oss"), "swiglu_clamped"),
}


@st.composite
def conversions(draw, target):
    """Hypothesis picks a seed, not each value, as its first picks would all be the smallest."""
    chance = draw(st.randoms(use_true_random=True))
    format = target.format.name
    producer = chance.choice([name for name, p in PRODUCERS.items() if p.format == format])
    model_type = "gpt_oss" if producer == "openai mxfp4" else chance.choice(list(FAMILIES))
    block = BLOCKS.get(format, (1, 16))[1]
    unit = (
        block
        if producer == "openai mxfp4" or "int4" in format
        else chance.choice([2, block, block])
    )
    hidden, intermediate = (unit * chance.randint(1, most // unit) for most in (300, 640))
    experts, plain = chance.randint(1, 5), chance.random() < 0.7
    if chance.random() < 0.8:
        experts = round_up(experts, target.limits.experts_multiple)
    layer = Layer(
        producer, model_type, experts, hidden, intermediate, plain, chance.getrandbits(31)
    )
    tp, dp = chance.choice([1, 2, 3, 4, 5, 6, 8]), chance.choice([1, 1, 1, 2])
    divisors = [n for n in range(1, experts + 1) if tp * dp % n == 0]
    ep = chance.choice(divisors) if chance.random() < 0.9 else chance.randint(1, 8)
    return layer, {"tp": tp, "dp": dp, "ep": ep}


def causes_for_refusal(layer, target, parallel):
    """Words of which a refusal must have one. With none, the conversion must succeed."""
    family, producer = layer.family, layer.producer
    activation = _ACTIVATIONS.get(layer.model_type, "swiglu")
    split_block = family.interleaved or layer.intermediate % 128
    causes = {
        "does not divide": parallel["tp"] * parallel["dp"] % parallel["ep"],
        "exceeds": parallel["ep"] > layer.experts,
        activation: activation not in target.activations,
        "number of experts that": layer.experts % target.limits.experts_multiple,
        "top-k below": target.limits.top_k_below_experts,  # where a default top-k takes them all
        "biases": family.biased and not target.bias,
        "input scales": target.needs_input_scales and not producer.input_scale,
        "BF16 scales": target.kernel_ready and producer.scale_dtype == torch.float16,
        "transposed stack": "int4" in producer.format and family.transposed,
        "--allow-lossy": not layer.plain,
        "both gate and up": producer.format == "fp8_block" and family.stacked and split_block,
    }
    return [words for words, holds in causes.items() if holds]


def shard(layer, folder, target, parallel):
    source = layer.write(folder / "source")
    flags = {
        "backend": target.backend,
        "arch": target.archs[0],
        "engine": (target.engines or ("vllm",))[0],
    }
    if layer.model_type == "not_yet_released" and not target.kernel_ready:
        flags["activation"] = "geglu"  # or else it is left to the engine
    return moeconv.shard(source, folder / "out", verify=False, workers=1, **flags, **parallel)


def check_ranks(layer, out):
    """Each rank computes the columns that the manifest gives it, and they add up to the layer."""
    tokens = layer.tokens()
    whole = layer.output(tokens)
    allowed = TOLERANCE * whole.norm(dim=1)
    landings, total = torch.zeros(layer.experts, layer.intermediate), torch.zeros_like(whole)
    for rank, place in json.loads((out / "moeconv.json").read_text())["ranks"].items():
        experts, columns = (place["layers"][PREFIX][key] for key in ("experts", "columns"))
        landings[slice(*experts), slice(*columns)] += 1
        share = moeconv.load_rank(out, int(rank))[PREFIX].run(*tokens)
        own = layer.output(tokens, experts, columns, down_bias=place["tp_rank"] == 0)
        assert ((share - own).norm(dim=1) <= allowed).all(), f"rank {rank} is wrong"
        total += share
    assert (landings == 1).all()
    assert ((total - whole).norm(dim=1) <= allowed).all()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_a_conversion_is_refused_for_a_cause_or_is_the_source_again(target):
    converted = []

    @settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(conversions(target))
    def check(conversion):
        layer, parallel = conversion
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            try:
                out = shard(layer, folder, target, parallel).path
            except Refusal as error:
                causes = causes_for_refusal(layer, target, parallel)
                assert any(words in str(error) for words in causes), (causes, error)
                assert not (folder / "out").exists()
                return
            check_ranks(layer, out)
            merged = moeconv.merge(out, folder / "merged", workers=1).path
            assert contents(merged) == contents(folder / "source")
            converted.append(layer)

    check()
    assert converted, "every example was refused, so nothing was shown"


def test_ranks_that_trade_their_columns_are_caught(tmp_path):
    """Their sum is still right."""
    layer = Layer("modelopt nvfp4", "qwen3_moe", 2, 64, 128)
    out = shard(layer, tmp_path, TARGETS[0], {"tp": 2}).path
    check_ranks(layer, out)
    for old, new in (("rank-0", "spare"), ("rank-1", "rank-0"), ("spare", "rank-1")):
        (out / old).rename(out / new)
    files = json.loads((out / "moeconv.json").read_text())["files"]
    a, b = (name for name in files if name.startswith("rank-"))
    edit_manifest(out, lambda manifest: manifest["files"].update({a: files[b], b: files[a]}))
    with pytest.raises(AssertionError, match="rank 0 is wrong"):
        check_ranks(layer, out)
