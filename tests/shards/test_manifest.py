"""A manifest is untrusted: it is safe to act on, or it is refused."""

import json

import pytest
import safetensors
import xxhash

import moeconv
from moeconv.errors import Refusal
from moeconv.io import limits
from moeconv.runtime.spans import select, to_spans
from moeconv.shards.document import digest
from moeconv.shards.manifest import FORMAT_VERSION, ORIGIN_HEADERS, parse_manifest
from tests.checkpoint.folders import EXPERTS, Source, serialize, snapshot
from tests.checkpoint.judges import judge_manifest

RECORD = {"bytes": 1, "xxh3_128": "0" * 32}
CHANGE = {
    "layer": EXPERTS,
    "rank": 1,
    "step": "zero_matrix",
    "lossy": False,
    "parts": ["codes"],
    "experts": {"up": "0-1"},
    "squared_error": 0,
    "squared_norm": 0,
}
LAYER = ("layers", EXPERTS)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return Source.make(tmp_path_factory.mktemp("manifest") / "source").shard()


@pytest.fixture
def document(written):
    return json.loads((written.path / "moeconv.json").read_bytes()) | {"changes": [dict(CHANGE)]}


def parse(document):
    return parse_manifest(json.dumps(document | {"digest": digest(document)}).encode())


def put(document, keys, value):
    for key in keys[:-1]:
        document = document[key]
    document[keys[-1]] = value


def test_a_manifest_reads_as_it_was_written(written):
    assert parse_manifest(written.manifest.to_bytes()) == written.manifest


def test_an_added_key_is_ignored(document):
    assert parse(document | {"added": [1]}) == parse(document)


def test_a_newer_manifest_is_refused_with_the_remedy_whatever_it_holds(tmp_path):
    (tmp_path / "moeconv.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    for verb in (moeconv.verify, moeconv.inspect, lambda out: moeconv.load_rank(out, 0)):
        with pytest.raises(Refusal, match=r"newer moeconv.*Upgrade moeconv"):
            verb(tmp_path)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("backend",), "future"),
        ((*LAYER, "format"), "fp2"),
        ((*LAYER, "layout_version"), 99),
        ((*LAYER, "activation", "name"), "future"),
    ],
)
def test_a_newer_target_is_refused_with_the_remedy(document, keys, value):
    put(document, keys, value)
    with pytest.raises(Refusal, match="Upgrade moeconv"):
        parse(document)


@pytest.mark.parametrize(
    "name",
    [
        "../x",
        "/etc/hostname",
        "rank-0/../../x.safetensors",
        "rank-0//x.safetensors",
        "origin/files/..",
        "..\\x",
        ".git",
        "common/notes.txt",
        "origin/x",
        "notes/.git/config",
        "rank-0",
        "moeconv.json",
        "x\n",
        "x\0",
        "",
        "x" * 256,
    ],
    ids=lambda name: ascii(name[:30]),
)
def test_no_file_lies_outside_the_layout(document, name):
    document["files"][name] = RECORD
    with pytest.raises(Refusal, match="outside an output's layout"):
        parse(document)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("format_version",), True),
        (("format_version",), 0),
        (("tp",), 0),
        (("tp",), 10**4000),
        (("moe_ep",), 3),
        (("moe_tp",), 1),
        (("layers",), {}),
        (("files",), {}),
        (("files", "rank-2/x.safetensors"), RECORD),
        (("files", "x"), RECORD | {"bytes": -1}),
        (("files", "x"), RECORD | {"xxh3_128": "../x"}),
        (("ranks", "1", "layers", EXPERTS, "columns"), [0, 64]),
        (("input_scales",), {}),
        (("input_scales", EXPERTS, "a1"), 0),
        (("input_scales", EXPERTS, "a1"), float("nan")),
        (("input_scales", EXPERTS, "a1"), 10**400),
        (("source",), None),
        (("warnings",), ["\ud800"]),
        (("widened",), {"x": 0}),
        ((*LAYER, "experts"), 10**9),
        ((*LAYER, "padded_hidden"), 2**40),
        ((*LAYER, "rank_intermediate"), 0),
        ((*LAYER, "activation", "name"), "swiglu_clamped"),
        ((*LAYER, "activation", "name"), "tanh"),
        ((*LAYER, "routing", "groups"), 0),
        ((*LAYER, "routing", "top_k"), 10**9),
        (("changes",), [CHANGE, CHANGE]),
        (("changes", 0, "layer"), "other"),
        (("changes", 0, "rank"), 2),
        (("changes", 0, "experts"), {"up": "0-999999999"}),
        (("changes", 0, "experts"), {"sideways": "0"}),
    ],
    ids=lambda item: str(item[-1]) if isinstance(item, tuple) else "",
)
def test_a_value_that_moeconv_never_writes_is_refused(document, keys, value):
    assert parse(document)
    put(document, keys, value)
    with pytest.raises(Refusal, match=r"moeconv\.json"):
        parse(document)


