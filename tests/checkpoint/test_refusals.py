"""A source that cannot be used is refused with the file and the cause, and nothing is written."""

import json
import os
import pickle
import struct
import subprocess
import sys

import pytest

import moeconv
from moeconv.errors import Refusal
from tests.checkpoint.folders import EXPERTS, FIRST, INDEX, SECOND, Source, serialize, zeros

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
GGUF = b"GGUF" + struct.pack("<IQQ", 3, 291, 24) + bytes(100)
UP = f"{EXPERTS}.1.up_proj"


def assert_says(message, *words):
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (SECOND, lambda data: POINTER, "git lfs pull"),
        (INDEX, lambda data: POINTER, "git lfs pull"),
        ("config.json", lambda data: POINTER, "git lfs pull"),
        (SECOND, lambda data: data[:-1], "truncated"),
        (SECOND, lambda data: data[:100], "truncated"),
        (SECOND, lambda data: b"", "truncated"),
        (SECOND, lambda data: bytes(len(data)), "unfinished download"),
        (SECOND, lambda data: data + b"\n", "too long"),
        (SECOND, lambda data: b"<!DOCTYPE html><html>Sign in</html>", "not a safetensors"),
        (SECOND, lambda data: GGUF, "GGUF"),
        (SECOND, lambda data: pickle.dumps({"weight": [0.0] * 9}), "pickle"),
        (SECOND, lambda data: b"PK\x03\x04\0\0\x08\x08" + bytes(99), "pickle"),
        (INDEX, lambda data: data[:-40], "not valid JSON"),
        (INDEX, lambda data: b'{"metadata": {}}', "weight_map"),
        ("config.json", lambda data: b"", "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b'{"hidden_size": 32,' + data[1:], "'hidden_size' twice"),
    ],
)
def test_a_damaged_file(source, file, damage, cause):
    (source / file).write_bytes(damage((source / file).read_bytes()))
    assert_says(source.refusal(), file, cause)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("left", ["nothing", "partial file", "dangling link", "loop", "pipe"])
def test_a_missing_file(source, left, indexed):
    (source / SECOND).unlink()
    if not indexed:
        (source / INDEX).unlink()
    {
        "nothing": lambda path: None,
        "partial file": lambda path: (source / f"{SECOND}.incomplete").touch(),
        "dangling link": lambda path: path.symlink_to("../blobs/absent"),
        "loop": lambda path: path.symlink_to(SECOND),
        "pipe": os.mkfifo,
    }[left](source / SECOND)
    assert_says(source.refusal(), SECOND, "download")


def test_a_download_that_has_its_full_size_but_is_still_running(source):
    (source / f"{SECOND}.aria2").touch()
    assert_says(source.refusal(), SECOND, "unfinished")


def test_a_missing_file_that_neither_an_index_nor_the_names_tell_of(source):
    (source / INDEX).unlink()
    (source / FIRST).unlink()
    (source / SECOND).rename(source / "layers-1.safetensors")
    assert_says(source.refusal(), "model.layers.0", "incomplete")


def test_no_config(source):
    (source / "config.json").unlink()
    assert_says(source.refusal(), "no config.json")


@pytest.mark.parametrize(("name", "kind"), [("Q4.gguf", "GGUF"), ("pytorch_model.bin", "pickle")])
def test_weights_in_another_kind_of_file(source, name, kind):
    source.store({}, index=False)
    (source / name).write_bytes(GGUF)
    assert_says(source.refusal(), name, kind)
    assert_says(Source(source / name).refusal(), name, kind)


def test_an_index_that_lists_a_tensor_in_the_wrong_file(source):
    source.reindex({f"{UP}.weight": FIRST})
    assert_says(source.refusal(), INDEX, f"{UP}.weight", FIRST, SECOND)


def test_an_index_that_lists_a_tensor_that_no_file_has(source):
    source.reindex({"lm_head.weight": FIRST})
    assert_says(source.refusal(), INDEX, "lm_head.weight", "none of them")


def test_an_index_that_omits_a_tensor(source):
    homes = source.json(INDEX)["weight_map"]
    del homes[f"{UP}.input_scale"]
    (source / INDEX).write_text(json.dumps({"weight_map": homes}))
    assert_says(source.refusal(), INDEX, f"{UP}.input_scale", "no file")


