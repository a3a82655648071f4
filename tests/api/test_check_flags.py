"""`check` judges the flags that decide whether a model loads, and its remedies can be run."""

import io
import json
import shlex

import pytest

import moeconv
from moeconv import Refusal
from tests.api.test_check import (
    SGLANG,
    VLLM,
    awkward,
    checked,
    codes,
    follow,
    in_scratch,  # noqa: F401
    scalar,
    unequal,
)
from tests.checkpoint.folders import EXPERTS, ones
from tests.engines.test_configs import made

MTP = """ --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""


def fp8(tmp_path):
    return made(tmp_path, "fp8", intermediate=512)


def pod(source, tp, gpus, *more, kind="Pod"):
    container = {
        "name": "engine",
        "image": "vllm/vllm-openai:v0.35.0",
        "args": ["--model", str(source.path), "-tp", str(tp), *more],
        "env": [{"name": "HF_TOKEN", "value": "hunter2"}],
        "resources": {"limits": {"nvidia.com/gpu": gpus}},
    }
    return json.dumps(
        {"kind": kind, "metadata": {"name": "a"}, "spec": {"containers": [container]}}
    )


def doubted(launch, words):
    result = checked(launch)
    return result.ok and any(words in doubt for doubt in result.not_judged)


@pytest.mark.parametrize(
    ("engine", "flags", "code"),
    [
        (VLLM, "-q awq", "bad_launch"),
        (VLLM, "-q fp9", "bad_launch"),
        (VLLM, "--quantization modelopt_fp4", "bad_launch"),
        (SGLANG, "--quantization awq", "bad_launch"),
        (VLLM, "--load-format safetensor", "bad_launch"),
        (VLLM, "--load-format moeconv", "bad_launch"),
        (SGLANG, "--load-format dummy", "bad_launch"),
        (VLLM, "-tp 2 --enable-eplb", "bad_launch"),
        (VLLM, "-ep --enable-eplb", "bad_launch"),
        (SGLANG, "--tp 4 --attn-dp-size 3", "bad_split"),
        (SGLANG, "--tp 4 --dp 3 --enable-dp-attention", "bad_split"),
        (SGLANG, "--tp 4 --ep 3", "bad_split"),
    ],
)
def test_a_flag_that_stops_the_engine_is_found_and_mended(tmp_path, engine, flags, code):
    (problem,) = checked(f"{engine.format(fp8(tmp_path).path)} {flags}").problems
    assert problem.code == code
    follow(problem.remedies[0])


def test_sizes_are_mended_in_the_spelling_that_the_release_takes(tmp_path):
    launch = f"{SGLANG.format(fp8(tmp_path).path)} --tp 4 --dp 3 --enable-dp-attention"
    remedy = checked(launch, engine_version="1.0.1").problems[0].remedies[0]
    assert "--attn-dp-size 2" in remedy.serve_command
    follow(remedy, engine_version="1.0.1")


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (f"{SGLANG} --quantization modelopt_fp4", "--quantization"),  # it requantizes
        (f"{VLLM} -q $METHOD", "--quantization"),
        (f"{VLLM} --load-format of_a_plugin", "--load-format"),
        (f"{VLLM} --hf-config-path ./other", "--hf-config-path"),
        (f"{VLLM} -dp 2 -ep --enable-eplb --enable-elastic-ep", "--enable-elastic-ep"),
        (f"{SGLANG} --kt-weight-path w", "--kt-weight-path"),
        (VLLM, "The attention, of which"),
    ],
)
def test_what_may_well_start_passes_and_is_named(tmp_path, launch, words):
    assert doubted(launch.format(fp8(tmp_path).path), words)


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (f"{VLLM} -q awq", "is not config.json's fp8"),
        (f"{VLLM} -tp 2 --enable-eplb", "only with --enable-expert-parallel"),
        (f"{VLLM} --enable-elastic-ep", "Leave out --enable-elastic-ep"),
        (f"{SGLANG} --tp 4 --attn-dp-size 3", "one of 1, 2, 4"),
    ],
)
def test_pad_prints_no_command_that_cannot_start(tmp_path, launch, words):
    with pytest.raises(Refusal, match=words):
        moeconv.pad(launch=launch.format(fp8(tmp_path).path), gpu="B200")


def test_shards_are_held_to_the_flags_that_shard_refuses(tmp_path):
    launch = VLLM.format(fp8(tmp_path).path)
    made = moeconv.shard(out="out", launch=launch, gpu="B200", verify=False)
    for command in (made.serve_command, made.standalone_command):
        assert codes(f"{command} -q fp8") == []
        assert codes(f"{command} -q awq") == ["bad_launch"]
        assert codes(f"{command} --hf-overrides.moe_intermediate_size 256") == ["bad_launch"]
        assert codes(f"{command} --enable-elastic-ep") == ["unsupported_feature"]


def test_a_draft_that_is_asked_for_must_be_there(tmp_path):
    launch = VLLM.format((source := made(tmp_path)).path) + MTP
    assert codes(launch) == ["incomplete_checkpoint"]
    assert codes(launch.replace('{"method"', '{"model": "org/draft", "method"')) == []
    source.change({"mtp.fc.weight": ones(128, 128)})
    assert codes(launch) == []


def test_absent_code_is_named_and_half_the_kv_heads_are_found(tmp_path):
    launch = VLLM.format((source := made(tmp_path)).path)
    source.change({"model.layers.0.self_attn.k_proj.weight": ones(128, 128)})
    source.configure(auto_map={"AutoConfig": "mine.Config"}, head_dim=32, num_key_value_heads=4)
    assert any("mine.py" in doubt for doubt in checked(launch).not_judged)
    assert "module_mismatch" not in codes(launch)
    source.configure(num_key_value_heads=2)
    assert "module_mismatch" in codes(launch)


@pytest.mark.parametrize("flags", ["-tp 3", "-dp 2 -ep --enable-eplb --enable-elastic-ep"])
def test_no_conversion_is_offered_whose_output_would_not_start(tmp_path, flags):
    (source := made(tmp_path, ignore=[])).configure(num_attention_heads=8)
    problems = checked(f"{VLLM.format(source.path)} {flags}").problems
    assert "bad_config" in [problem.code for problem in problems]
    assert {remedy.kind for problem in problems for remedy in problem.remedies} <= {"flag"}


def test_ranks_are_held_to_the_gpus_of_one_node(tmp_path):
    source = fp8(tmp_path)
    launch = f"CUDA_VISIBLE_DEVICES=0,1 {VLLM.format(source.path)} -tp "
    assert codes(f"{launch}4") == codes(pod(source, 4, 2)) == ["bad_launch"]
    assert codes(f"{launch}2") == codes(f"{launch}4 --nnodes 2") == codes(pod(source, 4, 4)) == []
    assert codes(pod(source, 4, 2, "--distributed-executor-backend", "ray")) == []
    assert codes(pod(source, 4, 2, kind="DynamoComponentDeployment")) == []


def test_a_manifests_remedy_keeps_to_its_gpus_and_says_what_it_hides(tmp_path):
    (source := fp8(tmp_path)).configure(num_attention_heads=8)
    remedy = checked(pod(source, 3, 3)).problems[0].remedies[0]
    assert "Secret" in remedy.text and "hunter2" not in remedy.serve_command
    follow(remedy)
    short = checked(pod(source, 3, 2)).problems[0].remedies[0]
    assert "Give it 4 GPUs in the limit on nvidia.com/gpu" in short.text


def test_a_manifest_is_piped_to_a_conversion(tmp_path, monkeypatch):
    manifest = pod(awkward(tmp_path), 8, 8)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(manifest.encode())))
    for launch in (manifest, "-"):
        remedy = checked(launch).problems[0].remedies[-1]
        assert remedy.command.endswith("--launch -") and "Pipe the launch" in remedy.text


def test_a_worker_of_an_inline_launch_is_named_as_a_piped_one(tmp_path):
    launch = VLLM.format(unequal(tmp_path).path)
    problems = checked(f"{launch} &\n{launch} -tp 2").problems
    assert [shlex.split(p.remedies[-1].command)[-1] for p in problems] == ["-#1", "-#2"]


def test_with_a_kv_connector_a_conversion_gets_the_name_that_it_needs(tmp_path):
    connector = """--kv-transfer-config '{"kv_connector": "LMCacheConnectorV1"}'"""
    (problem,) = checked(f"{VLLM.format(awkward(tmp_path).path)} -tp 8 {connector}").problems
    assert [remedy.kind for remedy in problem.remedies] == ["flag", "pad", "shard"]
    follow(problem.remedies[-1])


def test_remedies_are_tried_with_a_zero_scale_that_is_allowed(tmp_path):
    (source := awkward(tmp_path)).change({f"{EXPERTS}.1.down_proj.weight_scale_2": scalar(0)})
    result = checked(f"{VLLM.format(source.path)} -tp 8", allow=["zero_scale"])
    assert result.allowed == ["zero_scale"]
    assert "pad" in [remedy.kind for remedy in result.problems[0].remedies]


def test_the_callers_variable_counts_only_if_it_reaches_the_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("MOECONV_SHARDS", "nowhere")
    assert codes(f"unset MOECONV_SHARDS; {VLLM.format(made(tmp_path).path)}") == []


def test_shards_behind_a_variable_that_is_not_known_are_asked_for(tmp_path):
    source = fp8(tmp_path).path
    launch = f"MOECONV_SHARDS=$PLACE {VLLM.format(source)}"
    with pytest.raises(Refusal, match=r"MOECONV_SHARDS as \$PLACE.* the shards as SRC"):
        checked(launch)
    shards = moeconv.shard(out="shards", launch=VLLM.format(source), gpu="B200", verify=False)
    assert codes(launch, source=shards.path) == codes(f"PLACE=shards\n{launch}") == []


def test_a_flag_for_shards_keeps_to_the_launchs_gpus(tmp_path):
    launch = VLLM.format(fp8(tmp_path).path)
    moeconv.shard(out="shards", launch=f"{launch} -dp 4 -ep", gpu="B200", verify=False)
    (problem,) = checked(f"MOECONV_SHARDS=shards {launch} -tp 2").problems
    assert problem.remedy == "Launch it with --enable-expert-parallel."
    follow(problem.remedies[0])
