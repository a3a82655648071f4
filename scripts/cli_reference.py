"""The command reference, docs/cli.md, from the Typer app. scripts/docs runs this."""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

from typer.core import TyperArgument
from typer.main import get_group

from moeconv.cli import app

PAGE = Path(__file__).parents[1] / "docs/cli.md"


def page():
    group = get_group(app)
    users = defaultdict(list)  # of each option
    for name, command in group.commands.items():
        for option in _options(command):
            users[option].append(name)
    by_users = defaultdict(list)
    for option, names in users.items():
        by_users[tuple(names)].append(option)

    blocks = [
        "# Commands",
        "<!-- scripts/docs writes this page from the help in moeconv/cli/. Edit that. -->",
        "`moeconv COMMAND --help` has more examples, and `moeconv --version` prints the version.",
        *map(_wrap, _markdown(group.help).split("\n\n")[1:]),
    ]
    for name, command in group.commands.items():
        example = command.epilog.splitlines()[2].strip()  # after Typer's \b, and the heading
        blocks += [f"## {name}", f"`{_usage(command)}`", _wrap(_markdown(command.help))]
        blocks += [f"```sh\n{example}\n```", _list(by_users.pop((name,), []))]

    blocks.append("## Shared options")
    for names, options in by_users.items():
        whose = "Every command" if len(names) == len(group.commands) else ", ".join(names)
        blocks += [f"**{whose}**", _list(options)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _usage(command):
    words = ["moeconv", command.name]
    for parameter in command.params:
        if isinstance(parameter, TyperArgument):
            words.append(parameter.metavar if parameter.required else f"[{parameter.metavar}]")
        elif parameter.required:
            words += [min(parameter.opts, key=len), parameter.metavar]
    return " ".join(words)


def _options(command):
    for option in command.params:
        if not isinstance(option, TyperArgument):
            first, *others = (*option.opts, *option.secondary_opts)
            flags = [first if option.is_flag else f"{first} {option.metavar}", *others]
            yield f"`{'`, `'.join(flags)}`: {_markdown(option.help)}"


def _markdown(text):
    """With flags and the names of arguments as code."""
    return re.sub(r"--[a-z-]+|\b(?:SRC|OUT|PATH|FROM|TO|HF_HOME)\b", r"`\g<0>`", text)


def _wrap(text, **options):
    return textwrap.fill(" ".join(text.split()), 120, break_on_hyphens=False, **options)


def _list(items):
    return "\n".join(_wrap(f"- {item}", subsequent_indent="  ") for item in items)


if __name__ == "__main__":
    PAGE.write_text(page())
