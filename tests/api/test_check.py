"""`check` lists every problem, and each kind of remedy, once followed, makes it pass."""

import json
import shlex
import struct
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import moeconv
from moeconv import CheckFailed, Refusal
from moeconv.cli.commands import app
from moeconv.stores.store import Folder
from moeconv.testing.synthetic import Synthetic
from tests.api.test_pad_repairs import scale, with_shared_expert
from tests.checkpoint.folders import EXPERTS, Source, ones
from tests.engines.test_configs import O_PROJ, made, quantized
from tests.outputs import flip_last_bit

VLLM, SGLANG = "vllm serve {}", "sglang serve --model-path {}"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    """The remedies write beside the current folder."""
    monkeypatch.chdir(tmp_path)


def checked(launch, **options):
    try:
        return moeconv.check(launch=launch, **{"gpu": "B200"} | options)
    except CheckFailed as error:
        assert error.exit_code == 1
        return error.report


def codes(launch, **options):
    return [problem.code for problem in checked(launch, **options).problems]


def follow(remedy, **options):
    if remedy.command:
        result = CliRunner().invoke(app, shlex.split(remedy.command)[1:])
        assert result.exit_code == 0, result.output
    assert checked(remedy.serve_command, **options).problems == []


def scalar(value):
    return "F32", [], struct.pack("f", value)


def changed(tensors, **options):
    def make(tmp_path):
        (source := made(tmp_path, **options)).change(tensors)
        return source

    return make


def configured(**settings):
    def make(tmp_path):
        (source := made(tmp_path)).configure(**settings)
        return source

    return make


def awkward(tmp_path):
    return made(tmp_path, intermediate=704)


def unequal(tmp_path):
    return Source.make(tmp_path / "source", hidden=256, intermediate=128, up_gain=1.5)


def idle(tmp_path):
    source, stem = made(tmp_path), f"{EXPERTS}.1.down_proj.weight_scale"
    dtype, shape, data = source.tensors()[stem]
    source.change({stem: (dtype, shape, b"\x7f" * len(data)), f"{stem}_2": scalar(0)})
    return source


