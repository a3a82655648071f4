"""The rules of docs/architecture.md."""

import ast
from pathlib import Path

import moeconv
from moeconv.checkpoint.families import FAMILIES
from moeconv.formats import FORMATS
from moeconv.targets import BACKENDS

PACKAGE = Path(moeconv.__file__).parent

# A module may import its own package, and anything on an earlier line.
LAYERS = [
    "errors limits",
    "dtypes experts arrays progress spans jsonfile paths",
    "partition workers",
    "formats layouts cluster processes",
    "steps values",
    "kernels checkpoint",
    "cutting",
    "shards",
    "calls engines",
    "hub",
    "sources",
    "checks",
    "convert",
    "cli",
    "__init__ __main__",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
# The plugins fetch from the Hub, and a model card prints their serve command.
EXCEPTIONS = {("engines", "hub")}


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield path.relative_to(PACKAGE), ast.parse(path.read_text())


def imported_parts(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "moeconv":
            yield from (alias.name for alias in node.names if alias.name in LEVEL)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("moeconv."):
            yield node.module.split(".")[1]


def test_imports_point_one_way():
    upward = {
        (own, other)
        for path, tree in modules()
        for other in imported_parts(tree)
        if other != (own := Path(path.parts[0]).stem) and LEVEL[other] >= LEVEL[own]
    }
    assert upward <= EXCEPTIONS


def test_shared_code_compares_nothing_with_the_name_of_a_family_format_or_backend():
    names = {*FORMATS, *BACKENDS, *(name for family in FAMILIES for name in family.model_types)}
    branches = [
        f"{path}:{node.lineno}"
        for path, tree in modules()
        if path.parts[0] != "engines" and path.name != "synthetic.py"  # these imitate others' code
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
        and any(isinstance(leaf, ast.Constant) and leaf.value in names for leaf in ast.walk(node))
    ]
    assert branches == []
