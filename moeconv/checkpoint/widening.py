"""Which tensors grow, and how, when config.json gives the experts a larger intermediate size."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from moeconv.checkpoint.config import CONFIG, INTERMEDIATE_KEYS
from moeconv.checkpoint.copies import Copy
from moeconv.checkpoint.families.family import Stacking
from moeconv.checkpoint.header import Entry
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.names import parse, split_prefix
from moeconv.dtypes import FLOATS, from_float32
from moeconv.errors import Refusal
from moeconv.partition import ceil_div

_SHARED = re.compile(r".*\.shared_experts?\.(.+)")
_DENSE = re.compile(r".*\.layers\.[0-9]+\.(?:mlp|feed_forward)\.((?:gate|up|down)_proj\..+)")
_STEPS = (1, 2, 16, 32, 128)  # the intermediate columns that one element can stand for


@dataclass(frozen=True)
class _Growth:
    rest: str  # of the name, as if the tensor were a routed expert's
    multiple: int = 1  # of the intermediate size: DeepSeek fuses its shared experts


def widen(model: Model, entries: Iterable[Entry], size: int) -> list[Copy]:
    """Copies of these tensors for a config whose intermediate size is `size`."""
    old = next(iter(model.layers.values())).intermediate
    if size == old:
        return [Copy(entry, entry.shape) for entry in entries]
    config = model.config
    own_keys = [key for key in config.text if "intermediate_size" in key and config.key(key)]
    shared_follows = not any("shared" in key for key in own_keys)
    dense_follows = config.key(*INTERMEDIATE_KEYS) == "intermediate_size" and not any(
        "mlp" in key or "dense" in key for key in own_keys
    )
    shared_count = config.integer("n_shared_experts", "num_shared_experts") or 1

    def growth(name: str) -> _Growth | None:
        if routed := split_prefix(name):
            return _Growth(routed[1])
        if shared_follows and (match := _SHARED.fullmatch(name)):
            return _Growth(f"0.{match[1]}", shared_count)
        if dense_follows and "vision" not in name and (match := _DENSE.fullmatch(name)):
            return _Growth(f"0.{match[1]}")
        return None

    return [
        _widen(entry, found, model.family.stacking, old, size)
        if (found := growth(entry.name))
        else Copy(entry, entry.shape)
        for entry in entries
    ]


def _widen(entry: Entry, growth: _Growth, stacking: Stacking | None, old: int, new: int) -> Copy:
    old, new = old * growth.multiple, new * growth.multiple
    unplaceable = Refusal(
        f"{entry.name} ({entry.dtype} {list(entry.shape)}) must grow with the intermediate size "
        f"in {CONFIG}, from {old} to {new}, and moeconv cannot tell how. Choose a degree that "
        "needs no padding: `moeconv plan` lists them."
    )
    parsed = parse(growth.rest)
    if not parsed or (parsed[0].stacked and stacking is None):
        raise unplaceable
    spelling, shape = parsed[0], list(entry.shape)
    down, first = spelling.roles == ("down",), int(spelling.stacked)
    if spelling.kind == "bias":
        if down:
            return Copy(entry, entry.shape)
    elif spelling.kind not in ("codes", "scales") or len(shape) < first + 2:
        return Copy(entry, entry.shape)  # a scalar
    stacking = stacking if stacking and spelling.stacked else Stacking()
    axis = first + (down != (spelling.order(stacking)[0] == 2))
    if len(shape) == 4 and not spelling.stacked:  # ModelOpt's block scales, [N/128, 1, K/128, 1]
        axis *= 2
    if axis >= len(shape):
        raise unplaceable
    roles = len(spelling.roles)
    inner = 32 if down and spelling.suffix == "blocks" else 0
    steps = [s for s in ([inner] if inner else _STEPS) if roles * ceil_div(old, s) == shape[axis]]
    if not steps and shape[axis] == 1:  # one scale for each row
        return Copy(entry, entry.shape)
    if not steps or not entry.nbytes:
        raise unplaceable
    runs = math.prod(shape[:axis]) * (1 if stacking.interleaved else roles)
    shape[axis] = roles * ceil_div(new, steps[0])
    fill = b"\0"
    if spelling.kind == "scales" and entry.dtype in (*FLOATS, "U8", "F8_E8M0"):
        fill = from_float32(np.ones(1, np.float32), entry.dtype).tobytes()
    return Copy(entry, tuple(shape), runs, fill)
