"""The output holds the source's bytes: its experts, and the tensors and files that were copied."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from moeconv.checkpoint.files.small_files import is_read_by_engines
from moeconv.checkpoint.model import Model
from moeconv.checks.expert_bytes import Compared, compare_experts, same
from moeconv.checks.report import Failure
from moeconv.checks.scope import ExpertGroup, shared_out
from moeconv.convert.carried import Carried
from moeconv.convert.copies import Copy, stream
from moeconv.errors import CheckFailed, abbreviate
from moeconv.formats.dtypes import from_float32
from moeconv.io.header import Entry
from moeconv.runtime.processes import run_in_parallel
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.shards.manifest import COMMON, ORIGIN
from moeconv.shards.reading import Shards
from moeconv.stores.store import READERS, Store


def compare_bytes(
    output: Shards, groups: list[ExpertGroup], model: Model | None, workers: int | None
) -> Compared:
    """These experts; and, given the model, every tensor that was only copied."""
    units = copied_units(output, model) if model else []
    if streamed := output.store.streamed or bool(model and model.store.streamed):
        workers = workers or READERS
    # Each holds only its own layers: a unit is pickled, and an output's tables are long.
    for group in shared_out(groups, workers):
        stored = {rank: output.layer(rank, group.prefix) for rank in group.ranks}
        units.append(Unit(partial(compare_experts, stored, group), group.nbytes))
    # With narrow experts these make so many short calls that even two threads wait for the GIL.
    run = run_on_threads if streamed else partial(run_in_parallel, most_threads=1)
    results = run("Bytes", units, workers)
    first: dict[object, Failure] = {}  # of each tensor
    for failure in (failure for result in results for failure in result.failures):
        first.setdefault((failure.layer, failure.rank, failure.message), failure)
    return Compared([*first.values()], {p for result in results for p in result.lossy_layers})


def copied_units(output: Shards, model: Model) -> list[Unit[Compared]]:
    """Checks of common/, and of the scalars and biases that origin/ keeps."""
    units = []
    for folder, entries in ((COMMON, model.common), (ORIGIN, model.small_expert_tensors)):
        try:
            held = output.entries(folder)
        except CheckFailed as error:
            units.append(Unit(partial(_fail, str(error)), 0))
            continue
        copies = [_as_recorded(output, entry, held.get(entry.name)) for entry in entries]
        check = partial(_check_copies, model.store, copies, output.store, held, folder)
        units.append(Unit(check, sum(copy.nbytes for copy in copies)))
    return units


def _as_recorded(output: Shards, entry: Entry, held: Entry | None) -> Copy:
    """The source's tensor, with the padding that the manifest says it was given."""
    runs = output.manifest.widened.get(entry.name)
    if not (runs and held and entry.nbytes and held.nbytes % runs == entry.nbytes % runs == 0):
        return Copy(entry, entry.shape)
    is_scale = "scale" in entry.name.rpartition(".")[2] and entry.dtype != "F8_E4M3"
    fill = from_float32(np.ones(1, np.float32), entry.dtype).tobytes() if is_scale else b"\0"
    if entry.dtype == "I32" and entry.name.endswith("weight_packed"):
        fill = b"\x88"  # two INT4 zeros
    return Copy(entry, held.shape if held.nbytes >= entry.nbytes else entry.shape, runs, fill)


def _fail(message: str, advance: Advance) -> Compared:
    return Compared([Failure("bytes", message)])


def _check_copies(
    source: Store,
    copies: list[Copy],
    store: Store,
    held: Mapping[str, Entry],
    folder: str,
    advance: Advance,
) -> Compared:
    wrong = differing_copies(source, copies, store, held, advance)
    if folder == COMMON:
        wrong |= set(held) - {copy.entry.name for copy in copies}
    return Compared(
        [
            Failure("bytes", f"{name} in {folder}/ differs from the source.")
            for name in sorted(wrong)
        ]
    )


def differing_copies(
    source: Store, copies: list[Copy], store: Store, held: Mapping[str, Entry], advance: Advance
) -> set[str]:
    """The copies from `source` that the tensors `held` in `store` are not."""
    wrong = set()
    for copy in copies:
        entry = held.get(copy.entry.name)
        if (
            entry is None
            or (entry.dtype, entry.nbytes) != (copy.entry.dtype, copy.nbytes)
            or (entry.shape != copy.shape and entry.nbytes > 4)
        ):
            wrong.add(copy.entry.name)
    comparable = [copy for copy in copies if copy.entry.name not in wrong]
    offsets = {name: entry.offset for name, entry in held.items()}
    for copy, piece in stream(source, comparable):
        name, found = copy.entry.name, np.empty_like(piece)
        store.read_into(held[name].file, offsets[name], found)
        offsets[name] += len(piece)
        if not same(found, piece):
            wrong.add(name)
        advance(len(piece))
    return wrong


def compare_small_files(output: Shards, model: Model) -> list[Failure]:
    """Those that an engine reads. The output must have the source's, and no others."""
    ours = {name: output.manifest.files[kept] for name, kept in output.source_files().items()}
    theirs = {name: Carried(model.store, name) for name in model.small_files}
    differing = [
        name
        for name in filter(is_read_by_engines, sorted({*ours, *theirs, *model.uncarried}))
        if name not in theirs or theirs[name].record() != ours.get(name)
    ]
    remedy = "If the source's are right, run `shard` again: it refreshes them without converting."
    message = f"These files are not as the source has them: {abbreviate(differing)}. {remedy}"
    return [Failure("bytes", message)] if differing else []
