"""Checks of the files beside a source's weights."""

from moeconv.checkpoint.model import Model
from moeconv.checks.checksums import unlisted_files
from moeconv.convert.shard_store import ShardStore
from moeconv.errors import abbreviate
from moeconv.io.digests import fails_its_digest


def file_warnings(model: Model) -> list[str]:
    """Of the files that a conversion leaves out, or that were edited."""
    warnings = [*model.left_out, *edited_small_files(model)]
    if isinstance(model.store, ShardStore):
        output = model.store.output
        if added := unlisted_files(output.store, output.manifest.files):
            warnings.append(f"Left out {abbreviate(added)}: the shards' manifest does not list it.")
    return warnings


def edited_small_files(model: Model) -> list[str]:
    """A warning if any differs from its digest. The store then no longer claims a commit."""
    store, names = model.store, [*model.small_files, *filter(None, [model.weights.index])]
    if not (edited := [name for name in names if fails_its_digest(store, name)]):
        return []
    store.commit = None
    return [
        f"Edited or damaged since the download, as the Hub's digests show: {abbreviate(edited)}. "
        "No Hub commit is recorded."
    ]
