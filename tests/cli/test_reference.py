"""docs/cli.md, and the help that it is made of."""

import re
import shlex

import pytest
from typer.main import get_group

from moeconv.cli import app
from scripts.cli_reference import PAGE, page

COMMANDS = get_group(app).commands


def test_the_page_is_up_to_date():
    assert PAGE.read_text() == page(), "run scripts/docs"


@pytest.mark.parametrize("name", COMMANDS)
def test_the_page_has_every_spelling_and_the_examples_parse(name):
    command, text = COMMANDS[name], page()
    flags = [flag for p in command.params for flag in (*p.opts, *p.secondary_opts) if "-" in flag]
    assert [flag for flag in flags if not re.search(f"`{flag}[ `]", text)] == []
    examples = re.findall(f"moeconv {name}(.*)", command.epilog)
    assert examples
    for example in examples:
        command.make_context(name, shlex.split(example))  # raises on a usage error
