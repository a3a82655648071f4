"""What must hold of each parser for any bytes. scripts/fuzz searches; the tests replay its finds.

A judge returns whether moeconv accepted the input. Any exception from it is a bug.
"""

import json
import os
import re
from contextlib import suppress

import numpy as np
import safetensors
import yaml

import moeconv
from moeconv.checkpoint.files.index import INDEX
from moeconv.checkpoint.files.weights import read_weights
from moeconv.errors import MoeconvError, Refusal
from moeconv.io import limits
from moeconv.io.header import read_entries
from moeconv.shards.manifest import ORIGIN_FILES, parse_edited_manifest
from moeconv.shards.reading import Shards
from moeconv.shards.records import (
    LOSSY_RECORD,
    PAD_RECORD,
    PadRecord,
    describe_inherited,
    inherited_steps,
    lossy_record,
)
from moeconv.shards.repairs import repair_warnings
from moeconv.stores.store import Folder
from moeconv.transfer.hub.branch import CARD
from moeconv.transfer.hub.card import Card
from tests.engines.harness.pasted import parse_launch

CONFIGS = ("config.json", "hf_quant_config.json")
_KEY = "Zq7x9Wv3"


class Overlay(Folder):
    """A folder with some files held in memory, which objects to any name that leaves it."""

    def __init__(self, path, files):
        super().__init__(path)
        self.files = files

    def names(self):
        return sorted({*super().names(), *self.files})

    def size(self, name):
        assert os.path.normpath(self.path / name).startswith(f"{self.path}/"), name
        return len(self.files[name]) if name in self.files else super().size(name)

    def read_into(self, name, offset, buffer):
        assert self.size(name) is not None
        if name not in self.files:
            return super().read_into(name, offset, buffer)
        buffer[:] = np.frombuffer(self.files[name], np.uint8, buffer.size, offset)


def framed(header, size=None):
    """A file with this header. By default it has as much data as the offsets ask for."""
    if size is None:
        ends = re.findall(rb",\s*([0-9]{1,4})\s*\]\s*[]}]", header)
        size = max(map(int, ends), default=0)
    return len(header).to_bytes(8, "little") + header + bytes(n % 251 for n in range(size))


def judge_header(folder, file):
    """Both readers see the same tensors, or moeconv refuses for a reason that the docs state."""
    try:
        theirs = {
            name: (tensor["dtype"], tuple(tensor["shape"]), bytes(tensor["data"]))
            for name, tensor in safetensors.deserialize(file)
        }
    except safetensors.SafetensorError:
        theirs = None
    try:
        entries = read_entries(Overlay(folder, {"x": file}), "x")
    except Refusal as error:
        assert theirs is None or _has_stated_flaw(file), f"refused a valid file: {error}"
        return False
    ours = {e.name: (e.dtype, e.shape, file[e.offset : e.offset + e.nbytes]) for e in entries}
    assert ours == theirs, "accepted what the library refuses, or reads differently"
    return True


class _Pairs(list):
    """A JSON object with its repeated keys."""


def _has_stated_flaw(file):
    """Of a file that the library accepts. Decided here, and not from moeconv's message."""
    header = file[8 : 8 + int.from_bytes(file[:8], "little")]
    table = json.loads(header, object_pairs_hook=_Pairs)
    for pairs in (table, *(value for _, value in table if isinstance(value, _Pairs))):
        if len(dict(pairs)) < len(pairs):
            return True
    for name, pairs in table:
        if name == "__metadata__":
            continue
        if not isinstance(pairs, _Pairs) or len(pairs) != 3:
            return True
        dtype, shape = dict(pairs)["dtype"], dict(pairs)["shape"]
        vast = np.prod([n or 1 for n in shape], dtype=object) > limits.TENSOR_VALUES
        long = len(name) > limits.NAME_LENGTH or len(shape) > limits.AXES
        if vast or long or not isinstance(dtype, str):
            return True
    return False


def judge_index(folder, index):
    """An accepted index says where each tensor is, and nothing outside the folder is looked at."""
    try:
        weights = read_weights(Overlay(folder, {INDEX: index}))
    except Refusal:
        return False
    stated = json.loads(index)["weight_map"]
    homes = {name: os.path.normpath(file) for name, file in stated.items()}
    assert homes == {name: entry.file for name, entry in weights.tensors.items()}
    return True


