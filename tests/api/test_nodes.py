"""Ranks that separate nodes make: joined on disk, or written into one folder at once."""

import fcntl
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moeconv
from moeconv.convert import run
from moeconv.shards.workspace import Workspace, claim
from tests.outputs import digests, edit_tensors, flip_last_bit, modified_times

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


@pytest.mark.parametrize(
    ("sizes", "tensor", "rows"),
    [
        ({"tp": 3}, "3.gate_proj.weight", slice(0, 1)),  # which only rank 0 holds
        ({"tp": 3}, "3.up_proj.weight_scale", slice(700, 701)),  # which neither rank holds
        ({"tp": 3}, "9.down_proj.weight", slice(5, 6)),
        ({"ep": 2}, "1.up_proj.weight", slice(None)),
        ({"ep": 2}, "8.down_proj.weight_scale", slice(None)),
    ],
)
def test_a_rank_of_a_fine_tune_is_never_joined(source, out, tmp_path, sizes, tensor, rows):
    tuned, name = (
        shutil.copytree(source, tmp_path / "tuned"),
        f"model.layers.1.mlp.experts.{tensor}",
    )
    edit_tensors(
        tuned / "model-00002-of-00003.safetensors",
        lambda tensors: tensors[name].view(torch.uint8)[rows].bitwise_and_(0x76),
    )
    options = {"verify": False, **sizes}
    moeconv.shard(source, out, ranks="0", **options)
    stranger = moeconv.shard(tuned, tmp_path / "stranger", ranks="1", **options).path
    shutil.copytree(stranger / "rank-1", out / "rank-1")
    assert moeconv.inspect(out).manifest.present_ranks == moeconv.verify(out, ranks=0).ranks == [0]
    for command in (moeconv.verify, lambda out: moeconv.merge(out, tmp_path / "merged")):
        with pytest.raises(moeconv.CheckFailed, match="Ranks 1 in .* another source"):
            command(out)
    shutil.rmtree(out / "rank-1")
    moeconv.shard(source, out, ranks="1", **options)
    assert moeconv.verify(out, source, methods=["bytes"]).ranks == [0, 1]


def test_a_fine_tune_s_rank_is_not_added_to_an_output(source, nodes):
    before, name = digests(nodes[0]), "model.layers.0.mlp.experts.3.gate_proj.weight"
    edit_tensors(source / "model-00001-of-00003.safetensors", lambda t: t[name][-1].bitwise_not_())
    with pytest.raises(moeconv.Refusal, match="another source"):
        moeconv.shard(source, nodes[0], ranks="1", **OPTIONS)
    assert digests(nodes[0]) == before


CUTS = {
    "a file is cut short": lambda rank: os.truncate(rank / "layer-001.safetensors", 5000),
    "a file is missing": lambda rank: (rank / "layer-002.safetensors").unlink(),
    "its record is cut short": lambda rank: os.truncate(rank / ".moeconv-rank.json", 100),
    "its record is missing": lambda rank: (rank / ".moeconv-rank.json").unlink(),
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_half_copied_rank_fails_and_does_not_pass_for_absent(nodes, source, cut):
    out = nodes[0]
    CUTS[cut](shutil.copytree(nodes[1] / "rank-1", out / "rank-1"))
    for options in ({}, {"source": source}, {"ranks": "0-1"}):
        with pytest.raises(moeconv.CheckFailed, match="(?i)rank.? ?1"):
            moeconv.verify(out, **options)
    with pytest.raises(moeconv.MoeconvError):
        moeconv.load_rank(out, 1).load()
    assert moeconv.verify(out, source, ranks="0", methods=["checksums", "bytes"]).ranks == [0]
    shutil.copytree(nodes[1] / "rank-1", out / "rank-1", dirs_exist_ok=True)
    assert moeconv.verify(out).ranks == [0, 1]


def test_a_node_checks_its_share_of_a_whole_output(source, out):
    moeconv.shard(source, out, **OPTIONS)
    shutil.rmtree(out / "rank-2")
    assert moeconv.verify(out, ranks="0,1", record=True).ranks == [0, 1]
    assert moeconv.inspect(out).manifest.present_ranks == [0, 1, 2]
    with pytest.raises(moeconv.CheckFailed, match="rank-2/.* is missing"):
        moeconv.verify(out, ranks="1-2")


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
