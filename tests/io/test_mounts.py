"""Mounts that report no size, or have no locks."""

import errno
import fcntl
import os

import pytest

import moeconv
from moeconv import Unavailable
from moeconv.io.space import require_space


def report(monkeypatch, blocks):
    full = os.statvfs_result((4096, 4096, blocks, 0, 0, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: full)


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def test_only_a_disk_that_has_a_size_can_be_full(tmp_path, monkeypatch):
    report(monkeypatch, blocks=0)
    require_space(tmp_path / "new", 2**40)
    monkeypatch.setattr(os, "statvfs", failing(errno.ENOSYS))
    require_space(tmp_path / "new", 2**40)
    report(monkeypatch, blocks=1000)
    with pytest.raises(Unavailable, match="needs 1 B, and its disk has 0 B free"):
        require_space(tmp_path / "new", 1)


def test_a_mount_whose_locks_fail_with_the_kernels_own_number_is_written(source, out, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(524))
    assert moeconv.verify(moeconv.shard(source, out, verify=False).path).ranks == [0]
