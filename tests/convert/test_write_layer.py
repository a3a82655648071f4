"""How a model's layers are shared out among the workers."""

import errno
import os

import pytest

import moeconv
from moeconv.convert.write_layer import balanced
from moeconv.shards.output_dir import OutputDir
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return Synthetic("nvfp4", 24, 512, 512, layers=1).write(tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize(
    ("layers", "ranks", "units"),
    [
        (2, 4, [1] * 8),
        (4, 4, [1] * 16),
        (16, 4, [4] * 16),
        (24, 4, [4] * 16 + [2] * 16),
        (24, 1, [1] * 24),
    ],
)
def test_few_layers_are_shared_out_among_16_workers(layers, ranks, units):
    shares = list(balanced([(str(n), [*range(ranks)]) for n in range(layers)], 16))
    assert [len(own) for _, own in shares] == units
    assert len({(prefix, rank) for prefix, own in shares for rank in own}) == layers * ranks


@pytest.mark.parametrize("room", [0.5, 1], ids=["midway", "at the last byte"])
def test_a_failed_write_stops_the_run(one_layer, tmp_path, monkeypatch, room):
    whole = moeconv.shard(one_layer, tmp_path / "whole", workers=1, verify=False).path
    pwrite, limit = os.pwrite, room * next(whole.glob("rank-0/*")).stat().st_size

    def until_full(descriptor, data, offset):
        if offset + len(data) >= limit:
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
    assert [name.partition("/")[0] for name in order[:3]] == ["common", "origin", "rank-0"]
