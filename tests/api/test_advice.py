"""A message names the true cause once, and what it advises can be followed."""

import re

import pytest

import moeconv
from moeconv import CheckFailed, Refusal
from moeconv.shards.workspace import WORK
from tests.checkpoint.folders import Source

SIZES = {"experts": 4, "hidden": 256, "intermediate": 256}


@pytest.fixture
def plain(tmp_path):
    return Source.make(tmp_path / "source", **SIZES)


@pytest.fixture
def untied(tmp_path):
    return Source.make(tmp_path / "source", **SIZES, up_gain=1.5)


def exact_targets(source, **options):
    return source.refusal(**options).partition("would be exact: ")[2]


def test_exact_targets_are_those_of_the_gpu(untied):
    cutile = "--backend cutile --arch sm90 (vLLM cannot load these)."
    assert exact_targets(untied, gpu="H200") == cutile
    assert exact_targets(untied, backend="portable") == f"--backend trtllm --arch sm100; {cutile}"


def test_exact_targets_suit_the_launch_command(untied):
    command = "vllm serve m -tp 2"
    assert exact_targets(untied, tp=None, gpu="H200", launch=command) == "none."
    advice = exact_targets(untied, tp=None, gpu="B200", launch=f"{command} --moe-backend marlin")
    flags = re.fullmatch("(.*) in the launch command.", advice)[1]
    assert not untied.shard(tp=None, gpu="B200", launch=f"{command} {flags}").manifest.lossy


def test_a_kernel_that_the_command_rules_out_is_not_advised(tmp_path):
    source = Source.make(tmp_path / "source", **SIZES, format="fp8_block")
    command = "vllm serve m -dp 2 -ep --all2all-backend deepep_low_latency"
    options = {"tp": None, "gpu": "B200", "launch": command}
    assert exact_targets(source, **options).startswith("none. With --backend portable the engine")
    assert "will requantize" in source.shard(**options, backend="portable").launch.notes[0]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("format", ["fp8_tensor", "mxfp8"])
def test_a_target_is_advised_with_no_caveat_only_if_the_engine_serves_it(tmp_path, engine, format):
    source = Source.make(tmp_path / "source", format, **SIZES)
    advised = source.refusal(backend="cutile", engine=engine).partition("this checkpoint: ")[2]
    for each in advised.removesuffix(".").split("; "):
        options = dict(re.findall(r"--(\w+) (\w+)", each))
        served = moeconv.plan(source.path, tp=2, engine=engine, **options).serve_command
        assert bool(served) == ("cannot load" not in each), each


def test_a_launch_command_pads_portable_shards_less(plain):
    (warning,) = moeconv.plan(plain.path, tp=4, backend="portable").warnings
    assert "with --launch it may be less" in warning
    assert not moeconv.plan(plain.path, launch="vllm serve m -tp 4", gpu="H200").warnings


def test_a_model_inside_a_container_needs_its_folder(plain):
    options = {"launch": "docker run vllm/vllm-openai --model /in/container", "gpu": "H200"}
    with pytest.raises(Refusal, match="a path in the container.*as SRC"):
        moeconv.plan(**options)
    assert moeconv.plan(plain.path, **options).serve_command


@pytest.mark.parametrize("command", [moeconv.inspect, moeconv.plan])
def test_unfinished_shards_are_called_that(tmp_path, command):
    (tmp_path / WORK).mkdir()
    with pytest.raises(Refusal, match="is unfinished"):
        command(tmp_path)


def test_a_rank_out_of_range_is_refused_before_the_source_is_opened(tmp_path, out):
    with pytest.raises(Refusal, match="rank 5"):
        moeconv.shard(tmp_path / "absent", out, tp=2, ranks="5")


def test_a_truncated_rank_file_is_one_failure(plain):
    out = plain.shard().path
    file = min(out.glob("rank-1/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(CheckFailed) as caught:
        moeconv.verify(out, plain.path)
    assert [failure.rank for failure in caught.value.report.failures] == [1]
    assert "source has changed" not in str(caught.value)


def test_whole_shards_that_differ_from_the_source_point_to_it(plain):
    out, tensors = plain.shard().path, plain.tensors()
    name = "model.layers.1.mlp.experts.2.down_proj.weight"
    data = tensors[name][2]
    file = next(f for f in plain.path.glob("*.safetensors") if data in f.read_bytes())
    content = bytearray(file.read_bytes())
    content[content.index(data) + len(data) // 3] ^= 1
    file.write_bytes(content)
    with pytest.raises(CheckFailed, match="whether the source has changed"):
        moeconv.verify(out, plain.path)
