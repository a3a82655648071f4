"""Damage to the small tensors outside the routed experts: scales, norms and routers."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from moeconv.checkpoint.dialects import SUFFIXES
from moeconv.checkpoint.experts.names import split_layer
from moeconv.checkpoint.experts.towers import tower_of
from moeconv.checkpoint.guards.magnitudes import EXPORT_AGAIN
from moeconv.checkpoint.guards.zero_runs import LEAST
from moeconv.checkpoint.guards.zero_scales import GET_AGAIN, is_zero
from moeconv.checkpoint.model import Model
from moeconv.errors.problems import Problem
from moeconv.formats.dtypes import E4M3, FLOATS, storage_dtype, to_float32
from moeconv.io.header import Entry
from moeconv.stores.store import Store, read

# An FP8 weight of 7,000 needs this scale. The inverse of a trained matrix's is 100 or more.
_LARGEST_SCALE = 16
_CODES = ("F8_E4M3", "U8", "I8")
_SCALES = (*FLOATS, "F8_E4M3", "F8_E8M0", "U8")
_NORM = re.compile(r"norm\w*\.weight$")
_ROUTER = re.compile(r"\.(?:gate|router)(?:\.\w+)?\.weight$")


def damaged_common(model: Model) -> list[Problem]:
    tensors = {entry.name: entry for entry in model.common if entry.nbytes}
    found = [_scale_problem(model.store, *pair) for pair in _scaled_matrices(tensors)]
    return [*filter(None, found), *_zeroed_tensors(model, tensors)]


def _scaled_matrices(tensors: dict[str, Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Each weight scale, with the codes that it belongs to."""
    kinds = {name: suffix.kind for name, suffix in SUFFIXES.items()}
    codes = {}
    for name, entry in tensors.items():
        module, _, suffix = name.rpartition(".")
        if kinds.get(suffix) == "codes" and entry.dtype in _CODES and len(entry.shape) == 2:
            codes[module] = entry
    for name, entry in tensors.items():
        module, _, suffix = name.rpartition(".")
        is_scale = kinds.get(suffix) in ("scales", "global_scale") and entry.dtype in _SCALES
        if is_scale and module in codes:
            yield entry, codes[module]


def _scale_problem(store: Store, scale: Entry, codes: Entry) -> Problem | None:
    data = read(store, scale.file, scale.offset, min(scale.nbytes, LEAST))
    raw = np.frombuffer(data, storage_dtype(scale.dtype))
    relative = scale.dtype == "F8_E4M3"  # to a global scale, so it may have any size
    values = E4M3[raw] if relative else to_float32(raw, scale.dtype)
    zero = is_zero(values)
    # A byte's range is narrow, so that a few dead rows may have underflowed.
    suspect = zero.any() if scale.dtype in FLOATS else zero.all()
    if suspect and _holds_weights(store, codes, scale, int(zero.argmax())):
        cause = f"{scale.name} has a scale of 0, which would erase weights."
        return Problem("zero_scale", cause, GET_AGAIN)
    if SUFFIXES[scale.name.rpartition(".")[2]].reciprocal:
        values = 1 / values[~zero]
    largest = float(np.fmax.reduce(np.abs(values), initial=0))
    if largest > _LARGEST_SCALE and not relative:
        cause = (
            f"{scale.name} multiplies its codes by {largest:.2g}, and a trained model's scales are "
            "below 1. It may be damaged, inverted or misnamed."
        )
        return Problem("implausible_scales", cause, EXPORT_AGAIN)
    return None


def _holds_weights(store: Store, codes: Entry, scale: Entry, index: int) -> bool:
    """Whether the last codes under one of its scales are other than zeros of either sign."""
    rows, columns = codes.shape
    down = scale.shape[0] if scale.shape else 1
    across = scale.nbytes // storage_dtype(scale.dtype).itemsize // down
    row = max((index // across + 1) * rows // down - 1, 0)
    stop = (index % across + 1) * columns // across
    size = min(8, columns // across)
    data = read(store, codes.file, codes.offset + row * columns + stop - size, size)
    return any(byte & 0x77 for byte in data)


def _zeroed_tensors(model: Model, tensors: dict[str, Entry]) -> Iterator[Problem]:
    """Some families store a norm less 1, and start it at 0. So each is held against its like."""
    hidden = {(layer.hidden,) for layer in model.layers.values()}
    hidden.add((model.config.integer("hidden_size") or 0,))
    drafts = tuple(
        f"{parts[0]}{parts[1]}."
        for prefix, why in model.passed_through.items()
        if why == "draft" and (parts := split_layer(prefix))
    )
    norms: dict[object, list[Entry]] = defaultdict(list)
    routers: dict[object, list[Entry]] = defaultdict(list)
    for name, entry in tensors.items():
        parts = split_layer(name)
        own = not tower_of(name if parts else name.rpartition(".")[0].rpartition(".")[0])
        if not own or name.startswith(drafts) or "mtp" in name or entry.dtype not in FLOATS:
            continue
        if _NORM.search(name) and entry.shape in hidden:
            norms[entry.shape].append(entry)
        elif parts and _ROUTER.search(name) and entry.nbytes < LEAST:  # else it is a run of zeros
            routers[parts[2]].append(entry)
    for alike in (*norms.values(), *routers.values()):
        zeroed = [entry for entry in alike if _is_all_zero(model.store, entry)]
        if 0 < len(zeroed) <= len(alike) / 2:
            cause = f"{zeroed[0].name} is all zeros, unlike the others of its kind."
            yield Problem("zero_run", cause, GET_AGAIN)


def _is_all_zero(store: Store, entry: Entry) -> bool:
    sizes = min(entry.nbytes, 64), entry.nbytes  # the first is seldom all zeros
    return not any(any(read(store, entry.file, entry.offset, size)) for size in sizes)
