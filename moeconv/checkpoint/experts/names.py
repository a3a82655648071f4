"""Parsing the names of routed experts' tensors. The dialects give the suffixes."""

import functools
import re
from typing import NamedTuple

from moeconv.checkpoint.dialects import SUFFIXES
from moeconv.checkpoint.dialects.dialect import Kind
from moeconv.checkpoint.families.family import Stacking

_ROLES = {
    "gate_proj": ("gate",),
    "up_proj": ("up",),
    "down_proj": ("down",),
    "gate_up_proj": ("gate", "up"),
    "w1": ("gate",),
    "w3": ("up",),
    "w2": ("down",),
}

_NAME = re.compile(rf"(?:(0|[1-9][0-9]{{0,8}})\.)?({'|'.join(_ROLES)})(?:[._](\w+))?")
_WITH_MODULE = re.compile(
    rf"(.+?)(?<!layers)(?<!blocks)(?<!\.h)\.((?:[0-9]+\.)?(?:{'|'.join(_ROLES)})(?:[._].+)?)"
)
_LAYER = re.compile(r"\.(?:layers|h|blocks)\.([0-9]{1,9})\.")


class NamePattern(NamedTuple):
    """What a name says of a tensor, apart from its layer and its expert."""

    projection: str
    suffix: str
    stacked: bool  # one tensor holds every expert

    @property
    def roles(self) -> tuple[str, ...]:
        return _ROLES[self.projection]

    @property
    def kind(self) -> Kind:
        return SUFFIXES[self.suffix].kind

    @property
    def reciprocal(self) -> bool:
        return SUFFIXES[self.suffix].reciprocal

    def order(self, stacking: Stacking) -> tuple[int, int, int]:
        """The order in which one expert's [roles, rows, columns] are stored."""
        outputs = (1, 0) if stacking.interleaved else (0, 1)
        transposed = self.stacked and stacking.transposed and SUFFIXES[self.suffix].transposable
        return (2, *outputs) if transposed else (*outputs, 2)


def split_projection(name: str) -> tuple[str, str] | None:
    """A name as its module, and the rest from an expert's number or else from the projection."""
    match = _WITH_MODULE.fullmatch(name)
    return (match[1], match[2]) if match else None


@functools.lru_cache(maxsize=2**17)  # every layer has the same names
def parse(rest: str) -> tuple[NamePattern, int] | None:
    """The pattern and the expert (0 if stacked) of what follows the prefix, if it is known."""
    match = _NAME.fullmatch(rest)
    if not match or (match[3] or "") not in SUFFIXES:
        return None
    return NamePattern(match[2], match[3] or "", match[1] is None), int(match[1] or 0)


def split_layer(name: str) -> tuple[str, int, str] | None:
    """What comes before a name's layer number, the number, and what follows it."""
    match = _LAYER.search(f".{name}")
    return (name[: match.start(1) - 1], int(match[1]), name[match.end(1) - 1 :]) if match else None


def layer_number(prefix: str) -> int | None:
    return parts[1] if (parts := split_layer(prefix)) else None
