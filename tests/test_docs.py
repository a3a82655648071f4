"""The manual says what the code does."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import moeconv
from moeconv.cli import app
from moeconv.errors.problems import CODES, HEURISTICS
from moeconv.experts import USUAL_ACTIVATIONS
from moeconv.targets import TARGETS
from moeconv.targets.gpus import ARCHS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def support_row(target):
    engines = f" for {', '.join(target.engines)}" if target.engines else ""
    listed = ", ".join(target.activations).replace(", ".join(USUAL_ACTIVATIONS), "usual")
    ungated = target.alignment.ungated if "relu2" in target.activations else "-"
    cells = (
        target.format.name,
        target.backend + engines,
        ", ".join(target.archs),
        f"{target.alignment.gated} / {ungated} / {target.alignment.hidden}",
        listed,
        "yes" if target.bias else "no",
        "needed" if target.needs_input_scales else "-",
    )
    return f"| {' | '.join(cells)} |"


def test_the_support_table_lists_exactly_the_targets():
    support = (ROOT / "docs/targets.md").read_text().split("## Portable")[0]
    rows = [line for line in support.splitlines() if line.startswith("| ")][1:]
    assert sorted(rows) == sorted(support_row(t) for t in TARGETS if t.kernel_ready)


def test_the_command_reference_has_every_command_and_flag():
    text = (ROOT / "docs/commands.md").read_text()
    for name, command in app.commands.items():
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


def test_the_worked_example_has_the_demos_shapes_and_row_order(tmp_path):
    text = (ROOT / "docs/architecture.md").read_text()
    moeconv.demo(tmp_path)
    source = load_file(tmp_path / "checkpoint/model-00001-of-00002.safetensors")
    stored = load_file(tmp_path / "shards/rank-3/layer-000.safetensors")
    prefix = "model.layers.0.mlp.experts"
    for tensors, names in (
        (source, [f"0.{p}_proj.weight{s}" for p in ("gate", "down") for s in ("", "_scale")]),
        (stored, [f"gemm{n}_weights{s}" for n in (1, 2) for s in ("", "_scale")]),
    ):
        assert " | ".join(f"`{list(tensors[f'{prefix}.{n}'].shape)}`" for n in names) in text
    assert "u576 u578 u580 ... u590 g576 g578 ... g590 u577" in text
    gate, up = (source[f"{prefix}.0.{role}_proj.weight"] for role in ("gate", "up"))
    rows = torch.cat([up[576:591:2], gate[576:591:2], up[577:578]])
    assert torch.equal(stored[f"{prefix}.gemm1_weights"][0, :17], rows)


@pytest.mark.parametrize("page", ["architecture.md", "extending.md"])
def test_paths_within_the_package_exist(page):
    text = (ROOT / "docs" / page).read_text()
    paths = re.findall(r"`([a-z_]+/[a-z_/0-9]*(?:\.py)?)`", text)
    roots = (ROOT, ROOT / "moeconv", ROOT / "moeconv/checkpoint", ROOT / "moeconv/engines")
    missing = {path for path in paths if not any((root / path).exists() for root in roots)}
    assert len(paths) > 20 and missing <= {"origin/"}


def test_troubleshooting_has_every_code_and_says_which_can_be_allowed():
    text = (ROOT / "docs/troubleshooting.md").read_text()
    overridable, _, _ = text.partition("## The command")
    for part, codes in ((text, CODES), (overridable, HEURISTICS)):
        assert sorted(re.findall(r"^\| `(\w+)` \|", part, re.MULTILINE)) == sorted(codes)