@pytest.mark.parametrize("name", ["../kept", "../../kept", "{folder}/kept"])
def test_merge_writes_nothing_outside_its_folder(tmp_path, name):
    """The names of the source's files are the keys of a tensor file, not of the manifest."""
    out = Source.make(tmp_path / "source").shard().path
    (tmp_path / "kept").write_text("mine")
    (_, header), *_ = safetensors.deserialize((out / ORIGIN_HEADERS).read_bytes())
    data = serialize({name.format(folder=tmp_path): ("U8", header["shape"], header["data"])})
    (out / ORIGIN_HEADERS).write_bytes(data)
    document = json.loads((out / "moeconv.json").read_bytes())
    record = {"bytes": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}
    put(document, ("files", ORIGIN_HEADERS), record)
    (out / "moeconv.json").write_text(json.dumps(document | {"digest": digest(document)}))
    before = snapshot(tmp_path)
    with pytest.raises(Refusal, match=r"leads out of|cannot be the name"):
        moeconv.merge(out, tmp_path / "merged")
    assert snapshot(tmp_path) == before


def test_no_member_can_be_edited_unnoticed(written):
    def edits(node):
        for key, value in list(node.items() if isinstance(node, dict) else enumerate(node)):
            if isinstance(value, dict | list):
                yield from edits(value)
                continue
            node[key] = value + 1 if type(value) in (int, float) else f"{value}x"
            yield key
            node[key] = value

    document = json.loads(written.manifest.to_bytes())
    for _ in edits(document):
        with pytest.raises(moeconv.MoeconvError):
            parse_manifest(json.dumps(document).encode())
    assert parse_manifest(json.dumps(document, sort_keys=True).encode()) == written.manifest


def test_too_many_records_are_refused(document):
    with pytest.raises(Refusal, match="warnings passes the limit"):
        parse(document | {"warnings": [""] * (limits.MANIFEST_RECORDS + 1)})


def test_any_member_of_any_type_is_refused_or_usable(document, tmp_path):
    def places(node, keys=()):
        if isinstance(node, dict | list):
            for key in node if isinstance(node, dict) else range(len(node)):
                yield (*keys, key)
                yield from places(node[key], (*keys, key))

    text, outcomes = json.dumps(document), set()
    for keys in places(document):
        for value in (None, -1, 2**70, "x", [[]], {"": {}}):
            put(changed := json.loads(text), keys, value)
            outcomes.add(judge_manifest(tmp_path, json.dumps(changed).encode()))
    assert outcomes == {True, False}


def test_spans_may_overlap_and_come_in_any_order():
    assert select("7, 2-5,0,3-4,5-6", 8, "rank") == [0, 2, 3, 4, 5, 6, 7]
    assert to_spans([7, 0, 2, 3, 2]) == "0,2-3,7"


@pytest.mark.parametrize(
    "spans", ["", "8", "3-2", "-1", "0,,1", "\u0663", "0-9999999999", [-1], []]
)
def test_spans_that_name_no_rank_are_refused(spans):
    with pytest.raises(Refusal, match="rank"):
        select(spans, 8, "rank")
