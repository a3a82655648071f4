import json
import os
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
import xxhash
from safetensors.torch import load_file

import moeconv
from moeconv.convert import write_layer
from moeconv.io.header import read_header
from moeconv.parallel import ParallelConfig
from moeconv.shards.source_digests import samples_of
from moeconv.stores.store import Folder
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests, edit_json, edit_tensors

PREFIX = "model.layers.1.mlp.experts"


def test_the_output_has_the_documented_layout(source, out):
    before = digests(source)
    moeconv.shard(source, out, tp=4)
    manifest = json.loads((out / "moeconv.json").read_text())
    assert digests(source) == before
    assert {name: r["xxh3_128"] for name, r in manifest["files"].items()} | {
        "moeconv.json": xxhash.xxh3_128_hexdigest((out / "moeconv.json").read_bytes())
    } == digests(out)
    assert sorted(os.listdir(out)) == [
        "common",
        "config.json",
        "moeconv.json",
        "origin",
        "rank-0",
        "rank-1",
        "rank-2",
        "rank-3",
        "tokenizer.json",
    ]
    columns = [rank["layers"][PREFIX]["columns"] for rank in manifest["ranks"].values()]
    assert columns == [[0, 192], [192, 384], [384, 576], [576, 704]]
    assert str(out.parent) not in (out / "moeconv.json").read_text()
    assert json.loads((out / "config.json").read_text())["moe_intermediate_size"] == 768
    assert [(v["method"], v["scope"]) for v in manifest["verification"]] == [
        ("bytes", "sample"),
        ("reference", "sample"),
    ]
    assert load_file(out / "rank-3/layer-001.safetensors")[f"{PREFIX}.gemm1_weights"].shape == (
        10,
        384,
        128,
    )


def test_experts_are_dealt_in_order_and_every_rank_has_the_largest_input_scale(source, out):
    moeconv.shard(source, out, ep=4, backend="trtllm")
    layers = [moeconv.load_rank(out, rank)[PREFIX] for rank in range(4)]
    assert [layer.experts for layer in layers] == [range(3), range(3, 6), range(6, 8), range(8, 10)]
    tensors = load_file(source / "model-00002-of-00003.safetensors")
    largest = max(
        tensor for name, tensor in tensors.items() if name.endswith("up_proj.input_scale")
    )
    assert [layer.tensors["a1_gscale"] for layer in layers] == [1 / largest] * 4


