import shutil
import time

import pytest

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.hub.standin import StandIn

SOURCE_CARD = "---\nlicense: apache-2.0\nlibrary_name: transformers\n---\n# The source\n"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with StandIn(tmp_path / "home") as hub:
        hub.point_client(monkeypatch)
        yield hub


@pytest.fixture
def waits(monkeypatch):
    """The pauses between retries, which are noted and not taken."""
    noted, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda s: noted.append(s) if s >= 1 else sleep(s))
    return noted


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folder = Synthetic(experts=4, hidden=512, intermediate=256).write(tmp_path_factory.mktemp("in"))
    (folder / "README.md").write_text(SOURCE_CARD)
    (folder / "LICENSE").write_text("The licence.\n")
    (folder / "NOTICE é #1.txt").write_text("The notice.\n")
    (folder / "__init__.py").write_text("")
    return folder


@pytest.fixture(scope="session")
def convert(source, tmp_path_factory):
    """Outputs are shared between tests: change only a copy."""
    made = {}

    def convert(**options):
        if (key := repr(options)) not in made:
            out = tmp_path_factory.mktemp("out") / "shards"
            made[key] = moeconv.shard(source, out, **{"tp": 4, "verify": False, **options}).path
        return made[key]

    return convert


@pytest.fixture
def shards(convert, tmp_path):
    return shutil.copytree(convert(), tmp_path / "shards")
