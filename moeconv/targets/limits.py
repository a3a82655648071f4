"""How many experts a kernel takes, how many for each token, and which routers it has."""

import sys
from dataclasses import dataclass

from moeconv.experts import LayerSpec, Routing


@dataclass(frozen=True)
class Router:
    """One way in which a kernel picks experts from logits, and the sizes at which it can."""

    name: str  # the kernel's
    method: str
    renormalize: bool
    experts: range
    top_k: int  # at most
    groups: range = range(1, 2)
    top_groups: int = 1  # at most
    group_size: range = range(1, sys.maxsize)
    biased_and_scaled: bool = False
    weight_on_input: bool = False

    def takes(self, experts: int, routing: Routing) -> bool:
        kind = routing.method, routing.renormalize, routing.weight_on_input
        if kind != (self.method, self.renormalize, self.weight_on_input) or not routing.top_k:
            return False
        groups, top_groups = routing.groups or 1, routing.top_groups or 1
        return (
            routing.expert_scale is None
            and (routing.scale == 1 or self.biased_and_scaled)
            and experts in self.experts
            and routing.top_k <= self.top_k
            and groups in self.groups
            and top_groups <= self.top_groups
            and experts // groups in self.group_size
            and (groups == 1 or routing.top_k < top_groups * experts // groups)
        )


@dataclass(frozen=True)
class Limits:
    """A layer beyond these cannot run. One that no router takes can, if it is given its routes."""

    experts: int = sys.maxsize  # at most, over all ranks
    experts_multiple: int = 1
    top_k: int = sys.maxsize  # at most
    top_k_below_experts: bool = False
    routers: tuple[Router, ...] = ()

    def problem(self, experts: int, top_k: int | None) -> str | None:
        """What the kernel needs and such a layer lacks, if anything."""
        if experts > self.experts:
            return f"at most {self.experts} experts, not {experts}"
        if experts % self.experts_multiple:
            return f"a number of experts that {self.experts_multiple} divides, not {experts}"
        if top_k and top_k > self.top_k:
            return f"a top-k of at most {self.top_k}, not {top_k}"
        if top_k and top_k >= experts and self.top_k_below_experts:
            return f"a top-k below the number of experts, not {top_k} of {experts}"
        return None

    def router(self, spec: LayerSpec) -> Router | None:
        return next((r for r in self.routers if r.takes(spec.experts, spec.routing)), None)

    def routes(self, spec: LayerSpec) -> bool:
        return self.router(spec) is not None
