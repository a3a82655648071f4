import pytest

from tests.producers import NAMES, exported


def test_an_exporter_is_refused_in_the_quick_tier(monkeypatch):
    monkeypatch.setenv("MOECONV_TEST_QUICK", "1")
    with pytest.raises(RuntimeError, match="no exporter"):
        exported(next(iter(NAMES)))
