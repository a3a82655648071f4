"""What one node reads of an output, in a server that does not draft."""

from moeconv.convert.draft import Plan
from moeconv.convert.resume.work import small_files
from moeconv.convert.write import shared_files
from moeconv.convert.write_layer import rank_files
from moeconv.io.header import file_size
from moeconv.shards.manifest import ORIGIN, Manifest

_GPUS = 8  # in a usual node


def node_ranks(manifest: Manifest) -> int:
    return min(manifest.parallel.ranks, _GPUS)


def node_bytes(plan: Plan) -> int:
    """Of the first node, as no later rank holds more experts: its ranks' files, and common/."""
    manifest = plan.manifest
    own = sum(
        file_size(tensors)
        for prefix, ranks in rank_files(manifest, list(range(node_ranks(manifest))))
        if prefix not in manifest.drafts
        for files in ranks.values()
        for tensors in files.values()
    )
    shared = shared_files(plan) | small_files(plan)
    return own + sum(f.nbytes for name, f in shared.items() if not name.startswith(f"{ORIGIN}/"))
