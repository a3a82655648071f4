"""The manifest names the release that wrote it, and any other may carry on."""

import json

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests, edit_manifest


def written_by(out):
    return json.loads((out / "moeconv.json").read_text())["moeconv_version"]


def test_another_release_adds_ranks_and_changes_nothing_that_is_finished(tmp_path):
    source, out = Synthetic(experts=4, hidden=256).write(tmp_path / "model"), tmp_path / "out"
    moeconv.shard(source, out, tp=4, ranks="0-1", workers=1)
    assert written_by(out) == moeconv.__version__
    edit_manifest(out, lambda manifest: manifest.update(moeconv_version="0.1.9"))
    moeconv.shard(source, out, tp=4, ranks=2, workers=1)
    moeconv.push(moeconv.shard(source, tmp_path / "node", tp=4, ranks=3, workers=1).path, out)
    assert moeconv.verify(out, source=source, workers=1).ok
    edit_manifest(out, lambda manifest: manifest.update(moeconv_version="0.1.9"))
    before = digests(out)
    assert moeconv.shard(source, out, tp=4, workers=1).bytes_written == 0
    assert digests(out) == before
