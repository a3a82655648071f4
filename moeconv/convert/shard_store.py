"""An output, read as the checkpoint that it was made of: the source of `merge` and of resharding.

It has the source's files byte for byte, except where a transform changed values.
"""

import copy
import functools
import threading
from collections.abc import Collection, Hashable, Iterable
from itertools import chain

import numpy as np
import xxhash

from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.matrices import padded_part, window_of
from moeconv.checkpoint.experts.scalars import locate_scalar
from moeconv.convert.assembled import AssembledCheckpoint
from moeconv.convert.carried import Carried, SmallFile, Written
from moeconv.convert.copies import Copy
from moeconv.convert.slicing import refinement
from moeconv.errors import CheckFailed, Refusal
from moeconv.experts import Gemm, Part
from moeconv.formats.dtypes import from_float32, storage_dtype, to_float32
from moeconv.io.header import Entry
from moeconv.runtime.spans import select, to_spans
from moeconv.shards.changes import Change
from moeconv.shards.manifest import COMMON, MANIFEST, ORIGIN, is_tensor_file
from moeconv.shards.origin import shadow_name, source_layers
from moeconv.shards.reading import Shards, open_source
from moeconv.shards.records import LOSSY_RECORD, lossy_record
from moeconv.stores.paths import Location
from moeconv.stores.store import FileStore, Store, read
from moeconv.targets.target import stored_name


class ShardStore(AssembledCheckpoint):
    def __init__(self, output: Shards, workers: int | None = None) -> None:
        require_every_rank(output)
        self.output, self._workers = output, workers
        manifest = output.manifest
        self._checked: set[str] = set()
        output.require_sound(manifest.files, hashed=False)
        weights = [name for name in manifest.files if is_tensor_file(name)]
        self._check([n for n in manifest.files if n.startswith(ORIGIN) or not is_tensor_file(n)])
        super().__init__(output.store, weights, output.source_headers(), _small_files(output))
        kept, self.tensors = output.entries(ORIGIN), {}
        for entry in chain.from_iterable(self.files.values()):
            if (name := shadow_name(entry)) in kept:
                self.shadowed[entry] = _copy(output, ORIGIN, entry._replace(name=name))
            else:
                self.tensors[entry.name] = entry
        self.id, self.commit = manifest.source.id, manifest.source.commit
        self.layers = source_layers(self.tensors, output)
        self.add_layers(self.layers.values())
        for name, entry in self.tensors.items():
            layer, group, _ = self.matrices.get(name, (None, None, 0))
            if not (layer and group and group.kind in layer.format.parts):
                self.copies[name] = _copy(output, ORIGIN if layer else COMMON, entry)
        self._raised: dict[str, np.ndarray] = {}
        for change in manifest.changes:
            if "global_scale" in change.parts:
                self._raise_scales(change)
        self._stored = functools.cache(output.layer)
        self._holders = functools.cache(self._find_holders)

    def __reduce__(self) -> tuple[object, ...]:
        """A worker opens it again, once: its tables are too long to send with every unit."""
        return _reopen, (self.origin, (self._version([]), len(self._checked)))

    def over(self, files: FileStore) -> "ShardStore":
        """The same checkpoint, read through another view of the shards' files."""
        view, output = object.__new__(ShardStore), copy.copy(self.output)
        # A view may give made-up bytes, so headers come from the files themselves.
        vars(output).update(store=files, entries=self.output.entries)
        vars(view).update(vars(self), origin=files, output=output, _recent=threading.local())
        view._stored = functools.cache(output.layer)
        return view

    def read_expert(self, layer: SourceLayer, gemm: Gemm, part: Part, expert: int) -> np.ndarray:
        parallel, spec = self.output.manifest.parallel, self.output.manifest.layers[layer.prefix]
        width = parallel.moe_tp * spec.rank_intermediate
        whole = padded_part(layer, gemm, part, 1, spec.padded_hidden, width)
        tensors = self.output.manifest.rank_tensors(layer.prefix)
        rows, columns = refinement(layer, tensors, part)
        if rows * columns > 1:
            whole = whole.repeat(rows, -2).repeat(columns, -1)
        for rank in self._holders(layer.prefix)[expert]:
            stored = self._stored(rank, layer.prefix)
            (data,) = stored.read([expert], [stored_name(gemm, part)]).values()
            window = window_of(gemm, tensors.part_formats[part], parallel.window(rank, spec))
            tensors.undo_into(whole[window], gemm, part, data)
        return np.ascontiguousarray(whole[0, :, ::rows, ::columns])

    def fetch(self, names: Iterable[str]) -> None:
        """Shards are only read once they match their checksums."""
        self._check(self._inputs(name for name in names if name in self.headers))

    def version(self, name: str) -> str:
        if name in self.small_files:
            return self._version([])
        return self._version(self._inputs([name]))

    def changed_tensors(self) -> dict[str, str]:
        """Each tensor that is not the source's, and the transform that changed it."""
        return {
            group.entries[0 if group.pattern.stacked else expert].name: change.step
            for change in self.output.manifest.changes
            for role, experts in change.experts.items()
            for group in self.layers[change.layer].tensor_groups
            if group.kind in change.parts and role in group.pattern.roles
            for expert in select(experts, self.layers[change.layer].experts, "expert")
        }

    def _read_some(self, entry: Entry, start: int, buffer: np.ndarray) -> int:
        if entry.name not in self._raised or entry in self.shadowed:
            return super()._read_some(entry, start, buffer)
        data = self._raised[entry.name].view(np.uint8)[start:][: len(buffer)]
        buffer[: len(data)] = data
        return len(data)

    def _find_holders(self, prefix: str) -> dict[int, list[int]]:
        """The ranks that hold a slice of each expert."""
        holders: dict[int, list[int]] = {}
        for rank in range(self.output.manifest.parallel.ranks):
            for expert in self.output.experts(rank, prefix):
                holders.setdefault(expert, []).append(rank)
        return holders

    def _inputs(self, names: Iterable[str]) -> list[str]:
        return self.inputs([entry.name for name in names for entry in self.files[name]])

    def inputs(self, tensors: Collection[str]) -> list[str]:
        """The output's files from which these tensors are put together."""
        files = {self.copies[name].entry.file for name in tensors if name in self.copies}
        for prefix in {self.matrices[n][0].prefix for n in tensors if n not in self.copies}:
            for rank in range(self.output.manifest.parallel.ranks):
                files |= {entry.file for entry in self._stored(rank, prefix).entries.values()}
        return sorted(files)

    def _version(self, files: list[str]) -> str:
        file_versions = map(self.origin.version, [MANIFEST, *files])
        return xxhash.xxh3_128_hexdigest(" ".join(file_versions).encode())

    def _check(self, files: list[str]) -> None:
        self.output.require_sound([n for n in files if n not in self._checked], self._workers)
        self._checked.update(files)

    def _raise_scales(self, change: Change) -> None:
        """Give each changed matrix the larger of its GEMM's global scales, as the transform did."""

        def stored(entry: Entry) -> np.ndarray:
            held = self.copies[entry.name].entry
            data = read(self.origin, held.file, held.offset, held.nbytes)
            return np.frombuffer(data, storage_dtype(entry.dtype)).copy()

        layer = self.layers[change.layer]
        if not layer.format.has_global_scale:
            return
        for gemm in layer.gemms:
            for role, name in enumerate(gemm.roles):
                if not (spans := change.experts.get(name)):
                    continue
                for expert in select(spans, layer.experts, "expert"):
                    at = [locate_scalar(layer, gemm, expert, r) for r in range(len(gemm.roles))]
                    values = np.hstack([to_float32(stored(e)[i, None], e.dtype) for e, i in at])
                    divisors = layer.find(gemm, "global_scale")[0].pattern.reciprocal
                    larger = values.min(keepdims=True) if divisors else values.max(keepdims=True)
                    entry, index = at[role]
                    array = self._raised.setdefault(entry.name, stored(entry))
                    array[index] = from_float32(larger, entry.dtype)[0]


