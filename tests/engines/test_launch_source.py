"""`--launch` converts SRC, and the printed command serves the output with the same files."""

import json
import shlex
import shutil
from itertools import pairwise

import pytest
from typer.testing import CliRunner

import moeconv
from moeconv import Refusal
from moeconv.cli.commands import app
from tests.engines.harness.models import Recipe

NVFP4 = Recipe("nvfp4", intermediate=192, quantized=())
API_SERVER = "python -m vllm.entrypoints.openai.api_server"


@pytest.fixture
def source(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(model(NVFP4).folder, tmp_path / "src")
    for name in ("tokenizer.json", "chat_template.jinja", "modeling_own.py"):
        (folder / name).write_text("{}")
    return folder


def planned(command, *source):
    return moeconv.plan(*source, out="OUT", launch=command, gpu="B200")


def flags(command, *source):
    return dict(pairwise(shlex.split(planned(command, *source).standalone_command)))


@pytest.mark.parametrize("verb", ["plan", "shard", "pad"])
def test_src_wins_when_it_is_the_current_folder(source, monkeypatch, verb):
    monkeypatch.chdir(source)
    options = {"launch": "vllm serve /nowhere -tp 8", "gpu": "B200"}
    assert "serve ../a " in getattr(moeconv, verb)(".", "../a", **options).standalone_command
    with pytest.raises(Refusal, match="/nowhere does not exist"):
        getattr(moeconv, verb)(out="../b", **options)


def test_the_command_line_tells_no_src_from_the_current_folder(source, monkeypatch):
    monkeypatch.chdir(source)
    words = ["-o", "../a", "--gpu", "B200", "--launch", "vllm serve /nowhere"]
    statuses = [CliRunner().invoke(app, ["plan", *src, *words]).exit_code for src in (["."], [])]
    assert statuses == [0, 2]


@pytest.mark.parametrize(
    ("command", "start"),
    [
        (API_SERVER, f"{API_SERVER} --model OUT"),
        (f"{API_SERVER} --model src", f"{API_SERVER} --model OUT"),
        ("vllm serve", "vllm serve OUT"),
        ("vllm serve --enforce-eager src", "vllm serve OUT --enforce-eager"),
        ("docker run vllm/vllm-openai", "docker run vllm/vllm-openai --model /"),
        ("sglang serve", "sglang serve --model-path OUT"),
        ("python -m sglang.launch_server", "python -m sglang.launch_server --model-path OUT"),
    ],
)
def test_the_output_takes_the_place_of_a_config_files_model(source, tmp_path, command, start):
    (tmp_path / "a.yaml").write_text("model: src")
    printed = planned(f"{command} --config a.yaml").standalone_command
    assert printed.startswith(start)
    assert printed.count(" src") == printed.count("--served-model-name src") == 1


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        ("vllm serve src --tokenizer src", "--tokenizer", "OUT"),
        ("vllm serve src --tokenizer other", "--tokenizer", "other"),
        ("vllm serve src --hf-config-path ./src/", "--hf-config-path", "OUT"),
        ("vllm serve m --hf-config-path src", "--hf-config-path", "OUT"),
        ("vllm serve $M --tokenizer $M", "--tokenizer", "OUT"),
        ("vllm serve src --generation-config vllm", "--generation-config", "vllm"),
        (
            "vllm serve src --chat-template src/chat_template.jinja",
            *("--chat-template", "OUT/chat_template.jinja"),
        ),
        ("vllm serve src --spec-model src", "--spec-model", "OUT"),
        ("vllm serve src -sc.model src", "-sc.model", "OUT"),
        ("""vllm serve src -sc '{"model": "src", "a": 1}'""", "-sc", '{"model": "OUT", "a": 1}'),
        ("""vllm serve a/b -sc '{"model": "a/b-x"}'""", "-sc", '{"model": "a/b-x"}'),
        ("vllm serve a/b -sc.model a/b -sc.revision old", "-sc.model", "a/b"),
        ("sglang serve src --tokenizer-path src", "--tokenizer-path", "OUT"),
        ("sglang serve src --speculative-draft-model src", "--speculative-draft-model", "OUT"),
        (
            "sglang serve src --decrypted-config-file src/config.json",
            *("--decrypted-config-file", "OUT/config.json"),
        ),
    ],
)
def test_a_flag_that_names_the_source_follows_it(source, command, flag, value):
    assert flags(command, source)[flag] == value


