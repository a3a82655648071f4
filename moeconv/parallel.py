"""Which experts, and which of their intermediate columns, each rank holds."""

from dataclasses import dataclass

from moeconv.errors import Refusal
from moeconv.experts import LayerSpec, ceil_div, round_up
from moeconv.io import limits
from moeconv.runtime.spans import whole_number


@dataclass(frozen=True)
class ParallelConfig:
    """TP, DP and EP sizes, as the engines take them."""

    tp: int = 1
    dp: int = 1
    ep: int = 1

    @classmethod
    def typed(cls, tp: int | None, dp: int | None, ep: int | None) -> "ParallelConfig":
        """The sizes that these flags mean. A bare `--ep` also sets the number of ranks."""
        ep = 1 if ep is None else whole_number(ep, "ep")
        if tp is None:
            tp = ep if dp is None else 1
        return cls(whole_number(tp, "tp"), 1 if dp is None else whole_number(dp, "dp"), ep)

    def __post_init__(self) -> None:
        for flag, value in (("--ep", self.ep), ("--tp", self.tp), ("--dp", self.dp)):
            if value < 1:
                raise Refusal(f"{flag} is {value}; it must be 1 or more.", code="bad_option")
        if self.ranks > limits.RANKS:
            raise Refusal(
                f"--tp x --dp makes {self.ranks} ranks; the limit is {limits.RANKS}.",
                code="over_limit",
            )
        if self.ranks % self.ep:
            divisors = ", ".join(str(n) for n in range(1, self.ranks + 1) if self.ranks % n == 0)
            raise Refusal(
                f"--ep {self.ep} does not divide the {self.ranks} ranks of --tp {self.tp} x --dp "
                f"{self.dp}.",
                f"Give --ep one of {divisors}.",
                code="bad_option",
            )

    @property
    def ranks(self) -> int:
        return self.tp * self.dp

    @property
    def moe_tp(self) -> int:
        return self.ranks // self.ep

    @property
    def flags(self) -> str:
        """As typed on moeconv's command line."""
        given = [f"--{name} {n}" for name, n in (("dp", self.dp), ("ep", self.ep)) if n > 1]
        return " ".join([f"--tp {self.tp}", *given])

    def tp_rank(self, rank: int) -> int:
        return rank % self.moe_tp

    def ep_rank(self, rank: int) -> int:
        return rank // self.moe_tp

    def rank_intermediate(self, intermediate: int, alignment: int) -> int:
        return round_up(ceil_div(intermediate, self.moe_tp), alignment)

    def experts(self, rank: int, spec: LayerSpec) -> list[int]:
        """The expert in each of the rank's slots. Nothing else knows how they are assigned.

        They are assigned in order, and the first ranks take the remainder.
        """
        each, extra = divmod(spec.experts, self.ep)
        index = self.ep_rank(rank)
        start = index * each + min(index, extra)
        return list(range(start, start + each + (index < extra)))

    def window(self, rank: int, spec: LayerSpec) -> range:
        """The rank's slice of the padded intermediate dimension."""
        start = self.tp_rank(rank) * spec.rank_intermediate
        return range(start, start + spec.rank_intermediate)

    def columns(self, rank: int, spec: LayerSpec) -> range:
        """The source columns in the rank's window; the rest of it is padding."""
        window = self.window(rank, spec)
        return range(min(window.start, spec.intermediate), min(window.stop, spec.intermediate))

    def adjacent_ranks(self, ranks: list[int]) -> list[list[int]]:
        """Sorted ranks, in runs that hold the same experts and adjacent windows."""
        runs: list[list[int]] = []
        for rank in ranks:
            if runs and runs[-1][-1] == rank - 1 and self.tp_rank(rank):
                runs[-1].append(rank)
            else:
                runs.append([rank])
        return runs
