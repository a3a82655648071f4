"""Planning for a release. in_ENGINE/test_release.py holds the answers to that release's code."""

import json

import pytest
from typer.testing import CliRunner

import moeconv
from moeconv import Refusal
from moeconv.cli.commands import app
from moeconv.convert import options
from moeconv.engines.serving import WINDOWS, find_engine
from tests.engines.harness.models import Recipe, name

WHOLE = Recipe("nvfp4", intermediate=256, quantized=())
GEMMA = Recipe("nvfp4", "gemma4_text", quantized=())
UNEQUAL = Recipe("nvfp4", intermediate=256, up_to_gate=1 / 1.5, quantized=())
HALF_BLOCK = Recipe("fp8_block", intermediate=384, quantized=())
MXFP8 = Recipe("mxfp8", intermediate=320, quantized=())
VLLM, SGLANG = "vllm serve m -tp 2", "sglang serve m --tp 2"


@pytest.fixture
def planned(model):
    def plan(command, release=None, recipe=WHOLE, gpu="B200", **more):
        source = model(recipe).folder
        return moeconv.plan(source, "OUT", launch=command, gpu=gpu, engine_version=release, **more)

    return plan


@pytest.mark.parametrize("window", WINDOWS, ids=lambda window: window.newest.name)
def test_a_difference_lies_in_the_window(window):
    assert window.releases[-1] == window.newest.release
    for each in window.differences:
        assert {each.first, each.last} <= {*window.releases[:-1]}


@pytest.mark.parametrize(
    ("release", "known", "stock"),
    [
        *((each, True, "wrong") for each in ("0.28", "v0.28.0+cu130", "0.28.0.post1", "0.28.1")),
        ("0.29.0rc1", True, "right"),
        *((each, False, "unknown") for each in ("0.25.1", "99.0", "0.28.1rc1.dev5+gabc")),
    ],
)
def test_a_release_is_read_as_it_is_published(planned, release, known, stock):
    made = planned("vllm serve m -tp 4", release, GEMMA)
    assert (made.engine_version_known, made.launch.stock) == (known, stock)


@pytest.mark.parametrize(
    ("start", "asked", "installed", "found"),
    [
        ("docker run vllm/vllm-openai:v0.28.0", "0.31.0", "0.33.0", ("0.31.0", "option")),
        ("docker run host:5/vllm/vllm-openai:v0.28.0-cu130", None, "0.33.0", ("0.28.0", "image")),
        (
            "podman run lmsysorg/sglang:v0.5.22.post1 sglang serve",
            None,
            None,
            ("0.5.22.post1", "image"),
        ),
        ("docker run lmcache/vllm-openai:v0.30.0", None, "0.33.0+cu130", ("0.33.0", "installed")),
        ("docker run nvcr.io/nvidia/vllm:26.05.1-py3 vllm serve", None, None, None),
        ("docker run vllm/vllm-openai:latest", None, None, None),
    ],
)
def test_where_the_release_comes_from(planned, monkeypatch, start, asked, installed, found):
    monkeypatch.setattr(options, "installed_release", lambda name: installed)
    made = planned(f"{start} m", asked).to_json()
    newest = find_engine("vllm").release, "newest"
    assert (made["engine_version"], made["engine_version_from"]) == (found or newest)


@pytest.mark.parametrize("verb", ["plan", "shard", "pad"])
def test_the_output_says_which_release(model, out, verb):
    words = [verb, str(model(WHOLE).folder), "-o", str(out), "--tp", "2", "--engine-version"]
    assert "release 0.31.0" in CliRunner().invoke(app, [*words, "0.31"]).stdout
    said = json.loads(CliRunner().invoke(app, [*words, "0.31", "--json"]).stdout)
    assert said["engine_version"] == "0.31.0" and said["standalone_command"]
    assert CliRunner().invoke(app, [*words, "latest"]).exit_code == 2


