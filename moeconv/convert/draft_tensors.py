"""A sliced draft's experts as a checkpoint's tensors again, for an engine's own weight loader."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from moeconv.convert.copies import read_copy
from moeconv.convert.shard_store import ShardStore
from moeconv.convert.widening import widen
from moeconv.serve.load import TORCH_DTYPES
from moeconv.shards.layer_files import files_holding
from moeconv.shards.manifest import rank_of
from moeconv.shards.origin import read_source
from moeconv.shards.reading import Shards

_DTYPES = TORCH_DTYPES | {"I8": torch.int8, "I64": torch.int64, "F8_E8M0": torch.float8_e8m0fnu}


def draft_tensors(output: Shards) -> Iterator[tuple[str, torch.Tensor]]:
    """As common/ would have held them. It takes origin/, and every rank's slices of them."""
    manifest = output.manifest
    ranks = range(manifest.parallel.ranks)
    for rank in ranks:
        output.require_rank(rank)
    slices = files_holding(manifest, ((r, prefix) for r in ranks for prefix in manifest.drafts))
    files = {n: file for n, file in manifest.files.items() if n in slices or rank_of(n) is None}
    output = Shards(output.path, replace(manifest, files=files), output.store)
    output.fetch(files)
    output.require_sound(slices)
    model = read_source(store := ShardStore(output), output)
    entries = [entry for prefix in manifest.drafts for entry in model.layers[prefix].entries()]
    sizes = {p: spec.config_intermediate(manifest.moe_tp) for p, spec in manifest.layers.items()}
    for copy in widen(model.without_drafts(), entries, sizes):
        data = torch.empty(copy.nbytes, dtype=torch.uint8, device="cpu")
        read_copy(store, copy, 0, data.numpy())
        yield copy.entry.name, data.view(_DTYPES[copy.entry.dtype]).view(copy.shape)
