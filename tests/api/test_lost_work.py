"""Finished work is kept, whatever happens around a run, and nothing outside the output changes."""

import errno
import fcntl
import os
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import pytest

import moeconv
from moeconv.convert import write
from moeconv.runtime import processes
from tests.api.test_rerun import WEIGHTS, signalled
from tests.outputs import COMMAND, digests, edit_json, edit_tensors, flip_last_bit, modified_times


@pytest.fixture
def unbroken(source, tmp_path):
    return digests(moeconv.shard(source, tmp_path / "unbroken", tp=2, verify=False).path)


def meanwhile(monkeypatch, action):
    """Do something to the source once its weights have been read."""
    for module, name in ((processes, "run_on_threads"), (write, "run_on_threads")):

        def then(description, *arguments, work=getattr(module, name)):  # noqa: B008
            result = work(description, *arguments)
            if description in ("Converting", "Padding"):
                action()
            return result

        monkeypatch.setattr(module, name, then)


HARMLESS = {
    "a chmod": lambda source: [path.chmod(0o640) for path in source.iterdir()],
    "a hard link": lambda source: os.link(source / WEIGHTS, source.parent / "link"),
    "a touch": lambda source: [path.touch() for path in source.iterdir()],
    "the same file again": lambda source: Path(
        shutil.copy(source / WEIGHTS, source.parent / "copy")
    ).replace(source / WEIGHTS),
    "a new README": lambda source: (source / "README.md").write_text("Another"),
    "a deleted README": lambda source: (source / "README.md").unlink(),
    "a log": lambda source: (source / "slurm-1.out").write_text("step 1"),
}


@pytest.mark.parametrize("verb", [moeconv.shard, moeconv.pad])
@pytest.mark.parametrize("event", HARMLESS)
def test_what_changes_no_weight_does_not_stop_a_run(source, out, monkeypatch, event, verb):
    meanwhile(monkeypatch, lambda: HARMLESS[event](source))
    verb(source, out, tp=2, strict=True)
    assert moeconv.verify(out, source, methods=["checksums", "bytes"]).ok


@pytest.mark.parametrize("event", HARMLESS)
def test_nor_does_it_cost_a_killed_run_its_files(source, out, tmp_path, event):
    signalled(signal.SIGKILL, 6, source, out, "--tp=2")
    finished = modified_times(out)
    HARMLESS[event](source)
    moeconv.shard(source, out, tp=2, verify=False)
    assert len(finished) >= 3 and finished.items() <= modified_times(out).items()
    fresh = moeconv.shard(source, tmp_path / "fresh", tp=2, verify=False).path
    assert digests(out) == digests(fresh)


@pytest.mark.parametrize("event", HARMLESS)
def test_nor_is_a_finished_output_refused(source, out, event):
    moeconv.shard(source, out, tp=2, verify=False)
    HARMLESS[event](source)
    assert moeconv.shard(source, out, tp=2, verify=False).bytes_written == 0


def double_a_scalar(source):
    name = "model.layers.2.mlp.experts.0.up_proj.input_scale"
    edit_tensors(source / WEIGHTS, lambda tensors: tensors[name].mul_(2))


@pytest.mark.parametrize("verb", [moeconv.shard, moeconv.pad])
@pytest.mark.parametrize(
    ("file", "change"),
    [
        (WEIGHTS, lambda source: flip_last_bit(source / WEIGHTS)),
        (WEIGHTS, double_a_scalar),
        ("config.json", lambda s: edit_json(s / "config.json", lambda c: c.update(rope_theta=1))),
    ],
)
def test_a_change_of_what_was_read_stops_the_run_and_is_named(
    source, out, monkeypatch, verb, file, change
):
    with (
        monkeypatch.context() as patch,
        pytest.raises(moeconv.Refusal, match=f"^{file} in .*again") as raised,
    ):
        meanwhile(patch, lambda: change(source))
        verb(source, out, tp=2)
    advice = {"overwrite": True} if "--overwrite" in str(raised.value) else {}
    assert moeconv.verify(verb(source, out, tp=2, **advice).path, source, methods=["bytes"]).ok


@pytest.mark.parametrize("file", [WEIGHTS, "tokenizer.json"])
def test_a_file_that_is_away_for_a_while_costs_no_work(source, out, monkeypatch, tmp_path, file):
    with monkeypatch.context() as patch, pytest.raises(moeconv.Refusal, match=f"^{file} in "):
        meanwhile(patch, lambda: (source / file).rename(tmp_path / "away"))
        moeconv.shard(source, out, tp=2, verify=False)
    finished = modified_times(out)
    (tmp_path / "away").rename(source / file)
    edit_json(source / "config.json", lambda config: config.update(transformers_version="6"))
    moeconv.shard(source, out, tp=2, verify=False)
    assert len(finished) == 9 and modified_times(out) == finished
    assert "transformers_version" in (out / "config.json").read_text()
    assert moeconv.verify(out, source, methods=["checksums", "bytes"]).ok


def test_the_advice_for_one_damaged_rank_keeps_the_others(source, out):
    moeconv.shard(source, out, tp=2, verify=False)
    flip_last_bit(out / "rank-1/layer-001.safetensors")
    with pytest.raises(moeconv.CheckFailed, match="--overwrite and --ranks 0-1"):
        moeconv.shard(source, out, tp=2, ranks="1")