@pytest.mark.parametrize(
    ("recipe", "command", "last", "before", "fixed"),
    [
        (GEMMA, "vllm serve m -tp 4", "0.28.0", "wrong", "0.29.0"),
        (HALF_BLOCK, VLLM, "0.28.0", "refuses", "0.29.0"),
        (HALF_BLOCK, f"{VLLM} --moe-backend flashinfer_trtllm", "0.30.0", "refuses", "0.31.0"),
        (MXFP8, VLLM, "0.32.0", "refuses", "0.33.0"),
        (UNEQUAL, SGLANG, "0.5.22", "wrong", "0.5.23"),
        (HALF_BLOCK, f"{SGLANG} --moe-runner-backend triton", "0.5.23", "refuses", "1.0.1"),
    ],
    ids=name,
)
def test_the_verdict_is_that_releases(model, tmp_path, recipe, command, last, before, fixed):
    old, new = (
        moeconv.shard(
            model(recipe).folder,
            tmp_path / each,
            launch=command,
            gpu="B200",
            engine_version=each,
            verify=False,
        )
        for each in (last, fixed)
    )
    assert (old.launch.stock, new.launch.stock) == (before, "right")
    assert old.serve_command == old.standalone_command


@pytest.mark.parametrize(
    ("recipe", "command", "release", "more"),
    [
        (UNEQUAL, SGLANG, "0.5.21", {}),
        (Recipe("nvfp4", "kimi_k3", 512, quantized=()), VLLM, "0.28.0", {}),
        (GEMMA, "vllm serve m -tp 4", "0.28.0", {"backend": "portable", "align": 16}),
    ],
    ids=name,
)
def test_pad_writes_nothing_that_the_release_computes_wrongly(
    model, out, recipe, command, release, more
):
    more = more | {"launch": command, "gpu": "B200"}
    with pytest.raises(Refusal):
        moeconv.pad(model(recipe).folder, out, engine_version=release, **more)
    assert not out.exists()
    assert moeconv.pad(model(recipe).folder, out, **more).serve_command


def test_shards_are_padded_as_that_release_wants(planned):
    def columns(release):
        made = planned(SGLANG, release, Recipe("nvfp4", intermediate=384, quantized=()))
        return {spec.rank_intermediate for spec in made.manifest.layers.values()}

    assert (columns("0.5.22"), columns("0.5.23")) == ({256}, {192})


def test_a_kernel_that_the_release_lacks_is_passed_over(planned):
    command = f"{VLLM} -ep --enable-eplb"
    kernels = [planned(command, each, HALF_BLOCK).launch.kernel for each in ("0.34.0", "0.35.0")]
    assert kernels == ["deep_gemm", "flashinfer_trtllm"]


OLD, NEW = "--dp-size 2 --enable-dp-attention", "--attn-dp-size 2"


@pytest.mark.parametrize(
    ("release", "given", "printed"),
    [
        ("0.5.21", OLD, OLD),
        ("0.5.21", NEW, OLD),
        ("0.5.22", OLD, OLD),
        ("0.5.22", NEW, NEW),
        ("1.0.1", OLD, NEW),
        ("9.0", OLD, OLD),
        ("0.5.9", NEW, NEW),
    ],
)
def test_flags_are_those_of_the_release(planned, release, given, printed):
    made = planned(f"{SGLANG} {given}", release)
    assert made.serve_command.count("dp-size") == 1 and printed in made.serve_command


def test_so_are_those_of_a_command_that_moeconv_makes(model):
    made = moeconv.plan(model(WHOLE).folder, dp=2, engine="sglang", engine_version="0.5.21")
    assert OLD in made.serve_command


def test_a_kernel_whose_layers_the_loader_does_not_know_is_refused(planned):
    command = "vllm serve m -dp 2 -ep --moe-backend deep_gemm_mega_moe"
    recipe = Recipe("mxfp4_deepseek", "deepseek_v4", 256, quantized=())
    assert planned(command, "0.33.0", recipe).serve_command
    with pytest.raises(Refusal, match="0.32.0 cannot load shards"):
        planned(command, "0.32.0", recipe)


def test_a_kernel_that_must_be_named_is_asked_for(planned):
    recipe = Recipe("nvfp4", "llama4", 256, quantized=())
    with pytest.raises(Refusal, match="with --moe-runner-backend flashinfer_trtllm"):
        planned(SGLANG, "0.5.23", recipe)
    named = planned(f"{SGLANG} --moe-runner-backend flashinfer_trtllm", "0.5.23", recipe)
    assert named.launch.stock == planned(SGLANG, "1.0.1", recipe).launch.stock == "right"
