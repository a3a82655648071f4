"""How a model's layers are shared out among the workers."""

import errno
import os
import threading

import pytest

import moeconv
from moeconv.convert.write_layer import balanced
from moeconv.shards.output_dir import OutputDir
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return Synthetic("nvfp4", 24, 512, 512, layers=1).write(tmp_path_factory.mktemp("source"))


def on_writer_thread():
    return threading.current_thread().name.startswith("moeconv-writer")


@pytest.mark.parametrize(
    ("layers", "ranks", "units"),
    [
        (2, 4, [(1, True)] * 8),
        (4, 4, [(1, False)] * 16),
        (16, 4, [(4, False)] * 16),
        (24, 4, [(4, False)] * 16 + [(2, False)] * 16),
        (24, 1, [(1, False)] * 16 + [(1, True)] * 8),
    ],
)
def test_few_layers_are_shared_out_among_16_workers(layers, ranks, units):
    shares = list(balanced([(str(n), [*range(ranks)]) for n in range(layers)], 16))
    assert [(len(share.ranks), share.threaded) for share in shares] == units
    assert len({(share.prefix, rank) for share in shares for rank in share.ranks}) == layers * ranks


def test_a_spare_workers_thread_writes_the_same_bytes(one_layer, tmp_path, monkeypatch):
    pwrite, helped = os.pwrite, set()
    monkeypatch.setattr(os, "pwrite", lambda *a: helped.add(on_writer_thread()) or pwrite(*a))
    alone = moeconv.shard(one_layer, tmp_path / "alone", workers=1, verify=False).path
    assert helped == {False}
    both = moeconv.shard(one_layer, tmp_path / "both", workers=2, verify=False).path
    assert helped == {False, True}
    assert digests(both) == digests(alone)


@pytest.mark.parametrize("room", [0.5, 1], ids=["midway", "at the last byte"])
def test_its_failed_write_stops_the_run(one_layer, tmp_path, monkeypatch, room):
    whole = moeconv.shard(one_layer, tmp_path / "whole", workers=1, verify=False).path
    pwrite, limit = os.pwrite, room * next(whole.glob("rank-0/*")).stat().st_size

    def until_full(descriptor, data, offset):
        if on_writer_thread() and offset + len(data) >= limit:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data, offset)

    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", until_full)
        with pytest.raises(moeconv.Unavailable, match=f"{out}/.*: No space left.*same command"):
            moeconv.shard(one_layer, out, workers=2, verify=False)
    assert [*out.glob("rank-*/*"), *out.rglob("*.part")] == []
    assert digests(moeconv.shard(one_layer, out, workers=2, verify=False).path) == digests(whole)


def test_common_is_written_first_where_its_nans_are_refused(one_layer, tmp_path, monkeypatch):
    commit, order = OutputDir.commit, []
    monkeypatch.setattr(OutputDir, "commit", lambda *a: order.append(a[2]) or commit(*a))
    moeconv.shard(one_layer, tmp_path / "out", workers=1, verify=False)
    assert [name.partition("/")[0] for name in order[:2]] == ["common", "rank-0"]
