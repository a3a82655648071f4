"""Reading shards, wherever they are kept."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from moeconv.checkpoint.dialects.mistral import PARAMS
from moeconv.checkpoint.files.config import CONFIG, QUANT_CONFIG, Config
from moeconv.errors import CheckFailed, MoeconvError, Refusal
from moeconv.experts import Matrices
from moeconv.formats.dtypes import storage_dtype
from moeconv.io import limits
from moeconv.io.header import Entry, read_entries
from moeconv.io.jsonfile import parse_object, read_json_bytes
from moeconv.runtime.spans import select, to_spans
from moeconv.shards.files import check_files, matches
from moeconv.shards.joining import not_joined, with_ranks_found
from moeconv.shards.manifest import (
    MANIFEST,
    ORIGIN,
    ORIGIN_FILES,
    ORIGIN_HEADERS,
    Manifest,
    is_tensor_file,
    parse_edited_manifest,
    parse_manifest,
    rank_folder,
)
from moeconv.shards.partial import with_ranks
from moeconv.shards.workspace import WORK
from moeconv.stores.open import open_store
from moeconv.stores.paths import Location
from moeconv.stores.store import FileStore, Folder, read

UNFINISHED = ".moeconv-upload.json"  # lies in a remote store until its first manifest does


def open_source(location: Location, revision: str | None = None) -> "FileStore | Shards":
    """Shards, if the location holds them; else the store, to be read as a checkpoint."""
    store = open_store(location, revision)
    if MANIFEST in (names := store.names()):
        return Shards.read(store)
    if store.streamed or not any(name.endswith(".safetensors") for name in names):
        _refuse_unfinished(store)
    return store


def _refuse_unfinished(store: FileStore) -> None:
    if WORK in store.folders() or store.size(UNFINISHED) is not None:
        raise Refusal(
            f"{store.label} is unfinished: it has no {MANIFEST}.",
            "Wait for the command that writes it, or run that again.",
            code="unfinished_output",
        )


class Shards:
    """Shards in any store. What their manifest does not list is never opened."""

    def __init__(self, path: Path, manifest: Manifest, store: FileStore | None = None) -> None:
        """`path` is their folder; or where `store` puts the files that it fetches."""
        self.path, self.manifest = path, manifest
        self.store: FileStore = store or Folder(path)
        self.label = self.store.label
        self._entries: dict[str, dict[str, Entry]] = {}

    @classmethod
    def open(cls, location: Location) -> "Shards":
        return cls.read(open_store(location))

    @classmethod
    def read(cls, store: FileStore, *, even_if_edited: bool = False) -> "Shards":
        if store.size(MANIFEST) is None:
            _refuse_unfinished(store)
            on_hub = store.commit and not store.path
            branch = "Give --revision if they are on another branch. " if on_hub else ""
            raise Refusal(
                f"{store.label} has no {MANIFEST}, so it holds no shards.",
                f"{branch}Make them with `moeconv shard`, or fetch them with `moeconv pull`.",
                code="not_found",
            )
        parse = parse_edited_manifest if even_if_edited else parse_manifest
        manifest = parse(read_json_bytes(store, MANIFEST))
        if store.path or store.streamed:  # on the Hub, ranks are joined as they are pushed
            manifest, _ = with_ranks_found(manifest, store)
        return cls(store.root, manifest, store)

    def share(self, ranks: str | int | Iterable[int], error: type[MoeconvError]) -> "Shards":
        """Only these ranks, which must be present."""
        manifest = self.manifest
        chosen, present = select(ranks, manifest.parallel.ranks, "rank"), manifest.present_ranks
        if absent := to_spans(set(chosen) - set(present)):
            raise error(
                f"{self.label} holds ranks {to_spans(present)} of {manifest.parallel.ranks}, and "
                f"not {absent}.",
                f"Add them with --ranks {absent} to `pull` or `shard`, or `push` them there.",
                code="missing_ranks",
            )
        return Shards(self.path, with_ranks(manifest, chosen), self.store)

    def fetch(self, names: Iterable[str]) -> None:
        """Have these files under `path`. Whoever reads them must still check them."""
        self.store.fetch(names, partial(matches, self.manifest.files))

    def check(
        self, names: Iterable[str], workers: int | None = None, *, hashed: bool = True
    ) -> dict[str, str]:
        """How each damaged file differs from the manifest. Unless `hashed`, only by its size."""
        return check_files(self.store, {n: self.manifest.files[n] for n in names}, workers, hashed)

    def require_sound(
        self,
        names: Iterable[str],
        workers: int | None = None,
        *,
        hashed: bool = True,
        remedy: str = "Get or make it again.",
    ) -> None:
        if damage := [*self.check(names, workers, hashed=hashed).values()]:
            raise CheckFailed(
                f"{self.label} is damaged: {damage[0]}", remedy, code="damaged_output"
            )

    def require_no_other_ranks(self) -> None:
        """A rank's folder that lies here must not pass for absent."""
        absent = self.manifest.absent_ranks
        if others := [rank for rank in absent if any(self.path.glob(f"{rank_folder(rank)}/*"))]:
            raise CheckFailed.of(not_joined(self.path, others))

    def require_rank(self, rank: int) -> None:
        if rank not in (present := self.manifest.present_ranks):
            exists = rank in range(self.manifest.parallel.ranks)
            remedy = (
                f" Add it with `moeconv pull --ranks {rank}` or `moeconv shard --ranks {rank}`."
            )
            raise Refusal(
                f"Rank {rank} is absent from {self.label}, which has ranks {to_spans(present)} of "
                f"{self.manifest.parallel.ranks}.{remedy if exists else ''}",
                code="missing_ranks",
            )

    def entries(self, folder: str) -> dict[str, Entry]:
        """The tensors of common/, origin/ or a rank's folder."""
        if folder not in self._entries:
            files = [name for name in self.manifest.files if name.rpartition("/")[0] == folder]
            try:
                found = [entry for file in files for entry in read_entries(self.store, file)]
            except Refusal as error:
                raise CheckFailed.of(error.problem) from None
            by_name = {entry.name: entry for entry in found}
            if len(by_name) < len(found):
                raise CheckFailed(f"{folder}/ holds a tensor twice.", code="damaged_output")
            self._entries[folder] = by_name
        return self._entries[folder]

    def source_headers(self) -> dict[str, bytes]:
        """The header of each of the source's weight files."""
        kept = [entry for entry in self.entries(ORIGIN).values() if entry.file == ORIGIN_HEADERS]
        if (
            sum(entry.nbytes for entry in kept) > limits.HEADER_BYTES
            or len(kept) > limits.WEIGHT_FILES
        ):
            raise Refusal(
                f"{ORIGIN_HEADERS} passes the limits on a checkpoint's headers.", code="over_limit"
            )
        return {
            entry.name: read(self.store, entry.file, entry.offset, entry.nbytes) for entry in kept
        }

    def source_files(self) -> dict[str, str]:
        """Each of the source's small files, and its name here."""
        rewritten = (self.config_name, QUANT_CONFIG)  # origin/ has the source's
        return {
            name.removeprefix(f"{ORIGIN_FILES}/"): name
            for name in self.manifest.files
            if not is_tensor_file(name) and name not in rewritten
        }

    @property
    def config_name(self) -> str:
        """The source's main config. It is params.json only if origin/ has the original of that."""
        native = f"{ORIGIN_FILES}/{PARAMS}" in map(str.lower, self.manifest.files)
        return PARAMS if native else CONFIG

    def served_config(self) -> Config:
        return self._config("")

    def source_config(self) -> Config:
        return self._config(f"{ORIGIN_FILES}/")

    def _config(self, folder: str) -> Config:
        listed = {name.lower(): name for name in self.manifest.files}
        if folder + (main := self.config_name) not in listed:
            raise CheckFailed(f"The manifest lists no {folder}{main}.", code="damaged_output")
        names = {wanted: listed.get(folder + wanted) for wanted in (main, QUANT_CONFIG)}
        try:
            files = {
                wanted: parse_object(read_json_bytes(self.store, name), name)
                for wanted, name in names.items()
                if name
            }
        except Refusal as error:
            raise CheckFailed.of(error.problem) from None
        return Config(files)

    def experts(self, rank: int, prefix: str) -> list[int]:
        return self.manifest.parallel.experts(rank, self.manifest.layers[prefix])

    def layer_entries(self, rank: int, prefix: str) -> dict[str, Entry]:
        """A rank's tensors of one layer, by short name, if they are what the kernel takes."""
        held = self.entries(rank_folder(rank))
        inventory = self.manifest.rank_tensors(prefix).inventory(len(self.experts(rank, prefix)))
        entries = {}
        for name, (dtype, shape) in inventory.items():
            entry = held.get(f"{prefix}.{name}")
            if entry is None or (entry.dtype, entry.shape) != (dtype, shape):
                found = f"{entry.dtype} {list(entry.shape)}" if entry else "missing"
                raise CheckFailed(
                    f"{prefix}.{name} of rank {rank} is {found}; it should be {dtype} "
                    f"{list(shape)}.",
                    code="damaged_output",
                )
            entries[name] = entry
        return entries

    def layer(self, rank: int, prefix: str) -> "StoredLayer":
        return StoredLayer(self, rank, prefix)


