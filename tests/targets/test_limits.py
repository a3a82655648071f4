"""What a kernel cannot launch is refused beforehand. tests/launcher holds the limits to it."""

import re

import pytest

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.outputs import edit_json

BEYOND = [
    ("fp8_block", 30, 2, "a number of experts that 4 divides, not 30"),
    ("mxfp8", 6, 2, "a number of experts that 4 divides, not 6"),
    ("fp8_block", 4, 4, "a top-k below the number of experts, not 4 of 4"),
    ("mxfp8", 36, 33, "a top-k of at most 32, not 33"),
    ("nvfp4", 36, 33, "a top-k of at most 32, not 33"),
]


def model(folder, format, experts, top_k, sparse=False):
    source = Synthetic(format, experts, 256, 128, layers=1).write(folder / "model", sparse=sparse)
    edit_json(source / "config.json", lambda config: config.update(num_experts_per_tok=top_k))
    return source


@pytest.mark.parametrize(("format", "experts", "top_k", "needed"), BEYOND)
def test_a_refusal_names_targets_that_work(format, experts, top_k, needed, tmp_path):
    source = model(tmp_path, format, experts, top_k)
    with pytest.raises(moeconv.Refusal, match=needed) as refusal:
        moeconv.plan(source, tp=1, backend="trtllm")
    advised = re.findall(r"--backend (\w+)(?: --arch (\w+))?", str(refusal.value))
    assert len(advised) > 1
    for backend, arch in advised:
        out = tmp_path / f"{backend}-{arch}"
        moeconv.shard(source, out, backend=backend, arch=arch or None, allow_lossy=True)
    assert "trtllm" not in {option.backend for option in moeconv.plan(source).options}


@pytest.mark.parametrize(
    ("format", "experts", "top_k"), [("fp8_block", 4, 3), ("mxfp8", 36, 32), ("nvfp4", 3, 3)]
)
def test_a_layer_at_the_limits_is_taken(format, experts, top_k, tmp_path):
    planned = moeconv.plan(model(tmp_path, format, experts, top_k, sparse=True), tp=1).to_json()
    assert (planned["backend"], planned["unservable"]) == ("trtllm", None)


def test_too_many_experts_are_refused(tmp_path):
    with pytest.raises(moeconv.Refusal, match="at most 2048 experts, not 2049"):
        moeconv.plan(model(tmp_path, "mxfp4", 2049, 2, sparse=True), tp=1, backend="trtllm")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_with_no_backend_another_is_chosen(engine, tmp_path):
    source = model(tmp_path, "fp8_block", 30, 2, sparse=True)
    planned = moeconv.plan(source, tp=1, engine=engine, gpu="B200").to_json()
    assert planned["backend"] == "deepgemm" and planned["serve_command"]
    planned = moeconv.plan(source, tp=1, engine=engine, gpu="H200", backend="portable").to_json()
    assert planned["serve_command"]
    # On sm100, the engine would pick the same kernel for portable shards.
    planned = moeconv.plan(source, tp=1, engine=engine).to_json()
    assert (planned["backend"], planned["serve_command"]) == ("portable", None)
    assert "that 4 divides" in planned["unservable"]


@pytest.mark.parametrize("command", ["vllm serve m", "sglang serve --model-path m"])
def test_a_launch_command_is_told_the_kernel_to_ask_for(command, tmp_path):
    source = model(tmp_path, "fp8_block", 30, 2, sparse=True)
    with pytest.raises(moeconv.Refusal, match="that 4 divides") as refusal:
        moeconv.plan(source, launch=command, gpu="B200")
    flag = re.search(r"Launch it with (--\S+ \w+)", str(refusal.value))[1]
    planned = moeconv.plan(source, launch=f"{command} {flag}", gpu="B200").to_json()
    assert flag in planned["serve_command"]
