"""What `pad` does beyond the routed experts' padding. in_*/test_check.py ask the engines."""

import json

import pytest

import moeconv
from moeconv import CheckFailed, Refusal
from tests.checkpoint.folders import EXPERTS, Source
from tests.engines.test_configs import made
from tests.outputs import digests, edit_json, edit_tensors

SHARED = "mlp.shared_expert"


def with_shared_expert(tmp_path):
    """As Qwen3-Next has it: in FP8 blocks, and with a key of its own."""
    source = made(tmp_path, "fp8", "qwen3_next", intermediate=256)
    first = {n: t for n, t in source.tensors().items() if ".experts.0." in n}
    source.change({name.replace("mlp.experts.0", SHARED): t for name, t in first.items()})
    source.configure(shared_expert_intermediate_size=256)
    return source


def scale(expert, role):
    return f"{EXPERTS}.{expert}.{role}_proj.input_scale"


@pytest.mark.parametrize("command", [None, "vllm serve {} -tp 2 --port 1"])
def test_with_nothing_to_do_it_makes_no_copy(tmp_path, out, command):
    source = made(tmp_path).path
    asked = {"launch": command.format(source), "gpu": "B200"} if command else {"tp": 2}
    result = moeconv.pad(source, out, **asked)
    assert not out.exists() and (result.path, result.copied) == (source, False)
    assert result.serve_command.startswith(asked.get("launch", f"vllm serve {source} "))


def test_an_idle_expert_gets_its_other_halfs_scale_or_the_largest(tmp_path, out):
    source = made(tmp_path)  # whose input scales grow with the expert's number
    before = source.tensors()
    zero = ("F32", [], bytes(4))
    source.change({scale(0, "gate"): None, scale(1, "down"): None, scale(2, "down"): zero})
    result = moeconv.pad(source.path, out)
    largest = before[scale(3, "down")]
    assert Source(out).tensors() == before | {scale(1, "down"): largest, scale(2, "down"): largest}
    (repair,) = json.loads((out / "moeconv-pad.json").read_text())["repairs"]
    assert "2 input scales are missing, and 1 unusable" in repair["cause"]
    assert repair["cause"] in result.warnings[-1] and moeconv.verify(out, source.path).ok
    assert moeconv.pad(source.path, out).bytes_written == 0
    edit_tensors(out / "model.safetensors", lambda t: t[scale(1, "down")].mul_(2))
    with pytest.raises(CheckFailed, match="1.down_proj.input_scale differs"):
        moeconv.verify(out, source.path, methods=["bytes"])


def test_a_gemm_with_no_usable_scale_is_not_filled(tmp_path, out):
    source = made(tmp_path)
    source.change({scale(expert, "down"): ("F32", [], bytes(4)) for expert in range(4)})
    with pytest.raises(Refusal, match="input scale that is zero"):
        moeconv.pad(source.path, out, launch="vllm serve m", gpu="B200")


@pytest.mark.parametrize("convert", [moeconv.pad, moeconv.shard])
def test_a_shared_expert_grows_to_whole_blocks(tmp_path, out, convert):
    source = with_shared_expert(tmp_path)
    result = convert(source.path, out, launch="vllm serve m -tp 4 -ep", gpu="H200")
    config = Source(out).json()
    assert (config["moe_intermediate_size"], config["shared_expert_intermediate_size"]) == (
        256,
        512,
    )
    assert result.launch.stock == "refuses" and moeconv.verify(out, source.path).ok
    if convert is moeconv.shard:
        assert digests(moeconv.merge(out, tmp_path / "merged").path) == digests(source.path)
        return
    with pytest.raises(Refusal, match="shared expert of 512, not of 256"):
        moeconv.pad(source.path, out, launch="vllm serve m -tp 2 -ep", gpu="H200")
    edit_json(out / "config.json", lambda c: c.update(shared_expert_intermediate_size=1024))
    with pytest.raises(CheckFailed, match="shared_expert"):
        moeconv.verify(out, source.path, methods=["bytes"])
