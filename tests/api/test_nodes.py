"""Ranks that separate nodes make: joined on disk, or written into one folder at once."""

import fcntl
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import moeconv
from moeconv.api import shard_run as run
from moeconv.shards.workspace import Workspace, claim
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests, flip_last_bit, modified_times

OPTIONS = {"tp": 3, "verify": False, "workers": 1}


@pytest.fixture
def whole(source, tmp_path):
    return digests(moeconv.shard(source, tmp_path / "whole", **OPTIONS).path)


@pytest.fixture
def nodes(source, tmp_path):
    return [moeconv.shard(source, tmp_path / f"n{r}", ranks=[r], **OPTIONS).path for r in range(3)]


def test_outputs_copied_into_one_folder_are_one_output(nodes, source, out, whole, tmp_path):
    for node in nodes:
        shutil.copytree(node, out, dirs_exist_ok=True)
    assert moeconv.inspect(out).manifest.present_ranks == moeconv.verify(out).ranks == [0, 1, 2]
    assert digests(moeconv.merge(out, tmp_path / "merged").path) == digests(source)
    assert moeconv.shard(source, out, **OPTIONS).bytes_written == 0
    assert digests(out) == whole


def test_nodes_that_met_other_notes_still_join(source, nodes, tmp_path):
    (source / "README.md").write_text("Newer")
    (source / "progress.txt").write_text("half")
    late = moeconv.shard(source, tmp_path / "late", ranks="1", **OPTIONS).path
    shutil.copytree(late / "rank-1", nodes[0] / "rank-1")
    assert moeconv.verify(nodes[0]).ranks == [0, 1]


def test_a_rank_s_files_alone_are_compared_with_the_source_and_kept(nodes, source, whole):
    out, hidden = nodes[0], shutil.ignore_patterns(".*")
    shutil.copytree(nodes[1] / "rank-1", out / "rank-1", ignore=hidden)
    before = modified_times(out)
    assert moeconv.shard(source, out, ranks="1", **OPTIONS).bytes_written == 0
    assert modified_times(out) == before
    moeconv.shard(source, out, **OPTIONS)
    assert digests(out) == whole


def test_a_damaged_copy_is_not_kept_and_the_advice_works(nodes, source, whole):
    out, hidden = nodes[0], shutil.ignore_patterns(".*")
    shutil.copytree(nodes[1] / "rank-1", out / "rank-1", ignore=hidden)
    flip_last_bit(file := out / "rank-1/layer-001.safetensors", back=999)
    before = digests(out)
    with pytest.raises(moeconv.CheckFailed, match="layer-001.safetensors is damaged.*Delete it"):
        moeconv.shard(source, out, **OPTIONS)
    assert digests(out) == before
    file.unlink()
    moeconv.shard(source, out, **OPTIONS)
    assert digests(out) == whole


def test_a_rank_of_another_model_is_never_joined(nodes, tmp_path, caplog):
    other = Synthetic("nvfp4", 10, 256, 704, layers=3, seed=1).write(tmp_path / "other")
    stranger = moeconv.shard(other, tmp_path / "stranger", ranks="1", **OPTIONS).path
    shutil.copytree(stranger / "rank-1", nodes[0] / "rank-1")
    assert moeconv.verify(nodes[0]).absent_ranks == [1, 2]
    assert "Ranks 1 in" in caplog.text and "another conversion" in caplog.text


@pytest.mark.parametrize("locks_reach", [True, False])
def test_nodes_write_their_own_ranks_into_one_folder_at_once(
    source, out, whole, monkeypatch, locks_reach
):
    together = threading.Barrier(3, timeout=60)

    def in_step(owner, name):
        work = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: (together.wait(), work(*a))[1])

    in_step(run, "examine_weights")  # all have begun before any writes
    in_step(Workspace, "finish")  # and each writes a manifest without having read another's
    if not locks_reach:
        monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda rank: moeconv.shard(source, out, ranks=[rank], **OPTIONS), range(3)))
    assert digests(out) == whole


def test_a_node_that_starts_late_keeps_the_shared_files_that_it_finds(
    source, out, whole, monkeypatch
):
    finish, seen = Workspace.finish, []

    def after_another(workspace, manifest):
        monkeypatch.undo()
        seen.append(modified_times(out))
        moeconv.shard(source, out, ranks="1-2", **OPTIONS)
        return finish(workspace, manifest)

    monkeypatch.setattr(Workspace, "finish", after_another)
    assert moeconv.shard(source, out, ranks="0", **OPTIONS).manifest.absent_ranks == []
    assert digests(out) == whole and seen[0].items() <= modified_times(out).items()


def test_a_node_with_other_options_is_refused_and_harms_nothing(source, out, whole, monkeypatch):
    finish = Workspace.finish

    def after_another(workspace, manifest):
        monkeypatch.undo()
        with pytest.raises(moeconv.Refusal, match="other options"):
            moeconv.shard(source, out, ranks="1", backend="cutlass", **OPTIONS)
        return finish(workspace, manifest)

    monkeypatch.setattr(Workspace, "finish", after_another)
    moeconv.shard(source, out, ranks="0", **OPTIONS)
    moeconv.shard(source, out, **OPTIONS)
    assert digests(out) == whole


@pytest.mark.parametrize("options", [{"ranks": "0"}, {}, {"ranks": "1", "overwrite": True}])
def test_the_same_ranks_or_the_whole_folder_have_one_writer(source, out, options):
    with claim(out, "0", alone=False), pytest.raises(moeconv.Refusal, match="Another moeconv"):
        moeconv.shard(source, out, **OPTIONS, **options)
