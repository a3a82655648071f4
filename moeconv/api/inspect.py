"""`inspect`: what a checkpoint or an output holds, from its headers or its manifest."""

from dataclasses import dataclass
from typing import Any

from moeconv.checkpoint.summary import CheckpointSummary, summarize
from moeconv.engines.serving import installed_release, serve_command
from moeconv.errors import system_errors
from moeconv.shards.manifest import Manifest
from moeconv.shards.reading import Shards, open_source
from moeconv.stores.paths import Location


@dataclass(frozen=True)
class OutputSummary:
    manifest: Manifest
    location: str = ""
    commit: str | None = None

    @property
    def serve_command(self) -> str | None:
        release = installed_release(self.manifest.engine) if self.manifest.engine else None
        return serve_command(self.manifest, self.location, self.commit, release)

    def to_json(self) -> dict[str, Any]:
        ranks = {
            "present_ranks": self.manifest.present_ranks,
            "absent_ranks": self.manifest.absent_ranks,
        }
        commands = dict.fromkeys(("serve_command", "standalone_command"), self.serve_command)
        return {"kind": "output", **self.manifest.to_json(), **ranks, **commands}


@system_errors()
def inspect(
    path: Location = ".", *, revision: str | None = None
) -> CheckpointSummary | OutputSummary:
    """Describe a checkpoint or shards. No weights are read.

    Args:
        path: A folder, a bucket's URL or a Hub id.
        revision: A branch, tag or commit of a Hub id.
    """
    store = open_source(path, revision)
    if isinstance(store, Shards):
        return OutputSummary(
            store.manifest, store.label, None if store.store.path else store.store.commit
        )
    return summarize(store)
