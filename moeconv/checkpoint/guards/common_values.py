"""Damage to the small tensors outside the routed experts: scales, norms and routers."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from moeconv.checkpoint.dialects import SUFFIXES
from moeconv.checkpoint.experts.names import split_layer
from moeconv.checkpoint.experts.scalars import LARGEST_INPUT_SCALE
from moeconv.checkpoint.experts.towers import tower_of
from moeconv.checkpoint.guards.magnitudes import EXPORT_AGAIN
from moeconv.checkpoint.guards.zero_runs import LEAST
from moeconv.checkpoint.guards.zero_scales import is_zero
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.modules import is_draft, matrices
from moeconv.errors.problems import GET_AGAIN, Problem
from moeconv.formats.dtypes import E4M3, FLOATS, storage_dtype, to_float32
from moeconv.io.header import Entry
from moeconv.stores.store import Store, read

# An FP8 weight of 7,000 needs this scale. The inverse of a trained matrix's is 100 or more.
_LARGEST_SCALE = 16
_SMALLEST_SCALE = 1e-9
_READS_A_NORM = re.compile(r"\.(?:[qkv]|gate|up|q_a)_proj\.")
_CODES = ("F8_E4M3", "U8", "I8")
_SCALES = (*FLOATS, "F8_E4M3", "F8_E8M0", "U8")
_NORM = re.compile(r"norm\w*\.weight$")
_ROUTER = re.compile(r"\.(?:gate|router)(?:\.\w+)?\.weight$")


def damaged_common(model: Model) -> list[Problem]:
    tensors = {entry.name: entry for entry in model.common if entry.nbytes}
    found = [*_zeroed_tensors(model, tensors)]
    for module, kinds in matrices(tensors).items():
        parts = {kind: tensors[name] for kind, name in kinds.items()}
        if (codes := parts.get("codes")) is None:
            continue
        # A draft or another tower may never have been calibrated, or trained.
        in_use = not is_draft(model.config, module) and not (
            split_layer(module) and tower_of(module)
        )
        if codes.dtype in FLOATS and in_use and np.isnan(_values(model.store, codes)).any():
            found.append(Problem("nan_weights", f"{codes.name} holds NaN.", GET_AGAIN))
        if codes.dtype in _CODES and len(codes.shape) == 2:
            scales = [parts[kind] for kind in ("scales", "global_scale") if kind in parts]
            found += _weight_scales(model.store, codes, [s for s in scales if s.dtype in _SCALES])
            if in_use and "input_scale" in parts and parts["input_scale"].dtype in FLOATS:
                found += _input_scale(model.store, parts["input_scale"])
    return found


def _values(store: Store, entry: Entry) -> np.ndarray:
    """The first of them."""
    data = read(store, entry.file, entry.offset, min(entry.nbytes, LEAST))
    raw = np.frombuffer(data, storage_dtype(entry.dtype))
    return E4M3[raw] if entry.dtype == "F8_E4M3" else to_float32(raw, entry.dtype)


@np.errstate(all="ignore")
def _as_multipliers(values: np.ndarray, scale: Entry) -> np.ndarray:
    return 1 / values if SUFFIXES[scale.name.rpartition(".")[2]].reciprocal else values


def _weight_scales(store: Store, codes: Entry, scales: list[Entry]) -> Iterator[Problem]:
    largest = 1.0
    for scale in scales:
        zero = is_zero(values := _values(store, scale))
        # A byte's range is narrow, so that a few dead rows may have underflowed.
        suspect = zero.any() if scale.dtype in FLOATS else zero.all()
        if suspect and _holds_weights(store, codes, scale, int(zero.argmax())):
            cause = f"{scale.name} has a scale of 0, which would erase weights."
            yield Problem("zero_scale", cause, GET_AGAIN)
        live = _as_multipliers(values[~zero], scale)
        largest *= float(np.fmax.reduce(live)) if live.size else np.nan
    alone = [scale.dtype for scale in scales] == ["F8_E4M3"]  # those are relative to a global scale
    if not alone and (largest > _LARGEST_SCALE or largest < _SMALLEST_SCALE):
        cause = (
            f"{scales[-1].name} multiplies its codes by {largest:.2g}, and a trained model's "
            "scales lie between 1e-7 and 1. It may be damaged, inverted or misnamed."
        )
        yield Problem("implausible_scales", cause, EXPORT_AGAIN)


def _input_scale(store: Store, scale: Entry) -> Iterator[Problem]:
    value = float(_as_multipliers(_values(store, scale), scale).max())
    # Only a norm's output is bounded: a few of down's inputs are huge in most models.
    normed = _READS_A_NORM.search(scale.name)
    if not 0 < value < (LARGEST_INPUT_SCALE if normed else np.inf):
        cause = f"{scale.name} is equivalent to {value:.3g}, and a calibrated one is near 0.01."
        yield Problem("outlier_input_scale", cause, "Calibrate the model again.")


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
