import pytest

from tests.promises import released


def test_an_absent_release_fails_and_says_to_fetch_the_history(tmp_path):
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as raised:
        released.unpack("0" * 40, tmp_path)
    assert raised.type is pytest.fail.Exception and "git fetch --unshallow" in str(raised.value)
