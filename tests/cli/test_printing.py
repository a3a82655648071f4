"""What the commands print for people."""

import pytest
import yaml
from typer.testing import CliRunner

import moeconv
from moeconv.cli.commands import app
from moeconv.testing.synthetic import Synthetic


@pytest.fixture
def source(tmp_path):
    return Synthetic(experts=16, hidden=256).write(tmp_path / "model")


def printed(*words, **options):
    result = CliRunner().invoke(app, list(map(str, words)), env={"COLUMNS": "80"}, **options)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_comparison_fits_80_columns_and_says_what_is_fine(source):
    lines = printed("plan", source, "--gpu", "B200").splitlines()
    start = next(n for n, line in enumerate(lines) if line.startswith("Backend"))
    stop = next(n for n, line in enumerate(lines) if line.startswith(("(1)", "For another")))
    words = " ".join(lines[start:stop]).split()
    assert max(map(len, lines[start:stop])) <= 80 and "-" not in words
    assert "loads and fits" in lines[start + 1] and "an even split cuts a scale block" in " ".join(
        words
    )


def test_a_comparison_says_when_nothing_fits(tmp_path):
    source = Synthetic(experts=256, hidden=7168, intermediate=32768, layers=4)
    text = printed("plan", source.write(tmp_path, sparse=True), "--gpu", "L4")
    assert "None of these" in text and "too large" in text and "loads and fits" not in text


def test_inspect_prints_the_command_that_shard_did(source, tmp_path):
    made = moeconv.shard(source, tmp_path / "out", tp=2, verify=False)
    assert made.serve_command in printed("inspect", made.path)


def test_a_manifest_is_printed_so_that_it_can_be_saved(source):
    manifest = "\n".join(
        f"---\nname: {name}\ncommand: [vllm, serve, m, -ep, -dp, '{size}']"
        for name, size in (("prefill", 2), ("decode", 4))
    )
    text = printed("plan", source, "--gpu", "B200", "--launch", "-", input=manifest)
    said, _, saved = text.partition("Serve with:\n")
    assert "prefill: expert TP 1 and EP 2" in said and "decode: expert TP 1 and EP 4" in said
    assert [each["name"] for each in yaml.safe_load_all(saved)] == ["prefill", "decode"]


def test_a_script_is_printed_with_its_tabs(source):
    start = "cat > a.txt <<-END\n\ta\tb\n\tEND\n"  # with spaces, it would never end
    text = printed("plan", source, "--gpu", "B200", "--launch", f"{start}vllm serve m")
    assert text.partition("Serve with:\n")[2].startswith(start)


def test_the_help_has_an_example_of_launch():
    assert "--launch" in printed("--help").partition("Examples:")[2]