@pytest.mark.parametrize(
    ("verb", "record"), [(moeconv.shard, "moeconv.json"), (moeconv.pad, "moeconv-pad.json")]
)
def test_a_truncated_record_is_damage(source, out, verb, record):
    os.truncate(verb(source, out, tp=2).path / record, 50)
    with pytest.raises(moeconv.CheckFailed, match=record) as raised:
        verb(source, out, tp=2)
    assert raised.value.exit_code == 1


def test_a_change_of_what_was_not_yet_read_is_simply_converted(source, out):
    signalled(signal.SIGKILL, 4, source, out, "--tp=2")
    flip_last_bit(source / WEIGHTS)
    moeconv.shard(source, out, tp=2, verify=False)
    assert moeconv.verify(out, source, methods=["bytes"]).ok


@pytest.mark.parametrize("log", ["shard.log", "progress.txt"])
def test_the_run_s_own_log_may_lie_in_the_source(source, out, unbroken, log):
    with open(source / log, "w") as file:
        command = [*COMMAND, "shard", "--tp=2", "--no-verify", "--strict", "-o", out]
        subprocess.run(command, cwd=source, stdout=file, stderr=file, check=True)
    assert digests(out) == unbroken


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def no_locks(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))


def no_folder_sync(monkeypatch):
    sync, refuse = os.fsync, failing(errno.EINVAL)
    monkeypatch.setattr(
        os, "fsync", lambda fd: (refuse if stat.S_ISDIR(os.fstat(fd).st_mode) else sync)(fd)
    )


def times_set_late(monkeypatch):
    rename = Path.replace

    def late(path, target):
        rename(path, target)
        for earlier in target.parent.iterdir():
            os.utime(earlier, ns=(0, earlier.stat().st_mtime_ns + 10**9))

    monkeypatch.setattr(Path, "replace", late)


@pytest.mark.parametrize("mount", [no_locks, no_folder_sync, times_set_late])
def test_a_mount_s_habits_cost_nothing(source, out, unbroken, monkeypatch, mount):
    mount(monkeypatch)
    moeconv.shard(source, out, tp=2, verify=False, workers=1, strict=True)
    assert digests(out) == unbroken


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_overwriting_a_linked_copy_leaves_the_original_whole(source, out, tmp_path, link):
    before = digests(moeconv.shard(source, out, tp=2, verify=False).path)
    copy = shutil.copytree(out, tmp_path / "copy", copy_function=link)
    moeconv.shard(source, copy, tp=2)
    moeconv.shard(source, copy, tp=4, overwrite=True, verify=False)
    assert digests(out) == before and moeconv.verify(copy).ranks == [0, 1, 2, 3]


def test_overwrite_keeps_every_edit_of_a_small_file_and_says_so(source, out, caplog):
    moeconv.shard(source, out, tp=2, verify=False)
    for text in ("first", "second"):
        (out / "tokenizer.json").write_text(text)
        moeconv.shard(source, out, tp=2, verify=False, overwrite=True)
    assert [path.read_text() for path in sorted(out.glob("tokenizer*"))] == [
        "{}",
        "first",
        "second",
    ]
    assert "tokenizer.json.edited-2" in caplog.text and moeconv.verify(out).ok


@pytest.mark.parametrize("copied", [False, True])
def test_damage_to_a_finished_output_is_not_blamed_on_the_source(source, out, tmp_path, copied):
    moeconv.shard(source, out, tp=2, verify=False)
    flip_last_bit(out / "rank-1/layer-001.safetensors", back=999)
    folder = shutil.copytree(out, tmp_path / "copy", copy_function=shutil.copy) if copied else out
    with pytest.raises(moeconv.CheckFailed, match="layer-001.safetensors does not match"):
        moeconv.shard(source, folder, tp=2, verify=False)


@pytest.fixture(params=["pad", "merge"])
def command(request, source, out, tmp_path):
    if request.param == "pad":
        return lambda: moeconv.pad(source, out, tp=2)
    shards = moeconv.shard(source, tmp_path / "shards", tp=2, verify=False).path
    return lambda: moeconv.merge(shards, out)


def test_pad_and_merge_find_their_work_done(command, out):
    assert command().bytes_written > 0
    before = modified_times(out, "**/*")
    (out / ".moeconv-work").mkdir()  # as a kill at the very end leaves it
    assert command().bytes_written == 0
    assert modified_times(out, "**/*") == before


@pytest.mark.parametrize("damage", [flip_last_bit, Path.unlink])
@pytest.mark.parametrize("file", [WEIGHTS, "tokenizer.json"])
def test_pad_and_merge_find_damage(command, out, damage, file):
    command()
    damage(out / file)
    with pytest.raises(moeconv.CheckFailed, match=file):
        command()


def test_pad_does_not_take_another_checkpoint_for_its_own(source, out):
    before = digests(moeconv.pad(source, out, tp=2).path)
    with pytest.raises(moeconv.Refusal, match="padded to 768, not to 1024"):
        moeconv.pad(source, out, tp=8)
    flip_last_bit(source / WEIGHTS)
    with pytest.raises(moeconv.Refusal, match="source has changed"):
        moeconv.pad(source, out, tp=2)
    assert digests(out) == before


@pytest.mark.parametrize("verb", [moeconv.shard, moeconv.pad, moeconv.merge, moeconv.verify])
def test_odd_paths_are_refused_with_their_cause(source, tmp_path, verb):
    (loop := tmp_path / "loop").symlink_to("loop")
    with pytest.raises(moeconv.Refusal, match="~nobody-at-all/model"):
        verb("~nobody-at-all/model", tmp_path / "out")
    with pytest.raises(moeconv.Refusal, match="loop"):
        verb(*((source, loop) if verb in (moeconv.shard, moeconv.pad) else (loop, source)))
