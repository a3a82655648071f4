"""The scripts install nothing that the locks do not name."""

import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
LOCKS = sorted((ROOT / "requirements").glob("*.txt"))


def lines(lock):
    return [line for line in lock.read_text().splitlines() if not line.startswith("#")]


def locked_here(lock):
    pins = [Requirement(line) for line in lines(lock)]
    return {pin.name: pin.specifier for pin in pins if not pin.marker or pin.marker.evaluate()}


@pytest.mark.parametrize("lock", LOCKS, ids=lambda lock: lock.name)
def test_a_lock_has_names_and_versions_and_no_address(lock):
    assert lines(lock)
    for line in lines(lock):
        assert re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/:@]+)?", line)


def test_the_lock_is_within_the_ranges_that_users_get():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    locked = locked_here(ROOT / "requirements/main.txt")
    for wanted in map(
        Requirement, project["dependencies"] + project["optional-dependencies"]["test"]
    ):
        (pin,) = locked[canonicalize_name(wanted.name)]
        assert pin.version in wanted.specifier, "run scripts/lock"


@pytest.mark.skipif(Path(sys.prefix).name != ".venv-test", reason="not the scripts' environment")
def test_all_that_is_installed_is_locked():
    locked = locked_here(ROOT / "requirements/main.txt")
    for package in metadata.distributions(
        path=[p for p in sys.path if p.endswith("site-packages")]
    ):
        if (name := canonicalize_name(package.name)) not in ("moeconv", "pip"):
            assert package.version in locked[name], name
