"""Every problem has a code, which reaches the JSON."""

import ast
import pickle
from pathlib import Path

import pytest

import moeconv
from moeconv.errors import allowed_codes, let_through
from moeconv.errors.problems import CODES, Problem

PACKAGE = Path(moeconv.__file__).parent


def without_a_code(text):
    return [
        node.lineno
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", "") in ("Refusal", "CheckFailed", "Unavailable", "Damaged")
        and "code" not in (keyword.arg for keyword in node.keywords)
    ]


def test_every_error_is_raised_with_a_code():
    found = {path: without_a_code(path.read_text()) for path in PACKAGE.rglob("*.py")}
    assert {path: lines for path, lines in found.items() if lines} == {}
    assert without_a_code("raise Refusal('No.')") == [1]


def test_a_problem_survives_the_way_from_a_worker():
    problem = Problem("zero_run", "It has zeros.", "Get it again.")
    error = pickle.loads(pickle.dumps(moeconv.Refusal.of(problem)))
    assert (error.problem, str(error)) == (problem, "It has zeros. Get it again.")


def test_only_the_allowed_code_is_let_through():
    found = [Problem("zero_run", "Zeros."), Problem("zero_scale", "A scale is 0.")]
    assert let_through(found, allowed_codes(["zero_scale", "zero_run"])) == [
        "zero_run",
        "zero_scale",
    ]
    with pytest.raises(moeconv.Refusal, match="--allow zero_scale") as refused:
        let_through(found, allowed_codes("zero_run"))
    assert refused.value.code == "zero_scale"


@pytest.mark.parametrize("code", ["bad_values", "zero-run", ""])
def test_a_refusal_that_is_certain_cannot_be_allowed(code):
    assert "bad_values" in CODES
    with pytest.raises(moeconv.Refusal, match="--allow takes no"):
        allowed_codes([code])
