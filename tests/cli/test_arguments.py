"""Empty arguments and URLs, for every argument of every command and function."""

import inspect
import json
import os
import pickle
import typing
from pathlib import Path

import pytest
from typer.core import TyperArgument
from typer.main import get_group
from typer.testing import CliRunner

import moeconv
from moeconv import Refusal
from moeconv.cli import app
from tests.outputs import run

COMMANDS = get_group(app).commands
TEXTS = [
    pytest.param(command, parameter, id=f"{command} {parameter.name}")
    for command in COMMANDS
    for parameter in COMMANDS[command].params
    if parameter.metavar not in (None, "N")  # a switch, or a number
]
LOCATIONS = [
    case
    for case in TEXTS
    if case.values[1].name in ("source", "out", "destination", "path", "repo", "push", "base_model")
]


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    yield
    assert os.listdir(here) == []


def failure(command, parameter, value):
    """The command's JSON, and the name that its help has for the parameter."""
    words = [command, "--json"]
    for other in COMMANDS[command].params:
        if isinstance(other, TyperArgument):
            words.append(value if other is parameter else "absent")
        elif other.required or other is parameter:
            words += [other.opts[0], value if other is parameter else "absent"]
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 2
    names = [parameter.metavar] if isinstance(parameter, TyperArgument) else parameter.opts
    document = json.loads(result.stdout)
    assert document["cause"].split()[0] in names and "hunter2" not in result.output
    return document


@pytest.mark.parametrize(("command", "parameter"), TEXTS)
def test_an_empty_argument_is_refused_by_name(command, parameter):
    for value in ("", " \t"):
        document = failure(command, parameter, value)
        assert document["code"] == "bad_option" and "is empty" in document["cause"]


@pytest.mark.parametrize(("command", "parameter"), LOCATIONS)
def test_a_url_is_refused_by_name_and_not_repeated(command, parameter):
    for value in (
        "s3://me:hunter2@bucket/x",
        "https://me:hunter2@host.invalid/x?signature=hunter2",
    ):
        assert failure(command, parameter, value)["code"] == "unsupported_location"


@pytest.mark.parametrize(
    "url", ["s3://b/x?y", "GS://b", "az://", "hf://o/m", "file:///x", "x+y://b"]
)
def test_a_url_does_not_become_a_folder_by_way_of_a_path(source, url):
    for out in (url, Path(url), f" {url}", f"./{url}", Path("s3://b/x").absolute()):
        with pytest.raises(Refusal) as raised:
            moeconv.shard(source, out, verify=False)
        assert raised.value.code == "unsupported_location"


def test_a_url_as_the_launch_commands_model_is_refused():
    with pytest.raises(Refusal) as raised:
        moeconv.plan(gpu="H200", launch="vllm serve s3://key:hunter2@bucket/model")
    assert raised.value.code == "unsupported_location" and "hunter2" not in str(raised.value)


def test_a_usage_error_does_not_repeat_a_urls_secrets():
    result = run("inspect", "a", "https://me:hunter2@host.invalid/x?signature=hunter2")
    assert result.returncode == 2 and "https://host.invalid/x" in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize("name", ["run:2", "12:30:00/shards", "s3/bucket", "a: b/c", " x"])
def test_a_folder_may_have_a_colon_or_a_space(source, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    moeconv.shard(source, name, verify=False)
    assert (tmp_path / name / "moeconv.json").is_file()


def test_load_rank_takes_no_empty_argument():
    for name in ("out", "device", "backend", "arch"):
        with pytest.raises(Refusal, match=f"{name}.* is empty"):
            moeconv.load_rank(**{"out": "absent", "rank": 0, name: ""})


def test_the_functions_keep_their_types_and_can_be_sent_to_another_process():
    assert typing.get_type_hints(moeconv.shard)["tp"] == int | None
    assert [*inspect.signature(moeconv.merge).parameters][:2] == ["out", "destination"]
    assert pickle.loads(pickle.dumps(moeconv.shard)) is moeconv.shard
