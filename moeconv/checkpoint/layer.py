"""One layer of routed experts, and where each of its arrays lies in the source."""

from dataclasses import dataclass

from moeconv.checkpoint.names import Kind, Spelling
from moeconv.experts import Gemm, gemms
from moeconv.formats import Format
from moeconv.io.header import Entry


@dataclass(frozen=True)
class Series:
    """The tensors of one spelling: one for each expert, or a single stack of them all."""

    spelling: Spelling
    kind: Kind
    order: tuple[int, int, int]  # of one expert's [roles, rows, columns], as stored
    entries: dict[int, Entry]  # by expert

    @property
    def dtype(self) -> str:
        return next(iter(self.entries.values())).dtype

    def roles_in(self, gemm: Gemm) -> slice:
        first = gemm.roles.index(self.spelling.roles[0])
        return slice(first, first + len(self.spelling.roles))

    def locate(self, expert: int) -> tuple[Entry, int]:
        """The tensor that holds an expert, and the offset in its file where the expert starts."""
        if not self.spelling.stacked:
            return self.entries[expert], self.entries[expert].offset
        stack = self.entries[0]
        return stack, stack.offset + expert * (stack.nbytes // stack.shape[0])


@dataclass(frozen=True)
class SourceLayer:
    prefix: str
    format: Format
    experts: int
    hidden: int
    intermediate: int
    gated: bool
    series: tuple[Series, ...]

    @property
    def gemms(self) -> tuple[Gemm, Gemm]:
        return gemms(self.gated)

    def has(self, kind: Kind) -> bool:
        return any(series.kind == kind for series in self.series)

    def find(self, gemm: Gemm, kind: Kind) -> list[Series]:
        return [s for s in self.series if s.kind == kind and s.spelling.roles[0] in gemm.roles]

    def entries(self, *kinds: Kind) -> list[Entry]:
        """The layer's tensors of these kinds, or all of them."""
        chosen = (series for series in self.series if not kinds or series.kind in kinds)
        return [entry for series in chosen for entry in series.entries.values()]
