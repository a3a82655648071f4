"""The problems that a checkpoint has whatever the command. Each is found, not only the first."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from moeconv.checkpoint.dialects.dialect import WHOLE_MATRIX_KINDS
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.matrices import MatrixReader, padded_parts
from moeconv.checkpoint.experts.scalars import Scalars, read_scalars
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.weights import read_small
from moeconv.checkpoint.guards.common_values import damaged_common
from moeconv.checkpoint.guards.completeness import incomplete
from moeconv.checkpoint.guards.declared_shapes import shape_problems
from moeconv.checkpoint.guards.quantization import quantization_problems
from moeconv.checkpoint.guards.settings import as_object
from moeconv.checkpoint.guards.zero_scales import zeroed_global_scale
from moeconv.checkpoint.model import Model, read_model
from moeconv.checkpoint.modules import experts_module, is_draft, matrices
from moeconv.checks.source import examine_weights
from moeconv.checks.source_files import damaged_files
from moeconv.convert.copies import Copy, stream, without_nans
from moeconv.engines.configs.reading import Reading
from moeconv.engines.configs.schemes import Schemes
from moeconv.engines.engine import Engine
from moeconv.errors import Refusal, abbreviate, collecting
from moeconv.errors.problems import GET_AGAIN, Problem
from moeconv.formats.dtypes import FLOATS, storage_dtype, to_float32
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.stores.store import TRANSFERS, Store

_ATTENTION = re.compile("attn|attention|mixer")
_LOST = ("damaged_file", "missing_tensor", "unknown_layout")
_USUAL_SCALARS = 1e-9, 1e9  # of either a scale or its inverse


@dataclass(frozen=True)
class Examined:
    model: Model | None  # of what could be read
    scalars: dict[str, Scalars]  # of the layers in which they are not damaged
    problems: list[Problem]
    doubts: list[str]
    whole: bool = False  # whether every file and layer could be read


def examine(store: Store, engine: Engine, scan: bool, workers: int) -> Examined:
    """Refuses a model that moeconv cannot read, of which that says nothing."""
    found: list[Problem] = []
    model = None
    with collecting(found):
        model = read_model(store, found)
    if any(problem.code == "damaged_file" for problem in found):  # which explains the others
        found = [p for p in found if p.code not in ("missing_tensor", "unknown_layout")]
    for problem in found:
        unknown = problem.code == "unknown_layout" and not _misdescribed(store, engine, model)
        if unknown or problem.code in ("not_found", "over_limit", "unsafe_path"):
            raise Refusal.of(problem)
    if not model or (found and not model.layers):
        return Examined(None, {}, found, ["All else, as the checkpoint could not be read."])
    model.require_experts()
    whole = not any(problem.code in _LOST for problem in found)
    doubts = [problem.cause for problem in quantization_problems(model.config)]
    found += damaged_files(model)
    if whole:
        found += [*filter(None, [incomplete(model)]), *shape_problems(model)]
    else:
        doubts.append("What could not be read, and whether any other tensor is missing.")
    doubts += _absent_parts(model)
    scalars = _sound_scalars(model, found)
    found += _common_scalars(model)
    if not scan:
        doubts.append("The weights and their block scales. --scan reads every byte.")
    elif not store.path:
        doubts.append("Runs of zeros, which --scan looks for only in a folder.")
    if scan:
        _scan(model, scalars, found, workers)
    return Examined(model, scalars, list(dict.fromkeys(found)), doubts, whole)


def _absent_parts(model: Model) -> Iterator[str]:
    """Signs that prove nothing: names vary, and an engine may have its own code for a model."""
    if not any(_ATTENTION.search(entry.name) for entry in model.common):
        yield "The attention, of which no tensor was found. No engine is right without it."
    classes = as_object(model.config.root.get("auto_map")).values()
    local = (name for name in classes if isinstance(name, str) and "--" not in name)
    files = {f"{name.rpartition('.')[0].replace('.', '/')}.py" for name in local}
    if absent := sorted(files - {*model.small_files}):
        yield f"Whether the engine needs {abbreviate(absent)}: auto_map names code that is absent."


def _misdescribed(store: Store, engine: Engine, model: Model | None) -> bool:
    """Whether experts that moeconv cannot read ought to be in a format that it can."""
    if not model or model.layers:
        return bool(model)
    schemes = Schemes(Reading(engine, Config.read(store)))
    prefixes = {name.partition(".experts.")[0] for name in model.weights.tensors}
    modules = (
        experts_module(f"{p}.experts", (), True) for p in prefixes - {*model.weights.tensors}
    )
    return schemes.known and any((own := schemes.of(m)) and own.formats for m in modules)


def _sound_scalars(model: Model, found: list[Problem]) -> dict[str, Scalars]:
    def read(layer: SourceLayer) -> Scalars | Problem:
        try:
            scalars = read_scalars(model.store, layer)
        except Refusal as error:
            return error.problem
        return zeroed_global_scale(model.store, layer, scalars) or scalars

    with ThreadPoolExecutor(1 if model.store.path else TRANSFERS) as pool:
        results = list(pool.map(read, model.layers.values()))
    found += (each for each in results if isinstance(each, Problem))
    by_prefix = zip(model.layers, results, strict=True)
    return {prefix: each for prefix, each in by_prefix if isinstance(each, Scalars)}


def _common_scalars(model: Model) -> Iterator[Problem]:
    """Read together. Only a linear that has an odd one is looked at, which takes more reads."""
    tensors = model.weights.tensors
    linears = matrices(e.name for e in model.common if not is_draft(model.config, e.name))
    own = {
        name: [
            entry
            for kind in ("scales", *WHOLE_MATRIX_KINDS)
            if (entry := tensors.get(kinds.get(kind, "")))
            and entry.dtype in FLOATS
            and 0 < entry.nbytes <= 4
        ]
        for name, kinds in linears.items()
    }
    data = read_small(model.store, (entry for entries in own.values() for entry in entries))
    least, most = _USUAL_SCALARS
    for name, entries in own.items():
        values = [
            to_float32(np.frombuffer(data[e.name], storage_dtype(e.dtype)), e.dtype)[0]
            for e in entries
        ]
        if all(least < value < most for value in values):
            continue
        if len(values) > 1 and not any(values):
            yield Problem("zero_scale", f"Every scalar of {name} is 0.", GET_AGAIN)
            continue
        found = damaged_common(replace(model, common=[tensors[n] for n in linears[name].values()]))
        with collecting(found):
            list(without_nans(stream(model.store, [Copy(e, e.shape) for e in entries])))
        yield from found


def _scan(model: Model, scalars: dict[str, Scalars], found: list[Problem], workers: int) -> None:
    """All that a conversion would find in the values."""
    store = model.store

    def read_layer(layer: SourceLayer, advance: Advance) -> None:
        for gemm in layer.gemms:
            parts = padded_parts(layer, gemm, 1, layer.hidden, layer.intermediate)
            reader = MatrixReader(store, layer, scalars[layer.prefix], gemm, parts)
            for expert in range(layer.experts):
                with collecting(found):
                    reader.read([expert], range(layer.intermediate))
                advance(sum(array.nbytes for array in parts.values()))

    def read_common(copy: Copy, advance: Advance) -> None:
        with collecting(found):
            for _, piece in without_nans(stream(store, [copy])):
                advance(len(piece))

    with collecting(found):
        files = set(model.weights.headers) if store.path else set()  # elsewhere it would fetch them
        found += examine_weights(model, scalars, files, workers)
    layers = (model.layers[prefix] for prefix in scalars)
    units = [Unit(partial(read_layer, x), sum(e.nbytes for e in x.entries())) for x in layers]
    units += [Unit(partial(read_common, Copy(e, e.shape)), e.nbytes) for e in model.common]
    before = len(found)
    run_on_threads("Reading", units, workers)
    found[before:] = sorted(found[before:], key=str)  # whatever the threads' order
