"""Loading a rank's experts into an engine.

The engine's layout step also builds its kernel objects, so it runs on every layer. For kernel-ready
shards it runs on a probe. After the last layer's, the rank's files are read in one pass, straight
into the tensors that those steps left. Portable shards are read first, and the step runs on them.
So it does on kernel-ready shards that are not what the engine wants, once their layout is undone.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from moeconv.errors import CheckFailed, MoeconvError, abbreviate
from moeconv.serve import stages
from moeconv.serve.binding import LayerBinding
from moeconv.serve.load import fill_layers
from moeconv.serve.parameters import PREFIXES
from moeconv.serve.portable import load_portable
from moeconv.serve.probe import LayoutProbe
from moeconv.serve.transport import Transport
from moeconv.serve.undo import BeforeStep, Mismatched, load_undone

Step = Callable[[], None]


@dataclass(frozen=True)
class Proof:
    """The first layer of its kind, in which the engine's layout was found to be the shard's."""

    layer_binding: LayerBinding
    probe: LayoutProbe


class RankLoad:
    """It takes over each layer's next step, and then gives it back."""

    def __init__(
        self,
        layer_bindings: Sequence[LayerBinding],
        threads: int,
        log: logging.Logger,
        stepwise: bool = False,
    ) -> None:
        """`stepwise`: a layer has its parameters only during its own step, as in vLLM's reload."""
        self.layer_bindings, self._threads, self._log = layer_bindings, threads, log
        self.replaced_scalars = False  # whether the engine, left to itself, would be wrong
        self._stepwise = stepwise
        self._proofs: dict[object, Proof] = {}
        self._undone: set[object] = set()  # kinds of layers
        self._waiting: set[str] = set()  # for the engine's step
        self._unfilled: list[LayerBinding] = []
        self._bytes, self._seconds = 0, 0.0
        if layer_bindings and not (stepwise or layer_bindings[0].output.manifest.kernel_ready):
            self._read(load_portable, layer_bindings, threads)
            self._report()
            return
        for layer_binding in layer_bindings:
            self._waiting.add(layer_binding.engine.name)
            if layer_binding.engine.lays_out_on_load:
                self._load(layer_binding, lambda: None, moved=False)
            else:
                self._replace_step(layer_binding)

    def prove(self, layer_binding: LayerBinding, step: Step) -> Proof:
        probe = layer_binding.read_probe()
        stages.ended("making the probe")
        layer_binding.prove(probe, step)
        stages.ended("proving the layout")
        return Proof(layer_binding, probe)

    def repeat(self, layer_binding: LayerBinding, step: Step, proof: Proof) -> None:
        """Run the engine's step on another layer of a proven kind."""
        proof.probe.give_to(layer_binding.engine, layer_binding.meta_layer)
        step()

    def is_in_host_memory(self, module: torch.nn.Module) -> bool:
        """Whether the layer is offloaded to host memory that poses as the GPU's."""
        return False

    def finish(self) -> None:
        if self._waiting:
            raise CheckFailed(
                "The engine never ran its layout step for "
                f"{abbreviate(sorted(self._waiting), 2)}, so the shards were not loaded.",
                "Serve the output of `moeconv pad`.",
                code="engine_mismatch",
            )

    def _replace_step(self, layer_binding: LayerBinding) -> None:
        module = layer_binding.engine.module
        devices = _devices(module)

        def load(step: Step) -> None:
            if self._stepwise:  # an older vLLM leaves its own padding uninitialised
                for name, parameter in module.named_parameters(recurse=False):
                    if name.startswith(PREFIXES):
                        parameter.data.zero_()
            offloaded = _devices(module) != devices or self.is_in_host_memory(module)
            self._load(layer_binding, step, moved=offloaded or self._stepwise)

        around_next_step(module, load)

    def _load(self, layer_binding: LayerBinding, step: Step, moved: bool) -> None:
        """`moved`: the layer's tensors will be elsewhere once this returns."""
        stages.ended("the engine's other steps")
        if not layer_binding.output.manifest.kernel_ready:
            self._read(load_portable, [layer_binding], self._threads)
            step()
        elif self._is_laid_out_alike(layer_binding, step):
            self._unfilled.append(layer_binding)
        else:
            self._undone.add(layer_binding.kind)
            self._read(load_undone, layer_binding, self._threads)
            step()
        stages.ended("the experts' steps")
        self._waiting.remove(layer_binding.engine.name)
        if self._unfilled and (moved or not self._waiting):
            self._read(self._fill)
        if not self._waiting:
            self._proofs.clear()  # they hold GPU memory
            self._report()

    def _is_laid_out_alike(self, layer_binding: LayerBinding, step: Step) -> bool:
        """Runs the step on a probe. If not, the layer is left as it was."""
        if layer_binding.kind in self._undone:
            return False
        if isinstance(layer_binding, Mismatched):
            self._announce_undoing(layer_binding.why)
            return False
        proof = self._proofs.get(layer_binding.kind)
        before = None if proof else BeforeStep(layer_binding.engine)
        try:
            if proof:
                self.repeat(layer_binding, step, proof)
            else:
                self._proofs[layer_binding.kind] = self.prove(layer_binding, step)
            self.replaced_scalars |= layer_binding.settle_scalars()
        except Exception as error:
            # What was read so far is unchecked, and damage may look like any other fault.
            with Transport(torch.device("cpu"), self._threads) as transport:
                fill_layers(layer_binding.output, {layer_binding.slots: {}}, transport)
            if not before:
                raise
            before.restore()
            self._announce_undoing(error.cause if isinstance(error, MoeconvError) else repr(error))
            return False
        return True

    def _announce_undoing(self, why: str) -> None:
        if not self._undone:
            self._log.warning(
                "moeconv: undoing the shards' layout for the engine's own step, at some cost. %s",
                why,
            )

    def _fill(self) -> int:
        last = self._unfilled[-1]
        layers = {each.slots: each.destinations() for each in self._unfilled}
        self._unfilled.clear()
        with Transport(layers[last.slots]["gemm1_weights"].device, self._threads) as transport:
            return fill_layers(last.output, layers, transport)

    def _read(self, read: Callable[..., int], *arguments: object) -> None:
        start = time.perf_counter()
        self._bytes += read(*arguments)
        self._seconds += time.perf_counter() - start

    def _report(self) -> None:
        self._log.info(
            "moeconv: rank %d read and checked %.2f GB of experts in %.2f s (%.1f GB/s, "
            "%d threads)",
            self.layer_bindings[0].engine.rank,
            self._bytes / 1e9,
            self._seconds,
            self._bytes / 1e9 / self._seconds,
            self._threads,
        )


def around_next_step(module: Any, around: Callable[[Step], None]) -> None:
    method = module.quant_method
    step = method.process_weights_after_loading

    def once(layer: Any) -> None:
        method.process_weights_after_loading = step
        around(lambda: step(layer))

    method.process_weights_after_loading = once


def give_back_step(module: Any) -> None:
    vars(module.quant_method).pop("process_weights_after_loading", None)


def _devices(module: torch.nn.Module) -> list[torch.device]:
    return [parameter.device for parameter in module.parameters()]
