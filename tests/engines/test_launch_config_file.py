"""A launch command's --config file. The engines' folders hold the same reading to their parsers."""

import pytest

from moeconv import Refusal
from tests.engines.harness.pasted import parse_launch

KEY = "Zq7x9Wv3"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MERGES = "a0: &a0 {x: y}\n"
MERGES += "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))


@pytest.fixture
def launch(tmp_path):
    def read(text, program="vllm serve m", name="a.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return parse_launch(f"{program} --config {tmp_path / name}")

    return read


@pytest.mark.parametrize(
    ("line", "ep"),
    [
        ("enable-expert-parallel: yes", 2),
        ("enable-expert-parallel: false", 1),
        ("no-enable-expert-parallel: true", 1),
        ("no-enable-expert-parallel: false", 1),
        ("disable-expert-parallel: true", 1),
    ],
)
def test_a_switch(launch, line, ep):
    assert launch(f"tensor-parallel-size: 2\n{line}").engine_args.parallel.ep == ep


def test_values_are_text_and_aliases_are_followed(launch):
    read = launch("a: &n 2\ntensor-parallel-size: *n\nrevision: 2025-06-30\ntokenizer: null")
    assert read.engine_args.parallel.tp == 2
    assert (read.settings.get("revision"), read.settings.get("tokenizer")) == ("2025-06-30", None)


def test_an_object_is_replaced_whole(launch):
    text = "kernel-config: {moe_backend: triton}"
    assert launch(text).engine_args.backend == "triton"
    assert launch(text, "vllm serve m --kernel-config '{}'").engine_args.backend == "auto"
    assert launch(text, "vllm serve m --kernel-config.other 1").engine_args.backend == "auto"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"tensor-parallel-size: 2\n\tapi-key: {KEY}", "not valid YAML, at line 2"),
        (f"api-key: *{KEY}", "not valid YAML"),
        (f"api-key: !{KEY} a", "not valid YAML"),
        (f"api-key: {KEY}\0", "not valid YAML"),
        (f"api-key: !!int {KEY}", "Put it in quotes"),
        (f"api-key: !!bool {KEY}", "Put it in quotes"),
        ("served-model-name: 2025-06-31", "Put it in quotes"),
        ("additional-config: {day: 2025-06-30}", "Put dates in quotes"),
        (f"tensor-parallel-size: 2\n  api-key {KEY}", "whole number"),
        (f"moe-backend: triton\n  api-key {KEY}", "engine's names"),
        ("moe-backend: 3", "engine's names"),
        (f"eplb-config: {KEY}", "not a JSON object"),
        (f"additional-config: '{{a: {KEY}}}'", "not valid JSON"),
        (f"api-key {KEY}: 1", "no flag's name"),
        (f"api-key {KEY}", "not a YAML mapping"),
        ("3: 4", "no flag's name"),
        ("tensor-parallel-size: [2, 4]", "does not take"),
        ("tensor-parallel-size: true", "no value"),
        ("tensor-parallel-size:", "whole number"),
        ("enable-lora: 'false'", "does not take"),
        ('tokenizer: "\\ud800"', "does not take"),
        ("a: &a [*a]", "aliases"),
        pytest.param(BOMB, "aliases", id="bomb"),
        pytest.param(MERGES, "aliases", id="merges"),
        pytest.param("a: " + "[" * 5000, "levels", id="deep"),
        pytest.param("#" * 2**18, "has over", id="large"),
        pytest.param("model: m".encode("utf-16"), "Save it as UTF-8", id="utf-16"),
    ],
)
def test_what_an_engine_would_stop_at_is_refused_and_not_quoted(launch, text, message):
    with pytest.raises(Refusal, match=message) as refused:
        launch(text)
    assert KEY not in str(refused.value)


def test_the_name_must_end_in_yaml(launch):
    with pytest.raises(Refusal, match="End its name in .yaml"):
        launch("{}", name="a.json")