def test_two_copies_and_no_index_to_choose_between_them(source):
    tensors = source.tensors()
    source.store({"a.safetensors": tensors, "b.safetensors": tensors}, index=False)
    assert_says(source.refusal(), "in both a.safetensors and b.safetensors")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_experts": 3}, "num_experts is 3"),
        ({"hidden_size": 128}, "hidden_size is 128"),
        ({"moe_intermediate_size": 64}, "moe_intermediate_size is 64"),
        ({"num_hidden_layers": 1}, "num_hidden_layers is 1"),
        ({"num_experts_per_tok": 3}, "top 3"),
        ({"model_type": "deepseek_v3", "n_group": 8}, "of 8 equal groups"),
        ({"quantization_config": {"quant_algo": "FP8"}}, "quant_algo is 'FP8'"),
        ({"quantization_config": {"quant_algo": "NVFP4", "group_size": 32}}, "group_size is 32"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        (
            {
                "quantization_config": {
                    "quant_algo": "MIXED_PRECISION",
                    "quantized_layers": {f"{EXPERTS}.0.up_proj": {"quant_algo": "MXFP8"}},
                }
            },
            "MXFP8",
        ),
        ({"hidden_size": "64"}, "must be a number"),
        ({"hidden_size": float("nan")}, "must be a number"),
        ({"hidden_size": 64.5}, "must be a whole number"),
        ({"norm_topk_prob": "false"}, "true or false"),
    ],
)
def test_a_config_that_contradicts_the_tensors(source, settings, words):
    source.configure(**settings)
    assert_says(source.refusal(), "config.json", words)


@pytest.mark.parametrize(
    ("format", "name", "right", "wrong"),
    [
        ("nvfp4", "nvfp4-pack-quantized", {"num_bits": 4}, {"num_bits": 8}),
        ("int4", "pack-quantized", {"group_size": 32}, {"group_size": 128}),
        ("fp8_block", "mixed-precision", {"block_structure": [128] * 2}, {"num_bits": 4}),
        ("fp8_block", "float-quantized", {"num_bits": 8}, {"block_structure": [64, 64]}),
    ],
)
def test_no_config_group_fits_the_experts(tmp_path, format, name, right, wrong):
    source = Source.make(tmp_path / "source", format, hidden=256, intermediate=256)
    (source / "hf_quant_config.json").unlink(missing_ok=True)

    def describe(**weights):
        groups = {key: {"weights": each, "targets": ["Linear"]} for key, each in weights.items()}
        section = {"quant_method": "compressed-tensors", "format": name, "config_groups": groups}
        source.configure(quantization_config=section)

    describe(group_0=wrong)
    assert_says(source.refusal(), "contradicts", f"config_groups.group_0.weights.{min(wrong)}")
    describe(group_0=wrong, group_1=right)  # the first may be another module's
    assert moeconv.inspect(source.path).layers[EXPERTS].format == format


def test_a_block_size_that_gives_the_same_grid_of_scales(tmp_path):
    source = Source.make(tmp_path / "source", "fp8_block", hidden=192, intermediate=192)
    source.configure(quantization_config={"quant_method": "fp8", "weight_block_size": [96, 96]})
    assert_says(source.refusal(), "config.json", "weight_block_size")


def replace_experts(source, **suffixes):
    """Give every matrix these tensors instead. Each is a function of its rows and columns."""
    stems = {name.rpartition(".")[0] for name in source.tensors() if ".experts." in name}
    changes = {name: None for name in source.tensors() if ".experts." in name}
    for stem in stems:
        size = (64, 96) if "down" in stem else (96, 64)
        changes |= {f"{stem}.{suffix}": make(*size) for suffix, make in suffixes.items()}
    source.change(changes)


