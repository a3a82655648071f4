"""`load_rank`: a rank's layers as torch tensors."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np
import torch

from moeconv.errors import CheckFailed, Refusal, system_errors
from moeconv.formats.decode import open_device
from moeconv.formats.dtypes import nbytes
from moeconv.io.header import Entry
from moeconv.kernels.rank_layer import RankLayer
from moeconv.runtime.spans import as_range, whole_number
from moeconv.serve.file_read import FileRead
from moeconv.serve.held_ranges import Range
from moeconv.serve.node_store import for_node, hold
from moeconv.serve.slots import Run, Slots
from moeconv.serve.transport import Transport, thread_count
from moeconv.shards.layer_files import file_names, file_numbers, files_holding
from moeconv.shards.manifest import Manifest
from moeconv.shards.reading import Shards
from moeconv.stores.paths import Location

TORCH_DTYPES = {
    "U8": torch.uint8,
    "I32": torch.int32,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
}
_HEADER_BYTES = 4096  # of a rank's file


@system_errors()
def fetch_layers(output: Shards, layers: Collection[tuple[int, str]]) -> Shards:
    """Shards that list only the files of these ranks' layers, by prefix, and have them at hand."""
    for rank in sorted({rank for rank, _ in layers}):
        output.require_rank(rank)
    files = {name: output.manifest.files[name] for name in files_holding(output.manifest, layers)}
    if output.store.streamed:
        hold(output, _headers_and_scalars(output, layers))
    else:
        output.fetch(files)
    return Shards(output.path, replace(output.manifest, files=files), output.store)


def _headers_and_scalars(output: Shards, layers: Iterable[tuple[int, str]]) -> Iterator[Range]:
    """They lie at the two ends of a layer's file."""
    manifest, numbers = output.manifest, file_numbers(output.manifest)
    for rank, prefix in layers:
        inventory = manifest.rank_tensors(prefix).inventory(len(output.experts(rank, prefix)))
        scalars = sum(nbytes(*tensor) for tensor in inventory.values() if len(tensor[1]) <= 1)
        for name in takewhile(manifest.files.__contains__, file_names(rank, numbers[prefix])):
            if (size := manifest.files[name].bytes) == output.store.size(name):
                yield Range(name, 0, min(_HEADER_BYTES, size))
                yield Range(name, max(size - scalars, 0), size)


def load_layer(
    output: Shards, rank: int, prefix: str, device: torch.device, experts: list[int] | None = None
) -> RankLayer:
    """One layer of one rank, or only some of its experts. Checksums are not looked at."""
    stored = output.layer(rank, prefix)
    experts = stored.experts if experts is None else experts
    tensors = {
        name: _from_array(stored.read(experts, [name])[name], entry.dtype).to(device)
        for name, entry in stored.entries.items()
    }
    return _layer(output, rank, prefix, experts, tensors)


def read_meta_layer(output: Shards, slots: Slots) -> RankLayer:
    """A layer's scalars, unchecked. Its large tensors are on the meta device: only their forms."""
    runs = list(slots.runs(output.manifest))
    held = {run.rank: output.layer(run.rank, slots.prefix) for run in runs}
    tensors = {}
    for name, entry in held[runs[0].rank].entries.items():
        if len(entry.shape) > 1:
            shape, dtype = (len(slots.experts), *entry.shape[1:]), TORCH_DTYPES[entry.dtype]
            tensors[name] = torch.empty(shape, dtype=dtype, device="meta")
        else:
            read = [held[run.rank].read(run.experts, [name])[name] for run in runs]
            tensors[name] = _from_array(np.hstack(read) if entry.shape else read[0], entry.dtype)
    return _layer(output, runs[0].rank, slots.prefix, list(slots.experts), tensors)


def fill_layers(
    output: Shards,
    layers: Mapping[Slots, Mapping[str, torch.Tensor]],
    transport: Transport,
    check: bool = True,
) -> int:
    """Read layers into the caller's tensors, by name, in one pass. Returns the bytes read.

    The tensors have the kernel's shapes. If a file is damaged, what they then hold is of no use.
    """
    files: dict[str, FileRead] = {}
    with_gaps = []  # each with a contiguous tensor that is filled in its place
    for slots, tensors in layers.items():
        transposed, rows = output.manifest.rank_tensors(slots.prefix).transposed, {}
        for name, tensor in tensors.items():
            tensor = tensor.mT if name in transposed else tensor
            if not tensor.is_contiguous():
                with_gaps.append((tensor, tensor.new_empty(tensor.shape)))
                tensor = with_gaps[-1][1]
            rows[name] = tensor.view(-1).view(torch.uint8)
        for run in slots.runs(output.manifest):
            for name, entry in output.layer_entries(run.rank, slots.prefix).items():
                if entry.file not in files:  # its header comes before its first tensor
                    record, header = output.manifest.files[entry.file], (0, entry.offset)
                    files[entry.file] = FileRead(output.path / entry.file, record, [header])
                    if output.store.streamed:
                        files[entry.file].source = partial(output.store.read_into, entry.file)
                _ask_for(files[entry.file], entry, run, rows.get(name), len(slots.experts))
    if damage := output.check(files, hashed=False):
        name = min(damage)
        raise CheckFailed(damage[name], fetch_remedy(output, name), code="damaged_output")
    for name, sound in zip(files, transport.read([*files.values()], check), strict=True):
        if not sound:
            remedy = fetch_remedy(output, name)
            raise CheckFailed(f"{name} does not match its checksum.", remedy, code="damaged_output")
    for tensor, contiguous in with_gaps:
        tensor.copy_(contiguous)
    return sum(file.nbytes for file in files.values())


