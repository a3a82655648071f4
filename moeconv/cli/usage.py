"""Usage errors that name what the user typed."""

from collections.abc import Collection
from itertools import pairwise
from typing import Any

from moeconv.errors.problems import Problem
from moeconv.stores.paths import without_url_secrets


def usage_problem(error: Any, words: list[str], commands: Collection[str]) -> Problem:
    """Typer exports only the base class of its errors, so they are told apart by their fields."""
    command = next((word for word in words if word in commands), None)
    given = [value for flag, value in pairwise(words) if flag == "--launch"]
    if any(" " not in value and not value.startswith(("@", "-")) for value in given):
        cause = "Put the whole command after --launch in quotes, or in a file as --launch @FILE"
    elif not hasattr(error, "possibilities"):
        cause = error.format_message()
    elif command and error.ctx.parent is None:
        cause = f"Put {words[0]} after `{command}`"
    else:
        cause = _no_such_option(error, words)
    if not cause.endswith((".", "?")):
        cause += "."
    program = f"moeconv {command}" if command else "moeconv"
    return Problem("bad_option", without_url_secrets(cause), f"See `{program} --help`.")


def _no_such_option(error: Any, words: list[str]) -> str:
    # Typer reads an unknown -word as letters, and names only the first.
    known = {flag for parameter in error.ctx.command.params for flag in parameter.opts}
    flags = (word.partition("=")[0] for word in words)
    unknown = (flag for flag in flags if flag.startswith(error.option_name) and flag not in known)
    cause = f"No such option: {next(unknown, error.option_name)}."
    if error.possibilities:
        cause += f" Did you mean {' or '.join(error.possibilities)}?"
    return cause
