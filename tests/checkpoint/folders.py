"""Small checkpoints to take apart, and the two outcomes that a source may have."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors

import moeconv
from moeconv.errors import Refusal
from moeconv.testing.synthetic import Synthetic

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
EXPERTS = "model.layers.1.mlp.experts"

_BYTES = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2}


def zeros(dtype, *shape):
    return dtype, list(shape), bytes(math.prod(shape) * _BYTES.get(dtype, 1))


def ones(*shape):
    """In BF16. Long runs of zeros would be taken for an interrupted download."""
    return "BF16", list(shape), b"\x80\x3f" * math.prod(shape)


def serialize(tensors, padding=b""):
    """In the given order, with no regard for alignment. A tensor is (dtype, shape, bytes)."""
    table, data = {}, b""
    for name, (dtype, shape, raw) in tensors.items():
        offsets = [len(data), len(data) + len(raw)]
        table[name], data = {"dtype": dtype, "shape": shape, "data_offsets": offsets}, data + raw
    header = json.dumps(table).encode() + padding
    return len(header).to_bytes(8, "little") + header + data


@dataclass
class Source:
    path: Path

    @classmethod
    def make(cls, path, format="nvfp4", experts=2, hidden=64, intermediate=96, **options):
        return cls(Synthetic(format, experts, hidden, intermediate, **options).write(path))

    def __truediv__(self, name):
        return self.path / name

    def tensors(self):
        return {
            name: (tensor["dtype"], tensor["shape"], bytes(tensor["data"]))
            for file in sorted(self.path.glob("model*.safetensors"))
            for name, tensor in sorted(safetensors.deserialize(file.read_bytes()))
        }

    def store(self, files, index=True):
        """Replace the weights by these files' tensors."""
        for old in self.path.glob("model*.safetensors*"):
            old.unlink()
        for name, tensors in files.items():
            (self / name).parent.mkdir(exist_ok=True)
            (self / name).write_bytes(serialize(tensors))
        if index:
            weight_map = {tensor: name for name, tensors in files.items() for tensor in tensors}
            (self / INDEX).write_text(json.dumps({"weight_map": weight_map}))

    def change(self, tensors):
        """Add or replace tensors, or with None remove them."""
        kept = {name: tensor for name, tensor in (self.tensors() | tensors).items() if tensor}
        self.store({"model.safetensors": kept}, index=False)

    def rename(self, old, new):
        renamed = {name.replace(old, new): tensor for name, tensor in self.tensors().items()}
        self.store({"model.safetensors": renamed}, index=False)

    def json(self, name="config.json"):
        return json.loads((self / name).read_text())

    def configure(self, **settings):
        """None removes a key."""
        kept = {key: value for key, value in (self.json() | settings).items() if value is not None}
        (self / "config.json").write_text(json.dumps(kept))

    def reindex(self, weight_map):
        (self / INDEX).write_text(
            json.dumps({"weight_map": self.json(INDEX)["weight_map"] | weight_map})
        )

    def shard(self, **options):
        options = {"tp": 2, "verify": False, "workers": 1} | options
        return moeconv.shard(self.path, self.path.with_name(f"{self.path.name} out"), **options)

    def refusal(self, **options):
        """The message of a refusal that left everything around the source as it was."""
        before = snapshot(self.path.parent)
        with pytest.raises(Refusal) as caught:
            self.shard(**options)
        assert snapshot(self.path.parent) == before
        assert len(str(caught.value)) < 600
        return str(caught.value)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def shards(sharded):
    """What an engine would load: the bytes of the ranks' and common files, and their meaning."""
    files = [*sharded.path.glob("rank-*/*"), *sharded.path.glob("common/*")]
    manifest = sharded.manifest
    contents = {str(file.relative_to(sharded.path)): file.read_bytes() for file in files}
    return contents, manifest.layers, manifest.input_scales
