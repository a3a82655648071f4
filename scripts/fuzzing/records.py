"""The records that runs leave for each other. Whatever one holds, a run is refused or is right."""

import json
import shutil
from contextlib import suppress
from unittest import mock

import moeconv
from moeconv.shards.document import DIGEST, digest
from moeconv.shards.workspace import Workspace
from moeconv.testing.synthetic import Synthetic
from moeconv.transfer.hub.branch import Unfinished
from tests.outputs import digests

_OPTIONS = {"tp": 2, "verify": False, "workers": 1}
_RANK = "rank-1/.moeconv-rank.json"


def _source(folder):
    source = Synthetic("nvfp4", 4, 256, 128, 1).write(folder / "model")
    moeconv.shard(source, folder / "whole", **_OPTIONS)
    return source


def _work_file(folder, pattern):
    return min((folder / "stopped/.moeconv-work").glob(pattern)).relative_to(folder / "stopped")


def work_seeds(pattern):
    def seeds(folder):
        source = _source(folder)
        with mock.patch.object(Workspace, "finish", side_effect=InterruptedError):  # noqa: SIM117
            with suppress(moeconv.Unavailable):
                moeconv.shard(source, folder / "stopped", **_OPTIONS)
        return [(folder / "stopped" / _work_file(folder, pattern)).read_bytes()]

    return seeds


def judge_resume(pattern):
    def judge(folder, data):
        shutil.rmtree(folder / "out", ignore_errors=True)
        out = shutil.copytree(folder / "stopped", folder / "out")
        (out / _work_file(folder, pattern)).write_bytes(data)
        try:
            moeconv.shard(folder / "model", out, **_OPTIONS)
        except moeconv.MoeconvError:
            return False
        assert digests(out) == digests(folder / "whole")
        return True

    return judge


def rank_seeds(folder):
    source = _source(folder)
    for rank in "01":
        moeconv.shard(source, folder / rank, ranks=rank, **_OPTIONS)
    shutil.copytree(folder / "1/rank-1", folder / "0/rank-1")
    return [(folder / "0" / _RANK).read_bytes()]


def judge_rank(folder, data):
    """With a digest that fits, so that what lies behind that check is tried too."""
    with suppress(ValueError, TypeError, RecursionError):
        document = json.loads(data)
        data = json.dumps(document | {DIGEST: digest(document)}).encode()
    (folder / "0" / _RANK).write_bytes(data)
    try:
        report = moeconv.verify(folder / "0", workers=1)
    except moeconv.MoeconvError:
        return False
    assert report.ranks == [0, 1]
    return True


def upload_seeds(folder):
    _source(folder)
    return [Unfinished.of(moeconv.inspect(folder / "whole").manifest).to_bytes()]


def judge_upload(folder, data):
    try:
        record = Unfinished.parse(data)
    except moeconv.Refusal:
        return False
    assert Unfinished.parse(record.to_bytes()) == record
    return True