@pytest.mark.parametrize(
    ("suffixes", "cause"),
    [
        ({"weight": lambda n, k: zeros("BF16", n, k)}, "not quantized"),
        (
            {
                "qweight": lambda n, k: zeros("I32", k // 8, n),
                "qzeros": lambda n, k: zeros("I32", k // 32, n // 8),
                "scales": lambda n, k: zeros("F16", k // 32, n),
            },
            "INT4",
        ),
        (
            {
                "weight_packed": lambda n, k: zeros("I32", n, k // 8),
                "weight_scale": lambda n, k: zeros("BF16", n, k // 32),
                "weight_g_idx": lambda n, k: zeros("I32", k),
            },
            "weight_g_idx reorders the groups",
        ),
        (
            {
                "weight": lambda n, k: zeros("U8", n // 2, k),
                "weight_scale": lambda n, k: zeros("F32", n, k // 32),
            },
            "INT4",
        ),
        (
            {
                "weight_packed": lambda n, k: zeros("I32", n, k // 4),
                "weight_scale": lambda n, k: zeros("BF16", n, k // 32),
            },
            "packs INT8",
        ),
        (
            {
                "weight_packed": lambda n, k: zeros("I32", n, k // 8),
                "weight_scale": lambda n, k: zeros("BF16", n, k // 8),
            },
            "not in groups of",
        ),
    ],
    ids=["bf16", "gptq", "actorder", "modelopt int4", "int8", "small groups"],
)
def test_another_quantization_or_none(source, suffixes, cause):
    replace_experts(source, **suffixes)
    assert_says(source.refusal(), ".mlp.experts.", cause)


@pytest.mark.parametrize("suffix", ["weight", "weight_scale", "weight_scale_2"])
def test_a_missing_expert_tensor(source, suffix):
    source.change({f"{UP}.{suffix}": None})
    assert_says(source.refusal(), f"{UP}.{suffix} is missing")


def test_a_missing_last_expert(source):
    source.change({name: None for name in source.tensors() if name.startswith(f"{EXPERTS}.1.")})
    assert_says(source.refusal(), "num_experts is 2", EXPERTS)


def test_missing_gates_are_not_taken_for_a_model_with_none(source):
    source.change({name: None for name in source.tensors() if "gate_proj" in name})
    assert_says(source.refusal(), "no gate projection")


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{UP}.pre_quant_scale", zeros("BF16", 64), "unknown expert tensor"),
        (f"{EXPERTS}.01.up_proj.weight", zeros("U8", 96, 32), "unknown expert tensor"),
        (f"{UP}_weight", zeros("U8", 96, 32), "the same tensor"),
        (f"{UP}.input_global_scale", zeros("F32", 1), "both hold"),
        (f"{UP}.weight", zeros("U8", 32, 96), "does not fit"),
        (f"{UP}.weight", zeros("BF16", 96, 64), "does not fit"),
        (f"{UP}.weight_scale_2", zeros("F32", 2), "does not fit"),
        (f"{UP}.weight_scale_2", ("F32", [], struct.pack("<f", float("nan"))), "nan"),
        (f"{UP}.weight_scale_2", ("F32", [], struct.pack("<f", -1)), "negative"),
        (f"{UP}.weight_scale", ("F8_E4M3", [96, 4], bytes(383) + b"\x7f"), "NaN at [95, 3]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_expert_tensor_that_has_no_place_or_no_value(source, name, tensor, cause):
    source.change({name: tensor})
    assert_says(source.refusal(), name, cause)


@pytest.mark.parametrize(
    "name",
    ["../x.safetensors", "{outside}", "a/../../x.safetensors", "..\\x", "", "a\0", "x" * 300],
)
def test_an_index_reads_nothing_outside_its_folder(source, tmp_path, name):
    (tmp_path / "x.safetensors").write_bytes(serialize({"secret": zeros("U8", 4)}))
    (source / "a").mkdir()
    source.reindex({"secret": name.format(outside=tmp_path / "x.safetensors")})
    assert_says(source.refusal(), INDEX, "outside its folder")


def test_a_link_to_a_private_file_is_not_copied(source, tmp_path):
    name = "token"
    (tmp_path / "token").write_text("private")
    (source / name).symlink_to(tmp_path / "token")
    sharded = source.shard()
    assert not any(b"private" in f.read_bytes() for f in sharded.path.rglob("*") if f.is_file())
    assert_says(" ".join(sharded.warnings), name, "link")


def test_a_config_that_links_to_a_private_file_is_refused(source, tmp_path):
    (tmp_path / "auth.json").write_text('{"token": "private"}')
    (source / "hf_quant_config.json").symlink_to(tmp_path / "auth.json")
    assert_says(source.refusal(), "hf_quant_config.json", "link")


def test_a_file_is_no_source(source):
    with pytest.raises(Refusal, match="is a file"):
        moeconv.inspect(source / FIRST)


CONTROL = "\x1b]0;title\x07\x9b31m\r\n\u202e[bold]"


def run(*arguments):
    command = [sys.executable, "-m", "moeconv", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, check=False)
    text = (done.stdout + done.stderr).decode()
    assert all(line.isprintable() for line in text.split("\n")), ascii(text)
    assert ascii(CONTROL)[1:-1] in text
    return done.returncode, text


def test_control_characters_stay_text_in_a_refusal(source, tmp_path):
    source.change({f"{UP}.{CONTROL}": zeros("U8", 1)})
    status, text = run("shard", source.path, "-o", tmp_path / "out")
    assert status == 2 and len(text.splitlines()) == 1


def test_control_characters_stay_text_in_a_report(source):
    source.rename(".mlp.", f".{CONTROL}.")
    source.configure(model_type=CONTROL, hidden_act="silu")
    assert run("inspect", source.path)[0] == run("plan", source.path, "--tp", 2)[0] == 0
