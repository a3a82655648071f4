import os

from moeconv.io.locks import Lock


def before_first_listing_returns(monkeypatch, act):
    def listdir(path):
        monkeypatch.undo()
        names = os.listdir(path)
        act()
        return names

    monkeypatch.setattr(os, "listdir", listdir)


def test_holders_that_leave_together_remove_the_lock(tmp_path, monkeypatch):
    first, second, own = Lock(top := tmp_path / "work"), Lock(top), Lock(top / "ranks")
    assert first.acquire(shared=True) and second.acquire(shared=True) and own.acquire()
    before_first_listing_returns(monkeypatch, lambda: (own.release(), second.release()))
    first.release()
    assert not top.exists()


def test_a_holder_that_leaves_does_not_remove_a_newer_lock(tmp_path, monkeypatch):
    first, second, newer, late = (Lock(tmp_path / "work") for _ in range(4))
    assert first.acquire(shared=True) and second.acquire(shared=True)
    before_first_listing_returns(monkeypatch, lambda: (second.release(), newer.acquire()))
    first.release()
    assert not late.acquire()
    newer.release()