@pytest.mark.parametrize(
    ("flags", "moe_tp", "ranks"),
    [
        ((4, None, None), 4, 4),
        ((8, None, 8), 1, 8),
        ((None, 4, 4), 1, 4),
        ((None, None, 4), 1, 4),
        ((8, None, 2), 4, 8),
        ((2, 2, None), 4, 4),
        ((None, None, None), 1, 1),
    ],
)
def test_degrees_mean_what_they_mean_to_an_engine(flags, moe_tp, ranks):
    parallel = ParallelConfig.typed(*flags)
    assert (parallel.moe_tp, parallel.ranks) == (moe_tp, ranks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 4, "ep": 3}, "--ep 3 does not divide the 4 ranks.*one of 1, 2, 4"),
        ({"ep": 16}, "--ep 16 exceeds the 10 experts"),
        ({"tp": 0}, "--tp is 0"),
        ({"tp": 10**9}, "the limit is 1024"),
        ({"backend": "merlin"}, "--backend merlin is unknown"),
        ({"backend": "cutlass", "arch": "sm75"}, "--arch sm75 is unknown"),
        ({"backend": "deepgemm"}, "no deepgemm kernel for nvfp4.*trtllm.*cutlass.*cutile"),
        ({"tp": 2, "ranks": "1-2"}, "no rank 2"),
        ({"align": 96}, "--align is 96.*multiple of 64"),
        ({"align": 2**30}, "would pass the limit"),
        ({"activation": "relu2"}, "has a gate projection"),
        ({"workers": 0}, "--workers is 0"),
        ({"tp": 8, "strict": True}, "--strict.*2 of 8 ranks are empty.*--ep 8"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(source, out, options, message):
    with pytest.raises(moeconv.Refusal, match=message):
        moeconv.shard(source, out, **options)
    assert not out.exists()


def test_a_nan_in_the_last_layer_leaves_nothing_behind(source, out):
    name = "model.layers.2.mlp.experts.9.down_proj.weight_scale"
    edit_tensors(
        source / "model-00003-of-00003.safetensors",
        lambda t: t[name].view(torch.uint8)[200, 43].fill_(0x7F),
    )
    with pytest.raises(moeconv.Refusal, match=rf"{name} .* NaN at \[200, 43\]"):
        moeconv.shard(source, out, tp=4, workers=1)
    assert not out.exists()


@pytest.mark.parametrize("verb", [moeconv.shard, moeconv.pad])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float32])
def test_a_nan_scale_in_a_shared_expert_is_refused(source, out, verb, dtype):
    name, scales = "model.layers.2.mlp.shared_experts.up_proj.weight_scale", torch.ones(704, 16)
    scales[9, 3] = torch.nan
    (source / "model.safetensors.index.json").unlink()
    linear = {name: scales.to(dtype), f"{name}_2": torch.tensor(0.01)}
    linear[name.replace("weight_scale", "input_scale")] = torch.tensor(0.01)
    linear[name.removesuffix("_scale")] = torch.randint(256, (704, 128), dtype=torch.uint8)
    edit_tensors(source / "model-00003-of-00003.safetensors", lambda t: t.update(linear))
    with pytest.raises(moeconv.Refusal, match=rf"{name} .* NaN at \[9, 3\]"):
        verb(source, out, tp=4)


@pytest.mark.parametrize("verb", [moeconv.shard, moeconv.pad])
def test_no_serve_command_is_given_for_an_activation_that_the_engine_would_not_use(
    source, out, verb
):
    result = verb(source, out, backend="trtllm", activation="geglu").to_json()
    assert (result["serve_command"], "--activation" in result["unservable"]) == (None, True)


def test_alignments_can_be_raised(source, out):
    spec = moeconv.shard(source, out, tp=4, align=128, align_hidden=512).manifest.layers[PREFIX]
    assert (spec.rank_intermediate, spec.padded_hidden) == (256, 512)


def test_an_unknown_model_takes_its_activation_from_the_config_or_the_flag(source, tmp_path):
    edit_json(source / "config.json", lambda c: c.update(model_type="new", hidden_act="gelu"))
    guessed = moeconv.shard(source, tmp_path / "guessed", backend="trtllm")
    told = moeconv.shard(source, tmp_path / "told", backend="trtllm", activation="silu")
    assert (guessed.manifest.layers[PREFIX].activation.name, len(guessed.warnings)) == ("geglu", 1)
    assert "geglu" in guessed.warnings[0]
    assert told.manifest.layers[PREFIX].activation.name == "swiglu"
    assert "hidden_act" in told.warnings[0]
    assert moeconv.verify(told.path, source).ok


def test_the_default_output_is_never_inside_the_source(source, monkeypatch):
    monkeypatch.chdir(source)
    assert moeconv.shard(tp=2, verify=False).path == source.parent / "model-trtllm-tp2"
    with pytest.raises(moeconv.Refusal, match="inside the source"):
        moeconv.shard(".", "shards")


def test_the_bytes_do_not_depend_on_workers_or_batches(source, tmp_path, monkeypatch):
    moeconv.shard(source, tmp_path / "one", tp=4, ep=2, backend="trtllm", workers=1)
    monkeypatch.setattr("moeconv.convert.slicing._BATCH_BYTES", 400_000)
    moeconv.shard(source, tmp_path / "many", tp=4, ep=2, backend="trtllm", workers=5)
    assert digests(tmp_path / "one") == digests(tmp_path / "many")