def test_such_a_flag_in_a_config_file_is_overridden(source, tmp_path):
    (tmp_path / "a.yaml").write_text("hf-config-path: src\nspeculative-config: {model: src}")
    printed = flags("vllm serve src --config a.yaml")
    assert printed["--hf-config-path"] == json.loads(printed["--speculative-config"])["model"]
    assert printed["--hf-config-path"] == "OUT"


def test_a_part_that_the_output_lacks_stays_in_the_source(source):
    (source / ".drafts").mkdir()
    made = planned("vllm serve src -tp 8 --spec-model src/.drafts")
    assert "--spec-model src/.drafts" in made.standalone_command
    assert "--spec-model still names a part of the source" in made.launch.notes[0]


@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        ("vllm serve a/b --revision v1", {}),
        ("vllm serve a/b --revision v1 --tokenizer-revision v1 --tokenizer a/b", {"": "OUT"}),
        ("vllm serve a/b --tokenizer-revision v1", {"": "a/b", "-revision": "v1"}),
        ("vllm serve a/b --revision v1 --tokenizer c/d", {"": "c/d", "-revision": "v1"}),
        ("vllm serve a/b --revision v1 --tokenizer /t", {"": "/t"}),
        ("vllm serve src --tokenizer-revision v1", {}),
    ],
)
def test_the_tokenizer_keeps_its_revision(source, command, wanted):
    printed = flags(command, source)
    assert ("--tokenizer" in printed, "--revision" in printed) == (bool(wanted), False)
    assert {end: printed[f"--tokenizer{end}"] for end in wanted} == wanted


def test_sglang_keeps_the_revision_for_another_repositorys_tokenizer(source):
    assert (
        flags("sglang serve a/b --revision v1 --tokenizer-path c/d", source)["--revision"] == "v1"
    )
    assert "--revision" not in flags("sglang serve a/b --revision v1 --tokenizer-path a/b", source)


def test_code_of_another_revision_is_refused(source):
    assert planned("vllm serve a/b --revision v1 --code-revision v1", source).standalone_command
    with pytest.raises(Refusal, match="--code-revision takes"):
        planned("vllm serve a/b --code-revision v1", source)
    (source / "modeling_own.py").unlink()
    assert planned("vllm serve a/b --code-revision v1", source).standalone_command


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("vllm serve src --hf-config-path other", "another config"),
        ("sglang serve src --decrypted-config-file a.json", "another config"),
        ("""vllm serve src --hf-overrides '{"moe_intermediate_size": 64}'""", "changes moe_int"),
        ("vllm serve src --hf-overrides.text_config.hidden_act gelu", "changes hidden_act"),
        ("vllm serve src --hf-overrides $MORE", "does not expand"),
        (
            """sglang serve src --json-model-override-args '{"quantization_config": {"a": 1}}'""",
            "changes quantization_config",
        ),
    ],
)
def test_another_config_for_the_experts_is_refused(source, command, message):
    with pytest.raises(Refusal, match=message):
        planned(command)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("""--hf-overrides '{"rope_theta":1,"vision_config":{"hidden_size":8}}'""", None),
        ("""--hf-overrides '{"moe_intermediate_size": 192}'""", " --hf-overrides '{}'"),
        (
            """--hf-overrides '{"moe_intermediate_size": 192, "rope_theta": 1}'""",
            """ --hf-overrides '{"rope_theta": 1}'""",
        ),
        ("--hf-overrides.moe_intermediate_size 192 --hf-overrides.a 1k", " --hf-overrides.a 1k"),
    ],
)
def test_an_override_does_not_undo_the_padding(source, given, kept):
    printed = planned(f"vllm serve src -tp 2 {given}").standalone_command
    assert printed.startswith(f"vllm serve OUT -tp 2{f' {given}' if kept is None else kept} --s")


@pytest.mark.parametrize(
    ("program", "dialect", "other", "own"),
    [
        ("vllm serve", "fp8_block", "compressed-tensors", "fp8"),
        ("vllm serve", "int4", "fp8", "compressed-tensors"),
        ("sglang serve --model-path", "fp8_block", "nvfp4_online", "fp8"),  # it would requantize
    ],
)
def test_a_quantization_that_is_not_the_configs_is_refused(model, program, dialect, other, own):
    command = f"{program} '{model(Recipe(dialect, intermediate=256, quantized=())).folder}'"
    with pytest.raises(Refusal, match=f"--quantization {other} is not .* Leave it out"):
        planned(f"{command} --quantization {other}")
    assert planned(command).standalone_command
    assert planned(f"{command} --quantization None").standalone_command
    assert f"--quantization {own}" in planned(f"{command} --quantization {own}").standalone_command
