"""Failures reported against engines and quantizers, each held to its right outcome."""

import tracemalloc

import pytest
import torch

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.conversions import (
    TOLERANCE,
    differences_from_upstream,
    error_of,
    plant,
    same_bytes,
    stored,
    write_variant,
)
from tests.producers import exported
from tests.upstream import read_layer, read_tensors
from tests.upstream.plain import plain_answer, weights

PREFIX = "model.layers.0.mlp.experts"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def synthetic(tmp_path):
    def write(format="nvfp4", intermediate=256, hidden=512, model_type="qwen3_moe"):
        return Synthetic(format, 4, hidden, intermediate, 1, model_type).write(tmp_path / "source")

    return write


@pytest.fixture
def edited(tmp_path):
    """Makes a copy of a checkpoint in which each named tensor is f(tensor), or absent for None."""

    def write(source, changes, prefix=PREFIX):
        tensors = read_tensors(source)
        for name, change in changes.items():
            old = tensors.pop(f"{prefix}.{name}")
            if change:
                tensors[f"{prefix}.{name}"] = change(old.clone())
        return write_variant(source, tmp_path / "edited", tensors)

    return write


def round_trip(source, out, **options):
    """Shard, and insist on FlashInfer's bytes, the source's output and the source back."""
    sharded = moeconv.shard(source, out, **options)
    spec = sharded.manifest.layers[PREFIX]
    layer = read_layer(source, PREFIX, spec.format)
    assert differences_from_upstream(sharded, PREFIX, layer) == []
    assert error_of(sharded, PREFIX, plain_answer(layer)) < TOLERANCE
    assert changed_tensors(source, out) == []
    return sharded, spec


def changed_tensors(source, out):
    merged = moeconv.merge(out, out.with_name(f"{out.name}-merged")).path
    before, after = read_tensors(source), read_tensors(merged)
    assert before.keys() == after.keys()
    changed = (name for name in before if not same_bytes(before[name], after[name]))
    return sorted(name.removeprefix(f"{PREFIX}.") for name in changed)


def test_704_at_tp4_is_padded_to_fill_the_scale_tile(synthetic, out):
    _, spec = round_trip(synthetic(intermediate=704), out, tp=4)
    assert spec.rank_intermediate == 192
    assert stored(out, 3, PREFIX)["gemm1_weights_scale"].shape == (4, 384, 32)


@pytest.mark.parametrize(
    ("format", "intermediate", "tp", "width"),
    [("nvfp4", 704, 2, 384), ("nvfp4", 1280, 8, 192), ("fp8_tensor", 704, 8, 96)],
)
def test_cutlass_pads_gate_and_up_each_alone(synthetic, out, format, intermediate, tp, width):
    source = synthetic(format, intermediate)
    round_trip(source, out, backend="cutlass", tp=tp)
    layer, (rank, real) = read_layer(source, PREFIX, format), divmod(intermediate, width)
    halves = stored(out, rank, PREFIX)["gemm1_weights"].view(torch.uint8).split(width, dim=1)
    for half, projection in zip(halves, (layer.up, layer.gate), strict=True):
        assert torch.equal(half[:, :real], projection.codes[:, -real:])
        assert not half[:, real:].any()


def test_padding_ungated_experts_changes_no_output(synthetic, out):
    round_trip(synthetic("fp8_tensor", 1856, model_type="nemotron_h"), out, tp=2)
    assert stored(out, 1, PREFIX)["gemm1_weights"].shape == (4, 1024, 512)


def test_the_hidden_size_is_padded_in_both_gemms_and_can_be_padded_further(synthetic, out):
    source = synthetic(hidden=2688, model_type="nemotron_h")
    _, spec = round_trip(source, out)
    assert (spec.hidden, spec.padded_hidden) == (2688, 2816)
    wider = moeconv.shard(source, out.with_name("wider"), align_hidden=1024)
    for folder, hidden in ((out, 2816), (wider.path, 3072)):
        tensors = stored(folder, 0, PREFIX)
        assert 2 * tensors["gemm1_weights"].shape[2] == tensors["gemm2_weights"].shape[1] == hidden
    assert error_of(wider, PREFIX, plain_answer(read_layer(source, PREFIX, "nvfp4"))) < TOLERANCE


