import json

import pytest

import moeconv
from tests.outputs import digests, flip_last_bit
from tests.promises import (
    CASES,
    FORMAT,
    INTERFACE,
    WHOLE_MANIFEST,
    convert,
    format_digests,
    interface,
)

PINNED = json.loads(FORMAT.read_text())


@pytest.mark.parametrize("case", sorted({*CASES, *PINNED["digests"]}))
def test_every_target_writes_the_bytes_and_the_manifest_of_version_1(tmp_path, case):
    _, out = convert(case, tmp_path)
    assert format_digests(out) == PINNED["digests"][case]


def test_one_changed_bit_breaks_the_pin(tmp_path):
    _, out = convert(WHOLE_MANIFEST, tmp_path)
    flip_last_bit(out / "rank-2/layer-000.safetensors")
    assert format_digests(out) != PINNED["digests"][WHOLE_MANIFEST]


def test_shards_with_a_manifest_as_version_1_wrote_it_open_whole(tmp_path):
    source, out = convert(WHOLE_MANIFEST, tmp_path)
    (out / "moeconv.json").write_text(json.dumps(PINNED["manifest"]))
    assert moeconv.verify(out, source).methods == ["checksums", "bytes", "reference"]
    assert list(moeconv.load_rank(out, 3)["model.layers.0.mlp.experts"].experts) == [2]
    merged = moeconv.merge(out, tmp_path / "merged").path
    assert digests(merged).keys() == {*digests(source), "moeconv-lossy.json"}


def test_the_interface_keeps_all_that_it_had_and_pins_all_that_it_has(tmp_path):
    promised, current = json.loads(INTERFACE.read_text()), interface(tmp_path)
    for owner in {*promised, *current}:
        assert set(promised.get(owner, ())) - set(current.get(owner, ())) == set(), f"{owner} lost"
        assert set(current[owner]) == set(promised.get(owner, ())), "run `python -m tests.promises`"
