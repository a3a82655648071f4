"""`inspect`: what a checkpoint or an output holds, from its headers or its manifest."""

from dataclasses import dataclass
from typing import Any

from moeconv.checkpoint.summary import CheckpointSummary, summarize
from moeconv.errors import system_errors
from moeconv.shards.manifest import Manifest
from moeconv.shards.reading import Shards, open_source
from moeconv.stores.paths import Location


@dataclass(frozen=True)
class OutputSummary:
    manifest: Manifest

    def to_json(self) -> dict[str, Any]:
        ranks = {
            "present_ranks": self.manifest.present_ranks,
            "absent_ranks": self.manifest.absent_ranks,
        }
        return {"kind": "output", **self.manifest.to_json(), **ranks}


@system_errors()
def inspect(
    path: Location = ".", *, revision: str | None = None
) -> CheckpointSummary | OutputSummary:
    """Describe a checkpoint or shards. No weights are read.

    Args:
        path: A folder or a Hub id.
        revision: A branch, tag or commit of a Hub id.
    """
    store = open_source(path, revision)
    if isinstance(store, Shards):
        return OutputSummary(store.manifest)
    return summarize(store)