def test_no_cut_splits_a_group_of_sixteen(synthetic, out):
    sharded, _ = round_trip(synthetic(intermediate=1856, model_type="nemotron_h"), out, tp=8)
    ranks = sharded.to_json()["ranks"].values()
    assert [rank["layers"][PREFIX]["columns"] for rank in ranks] == [
        [start, min(start + 256, 1856)] for start in range(0, 1856, 256)
    ]


def test_ranks_left_empty_by_whole_blocks_warn_of_a_cheaper_ep(synthetic, out):
    sharded, spec = round_trip(synthetic("fp8_block", 1536), out, tp=8, engine="sglang")
    assert spec.rank_intermediate == 256
    assert any("2 of 8 ranks are empty" in w and "--ep 2" in w for w in sharded.warnings)


def test_trtllm_keeps_unequal_gate_and_up_scales_exactly(synthetic, edited, out):
    tripled = {f"{e}.up_proj.weight_scale_2": lambda scale: 3 * scale for e in range(4)}
    sharded, _ = round_trip(edited(synthetic(), tripled), out)
    tensors = stored(out, 0, PREFIX)
    up = tensors["output1_scale_scalar"] / tensors["a2_gscale"]
    torch.testing.assert_close(up / tensors["output1_scale_gate_scalar"], torch.full((4,), 3.0))
    assert not sharded.manifest.changes


def test_cutlass_merges_one_experts_scales_only_if_allowed(synthetic, edited, out):
    source = edited(synthetic(), {"2.up_proj.weight_scale_2": lambda scale: 1.51 * scale})
    with pytest.raises(moeconv.Refusal, match=r"expert 2: .*--allow-lossy.*--backend trtllm"):
        moeconv.shard(source, out, backend="cutlass")
    sharded = moeconv.shard(source, out, backend="cutlass", allow_lossy=True)
    changed = changed_tensors(source, out)
    assert changed == ["2.gate_proj.weight_scale", "2.gate_proj.weight_scale_2"]
    before, after = (
        weights("nvfp4", read_layer(folder, PREFIX, "nvfp4").gate, 2).double()
        for folder in (source, out.with_name("out-merged"))
    )
    (step,) = sharded.manifest.lossy
    moved = float((after - before).norm() / before.norm())
    assert step.relative_error == pytest.approx(moved, rel=1e-4)
    assert 0 < step.relative_error < 2**-4


def test_cutlass_gets_up_first_from_compressed_tensors_and_a_swap_fails_verify(out):
    case = exported("qwen3_moe-nvfp4_ct")
    sharded = moeconv.shard(case.path, out, backend="cutlass")
    layer, tensors = read_layer(case.path, case.prefix, "nvfp4"), stored(out, 0, case.prefix)
    assert torch.equal(tensors["gemm1_weights"][:, :384], layer.up.codes)
    assert error_of(sharded, case.prefix, case.answer) < TOLERANCE
    names = ("gemm1_weights", "gemm1_weights_scale")
    plant(out, 0, case.prefix, {name: tensors[name].roll(384, dims=1) for name in names})
    with pytest.raises(moeconv.CheckFailed) as failed:
        moeconv.verify(out, case.path)
    assert {failure.method for failure in failed.value.report.failures} == {"bytes", "reference"}


@pytest.mark.parametrize(
    "damage",
    [
        None,
        torch.zeros_like,
        lambda t: t.fill_(1e-42),
        lambda t: t * torch.inf,
        lambda t: 0 * t / 0,
    ],
    ids=["missing", "zero", "denormal", "infinite", "nan"],
)
def test_an_uncalibrated_expert_gets_the_largest_input_scale_of_the_others(edited, out, damage):
    case = exported("qwen3_moe-nvfp4_legacy")
    scales, experts = read_layer(case.path, case.prefix, "nvfp4").down.input_scale.topk(2)
    assert scales[0] > scales[1]
    name = f"{experts[0]}.down_proj.input_scale"
    sharded = moeconv.shard(edited(case.path, {name: damage}, case.prefix), out, ep=4)
    assert all(stored(out, rank, case.prefix)["a2_gscale"] == 1 / scales[1] for rank in range(4))
    assert any(f"{case.prefix}.{name}" in warning for warning in sharded.warnings)
    assert error_of(sharded, case.prefix, case.answer) < TOLERANCE


