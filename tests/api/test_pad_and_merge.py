import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests, edit_tensors, flip_last_bit
from tests.producers import exported


def tensors_of(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


@pytest.mark.parametrize(
    "name",
    [
        "gemma4-nvfp4",
        "deepseek_v3-nvfp4",
        "gpt_oss-mxfp4",
        "gpt_oss-nvfp4",
        "llama4-fp8",
        "nemotron_h-nvfp4",
        "qwen3_moe-fp8_block",
        "qwen3_moe-fp8_channel",
        "qwen3_moe-fp8_channel_ct",
        "qwen3_moe-int4",
        "qwen3_moe-int4_g128",
        "qwen3_moe-mixed",
        "qwen3_moe-nvfp4_ct",
    ],
)
def test_a_padded_checkpoint_keeps_its_dialect_and_its_producers_answer(tmp_path, name):
    case = exported(name)
    backend = moeconv.plan(case.path, tp=5).manifest.backend  # named, as vLLM serves only some
    padded = moeconv.pad(case.path, tmp_path / "padded", tp=5, backend=backend)
    assert padded.padded_intermediate > padded.intermediate
    assert padded.padded_intermediate % (5 * 64) == 0
    before, after = tensors_of(case.path), tensors_of(padded.path)
    assert {n: (t.dtype, t.ndim) for n, t in before.items()} == {
        n: (t.dtype, t.ndim) for n, t in after.items()
    }
    out = moeconv.shard(padded.path, tmp_path / "out", tp=5, backend=backend, verify=False).path
    inputs = [case.answer[key] for key in ("hidden_states", "topk_ids", "topk_weights")]
    got = sum(moeconv.load_rank(out, rank)[case.prefix].run(*inputs) for rank in range(5))
    want = case.answer["output"]
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < 1e-5


@pytest.mark.parametrize("name", ["deepseek_v3-fp8_native", "qwen3_moe-fp8_native"])
def test_transformers_reads_a_padded_checkpoint_and_gives_the_same_logits(tmp_path, name):
    def logits(folder):
        plain = transformers.FineGrainedFP8Config(dequantize=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, quantization_config=plain
        )
        return model.config.moe_intermediate_size, model.float()(torch.arange(3, 35)[None]).logits

    source = exported(name).path
    (old, want), (new, got) = (
        logits(source),
        logits(moeconv.pad(source, tmp_path / "padded", tp=5).path),
    )
    assert new == {512: 640, 768: 1280}[old]
    torch.testing.assert_close(got, want)


def test_pad_writes_an_index_and_names_its_source(source, out):
    moeconv.pad(source, out, tp=8)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors_of(out).values())
    assert json.loads((out / "moeconv-pad.json").read_text())["intermediate"] == 704
    assert (out / "tokenizer.json").read_text() == "{}"


def test_pad_refuses_a_nan_and_leaves_nothing(source, out):
    name = "model.layers.2.mlp.experts.3.up_proj.weight_scale"
    edit_tensors(
        source / "model-00003-of-00003.safetensors",
        lambda t: t[name].view(torch.uint8)[5, 6].fill_(0x7F),
    )
    with pytest.raises(moeconv.Refusal, match=r"NaN at \[5, 6\]"):
        moeconv.pad(source, out, tp=8)
    assert not out.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 4},
        {"tp": 4, "backend": "portable"},
        {"tp": 4, "backend": "cutlass", "engine": "sglang"},
        {"tp": 4, "gpu": "H200", "engine": "sglang"},
        {"gpu": "B200", "launch": "vllm serve m -tp 4"},
    ],
    ids=str,
)
def test_pad_refuses_unequal_scales_of_which_the_engine_keeps_one(tmp_path, out, options):
    source = Synthetic(experts=2, layers=1, up_gain=1.5).write(tmp_path / "source")
    with pytest.raises(moeconv.Refusal, match="moeconv shard") as refused:
        moeconv.pad(source, out, **options)
    assert refused.value.code == "unequal_scales" and not out.exists()


@pytest.mark.parametrize(("format", "engine"), [("nvfp4", "sglang"), ("fp8_tensor", "vllm")])
def test_pad_keeps_unequal_scales_that_the_engine_applies(tmp_path, out, format, engine):
    source = Synthetic(format, experts=2, layers=1, up_gain=1.5).write(tmp_path / "source")
    padded = moeconv.pad(source, out, tp=4, engine=engine)
    assert padded.serve_command and "different global scales" in padded.warnings[-1]


def test_merge_gives_back_every_file(source, out, tmp_path):
    moeconv.shard(source, out, tp=6, ep=2, backend="trtllm", verify=False)
    merged = moeconv.merge(out, tmp_path / "merged")
    assert (digests(merged.path), merged.differing) == (digests(source), {})


def test_merge_names_the_tensors_of_a_repaired_expert(tmp_path):
    source = exported("qwen3_moe-nvfp4_dead_expert").path
    merged = moeconv.merge(moeconv.shard(source, tmp_path / "out", tp=2).path, tmp_path / "merged")
    before, after = (
        {n: t.reshape(-1).view(torch.uint8) for n, t in tensors_of(folder).items()}
        for folder in (source, merged.path)
    )
    assert (
        set(merged.differing)
        == {n for n in before if not torch.equal(before[n], after[n])}
        != set()
    )


def test_merge_needs_every_rank_undamaged(source, out, tmp_path):
    moeconv.shard(source, out, tp=2, ranks="0", verify=False)
    with pytest.raises(moeconv.Refusal, match="lacks rank 1"):
        moeconv.merge(out, tmp_path / "merged")
    moeconv.shard(source, out, tp=2, verify=False)
    flip_last_bit(out / "rank-1/layer-002.safetensors", back=5000)
    with pytest.raises(moeconv.CheckFailed, match="checksum"):
        moeconv.merge(out, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_neither_writes_over_anything(source, out, tmp_path):
    moeconv.shard(source, out, verify=False)
    before = digests(tmp_path)
    for attempt in (
        lambda: moeconv.merge(out, tmp_path),
        lambda: moeconv.merge(out, out),
        lambda: moeconv.pad(source, out, tp=2),
        lambda: moeconv.pad(source, source),
    ):
        with pytest.raises(moeconv.Refusal):
            attempt()
    assert digests(tmp_path) == before