def open_checkpoint(
    location: Location, revision: str | None = None, workers: int | None = None
) -> Store:
    """A checkpoint; or shards, which are read as the checkpoint that they were made of."""
    source = open_source(location, revision)
    return ShardStore(source, workers) if isinstance(source, Shards) else source


def source_shards(store: Store) -> Shards | None:
    """The shards that a source is read from, if it is not an ordinary checkpoint."""
    return store.output if isinstance(store, ShardStore) else None


def require_every_rank(output: Shards) -> None:
    output.require_no_other_ranks()
    if absent := output.manifest.absent_ranks:
        raise Refusal(
            f"The whole model needs every rank, and {output.label} lacks rank {to_spans(absent)}. "
            "`pull --ranks` or `shard --ranks` adds it.",
            code="missing_ranks",
        )


_reopened: dict[Hashable, ShardStore] = {}


def _reopen(store: FileStore, state: Hashable) -> ShardStore:
    """Anew once more files are checked, as only a newer `store` knows that they are fetched."""
    if (key := (store.label, store.path, state)) not in _reopened:
        _reopened.clear()
        _reopened[key] = ShardStore(Shards.read(store), workers=1)
    return _reopened[key]


def _small_files(output: Shards) -> dict[str, SmallFile]:
    files: dict[str, SmallFile] = {
        name: Carried(output.store, kept) for name, kept in output.source_files().items()
    }
    if lossy := output.manifest.lossy:
        files[LOSSY_RECORD] = Written(lossy_record(lossy))
    return files


def _copy(output: Shards, folder: str, wanted: Entry) -> Copy:
    held = output.entries(folder).get(wanted.name)
    segments = output.manifest.widened.get(wanted.name)
    if held and held.dtype == wanted.dtype:
        if held.shape == wanted.shape:
            return Copy(held, wanted.shape)
        if segments and wanted.nbytes and held.nbytes % segments == wanted.nbytes % segments == 0:
            return Copy(held, wanted.shape, segments)
    raise CheckFailed(
        f"{folder}/ does not hold {wanted.name} as the source had it.", code="damaged_output"
    )
