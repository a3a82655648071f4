"""Real exports, converted, give the answers of the tools that made them."""

import dataclasses

import pytest
import torch

import moeconv
from moeconv.convert.advice import target_flags
from moeconv.experts import Activation
from moeconv.targets import TARGETS
from tests.conversions import (
    EXACT,
    LOSSY,
    REFUSED,
    TOLERANCE,
    error_of,
    for_each,
    pairs,
    plant,
    stored,
    usual_arch,
)
from tests.producers import NAMES, exported
from tests.upstream import read_layer, read_tensors
from tests.upstream.plain import plain_answer, weights


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_every_target_has_an_export_that_it_takes_exactly():
    other_groups = {f"portable-int4_g{size}" for size in (16, 64, 256)}  # the same code
    assert {pair.target.name for pair in EXACT} == {t.name for t in TARGETS} - other_groups


@for_each(EXACT)
@pytest.mark.parametrize("split", ["whole", "tp", "ep"])
def test_ranks_sum_to_the_producers_answer_and_merge_to_its_files(pair, split, tmp_path):
    case = pair.case
    parallel = {"whole": {"tp": 1}, "tp": {"tp": pair.awkward_tp()}, "ep": {"ep": 3}}[split]
    sharded = pair.shard(tmp_path / "out", **parallel)
    assert error_of(sharded, case.prefix, case.answer) < TOLERANCE
    assert not sharded.manifest.changes
    assert not moeconv.merge(sharded.path, tmp_path / "merged").differing
    assert files_of(tmp_path / "merged") == files_of(case.path)


@for_each(EXACT)
def test_verify_accepts_what_the_producer_agrees_with(pair, tmp_path):
    case = pair.case
    sharded = pair.shard(tmp_path / "out", tp=4, ep=2)
    assert error_of(sharded, case.prefix, case.answer) < TOLERANCE
    assert moeconv.verify(sharded.path, case.path).methods == ["checksums", "bytes", "reference"]


@pytest.mark.parametrize(
    ("name", "parallel", "moe_tp", "moe_ep", "width"),
    [
        ("gemma4-nvfp4", {"tp": 1}, 1, 1, 704),
        ("gemma4-nvfp4", {"tp": 2}, 2, 1, 384),
        ("gemma4-nvfp4", {"tp": 4}, 4, 1, 192),
        ("gemma4-nvfp4", {"tp": 7}, 7, 1, 128),
        ("gemma4-nvfp4", {"tp": 8}, 8, 1, 128),
        ("gemma4-nvfp4", {"tp": 8, "ep": 2}, 4, 2, 192),
        ("deepseek_v3-nvfp4", {"tp": 4}, 4, 1, 128),
        ("deepseek_v3-nvfp4", {"dp": 4, "ep": 4}, 1, 4, 512),
        ("deepseek_v3-nvfp4", {"tp": 2, "dp": 3, "ep": 3}, 2, 3, 256),
    ],
    ids=str,
)
def test_nvfp4_on_trtllm_at_any_size(name, parallel, moe_tp, moe_ep, width, tmp_path):
    case = exported(name)
    sharded = moeconv.shard(case.path, tmp_path / "out", backend="trtllm", **parallel)
    assert (sharded.manifest.moe_tp, sharded.manifest.moe_ep) == (moe_tp, moe_ep)
    assert sharded.manifest.layers[case.prefix].rank_intermediate == width
    assert error_of(sharded, case.prefix, case.answer) < TOLERANCE


def test_one_misplaced_pair_of_scales_spoils_the_answer(tmp_path):
    case = exported("gemma4-nvfp4")
    sharded = moeconv.shard(case.path, tmp_path / "out", tp=4)
    scales = stored(sharded.path, 1, case.prefix)["gemm2_weights_scale"].clone()
    raw = scales.view(torch.uint8)
    raw[0, 0, :2] = raw[0, 0, :2].flip(0)
    plant(sharded.path, 1, case.prefix, {"gemm2_weights_scale": scales})
    assert error_of(sharded, case.prefix, case.answer) > 10 * TOLERANCE


@for_each(REFUSED)
def test_a_kernel_that_cannot_take_an_export_names_those_that_can(pair, tmp_path):
    with pytest.raises(moeconv.Refusal, match=pair.refusal) as refused:
        pair.shard(tmp_path / "out")
    for target in (other.target for other in EXACT if other.name == pair.name):
        assert target_flags(target.backend, usual_arch(target)) in str(refused.value)
    assert not (tmp_path / "out").exists()


@for_each(LOSSY)
def test_a_lossy_step_needs_its_flag(pair, tmp_path):
    with pytest.raises(moeconv.Refusal, match=r"--allow-lossy.*exact: --backend trtllm"):
        pair.shard(tmp_path / "out", tp=2)
    assert not (tmp_path / "out" / "moeconv.json").exists()


