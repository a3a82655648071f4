from pathlib import Path

import pytest

from moeconv import Unavailable
from moeconv.engines.serving import ENGINES
from moeconv.serve import releases

VLLM = ENGINES["vllm"]


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_the_engine_tests_and_the_manual_have_the_tested_release(engine):
    root = Path(__file__).parents[2]
    release = engine.tested_releases[-1]
    pinned = (root / "requirements/engines-no-deps.txt").read_text().split()
    assert f"{engine.name}=={release}" in pinned
    assert f"{engine.title} {release}" in (root / "docs/serving.md").read_text()


def test_a_tested_release_gets_no_warning_and_no_blame(monkeypatch, caplog):
    monkeypatch.setattr(releases, "version", lambda _: f"{VLLM.tested_releases[0]}+cu130")
    with pytest.raises(AttributeError), releases.release_checked(VLLM):
        raise AttributeError
    assert not caplog.text


def test_another_release_is_named(monkeypatch, caplog):
    monkeypatch.setattr(releases, "version", lambda _: "9.9.0")
    with releases.release_checked(VLLM):
        assert "and this is 9.9.0" in caplog.text
    message = "does not work with vLLM 9.9.0. Install vLLM 0.*moeconv pad.*no moe_config"
    with pytest.raises(Unavailable, match=message), releases.release_checked(VLLM):
        raise AttributeError("no moe_config")