def test_a_layer_too_large_for_one_file_is_spread_over_several(source, tmp_path, monkeypatch):
    monkeypatch.setattr(write_layer, "LARGEST_FILE", 2_000_000)
    result = moeconv.shard(source, tmp_path / "out")
    assert "rank-0/layer-001-2.safetensors" in result.manifest.files
    assert max(record.bytes for record in result.manifest.files.values()) <= 2_000_000
    moeconv.verify(result.path, source)


@pytest.mark.parametrize("mask", [0o022, 0o077])
def test_files_are_as_readable_as_the_umask_allows(source, out, mask):
    before = os.umask(mask)
    try:
        moeconv.shard(source, out, verify=False)
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in (out, *out.rglob("*"))}
    assert modes == {(True, 0o777 & ~mask), (False, 0o666 & ~mask)}


@pytest.fixture
def bytes_read(monkeypatch):
    counts, preadv = Counter(), os.preadv

    def counting(descriptor, buffers, offset):
        counts[os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}"))] += buffers[0].nbytes
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", counting)
    return counts


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4", "gpt_oss"])
def test_each_source_byte_is_read_once(tmp_path, bytes_read, model_type):
    source = Synthetic(model_type=model_type, layers=1).write(tmp_path / "source")
    moeconv.shard(source, tmp_path / "out", tp=4, ep=2, backend="trtllm", workers=1, verify=False)
    (weights,) = source.glob("*.safetensors")
    biases = sum(t.nbytes for name, t in load_file(weights).items() if name.endswith("bias"))
    header = read_header(Folder(source), weights.name)
    digested = sum(size for _, size in samples_of(weights.name, header))
    # Biases are also kept as they are, and every matrix is sampled.
    again = biases + digested + 2**17
    assert 0 <= bytes_read[weights.name] - weights.stat().st_size < again


@pytest.mark.parametrize(("parallel", "share"), [({"ep": 4}, 1 / 4), ({"tp": 4}, 1)])
def test_one_rank_reads_its_experts_once_and_no_others(tmp_path, bytes_read, parallel, share):
    source = Synthetic(hidden=2048, intermediate=768, layers=1).write(tmp_path / "source")
    moeconv.shard(source, tmp_path / "out", ranks=[1], workers=1, verify=False, **parallel)
    (weights,) = source.glob("*.safetensors")
    assert bytes_read[weights.name] / weights.stat().st_size == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4", "gpt_oss"])
def test_allocations_do_not_grow_with_experts_or_layers(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr("moeconv.convert.slicing._BATCH_BYTES", 1)

    def peak(name, experts, layers):
        source = Synthetic("nvfp4", experts, 1024, 1024, layers, model_type).write(tmp_path / name)
        tracemalloc.start()
        moeconv.shard(
            source, tmp_path / f"{name}-out", tp=2, backend="trtllm", workers=1, verify=False
        )
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak("imports", 2, 1)
    assert peak("large", 24, 2) < peak("small", 4, 1) + 2 * 1024 * 1024  # about one expert


def test_load_rank_restores_deepgemms_strides(tmp_path):
    source = Synthetic("mxfp4", 4, 256, 128, layers=2).write(tmp_path / "source")
    moeconv.shard(source, tmp_path / "out", backend="deepgemm")
    scales = moeconv.load_rank(tmp_path / "out", 0)[PREFIX].tensors["gemm1_weights_scale"]
    assert (scales.dtype, scales.shape, scales.stride()) == (
        torch.int32,
        (4, 256, 2),
        (512, 1, 256),
    )
    original = load_file(source / "model-00002-of-00002.safetensors")[
        f"{PREFIX}.3.up_proj.weight_scale"
    ]
    assert np.array_equal(scales[3, 128:].contiguous().view(torch.uint8), original)