def judge_manifest(folder, data):
    """An accepted manifest stays inside its folder, can be acted on, and can be written again."""
    try:
        manifest = parse_edited_manifest(data)
    except Refusal:
        return False
    for name in manifest.files:
        assert os.path.normpath(folder / name) == f"{folder}/{name}", name
    for prefix, spec in manifest.layers.items():
        experts = manifest.parallel.experts(manifest.present_ranks[-1], spec)
        inventory = manifest.rank_tensors(prefix).inventory(len(experts))
        assert all(size > 0 for _, shape in inventory.values() for size in shape)
    repair_warnings(manifest, manifest.changes)
    assert parse_edited_manifest(manifest.to_bytes()) == manifest
    return True


def _launched(folder, command):
    """The key reaches no result and no message, and the printed command serves the output."""
    try:
        plan = moeconv.plan(folder / "model", "OUT", launch=command, gpu="H200")
    except Refusal as error:
        assert _KEY not in str(error)
        return False
    assert _KEY not in json.dumps(plan.to_json())
    expanded = re.sub(r'"\$\{\w+:\?\}"', "11", plan.standalone_command)
    before, after = parse_launch(command), parse_launch(expanded)
    assert os.path.basename(after.settings.get("model")) == "OUT"
    sizes = [
        (each.engine_args.parallel.moe_tp, each.engine_args.parallel.ep) for each in (before, after)
    ]
    assert sizes[0] == sizes[1]
    return True


def judge_launch(folder, data):
    return _launched(folder, f"HF_TOKEN={_KEY} {data.decode(errors='surrogateescape')}")


def judge_launch_file(folder, data):
    (file := folder / "launch.yaml").write_bytes(f"api-key: {_KEY}\n".encode() + data)
    programs = ("vllm serve", "sglang serve")
    verdicts = [_launched(folder, f"{program} --config {file}") for program in programs]
    return any(verdicts)


def judge_configs(folder, data):
    """Accepted configs give a plan for either engine, which is plain JSON."""
    try:
        document = json.loads(data)
        source = folder / f"model-{range(5)[document['model']]}"
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
    for name in CONFIGS:
        (source / name).unlink(missing_ok=True)
        if name in document:
            (source / name).write_text(json.dumps(document[name]))
    accepted = False
    for options in ({"tp": 2}, {"launch": "sglang serve m --enable-prefill-cp", "gpu": "B200"}):
        try:
            json.dumps(moeconv.plan(source, "OUT", **options).to_json(), allow_nan=False)
            accepted = True
        except Refusal:
            pass
    return accepted


def judge_pad_record(folder, data):
    """An accepted record stays inside its folder, can be checked, and can be written again."""
    padded = folder / "padded"
    (padded / PAD_RECORD).write_bytes(data)
    try:
        record = PadRecord.read(Folder(padded))
    except Refusal:
        return False
    for name in record.files:
        assert os.path.normpath(padded / name) == f"{padded}/{name}", name
    with suppress(MoeconvError):
        moeconv.verify(padded, workers=1)
    (padded / PAD_RECORD).write_bytes(record.to_bytes())
    assert PadRecord.read(Folder(padded)) == record
    return True


def judge_lossy_record(folder, data):
    """An accepted record can be described, and written again."""
    try:
        steps = inherited_steps(Overlay(folder, {LOSSY_RECORD: data}))
    except Refusal:
        return False
    describe_inherited(steps)
    assert inherited_steps(Overlay(folder, {LOSSY_RECORD: lossy_record(steps)})) == steps
    return True


def judge_front_matter(folder, data):
    """Whatever the source's card holds, the output's has front matter with only a licence in it."""
    output = Shards.open(folder / "shards")
    (output.path / ORIGIN_FILES / CARD).write_bytes(data)
    card = Card.of(output, None)
    text = card.to_bytes(output.manifest, "owner/name", "main").decode()
    assert yaml.safe_load(text.split("\n---\n")[0]) == {"tags": ["moeconv"], **card.licence}
    return bool(card.licence)
