"""The rules of docs/architecture.md. Each is shown to catch a planted violation."""

import ast
import graphlib
from pathlib import Path

import pytest

import moeconv
from moeconv.checkpoint.families import FAMILIES
from moeconv.engines.serving import ENGINES
from moeconv.formats import FORMATS
from moeconv.targets import BACKENDS
from moeconv.targets.gpus import ARCHS

PACKAGE = Path(moeconv.__file__).parent

# A module may import from its own part, and from any part on an earlier line. Its part is the
# longest of these names that it lies under.
ORDER = """
    errors experts
    runtime
    formats io.limits
    layouts parallel
    stores
    io
    transforms checkpoint
    targets testing
    kernels stores.hub
    shards
    engines
    launch serve
    convert
    serve.vllm serve.sglang
    transfer checks
    convert.resume.finished convert.padding
    convert.run
    engines.plugins api arguments
    cli
    __init__ __main__
"""
LEVEL = {part: level for level, line in enumerate(ORDER.splitlines()) for part in line.split()}

NAMES = {*FORMATS, *BACKENDS, *ARCHS, *ENGINES, *(t for f in FAMILIES for t in f.model_types)}
# Where those names are declared, or must be spelled as another program spells them.
DECLARATIONS = (
    *(f"formats.{name}" for name in FORMATS),
    *(f"{folder}.{name}" for name in BACKENDS for folder in ("targets", "kernels")),
    *(f"{folder}.{name}" for name in ENGINES for folder in ("engines", "launch", "serve")),
    "targets.gpus",
    "checkpoint.dialects",
    "checkpoint.families",
    "testing",
)
# These hold a default or a table, and may still compare nothing with a name.
TABLES = ("cli.commands", "cli.options", "api.demo", "shards.compat", "kernels.libraries")


def sources(planted=None):
    found = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text()
        for path in PACKAGE.rglob("*.py")
    }
    for module, text in (planted or {}).items():
        found[module] += f"\n{text}\n"
    return {module: ast.parse(text) for module, text in found.items()}


def part_of(module):
    return max((part for part in LEVEL if f"{module}.".startswith(f"{part}.")), key=len)


def imports(modules):
    """The modules that each one imports: at its top, in a function, or only for its types."""
    graph = {}
    for module, tree in modules.items():
        names = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names += [f"{node.module}.{alias.name}" for alias in node.names]
        graph[module] = set()
        for name in (n.removeprefix("moeconv.") for n in names if n.startswith("moeconv.")):
            owner = name.rpartition(".")[0]
            candidates = (name, f"{name}.__init__", owner, f"{owner}.__init__")
            graph[module].update([c for c in candidates if c in modules][:1])
    return graph


def upward_imports(modules):
    return [
        f"{module} imports {other}"
        for module, others in imports(modules).items()
        for other in others
        if part_of(other) != part_of(module) and LEVEL[part_of(other)] >= LEVEL[part_of(module)]
    ]


def uses_of_names(modules):
    found = []
    for module, tree in modules.items():
        if module.startswith(DECLARATIONS):
            continue
        nodes = [tree]
        if module in TABLES:
            nodes = [n for n in ast.walk(tree) if isinstance(n, ast.Compare | ast.match_case)]
        found += [
            f"{module}:{leaf.lineno} has {leaf.value!r}"
            for node in nodes
            for leaf in ast.walk(node)
            if isinstance(leaf, ast.Constant) and leaf.value in NAMES
        ]
    return found


def test_the_top_of_the_package_is_folders():
    assert len(list(PACKAGE.glob("*.py"))) <= 5


def test_imports_point_one_way():
    assert upward_imports(sources()) == []


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("layouts.tiles", "import moeconv.cli.commands"),
        ("layouts.tiles", "from moeconv import targets"),
        ("formats.nvfp4", "def late():\n    from moeconv.layouts.tiles import VECTOR"),
        ("stores.hub.store", "from moeconv.engines.serving import serve_command"),
        ("engines.vllm.facts", "from moeconv.serve import startup"),
        ("convert.planning", "from moeconv.serve.vllm import loader"),
    ],
)
def test_an_upward_import_is_caught(module, line):
    (found,) = upward_imports(sources({module: line}))
    assert found.startswith(module)


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(imports(sources())).prepare()
    planted = sources({"stores.store": "from moeconv.io.writer import pack"})
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports(planted)).prepare()


def test_shared_code_names_no_family_format_backend_gpu_or_engine():
    assert uses_of_names(sources()) == []


@pytest.mark.parametrize("module", ["layouts.tiles", "serve.startup"])
@pytest.mark.parametrize(
    "code",
    [
        "match backend:\n    case 'trtllm':\n        pass",
        "backend.startswith('cutlass')",
        "arch == 'sm100'",
        "engine != 'vllm'",
        "{'nvfp4': 16}[format]",
        "model_type in ('gpt_oss',)",
    ],
)
def test_a_branch_on_a_name_is_caught(module, code):
    (found,) = uses_of_names(sources({module: code}))
    assert found.startswith(module)


def test_the_product_needs_no_test_library():
    for path in PACKAGE.rglob("*.py"):
        assert "unittest" not in path.read_text(), path