@for_each(LOSSY)
@pytest.mark.parametrize("split", ["whole", "tp", "ep"])
def test_a_lossy_step_records_its_true_error(pair, split, tmp_path):
    case = pair.case
    parallel = {"whole": {"tp": 1}, "tp": {"tp": pair.awkward_tp()}, "ep": {"ep": 3}}[split]
    sharded = pair.shard(tmp_path / "out", allow_lossy=True, **parallel)
    assert [step.layer for step in sharded.manifest.lossy] == list(sharded.manifest.layers)
    assert moeconv.merge(sharded.path, tmp_path / "merged").differing
    before = read_layer(case.path, case.prefix, case.format)
    after = read_layer(tmp_path / "merged", case.prefix, case.format)

    moved = size = 0
    for role in ("gate", "up", "down"):
        for expert in range(len(before.up.codes)):
            old, new = (weights(case.format, getattr(x, role), expert) for x in (before, after))
            if not torch.equal(old, new):
                moved += (new - old).double().square().sum().item()
                size += old.double().square().sum().item()
    recorded = sharded.manifest.lossy[-1].relative_error
    assert recorded == pytest.approx((moved / size) ** 0.5, rel=1e-4)
    assert recorded < 2**-4  # half a step of E4M3, at its widest
    assert error_of(sharded, case.prefix, plain_answer(after, case.answer)) < TOLERANCE
    assert TOLERANCE < error_of(sharded, case.prefix, case.answer) < 3 * recorded
    assert moeconv.verify(sharded.path, case.path).ok


@for_each(pairs(["qwen3_moe-fp8_dead_expert", "qwen3_moe-nvfp4_dead_expert"]))
def test_an_all_zero_expert_exported_as_nan_converts_with_a_warning(pair, tmp_path):
    case = pair.case
    exported_down = read_layer(case.path, case.prefix, case.format).down
    assert weights(case.format, exported_down, 0).isnan().all()
    sharded = pair.shard(tmp_path / "out", tp=2, verify=True)
    assert any(f"{case.prefix}, expert 0" in w and "zero" in w for w in sharded.warnings)
    assert error_of(sharded, case.prefix, case.answer) < TOLERANCE
    with pytest.raises(moeconv.Refusal, match="--strict"):
        pair.shard(tmp_path / "strict", strict=True)


@for_each(pairs(["llama4-mxfp4"]))
def test_an_export_blocked_along_the_wrong_axis_is_refused(pair, tmp_path):
    with pytest.raises(moeconv.Refusal, match=r"gate_up_proj .*along the output axis"):
        pair.shard(tmp_path / "out")


def test_an_export_with_zero_points_is_refused_by_name(tmp_path):
    with pytest.raises(moeconv.Refusal, match="weight_zero_point holds zero points"):
        moeconv.shard(exported("qwen3_moe-int4_asymmetric").path, tmp_path / "out")


def route(routing, logits, tensors):
    """[tokens, experts] weights, zero where not chosen, by the formulas of docs/format.md."""
    scores = {
        "softmax_topk": logits.softmax(dim=1),
        "topk_softmax": logits.exp(),
    }.get(routing.method, logits.sigmoid())
    merit = scores + tensors[routing.bias].float() if routing.bias else scores
    if routing.groups > 1:
        groups = merit.unflatten(1, (routing.groups, -1))
        places = groups.topk(2).values.sum(dim=2).argsort(descending=True).argsort()
        merit = groups.masked_fill(places[..., None] >= routing.top_groups, -torch.inf).flatten(1)
    chosen = scores * (merit.argsort(descending=True).argsort() < routing.top_k)
    if routing.renormalize or routing.method == "topk_softmax":
        chosen /= chosen.sum(dim=1, keepdim=True)
    if routing.expert_scale:
        chosen *= tensors[routing.expert_scale].float()
    return chosen * routing.scale


def producers_routes(answer):
    nothing = torch.zeros_like(answer["router_logits"])
    return nothing.scatter(1, answer["topk_ids"].long(), answer["topk_weights"])


@for_each({pair.name: pair for pair in reversed(EXACT)}.values())
def test_the_manifest_describes_the_producers_routing_and_activation(pair, tmp_path):
    case = pair.case
    spec = pair.shard(tmp_path / "out").manifest.layers[case.prefix]
    common = read_tensors(tmp_path / "out" / "common")
    routes = route(spec.routing, case.answer["router_logits"], common)
    torch.testing.assert_close(routes, producers_routes(case.answer), rtol=TOLERANCE, atol=0)

    family = pair.name.partition("-")[0]
    activation = {
        "gemma4": Activation("geglu_tanh"),
        "gpt_oss": Activation("swiglu_clamped", 1.702, 1, 7),
        "nemotron_h": Activation("relu2"),
    }
    assert spec.activation == activation.get(family, Activation("swiglu"))
    assert spec.routing.weight_on_input == (family == "llama4")
    assert spec.format == case.format


@pytest.mark.parametrize(
    "fault", [{"bias": None}, {"groups": 1}, {"renormalize": False}, {"scale": 1.0}], ids=str
)
def test_a_wrong_routing_constant_would_show(fault, tmp_path):
    case = exported("deepseek_v3-nvfp4")
    routing = moeconv.shard(case.path, tmp_path / "out").manifest.layers[case.prefix].routing
    wrong = dataclasses.replace(routing, **fault)
    routes = route(wrong, case.answer["router_logits"], read_tensors(case.path))
    assert not torch.allclose(routes, producers_routes(case.answer), rtol=0.01)


@pytest.mark.parametrize("activation", ["swiglu", "geglu"])
def test_a_wrong_activation_would_show(activation, tmp_path):
    case = exported("gemma4-nvfp4")
    sharded = moeconv.shard(case.path, tmp_path / "out", backend="trtllm", activation=activation)
    assert error_of(sharded, case.prefix, case.answer) > TOLERANCE


@pytest.mark.parametrize("name", NAMES)
def test_the_plain_answer_that_other_tests_use_is_the_producers(name):
    case = exported(name)
    output = plain_answer(read_layer(case.path, case.prefix, case.format), case.answer)["output"]
    wanted = case.answer["output"]
    assert ((output - wanted).norm(dim=1) < TOLERANCE * wanted.norm(dim=1)).all()