def test_weights_labelled_nvfp4_with_no_input_scales_are_weight_only(synthetic, edited, out):
    roles = ("gate", "up", "down")
    source = edited(
        synthetic(), {f"{e}.{r}_proj.input_scale": None for e in range(4) for r in roles}
    )
    for backend in ("trtllm", "cutlass"):
        with pytest.raises(moeconv.Refusal, match=r"W4A16.*--backend cutile"):
            moeconv.shard(source, out, backend=backend)
    round_trip(source, out, backend="cutile")


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_a_nan_block_scale_is_refused_with_its_position(synthetic, edited, out, nan):
    def spoil(scales):
        scales.view(torch.uint8)[200, 7] = nan
        return scales

    source = edited(synthetic(), {"3.up_proj.weight_scale": spoil})
    with pytest.raises(
        moeconv.Refusal, match=r"experts\.3\.up_proj\.weight_scale .*NaN at \[200, 7\]"
    ):
        moeconv.shard(source, out, tp=2, verify=False)
    assert not (out / "moeconv.json").exists()


def test_a_dead_experts_scales_are_floored_only_for_the_kernel_that_overflows(
    synthetic, edited, out
):
    names = [f"1.{role}_proj.weight_scale_inv" for role in ("down", "gate", "up")]
    source = edited(synthetic("fp8_block"), dict.fromkeys(names, lambda t: t.fill_(1e-23)))
    sharded = moeconv.shard(source, out, backend="cutlass")
    for gemm in ("gemm1", "gemm2"):
        assert (stored(out, 0, PREFIX)[f"{gemm}_weights_scale"][1] == 1e-10).all()
    assert changed_tensors(source, out) == names
    assert [change.step for change in sharded.manifest.changes] == ["floor_block_scales"]
    assert any(f"{PREFIX}, expert 1" in warning for warning in sharded.warnings)
    assert (
        error_of(sharded, PREFIX, plain_answer(read_layer(source, PREFIX, "fp8_block"))) < TOLERANCE
    )
    round_trip(source, out.with_name("deepgemm"), backend="deepgemm", arch="sm90")


def test_a_bf16_shared_expert_is_never_stacked_with_the_routed_ones(out):
    case = exported("qwen3_5_moe-nvfp4")
    moeconv.shard(case.path, out)
    shared = {n: t for n, t in read_tensors(case.path).items() if ".shared_expert." in n}
    assert {tensor.dtype for tensor in shared.values()} == {torch.bfloat16}
    common = read_tensors(out / "common")
    assert all(same_bytes(common[name], tensor) for name, tensor in shared.items())
    assert len(stored(out, 0, case.prefix)["gemm1_weights"]) == 8


def test_stacked_and_per_expert_sources_give_identical_shards(synthetic, out, tmp_path):
    stacked = synthetic(model_type="llama4")
    layer, tensors = read_layer(stacked, PREFIX, "nvfp4"), {}
    for role in ("gate", "up", "down"):
        part = getattr(layer, role)
        stacks = {"weight": part.codes, "weight_scale": part.scales.view(torch.float8_e4m3fn)}
        stacks |= {"weight_scale_2": part.multiplier, "input_scale": part.input_scale}
        for suffix, stack in stacks.items():
            tensors |= {f"{PREFIX}.{e}.{role}_proj.{suffix}": t for e, t in enumerate(stack)}
    separate = write_variant(stacked, tmp_path / "separate", tensors)
    first, second = (
        {
            n: r
            for n, r in moeconv.shard(s, out / s.name, tp=2).manifest.files.items()
            if "rank" in n
        }
        for s in (stacked, separate)
    )
    assert len(first) == 2
    assert first == second


def test_a_transposed_source_becomes_one_contiguous_tensor_for_each_role(out):
    case = exported("llama4-fp8")
    moeconv.shard(case.path, out, tp=2)
    tensors = moeconv.load_rank(out, 1)[case.prefix].tensors
    matrices = {name: tensor.shape for name, tensor in tensors.items() if tensor.ndim > 1}
    assert matrices == {"gemm1_weights": (4, 384, 256), "gemm2_weights": (4, 256, 192)}
    assert all(tensor.is_contiguous() for tensor in tensors.values())


