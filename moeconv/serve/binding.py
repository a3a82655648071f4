"""One layer of a shard beside the engine's: proving that they are laid out alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from moeconv.engines.engine import BackendBinding
from moeconv.errors import CheckFailed
from moeconv.kernels.rank_layer import RankLayer
from moeconv.serve.layers import EngineLayer
from moeconv.serve.load import load_layer, read_meta_layer
from moeconv.serve.parameters import PREFIXES
from moeconv.serve.probe import LayoutProbe, stored_bytes
from moeconv.serve.slots import Slots
from moeconv.shards.reading import Shards

# Both sides work a scalar out in float32, in their own order of operations.
_ROUNDING = 3e-7
# An engine that keeps one global scale for gate and up has this one wrong, by their ratio.
_FIXED = "output1_scale_scalar"
_FIXED_ROUNDING = 1e-6  # it has twice the steps of the others


@dataclass(frozen=True)
class LayerBinding:
    engine: EngineLayer
    binding: BackendBinding
    output: Shards
    prefix: str
    remedy: str  # for when the engine turns out to want other tensors

    @property
    def slots(self) -> Slots:
        return Slots(self.prefix, self.engine.tp_rank, tuple(self.engine.experts))

    @cached_property
    def meta_layer(self) -> RankLayer:
        return read_meta_layer(self.output, self.slots)

    @property
    def kind(self) -> tuple[object, ...]:
        """Layers of one kind are laid out alike."""
        spec, method = self.output.manifest.layers[self.prefix], self.engine.module.quant_method
        sizes = spec.hidden, spec.rank_intermediate, spec.experts
        return type(method), spec.format, spec.layout_version, sizes, spec.biased, spec.activation

    def read_probe(self) -> LayoutProbe:
        first = self.engine.experts[:1]
        expert = load_layer(
            self.output, self.meta_layer.rank, self.prefix, torch.device("cpu"), first
        )
        return LayoutProbe.of(expert, self.binding)

    def prove(self, probe: LayoutProbe, step: Callable[[], None]) -> None:
        """Let the engine lay out one expert of the shard. Its bytes must be the shard's."""
        probe.give_to(self.engine, self.meta_layer)
        step()
        for name, theirs in self.destinations().items():
            self._compare_bytes(name, probe.expected[name], stored_bytes(theirs))

    def destinations(self) -> dict[str, torch.Tensor]:
        """The large tensors that the engine gives its kernel, once its step has run."""
        return {name: theirs for name, (ours, theirs) in self._pairs().items() if ours.is_meta}

    def settle_scalars(self) -> bool:
        """Keep the engine's scalars where they are the shard's but for rounding.

        Returns whether any was replaced.
        """
        layer, replaced, rounding = self.meta_layer, False, _ROUNDING
        if self.engine.fused_slots:
            layer, rounding = _at_engines_input_scales(layer, self.engine), _FIXED_ROUNDING
        for name, (ours, theirs) in self._pairs().items():
            if ours.is_meta:
                continue
            ours = layer.tensors[name].to(theirs.device)
            agree = torch.isclose(theirs, ours, rtol=rounding, atol=0)
            explained = agree | _differs_by_up_scale(layer, theirs) if name == _FIXED else agree
            if not explained.all():
                raise CheckFailed(
                    f"{self.engine.name}: the engine works out another {name} than the shards "
                    "hold.",
                    "Leave out any option that changes how activations are quantized, such as "
                    f"per-token NVFP4 scaling. {self.remedy}",
                    code="engine_mismatch",
                )
            theirs.copy_(torch.where(agree, theirs, ours))
            replaced |= not agree.all()
        return replaced

    def _pairs(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Each of the shard's tensors, with the one that the engine gives its kernel for it."""
        pairs = {}
        for name, place in self.binding.param_names.items():
            ours, theirs = (
                self.meta_layer.tensors.get(name),
                self.engine.get(self.engine.find(place)),
            )
            if ours is None:  # a bias, in a model without
                continue
            if theirs is not None and theirs.ndim == 0:  # vLLM squeezes a single expert's scalars
                theirs = theirs[None]
            elif theirs is not None:
                theirs = self.engine.routed(theirs)
            if theirs is None or _form(theirs) != _form(ours):
                wanted = "no such tensor" if theirs is None else _form(theirs)
                raise CheckFailed(
                    f"{self.engine.name}: {name} is {_form(ours)} in the shards, but the engine "
                    f"has {wanted}.",
                    self.remedy,
                    code="engine_mismatch",
                )
            pairs[name] = ours, theirs.data
        return pairs

    def _compare_bytes(self, name: str, expected: np.ndarray, found: np.ndarray) -> None:
        if (differing := np.flatnonzero(expected.ravel() != found.ravel())).size:
            raise CheckFailed(
                f"{self.engine.name}: the engine lays out {name} differently from the shards "
                f"(expert {self.engine.experts[0]}, from byte {differing[0]}).",
                self.remedy,
                code="engine_mismatch",
            )


def _at_engines_input_scales(layer: RankLayer, engine: EngineLayer) -> RankLayer:
    """The engine takes the largest input scale of all slots, which may be a shared expert's."""
    gains = [engine.get(f"{prefix}input_scale_quant") for prefix in PREFIXES]
    if any(gain is None for gain in gains):
        return layer
    own = layer.rank_tensors.input_scales
    a1, a2 = (
        1 / (float(gain.flatten()[0]) * scale)
        for gain, scale in zip(gains, (own.a1, own.a2), strict=True)
    )
    factors = {
        "output1_scale_gate_scalar": a1,
        _FIXED: (a1 if layer.spec.activation.scales_with_up else 1) / a2,
        "a2_gscale": 1 / a2,
        "output2_scale_scalar": a2,
    }
    scaled = {name: t * factors[name] for name, t in layer.tensors.items() if name in factors}
    return replace(layer, tensors=layer.tensors | scaled)


def _differs_by_up_scale(layer: RankLayer, theirs: torch.Tensor) -> torch.Tensor:
    """Where the engine's scalar is the shard's, but with the gate's global scale for up's."""
    tensors = layer.tensors
    with_gates = tensors["output1_scale_gate_scalar"] * tensors["a2_gscale"]
    expected = with_gates if layer.spec.activation.scales_with_up else tensors[_FIXED]
    return torch.isclose(theirs, expected.to(theirs.device), rtol=_FIXED_ROUNDING, atol=0)


def _form(tensor: torch.Tensor) -> str:
    """All that must agree for a copy. The engines type the same bytes in several ways."""
    return f"{list(tensor.shape)} of {tensor.itemsize}-byte elements"