def fetch_remedy(output: Shards, damaged: str) -> str:
    path = output.path / damaged
    if output.store.commit and path.exists():  # in the Hub cache, where a link leads to the bytes
        return f"Delete {path.resolve()}, so that it is fetched anew."
    return "Get the output again."


def _ask_for(file: FileRead, entry: Entry, run: Run, data: torch.Tensor | None, slots: int) -> None:
    """A run's bytes of one tensor. With no `data` to fill, they are only checked."""
    each = entry.nbytes // entry.shape[0] if entry.shape else 0
    start, size = entry.offset + run.stored * each, len(run.experts) * each or entry.nbytes
    file.spans.append((start, start + size))
    if data is not None:
        assert data.nbytes == (slots * each or size)
        file.destinations.append((start, data[run.slot * each :][:size]))


def _empty(entry: Entry, device: torch.device) -> torch.Tensor:
    return torch.empty(entry.shape, dtype=TORCH_DTYPES[entry.dtype], device=device)


def _from_array(array: np.ndarray, dtype: str) -> torch.Tensor:
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return raw.view(TORCH_DTYPES[dtype]).view(array.shape)


def _layer(
    output: Shards, rank: int, prefix: str, experts: list[int], stored: dict[str, torch.Tensor]
) -> RankLayer:
    rank_tensors = output.manifest.rank_tensors(prefix)
    tensors = stored | {name: stored[name].mT for name in rank_tensors.transposed}
    return RankLayer(prefix, rank, output.manifest.arch, as_range(experts), rank_tensors, tensors)


class Rank(Mapping[str, RankLayer]):
    """A rank's layers, by prefix. Each is read when it is looked up, and is not kept."""

    def __init__(
        self, output: Shards, manifest: Manifest, rank: int, device: torch.device, check: bool
    ) -> None:
        """`output` lists only this rank's files, and `manifest` every rank's."""
        self._output, self._manifest, self._check = output, manifest, check
        self.rank, self.device = rank, device

    @property
    def manifest(self) -> Manifest:
        return self._manifest

    def __iter__(self) -> Iterator[str]:
        return iter(self.manifest.layers)

    def __len__(self) -> int:
        return len(self.manifest.layers)

    def __contains__(self, prefix: object) -> bool:
        return prefix in self.manifest.layers

    def __getitem__(self, prefix: str) -> RankLayer:
        return self.load([prefix])[prefix]

    @system_errors()
    def load(self, prefixes: Iterable[str] | None = None) -> dict[str, RankLayer]:
        """These layers, or all. It is faster than looking them up, as files are read together."""
        output, rank, layers = self._output, self.rank, {}
        for prefix in self if prefixes is None else prefixes:
            entries = output.layer_entries(rank, prefix)
            tensors = {name: _empty(entry, self.device) for name, entry in entries.items()}
            layers[prefix] = _layer(output, rank, prefix, output.experts(rank, prefix), tensors)
        with Transport(self.device, thread_count(streamed=output.store.streamed)) as transport:
            wanted = {Slots.of_rank(self.manifest, rank, p): x.tensors for p, x in layers.items()}
            fill_layers(output, wanted, transport, self._check)
        return layers


@system_errors()
def load_rank(
    out: Location,
    rank: int,
    device: str | torch.device = "cpu",
    *,
    backend: str | None = None,
    arch: str | None = None,
    check: bool = True,
) -> Rank:
    """A rank's layers by prefix, ready for the kernel.

    Args:
        out: The shards: a folder; a Hub id, of which only this rank is fetched; or a bucket's URL.
        rank: Counted over `tp * dp`.
        device: Where to put the tensors.
        backend: What the caller will run. Shards for another are refused.
        arch: The caller's architecture. Shards that do not run there are refused.
        check: Compare each layer's file with its checksum as it is loaded.
    """
    output = for_node(Shards.open(out))
    manifest = output.manifest
    if (backend and backend != manifest.backend) or (arch and not manifest.runs_on(arch)):
        flags = f"--backend {backend or manifest.backend}" + (f" --arch {arch}" if arch else "")
        raise Refusal(
            f"{output.label} holds shards for {manifest.backend} on {manifest.arch}.",
            f"Make others with `moeconv shard {flags}`.",
            code="engine_mismatch",
        )
    output.require_rank(rank := whole_number(rank, "The rank"))
    opened = open_device(device)
    own = fetch_layers(output, [(rank, prefix) for prefix in manifest.layers])
    return Rank(own, manifest, rank, opened, check)
