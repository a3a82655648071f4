"""The manual says what the code does."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import moeconv
from moeconv.checkpoint.families import FAMILIES
from moeconv.engines.serving import ENGINES
from moeconv.errors.problems import CODES, HEURISTICS
from moeconv.experts import USUAL_ACTIVATIONS
from moeconv.formats import FORMATS
from moeconv.io import limits
from moeconv.targets import TARGETS
from moeconv.targets.gpus import ARCHS
from tests.producers import FAMILY_NAMES, NAMES
from tests.release_table import release_list, release_table

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def section(page, heading):
    return (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n#")[0]


def table_rows(text):
    return [line for line in text.splitlines() if line.startswith("| ")][1:]


def quoted(text):
    return re.findall(r"`(\w+)`", text)


def target_row(target):
    served = [
        engine.title
        for engine in ENGINES.values()
        if (target.backend, target.format.name) in engine.bindings
        and engine.name in (target.engines or ENGINES)
    ]
    takes = ", ".join(target.activations).replace(", ".join(USUAL_ACTIVATIONS), "usual")
    ungated = target.alignment.ungated if "relu2" in target.activations else "-"
    cells = (
        target.backend,
        f"{target.format.name}†" if target.needs_input_scales else target.format.name,
        ", ".join(target.archs),
        f"{target.alignment.gated}/{ungated}/{target.alignment.hidden}",
        f"{takes}; biases" if target.bias else takes,
        "both" if len(served) == 2 else ", ".join(served) or "none",
    )
    return f"| {' | '.join(cells)} |"


def test_the_table_of_targets_lists_exactly_the_targets_and_their_engines():
    rows = table_rows(section("support.md", "Targets"))
    assert sorted(rows) == sorted(target_row(t) for t in TARGETS if t.kernel_ready)


def test_the_table_of_gpus_lists_every_card():
    assert table_rows(section("support.md", "GPUs")) == [
        f"| {name} | {', '.join(arch.cards)} |" for name, arch in ARCHS.items()
    ]


def test_the_formats_and_the_limits_on_input_are_the_codes():
    text = section("support.md", "Checkpoints")
    assert sorted(quoted("".join(table_rows(text)))) == sorted(FORMATS)
    assert (
        f"{limits.TENSORS:,} tensors, {limits.LAYERS:,} layers, {limits.EXPERTS:,} experts in a "
        f"layer and {limits.RANKS:,} ranks"
    ) in " ".join(text.split())


def test_each_model_type_is_listed_once_by_how_it_is_tested():
    bullets = section("support.md", "Families").split("\n\n")[1].split("- **")[1:]
    every_target, portable, neither = (quoted(bullet) for bullet in bullets)
    known = [name for family in FAMILIES for name in family.model_types]
    assert sorted([*every_target, *portable, *neither]) == sorted(known)
    on_every_target, on_portable = (
        {name.partition("-")[0] for name in names} & {*known} for names in (NAMES, FAMILY_NAMES)
    )
    # A model's other names stand in brackets after the one that is exported.
    first = [set(quoted(re.sub(r"\(.*?\)", "", bullet, flags=re.DOTALL))) for bullet in bullets]
    assert first[:2] == [on_every_target, on_portable - on_every_target]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def dead_links(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        path = page.parent / (name or page.name)
        return path.exists() and (not anchor or anchor in anchors(path))

    links = re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())
    return [link for link in links if not leads_somewhere(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    paths = re.findall(r"`((?:moeconv|tests|scripts)/[\w/.-]+)[` ]", page.read_text())
    assert dead_links(page) + [path for path in paths if not (ROOT / path).exists()] == []


def test_a_link_to_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A `rank`'s size\n```\n# b\n```\n[1](a.md#a-ranks-size) [2](#b) [3](c.md)")
    assert dead_links(page) == ["#b", "c.md"]


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (ROOT / "docs/python.md").read_text(), {}
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert names["report"].ok and names["output"].shape == (1, 512)


def test_the_format_page_has_every_key_of_the_manifest(tmp_path):
    moeconv.demo(tmp_path)
    manifest = json.loads((tmp_path / "shards/moeconv.json").read_text())
    keys = [row.split("|")[1] for row in table_rows(section("format.md", "The manifest"))]
    assert sorted(quoted("".join(keys))) == sorted(manifest)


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


def test_the_table_of_releases_is_the_codes():
    page = (ROOT / "docs/releases.md").read_text()
    assert release_list() in page and release_table().strip() in page