class StoredLayer:
    """One layer of one rank, read a few experts at a time. Experts go by their global ids."""

    def __init__(self, output: Shards, rank: int, prefix: str) -> None:
        self.tensors = output.manifest.rank_tensors(prefix)
        self.experts = output.experts(rank, prefix)
        self.entries = output.layer_entries(rank, prefix)
        self._store = output.store

    def read(
        self, experts: Sequence[int], names: Iterable[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Stored tensors, or those named, for these experts, which lie in adjacent slots."""
        arrays = {}
        for name in self.entries if names is None else names:
            entry = self.entries[name]
            shape = (len(experts), *entry.shape[1:]) if entry.shape else ()
            arrays[name] = np.empty(shape, storage_dtype(entry.dtype))
            self._store.read_into(entry.file, self._offset(entry, experts), arrays[name])
        return arrays

    def locate(self, name: str, experts: Sequence[int]) -> tuple[Path | None, int]:
        """The fetched file, if any, and the offset at which a tensor holds these experts."""
        entry = self.entries[name]
        return self._store.path_of(entry.file), self._offset(entry, experts)

    def _offset(self, entry: Entry, experts: Sequence[int]) -> int:
        slot = self.experts.index(experts[0])
        assert self.experts[slot : slot + len(experts)] == list(experts)
        skipped = slot * entry.nbytes // len(self.experts) if entry.shape else 0
        return entry.offset + skipped

    def undo(self, experts: Sequence[int]) -> tuple[Matrices, Matrices]:
        """Both GEMMs' matrices in checkpoint order, still sliced and padded for this rank."""
        arrays = self.read(experts)
        first, second = self.tensors.spec.gemms
        return self.tensors.restore(first, arrays), self.tensors.restore(second, arrays)
