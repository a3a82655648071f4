"""Running again: on a finished output, on an unfinished one, and beside another run."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import moeconv
from moeconv.io import space
from moeconv.shards import workspace
from moeconv.stores.store import Folder
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests, edit_json, edit_tensors, flip_last_bit, modified_times, run

FIRST, WEIGHTS = "model-00001-of-00003.safetensors", "model-00003-of-00003.safetensors"
INDEX = "model.safetensors.index.json"

# The command, which sends itself a signal just before its nth rename or deletion. Those of
# Python's and Numba's caches do not count: they depend on what has run before.
SIGNALLED = """
import itertools, os, signal, sys, time
from moeconv.cli import main
number, nth, steps = int(sys.argv.pop(1)), int(sys.argv.pop(1)), itertools.count(1)
def hook(event, arguments):
    if event not in ("os.rename", "os.remove") or "__pycache__" in str(arguments[0]):
        return
    if os.path.exists(arguments[0]) and next(steps) == nth:
        os.kill(os.getpid(), number)
        time.sleep(0.2)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
sys.addaudithook(hook)
main()
"""


def signalled(number, nth, source, out, *flags):
    command = [
        sys.executable,
        "-c",
        SIGNALLED,
        int(number),
        nth,
        "shard",
        source,
        "-o",
        out,
        "--no-verify",
        "--workers=1",
        *flags,
    ]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


@pytest.fixture
def unbroken(source, tmp_path):
    return digests(moeconv.shard(source, tmp_path / "unbroken", tp=2, verify=False).path)


@pytest.mark.parametrize("nth", [1, 2, 5, 11, 16])
def test_a_killed_run_leaves_no_manifest_and_resumes_to_the_same_bytes(source, out, unbroken, nth):
    assert signalled(signal.SIGKILL, nth, source, out, "--tp=2").returncode == -signal.SIGKILL
    assert not (out / "moeconv.json").exists()
    finished = modified_times(out)
    assert len(finished) >= min(nth - 3, 6)
    moeconv.shard(source, out, tp=2, verify=False)
    assert digests(out) == unbroken
    assert finished.items() <= modified_times(out).items()


@pytest.mark.parametrize("nth", [9, 16, 17, 22, 38, 40, 48])
def test_a_killed_overwrite_never_leaves_a_manifest_beside_other_files(source, out, unbroken, nth):
    old = digests(moeconv.shard(source, out, tp=4, verify=False).path)
    assert signalled(signal.SIGKILL, nth, source, out, "--tp=2", "--overwrite").returncode < 0
    if (out / "moeconv.json").exists():
        assert old.items() <= digests(out).items()
    moeconv.shard(source, out, tp=2, verify=False, overwrite=True)
    assert digests(out) == unbroken


def test_a_run_killed_after_its_manifest_is_tidied_up_by_the_next(source, out, unbroken):
    for nth in itertools.count(16):
        assert signalled(signal.SIGKILL, nth, source, out, "--tp=2").returncode < 0
        if (out / "moeconv.json").exists():
            break
        shutil.rmtree(out)
    assert {"moeconv.json", workspace.WORK} <= set(os.listdir(out))
    assert moeconv.shard(source, out, tp=2, verify=False).bytes_written == 0
    assert digests(out) == unbroken


def test_ctrl_c_stops_the_run_and_keeps_its_work(source, out, unbroken):
    result = signalled(signal.SIGINT, 3, source, out, "--tp=2")
    assert (result.returncode, "Traceback" in result.stderr) == (130, False)
    assert 0 < len(modified_times(out)) < 6
    moeconv.shard(source, out, tp=2, verify=False)
    assert digests(out) == unbroken


def test_a_full_disk_exits_3_and_the_run_resumes(source, out, unbroken, monkeypatch):
    pwrite, room = os.pwrite, 5_000_000

    def until_full(descriptor, data, offset):
        nonlocal room
        if (room := room - len(data)) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", until_full)
        with pytest.raises(moeconv.Unavailable, match=f"{out}/.*: No space left.*same command"):
            moeconv.shard(source, out, tp=2, workers=1, verify=False)
    finished = modified_times(out)
    assert len(list(out.glob("rank-*/*"))) == 2  # the first layer's
    assert ((out / "moeconv.json").exists(), list(out.rglob("*.part"))) == (False, [])
    moeconv.shard(source, out, tp=2, verify=False)
    assert digests(out) == unbroken
    assert finished.items() <= modified_times(out).items()


@pytest.mark.parametrize("least", [0, 10**6], ids=["the first file", "a layer's"])
def test_a_disk_that_is_found_full_at_a_sync_is_named(source, out, monkeypatch, least):
    fsync = os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size >= least:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(moeconv.Unavailable, match=f"{out}.*: Disk quota exceeded"):
        moeconv.shard(source, out, tp=2, verify=False)
    assert not list(out.rglob("*.part"))


@pytest.mark.parametrize("call", ["pread", "preadv"], ids=["scanning", "converting"])
def test_weights_that_cannot_be_read_are_named(source, out, monkeypatch, call):
    read = getattr(os, call)

    def failing(descriptor, wanted, offset):
        if offset > 10**6 and (call == "pread" or wanted[0].nbytes > 10**4):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(descriptor, wanted, offset)

    monkeypatch.setattr(os, call, failing)
    with pytest.raises(moeconv.Unavailable, match=f"{source}/.*safetensors: Input/output error"):
        moeconv.shard(source, out, tp=2, verify=False)


def test_a_file_size_limit_exits_3(source, out):
    result = run(
        "shard",
        source,
        "-o",
        out,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)),
    )
    assert (result.returncode, "Traceback" in result.stderr, (out / "moeconv.json").exists()) == (
        3,
        False,
        False,
    )


@pytest.mark.parametrize("verb", [moeconv.shard, moeconv.pad])
def test_free_space_is_checked_before_writing(source, out, monkeypatch, verb):
    monkeypatch.setattr(space, "free_bytes", lambda folder: 10**6)
    with pytest.raises(moeconv.Unavailable, match="needs .* MB, and its disk has 1 MB"):
        verb(source, out, tp=2)
    assert not out.exists()


def test_every_file_is_synced_before_the_manifest_is_in_place(source, out, monkeypatch):
    synced, fsync = set(), os.fsync

    def noting(descriptor):
        if not (out / "moeconv.json").exists():
            synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    moeconv.shard(source, out, tp=2, verify=False)
    assert {path.stat().st_ino for path in (out, *out.rglob("*"))} <= synced


def test_a_finished_file_that_was_touched_is_written_again(source, out, unbroken):
    signalled(signal.SIGKILL, 6, source, out, "--tp=2")
    flip_last_bit(next(out.glob("rank-0/*")))
    moeconv.shard(source, out, tp=2, verify=False)
    assert digests(out) == unbroken


@pytest.mark.parametrize("finished", [True, False])
def test_a_changed_source_is_never_mixed_in(source, out, tmp_path, finished):
    signalled(signal.SIGKILL, 0 if finished else 12, source, out, "--tp=2")
    assert (len(list(out.glob("rank-*/*.safetensors"))), (out / "moeconv.json").exists()) == (
        6,
        finished,
    )
    flip_last_bit(source / WEIGHTS)
    before = {name: digest for name, digest in digests(out).items() if ".part" not in name}
    with pytest.raises(moeconv.Refusal, match=f"source.*{WEIGHTS}.*--overwrite"):
        moeconv.shard(source, out, tp=2, verify=False)
    assert digests(out) == before
    moeconv.shard(source, out, tp=2, verify=False, overwrite=True)
    assert digests(out) == digests(
        moeconv.shard(source, tmp_path / "fresh", tp=2, verify=False).path
    )


@pytest.mark.parametrize("finished", [False, True])
def test_changed_options_are_never_mixed_in(source, out, finished):
    signalled(signal.SIGKILL, 0 if finished else 8, source, out, "--tp=2")
    before = digests(out)
    for options in (
        {"tp": 4},
        {"tp": 2, "backend": "cutlass"},
        {"tp": 2, "align": 256},
        {"tp": 2, "activation": "gelu", "backend": "trtllm"},
    ):
        with pytest.raises(moeconv.Refusal, match="--overwrite"):
            moeconv.shard(source, out, **options)
    assert digests(out) == before


def test_on_a_finished_output_nothing_is_done_even_from_a_copy_of_the_source(source, out, tmp_path):
    moeconv.shard(source, out, tp=2)
    before = modified_times(out, "**/*"), out.stat().st_mtime_ns
    for again in (source, shutil.copytree(source, tmp_path / "copy")):
        assert moeconv.shard(again, out, tp=2).bytes_written == 0
    assert (modified_times(out, "**/*"), out.stat().st_mtime_ns) == before


def test_a_finished_output_that_lost_a_file_is_not_called_finished(source, out):
    moeconv.shard(source, out, tp=2, verify=False)
    (out / "rank-1/layer-000.safetensors").unlink()
    with pytest.raises(moeconv.CheckFailed, match="layer-000.safetensors is missing"):
        moeconv.shard(source, out, tp=2, verify=False)


def test_ranks_are_added_to_an_output_until_it_equals_a_full_run(source, out, tmp_path):
    options = {"tp": 6, "ep": 2, "backend": "trtllm"}
    moeconv.shard(source, out, ranks="1,5", **options)
    report = moeconv.verify(out, source)
    assert (report.ranks, report.absent_ranks) == ([1, 5], [0, 2, 3, 4])
    with pytest.raises(moeconv.Refusal, match="Rank 0 is absent"):
        moeconv.load_rank(out, 0)
    first = modified_times(out)
    moeconv.shard(source, out, ranks="0-4", **options)
    assert digests(out) == digests(moeconv.shard(source, tmp_path / "full", **options).path)
    assert first.items() <= modified_times(out).items()


def test_two_runs_cannot_write_one_output(source, out):
    with workspace.claim(out):
        result = run("shard", source, "-o", out)
        assert (out / workspace.WORK / "lock").exists()
    assert (result.returncode, "Another moeconv is writing" in result.stderr) == (2, True)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_that_holds_something_else_is_left_alone(source, out, overwrite):
    out.mkdir()
    (out / "config.json").write_text("mine")
    with pytest.raises(moeconv.Refusal, match="already holds config.json"):
        moeconv.shard(source, out, overwrite=overwrite)
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [("config.json", "mine")]


def test_overwrite_deletes_only_what_moeconv_wrote(source, out, unbroken):
    moeconv.shard(source, out, tp=4, verify=False)
    mine = ["notes.txt", "rank-3/notes.txt", "rank-3/listed.safetensors"]
    for name in mine:
        (out / name).write_text("mine")
    (out / "rank-3/layer-000.safetensors").write_text("damaged, but moeconv's")
    moeconv.shard(source, out, tp=2, verify=False, overwrite=True)
    assert sorted(digests(out)) == sorted([*unbroken, *mine])


@pytest.mark.parametrize("name", ["model.gguf", "rank-1/mine.safetensors", "hf_quant_config.json"])
def test_overwrite_neither_deletes_nor_keeps_a_listed_file_that_is_not_as_written(
    source, out, name
):
    moeconv.shard(source, out, tp=4, verify=False)
    (out / name).write_text("mine")
    claimed = {name: {"bytes": 4, "xxh3_128": "0" * 32}}
    edit_json(out / "moeconv.json", lambda manifest: manifest["files"].update(claimed))
    before = digests(out)
    with pytest.raises(moeconv.Refusal, match=f"{name} is not as moeconv wrote it"):
        moeconv.shard(source, out, tp=2, verify=False, overwrite=True)
    assert digests(out) == before


def test_pad_leaves_an_unfinished_shard_run_alone(source, out):
    signalled(signal.SIGKILL, 8, source, out, "--tp=2")
    before = digests(out)
    with pytest.raises(moeconv.Refusal, match="unfinished shards"):
        moeconv.pad(source, out, tp=2)
    assert digests(out) == before


def test_files_put_in_a_folder_after_pad_was_killed_there_are_left_alone(source, out):
    command = [sys.executable, "-c", SIGNALLED, "9", "2", "pad", source, "-o", out, "--tp=2"]
    assert subprocess.run(command, capture_output=True, check=False).returncode == -9
    (out / "config.json").write_text("mine")
    with pytest.raises(moeconv.Refusal, match="already holds config.json"):
        moeconv.pad(source, out, tp=2)
    assert (out / "config.json").read_text() == "mine"


def test_resuming_needs_allow_lossy_again(tmp_path, out):
    source = Synthetic("fp8_block", 2, 256, 128, layers=1).write(tmp_path / "blocks")
    signalled(signal.SIGKILL, 7, source, out, "--backend=deepgemm", "--allow-lossy")
    assert list(out.glob("rank-0/*"))
    with pytest.raises(moeconv.Refusal, match="--allow-lossy"):
        moeconv.shard(source, out, backend="deepgemm", verify=False)
    assert not (out / "moeconv.json").exists()


def test_overwrite_does_not_follow_a_linked_folder(source, out, tmp_path):
    moeconv.shard(source, out, tp=4, verify=False)
    elsewhere = (out / "rank-3").rename(tmp_path / "elsewhere")
    (out / "rank-3").symlink_to(elsewhere)
    before = digests(out), digests(elsewhere)
    with pytest.raises(moeconv.Refusal, match="link that leads out"):
        moeconv.shard(source, out, tp=2, verify=False, overwrite=True)
    assert (digests(out), digests(elsewhere)) == before


def test_a_refused_overwrite_keeps_the_earlier_output(source, out):
    before = digests(moeconv.shard(source, out, tp=4, verify=False).path)
    name = "model.layers.2.mlp.experts.9.up_proj.weight_scale"
    edit_tensors(source / WEIGHTS, lambda tensors: tensors[name].view(torch.uint8).fill_(0xFF))
    with pytest.raises(moeconv.Refusal, match="NaN"):
        moeconv.shard(source, out, tp=2, overwrite=True)
    assert digests(out) == before


def test_a_resume_never_mixes_two_sources_whose_files_have_the_same_times(
    source, out, tmp_path, monkeypatch
):
    other = shutil.copytree(source, tmp_path / "other")
    name = "model.layers.0.mlp.experts.7.gate_proj.weight"
    edit_tensors(other / FIRST, lambda tensors: tensors[name][-1].bitwise_not_())
    signalled(signal.SIGKILL, 12, source, out, "--tp=2")
    monkeypatch.setattr(Folder, "version", lambda store, name: "the same")
    with pytest.raises(moeconv.Refusal, match=FIRST) as refused:
        moeconv.shard(other, out, tp=2, verify=False)
    assert refused.value.code == "other_conversion"


def test_a_resume_never_keeps_the_tensors_of_a_file_that_is_gone(source, out):
    index = (source / INDEX).read_bytes()
    save_file({"visual.proj.weight": torch.ones(8, 8)}, source / "vision.safetensors")
    homes = {"visual.proj.weight": "vision.safetensors"}
    edit_json(source / INDEX, lambda document: document["weight_map"].update(homes))
    signalled(signal.SIGKILL, 5, source, out, "--tp=2")
    (source / "vision.safetensors").unlink()
    (source / INDEX).write_bytes(index)
    with pytest.raises(moeconv.Refusal, match="--overwrite"):
        moeconv.shard(source, out, tp=2, verify=False)
    moeconv.shard(source, out, tp=2, verify=False, overwrite=True)
    assert moeconv.verify(out, source, methods=["checksums", "bytes"]).ok


def test_a_manifest_that_could_not_be_read_is_refused_before_any_work(tmp_path, out):
    block = "model.layers.{}." + "m" * 250
    source = Synthetic("mxfp4", 1, 32, 32, layers=48, block=block).write(tmp_path / "long")
    (source / "使用说明.md").write_text("notes")
    with pytest.raises(moeconv.Refusal, match="could not be read again.*ASCII name"):
        moeconv.shard(source, out, tp=1024, ranks="0", backend="portable", align=32)
    assert not out.exists()
