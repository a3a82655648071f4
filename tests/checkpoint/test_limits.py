"""Each limit holds at its edge."""

import json

import pytest

import moeconv
from moeconv.checkpoint.files import weights
from moeconv.checkpoint.files.index import parse_index
from moeconv.errors import Refusal
from moeconv.io import limits
from moeconv.io.jsonfile import parse_object
from moeconv.testing.synthetic import Synthetic
from tests.checkpoint.folders import FIRST, INDEX, SECOND, shards
from tests.outputs import digests


def test_the_limits_admit_four_times_kimi_k3_in_nvfp4():
    tensors = 92 * 896 * 12
    needs = {
        "TENSORS": tensors,
        "INDEX_BYTES": 117 * 10**6,
        "HEADER_BYTES": 142 * 10**6,
        "HEADER_VALUES": 8 * tensors,
        "ALL_EXPERTS": 92 * 896,
        "EXPERTS": 896,
        "LAYERS": 92,
        "RANK_LAYERS": 92 * 64,
    }
    assert [name for name, need in needs.items() if getattr(limits, name) < 4 * need] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_may_be_larger_than_other_json(source, monkeypatch, tmp_path, encoding):
    index = (source / INDEX).read_text() + " " * 2**16
    (source / INDEX).write_bytes(index.encode(encoding))
    monkeypatch.setattr(limits, "JSON_BYTES", 2**16)
    out = source.shard().path
    assert moeconv.verify(out, source.path, methods=["bytes"]).ok
    assert digests(moeconv.merge(out, tmp_path / "merged").path) == digests(source.path)
    assert moeconv.plan(out, tp=1).manifest.layers


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {"a": "b"', "not valid JSON"),
        ('{"weight_map": {"a": 1}}', "no weight_map"),
        ('{"a": ' + "[" * 900, "not valid JSON"),
        ("," * 2000, "the limit is 10 tensors"),
    ],
    ids=["truncated", "mistyped", "deep", "long"],
)
def test_a_large_index_is_refused_for_its_own_fault(monkeypatch, text, cause):
    monkeypatch.setattr(limits, "JSON_BYTES", 1)
    monkeypatch.setattr(limits, "TENSORS", 10)
    with pytest.raises(Refusal, match=cause):
        parse_index(text.encode(), INDEX)


@pytest.mark.parametrize(
    "members",
    [
        '"metadata": {}, "weight_map": {"a": "one", "a": "two"}',
        '"metadata": {}, "weight_map": {"a": "one"}, "weight_map": {"a": "two"}',
        '"metadata": {"a": 1, "a": 2}, "weight_map": {"b": "one"}',
    ],
)
def test_an_index_that_contradicts_itself_is_refused(members):
    with pytest.raises(Refusal, match="twice"):
        parse_index(f"{{{members}}}".encode(), INDEX)


def test_too_many_tensors_are_refused_before_any_header_is_parsed(source, monkeypatch):
    (source / INDEX).unlink()
    monkeypatch.setattr(limits, "TENSORS", 49)
    monkeypatch.delattr(weights, "parse_header")
    assert f"With {SECOND}, the tensors pass the limit" in source.refusal()


def test_headers_that_were_measured_and_dropped_are_read_again(source, clean, monkeypatch):
    monkeypatch.setattr(weights, "_HELD_UNMEASURED", 5000)
    assert shards(source.shard()) == clean


@pytest.mark.parametrize(
    ("name", "used"),
    [
        ("TENSORS", 50),
        ("COMMON_TENSORS", 2),
        ("WEIGHT_FILES", 2),
        ("SMALL_FILES", 1),
        ("LAYERS", 2),
        ("EXPERTS", 2),
        ("ALL_EXPERTS", 4),
        ("WIDTH", 96),
        ("MATRIX_VALUES", 96 * 64),
        ("RANK_LAYERS", 2),
        ("HEADER_BYTES", 2 * (4096 - 8)),
        ("CONFIG_VALUES", 9),
    ],
)
@pytest.mark.parametrize("indexed", [True, False])
def test_a_limit_admits_its_own_value_and_no_more(source, monkeypatch, name, used, indexed):
    if not indexed:
        (source / INDEX).unlink()
    monkeypatch.setattr(limits, name, used)
    assert moeconv.plan(source.path, tp=1)
    monkeypatch.setattr(limits, name, used - 1)
    assert "limit" in source.refusal(tp=1)


def test_json_values_are_counted_over_all_headers(source, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_VALUES", 300)  # each has about 200
    assert f"With {SECOND}, the headers pass the limit" in source.refusal()


@pytest.mark.parametrize("name", [FIRST, INDEX, "config.json"])
def test_a_vast_file_is_refused_unread(source, name):
    with open(source / name, "r+b") as file:
        if name == FIRST:
            file.write((2**35).to_bytes(8, "little"))
        file.truncate(2**36)  # a hole
    with pytest.raises(Refusal, match=f"{name} has .* bytes of JSON; the limit"):
        moeconv.inspect(source.path)


def test_a_vast_matrix_is_refused_from_its_header(tmp_path):
    Synthetic("nvfp4", 1, 2**15, 2**15, 1).write(tmp_path, sparse=True)
    with pytest.raises(Refusal, match="weights in a matrix; the limit"):
        moeconv.inspect(tmp_path)


def test_one_tensor_cannot_claim_a_billion_experts(source):
    source.rename("experts.1.down_proj.input_scale", "experts.999999999.down_proj.input_scale")
    assert "1,000,000,000 experts; the limit" in source.refusal()


def test_a_large_file_beside_the_weights_is_left_out(source, monkeypatch):
    monkeypatch.setattr(limits, "SMALL_FILE_BYTES", 1000)
    (source / "demo.mp4").write_bytes(bytes(1001))
    sharded = source.shard()
    assert "demo.mp4" not in sharded.manifest.files and "demo.mp4" in sharded.warnings[0]


def nested(depth):
    return b'{"a":' * depth + b"1" + b"}" * depth


def test_nesting():
    assert parse_object(nested(limits.JSON_DEPTH), "x")
    for depth in (limits.JSON_DEPTH + 1, 100_000):
        with pytest.raises(Refusal, match="nested deeper"):
            parse_object(nested(depth), "x")


def test_values_are_counted_before_they_are_parsed():
    with pytest.raises(Refusal, match="more JSON values"):
        parse_object(b"," * (limits.JSON_VALUES + 1), "x")


@pytest.mark.parametrize("escaped", [True, False])
def test_json_that_is_not_ascii_counts_fourfold(escaped):
    data = json.dumps({"a": "😀"}, ensure_ascii=escaped).encode()
    assert parse_object(data, "x", most_bytes=4 * len(data)) == {"a": "😀"}
    with pytest.raises(Refusal, match="non-ASCII"):
        parse_object(data, "x", most_bytes=4 * len(data) - 1)