@pytest.mark.parametrize(("scale", "exact"), [(0.003, False), (2**-8, True)])
def test_ue8m0_requantizes_values_with_their_scale_unless_it_is_a_power_of_two(
    synthetic, edited, out, scale, exact
):
    names = [f"{e}.{r}_proj.weight_scale_inv" for e in range(4) for r in ("gate", "up", "down")]
    source = edited(synthetic("fp8_block"), dict.fromkeys(names, lambda t: t.fill_(scale)))
    sharded = moeconv.shard(source, out, backend="deepgemm", arch="sm100", ep=2, allow_lossy=True)
    assert len(changed_tensors(source, out)) == (0 if exact else 2 * len(names))
    exponents = stored(out, 0, PREFIX)["gemm1_weights_scale"].view(torch.uint8)
    assert (exponents == 127 - 8).all()
    # Rounding the scale alone, from 0.003 to 2^-8, would make every weight 30% larger.
    error = error_of(sharded, PREFIX, plain_answer(read_layer(source, PREFIX, "fp8_block")))
    assert error < (TOLERANCE if exact else 0.1)


def test_a_second_fp8_rounding_is_opt_in_and_measured_for_each_layer(out):
    source = exported("qwen3_moe-fp8_native").path
    with pytest.raises(moeconv.Refusal, match=r"--allow-lossy.*--backend deepgemm --arch sm90"):
        moeconv.shard(source, out, backend="deepgemm", arch="sm100")
    sharded = moeconv.shard(source, out, backend="deepgemm", arch="sm100", allow_lossy=True)
    assert [0.02 < step.relative_error < 0.03 for step in sharded.manifest.lossy] == [True, True]
    round_trip(source, out.with_name("sm90"), backend="deepgemm", arch="sm90")


def test_deepgemm_scales_load_with_their_strides_and_only_for_known_gpus(synthetic, out):
    source = synthetic("mxfp4", hidden=128)
    with pytest.raises(moeconv.Refusal, match="sm121"):
        moeconv.shard(source, out, backend="deepgemm", arch="sm121")
    round_trip(source, out, backend="deepgemm")
    scales = moeconv.load_rank(out, 0)[PREFIX].tensors["gemm2_weights_scale"]
    assert (scales.dtype, scales.shape, scales.stride()) == (
        torch.int32,
        (4, 128, 2),
        (256, 1, 128),
    )


def test_shards_are_neither_shuffled_twice_nor_loaded_for_another_kernel(synthetic, out):
    moeconv.shard(synthetic(), out)
    again = moeconv.shard(out, out.with_name("again"))
    assert again.manifest.files == moeconv.inspect(out).manifest.files
    for other in ({"backend": "cutlass"}, {"arch": "sm90"}):
        with pytest.raises(moeconv.Refusal, match="holds shards for trtllm on sm100"):
            moeconv.load_rank(out, 0, **other)


@pytest.mark.parametrize("damage", ["tensor removed", "truncated", "byte flipped"])
def test_an_incomplete_or_altered_output_neither_verifies_nor_loads(synthetic, out, damage):
    moeconv.shard(synthetic("mxfp4", model_type="gpt_oss"), out, tp=2)
    assert moeconv.verify(out).ok
    (file,) = out.glob("rank-1/*")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0xFF * (damage == "byte flipped")
    file.write_bytes(data[:-1] if damage == "truncated" else data)
    if damage == "tensor removed":
        plant(out, 1, PREFIX, {"gemm2_weights": None})
    with pytest.raises(moeconv.CheckFailed, match=r"rank[- ]1"):
        moeconv.verify(out)
    with pytest.raises(moeconv.CheckFailed):
        moeconv.load_rank(out, 1)[PREFIX]


def test_memory_does_not_grow_with_layers_or_experts(tmp_path):
    def peak(growth, name):
        checkpoint = Synthetic("mxfp4", growth, 2880, 2880, growth, "gpt_oss")
        source = checkpoint.write(tmp_path / name, sparse=True)
        tracemalloc.start()
        try:
            moeconv.shard(
                source,
                tmp_path / f"{name}-out",
                tp=8,
                ranks=[0],
                workers=1,
                verify=False,
                allow=["zero_run"],
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    expert = 3 * 2880 * 2880 * 17 // 32
    peak(1, "warm-up")
    small, large = peak(1, "small"), peak(8, "large")
    assert expert / 2 < small  # so the arrays are among what is traced
    assert large < small + expert
