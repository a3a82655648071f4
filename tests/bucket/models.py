"""The models that the tests of transfers and commands share."""

import json

import pytest

import moeconv
from moeconv.stores.bucket.client import PART_BYTES
from moeconv.testing.synthetic import Synthetic

LARGE = "tokenizer.json"  # it goes in parts


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): p.read_bytes() for p in found if p.name[0] != "."}


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """A model, its shards, and those of another model of the same shape."""
    root = tmp_path_factory.mktemp("made")
    for seed, name in enumerate(("model", "other-model")):
        Synthetic("nvfp4", experts=4, hidden=256, intermediate=256, layers=2, seed=seed).write(
            root / name
        )
        (root / name / LARGE).write_text(json.dumps({"a": " " * (PART_BYTES + seed)}))
        moeconv.shard(root / name, root / name.replace("model", "shards"), tp=2, workers=1)
    return root
