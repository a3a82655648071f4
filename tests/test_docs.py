"""The manual says what the code does."""

import re
from pathlib import Path

import pytest
import typer

from moeconv.cli import app
from moeconv.experts import EVERY_ACTIVATION
from moeconv.targets import TARGETS
from moeconv.targets.gpus import ARCHS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def support_row(target):
    engines = f" for {', '.join(target.engines)}" if target.engines else ""
    every = target.activations == EVERY_ACTIVATION
    ungated = target.alignment.ungated if "relu2" in target.activations else "-"
    cells = (
        target.format.name,
        target.backend + engines,
        ", ".join(target.archs),
        f"{target.alignment.gated} / {ungated} / {target.alignment.hidden}",
        "all" if every else ", ".join(target.activations),
        "yes" if target.bias else "no",
        "needed" if target.needs_input_scales else "-",
    )
    return f"| {' | '.join(cells)} |"


def test_the_support_table_lists_exactly_the_targets():
    support = (ROOT / "docs/targets.md").read_text().split("## GPUs")[0]
    rows = [line for line in support.splitlines() if line.startswith("| ")][1:]
    assert sorted(rows) == sorted(map(support_row, TARGETS))


def test_the_command_reference_has_every_command_and_flag():
    text = (ROOT / "docs/commands.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        assert f"moeconv {name}" in text
        for parameter in command.params:
            flags = [
                flag for flag in (*parameter.opts, *parameter.secondary_opts) if flag[0] == "-"
            ]
            assert not flags or any(re.search(rf"`{flag}[ `]", text) for flag in flags), (
                name,
                flags,
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    paths = [ROOT / path for path in re.findall(r"`((?:moeconv|tests|scripts)/[\w/.-]+)[` ]", text)]
    assert [path for path in (*links, *paths) if not path.exists()] == []


def test_the_gpu_table_lists_every_card():
    text = (ROOT / "docs/targets.md").read_text()
    for name, arch in ARCHS.items():
        assert f"| {name} | {', '.join(f'{c} {gb}' for c, gb in arch.cards.items())} |" in text
