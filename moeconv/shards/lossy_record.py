"""moeconv-lossy.json: the lossy transforms that a merged checkpoint's weights have been through.

It travels with the checkpoint's small files, so that shards made of it still say what was lost.
"""

import dataclasses
from dataclasses import dataclass

from moeconv.checkpoint.weights import read_json_bytes
from moeconv.io.jsonfile import decode, dump, parse_object
from moeconv.io.store import Store
from moeconv.shards.changes import LossyStep

LOSSY_RECORD = "moeconv-lossy.json"


@dataclass(frozen=True)
class _Record:
    lossy: list[LossyStep]


def lossy_record(steps: list[LossyStep]) -> bytes:
    return dump(dataclasses.asdict(_Record(_as_inherited(steps))))


def inherited_steps(store: Store) -> list[LossyStep]:
    if LOSSY_RECORD not in store.names():
        return []
    document = parse_object(read_json_bytes(store, LOSSY_RECORD), LOSSY_RECORD)
    return _as_inherited(decode(_Record, document, LOSSY_RECORD).lossy)


def _as_inherited(steps: list[LossyStep]) -> list[LossyStep]:
    return [dataclasses.replace(step, inherited=True) for step in steps]
