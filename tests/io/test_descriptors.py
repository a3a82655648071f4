import os

import psutil
import pytest

from moeconv.errors import Refusal
from moeconv.io import descriptors
from moeconv.stores.store import Folder, read


@pytest.fixture
def store(tmp_path):
    for number in range(10):
        (tmp_path / str(number)).write_bytes(bytes([number]) * 8)
    return Folder(tmp_path)


def held(store):
    return [f.path for f in psutil.Process().open_files() if f.path.startswith(str(store.path))]


def test_a_kept_file_is_opened_once(store, monkeypatch):
    opened, open_file = [], os.open
    monkeypatch.setattr(os, "open", lambda *a: opened.append(a[0]) or open_file(*a))
    with descriptors.files_kept_open():
        assert [read(store, name, 2, 1)[0] for name in "12121"] == [1, 2, 1, 2, 1]
    assert list(map(os.path.basename, opened)) == ["1", "2"] and not held(store)


def test_few_files_are_kept_and_none_after_an_error(store):
    with pytest.raises(Refusal, match="ended"), descriptors.files_kept_open():
        assert [read(store, str(n % 10), 0, 1)[0] for n in range(20)] == [*range(10)] * 2
        assert 0 < len(held(store)) < 10
        read(store, "3", 4, 8)
    assert not held(store)