ALL = "flag", "pad", "shard"
CASES = {
    "split": (awkward, f"{VLLM} -tp 8", "bad_split", ALL),
    "split in SGLang": (
        *(awkward, f"{SGLANG} --tp 4 --moe-runner-backend flashinfer_cutlass"),
        *("bad_split", ALL),
    ),
    "shared expert": (with_shared_expert, f"{VLLM} -tp 4", "bad_split", ALL),
    "no input scale": (changed({scale(1, "down"): None}), VLLM, "missing_tensor", ALL),
    "none in SGLang": (changed({scale(1, "down"): None}), SGLANG, "missing_tensor", ALL),
    "NaN input scale": (changed({scale(1, "up"): scalar(float("nan"))}), VLLM, "bad_values", ALL),
    "idle matrix": (idle, VLLM, "bad_values", ALL[1:]),
    "unequal scales": (unequal, VLLM, "unequal_scales", ALL[2:]),
    "config": (lambda path: made(path, ignore=[]), VLLM, "bad_config", ALL[1:]),
    "heads": (configured(num_attention_heads=12), f"{VLLM} -tp 8", "bad_split", ALL[:1]),
    "KV heads": (
        configured(num_attention_heads=12, num_key_value_heads=3),
        *(f"{SGLANG} --tp 2", "bad_split", ALL[:1]),
    ),
    "uneven experts": (made, f"{SGLANG} --tp 3 --ep 3", "bad_split", ALL[:1]),
    "misspelt": (made, f"{VLLM} --moe-backend flashinfer_trtlm", "bad_launch", ALL[:1]),
    "all-to-all": (made, f"{VLLM} --all2all-backend deepep", "bad_launch", ALL[:1]),
    "no such kernel": (made, f"{VLLM} --moe-backend deep_gemm", "unservable", ALL[:1]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_remedy_makes_it_pass(tmp_path, case):
    make, command, code, kinds = CASES[case]
    (problem,) = checked(command.format(make(tmp_path).path)).problems
    assert (problem.code, tuple(remedy.kind for remedy in problem.remedies)) == (code, kinds)
    assert problem.remedy == problem.remedies[0].text
    for remedy in problem.remedies:
        follow(remedy)


def test_a_sound_launch_passes_and_says_what_was_not_judged(tmp_path):
    source = made(tmp_path).path
    before = sorted(tmp_path.rglob("*"))
    result = checked(f"vllm serve {source} -tp 2")
    (worker,) = result.workers
    assert result.ok and any("--scan" in doubt for doubt in result.not_judged)
    assert worker.kernel == "flashinfer_trtllm" and worker.node_bytes > result.source_bytes > 0
    assert sorted(tmp_path.rglob("*")) == before


def test_weights_that_do_not_fit_need_more_gpus(tmp_path):
    large = Synthetic("fp8_block", 16, 7168, 30720, layers=40, model_type="mixtral")
    source = Source(large.write(tmp_path / "source", sparse=True))  # 423 GB
    launch = f"vllm serve {source.path} -tp 4"
    (problem,) = checked(launch, gpu="H100").problems
    assert problem.code == "does_not_fit" and "8 GPUs" in problem.remedy
    follow(problem.remedies[0], gpu="H100")
    both = checked(f"{launch} --moe-backend flashinfer_trtlm", gpu="H100").problems
    assert [len(problem.remedies) for problem in both] == [1, 1]
    assert codes(launch, gpu="H200") == codes(launch, gpu="H100 141GB") == []
    for flags in "-pp 2", "--cpu-offload-gb 40", "-dp 2":
        assert codes(f"{launch} {flags}", gpu="H100") == []


def test_a_misspelt_backend_is_not_given_as_the_kernel(tmp_path):
    (worker,) = checked(f"vllm serve {made(tmp_path).path} --moe-backend trton").workers
    assert worker.kernel is None


def test_a_name_is_judged_by_the_release(tmp_path):
    launch = f"vllm serve {made(tmp_path).path} --all2all-backend moonep"
    assert codes(launch, engine_version="0.31.0") == []
    assert codes(launch, engine_version="0.30.0") == ["bad_launch"]


def test_an_old_flag_is_a_problem_only_in_a_release_that_was_asked_for(tmp_path):
    launch = SGLANG.format(made(tmp_path).path) + " --tp 2 --dp 2 --enable-dp-attention"
    assert "refuses --enable-dp-attention" in checked(launch).notes[0] and not codes(launch)
    (problem,) = checked(launch, engine_version="1.0.1").problems
    follow(problem.remedies[0], engine_version="1.0.1")


def test_every_problem_is_listed(tmp_path):
    source = made(tmp_path, ignore=[])
    source.change(quantized(source, O_PROJ) | quantized(source, f"{O_PROJ}2"))
    lost = [f"{O_PROJ}.weight_scale_2", f"{O_PROJ}2.input_scale", scale(1, "down")]
    negative = "model.layers.0.mlp.experts.2.up_proj.weight_scale_2"
    source.change(dict.fromkeys(lost) | {negative: scalar(-1)})
    source.configure(num_attention_heads=3)
    result = checked(f"vllm serve {source.path} -tp 2 --all2all-backend deepep")
    causes = " ".join(problem.cause for problem in result.problems)
    assert all(word in causes for word in (*lost, negative, "3 attention", "deepep", "mlp.gate"))


def test_every_lost_file_is_listed_and_the_rest_is_judged(tmp_path):
    source = Source.make(tmp_path / "source", hidden=256, intermediate=704, layers=4)
    first, _, third, _ = sorted(source.path.glob("*.safetensors"))
    first.unlink()
    third.write_bytes(third.read_bytes()[:-1])
    problems = checked(f"vllm serve {source.path} -tp 8").problems
    assert [problem.code for problem in problems] == ["damaged_file", "damaged_file", "bad_split"]
    assert first.name in problems[0].cause and third.name in problems[1].cause
    assert [remedy.kind for remedy in problems[2].remedies] == ["flag"]


def test_each_layers_missing_tensor_is_listed(tmp_path):
    source = made(tmp_path)
    lost = [f"model.layers.{n}.mlp.experts.1.up_proj.weight_scale" for n in range(2)]
    source.change(dict.fromkeys(lost))
    problems = checked(VLLM.format(source.path)).problems
    assert [problem.cause for problem in problems] == [f"{name} is missing." for name in lost]


def test_scales_that_no_expert_has_are_a_problem_and_an_unknown_format_is_refused(tmp_path):
    source = made(tmp_path)
    source.change({name: None for name in source.tensors() if name.endswith("scale_2")})
    assert set(codes(VLLM.format(source.path))) == {"unknown_layout"}
    source.configure(quantization_config={"quant_method": "awq"})
    with pytest.raises(Refusal):
        moeconv.check(launch=VLLM.format(source.path), gpu="B200")


@pytest.mark.parametrize(
    ("suffix", "value", "code"),
    [
        ("weight_scale_2", float("nan"), "bad_values"),
        ("weight_scale_2", 0, "zero_scale"),
        ("input_scale", 0, "outlier_input_scale"),
    ],
)
def test_another_linears_bad_scalar_is_found(tmp_path, suffix, value, code):
    source = made(tmp_path)
    source.change(quantized(source, O_PROJ))
    assert codes(launch := VLLM.format(source.path)) == []
    source.change({f"{O_PROJ}.{suffix}": scalar(value)})
    assert codes(launch) == [code]
    if code != "bad_values":
        assert checked(launch, allow=[code]).allowed == [code] and not codes(launch, allow=[code])


def test_only_a_scan_reads_the_weights(tmp_path):
    source, name = made(tmp_path), f"{EXPERTS}.3.up_proj.weight_scale"
    assert codes(launch := VLLM.format(source.path), scan=True) == []
    dtype, shape, data = source.tensors()[name]
    source.change({name: (dtype, shape, data[:-1] + b"\x7f")})
    assert (codes(launch), codes(launch, scan=True)) == ([], ["bad_values"])


def test_each_worker_of_a_manifest_is_checked(tmp_path):
    path = str(awkward(tmp_path).path)
    containers = [
        {"name": name, "command": ["vllm", "serve", path, "-tp", tp]}
        for name, tp in (("prefill", "2"), ("decode", "8"))
    ]
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": containers}}
    (tmp_path / "pod.json").write_text(json.dumps(pod))
    result = checked("@pod.json")
    (problem,) = result.problems
    assert len(result.workers) == 2 and "decode" in problem.worker
    follow(problem.remedies[0])


@pytest.mark.parametrize("way", ["serve_command", "standalone_command"])
def test_shards_are_judged_against_the_command(tmp_path, monkeypatch, way):
    launch = f"vllm serve {made(tmp_path, intermediate=256).path} -tp 2"
    command = getattr(moeconv.shard(out="out", launch=launch, gpu="B200", verify=False), way)
    assert ("MOECONV_SHARDS" in command) == (way == "serve_command")
    read, read_into = set(), Folder.read_into
    monkeypatch.setattr(Folder, "read_into", lambda *a: (read.add(a[1]), read_into(*a))[1])
    assert checked(command).ok and not any(name.startswith("rank") for name in read)
    assert "start is slower" in checked(command, gpu="RTX PRO 6000").notes[0]
    (problem,) = checked(command.replace("-tp 2", "-tp 4")).problems
    assert (problem.code, [r.kind for r in problem.remedies]) == (
        "engine_mismatch",
        ["flag", "shard"],
    )
    for remedy in problem.remedies:
        follow(remedy)
    flip_last_bit(file := tmp_path / "out/rank-1/layer-000.safetensors")
    assert (codes(command), codes(command, scan=True)) == ([], ["damaged_output"])
    file.unlink()
    assert codes(command) == ["damaged_output"]
    (tmp_path / "out/moeconv.json").write_text("{")
    assert len(codes(command)) == 1


def test_named_shards_must_be_of_the_model_and_need_no_config_of_their_own(tmp_path, monkeypatch):
    source = awkward(tmp_path)
    moeconv.shard(source.path, "padded", tp=8, ranks="0-6", verify=False)
    moeconv.shard(source.path, "plain", verify=False)
    launch = VLLM.format(source.path)
    assert codes(f"MOECONV_SHARDS=padded {launch} -tp 8") == ["missing_ranks", "engine_mismatch"]
    monkeypatch.setenv("MOECONV_SHARDS", "plain")
    assert checked(launch).workers[0].shards == "plain" and not codes(launch)
    source.change({"model.layers.0.mlp.gate.weight": ones(4, 128)})
    assert codes(launch) == ["other_source"]


def test_the_command_exits_1_with_the_problems_and_imports_no_torch(tmp_path):
    def run(launch, *more):
        command = [sys.executable, "-X", "importtime", "-m", "moeconv", "check", "--gpu", "B200"]
        done = subprocess.run([*command, "--launch", launch, *more], capture_output=True, text=True)
        assert " torch\n" not in done.stderr
        return done.returncode, done.stdout

    launch = VLLM.format(awkward(tmp_path).path)
    status, text = run(f"{launch} -tp 8 --api-key hunter2", "--json")
    document = json.loads(text)
    assert (status, document["ok"]) == (1, False) and "hunter2" not in text
    assert document["problems"][0].keys() >= {"code", "cause", "remedy"}
    assert run(VLLM.format(tmp_path / "absent"))[0] == 2
    status, text = run(launch)
    assert status == 0 and "gain nothing but time" in text and "Not judged" in text
