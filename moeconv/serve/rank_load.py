"""Loading a rank's experts into an engine.

The engine's layout step also builds its kernel objects, so it runs on every layer. For kernel-ready
shards it runs on a probe. After the last layer's, the rank's files are read in one pass, straight
into the tensors that those steps left. Portable shards are read first, and the step runs on them.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from moeconv.errors import CheckFailed, abbreviate
from moeconv.serve.binding import LayerBinding
from moeconv.serve.load import fill_layers
from moeconv.serve.portable import load_portable
from moeconv.serve.probe import LayoutProbe
from moeconv.serve.reloads import refuse_reload, stop_if_reloaded
from moeconv.serve.transport import Transport

Step = Callable[[], None]


@dataclass(frozen=True)
class Proof:
    """The first layer of its kind, in which the engine's layout was found to be the shard's."""

    layer_binding: LayerBinding
    probe: LayoutProbe


class RankLoad:
    def __init__(
        self, layer_bindings: Sequence[LayerBinding], threads: int, log: logging.Logger
    ) -> None:
        self._threads, self._log = threads, log
        self._modules = [layer_binding.engine.module for layer_binding in layer_bindings]
        self.replaced_scalars = False  # whether the engine, left to itself, would be wrong
        self._proofs: dict[object, Proof] = {}
        self._waiting: set[str] = set()  # for the engine's step
        self._unfilled: list[LayerBinding] = []
        self._bytes, self._seconds = 0, 0.0
        if layer_bindings and not layer_bindings[0].output.manifest.kernel_ready:
            start = time.perf_counter()
            self._bytes = load_portable(layer_bindings, threads)
            self._seconds = time.perf_counter() - start
            self._report(layer_bindings[0].engine.rank)
            return
        for layer_binding in layer_bindings:
            self._waiting.add(layer_binding.engine.name)
            self._replace_step(layer_binding)

    def prove(self, layer_binding: LayerBinding, step: Step) -> Proof:
        layer_binding.prove(probe := layer_binding.read_probe(), step)
        return Proof(layer_binding, probe)

    def repeat(self, layer_binding: LayerBinding, step: Step, proof: Proof) -> None:
        """Run the engine's step on another layer of a proven kind."""
        proof.probe.give_to(layer_binding.engine, layer_binding.meta_layer)
        step()

    def is_in_host_memory(self, module: torch.nn.Module) -> bool:
        """Whether the layer is offloaded to host memory that poses as the GPU's."""
        return False

    def finish(self, model: torch.nn.Module) -> None:
        if self._waiting:
            raise CheckFailed(
                "The engine never ran its layout step for "
                f"{abbreviate(sorted(self._waiting), 2)}, so the shards were not loaded.",
                "Serve the output of `moeconv pad`.",
                code="engine_mismatch",
            )
        if self._modules:  # a draft is all in common/, and loads as any checkpoint does
            stop_if_reloaded(model, self._modules)
        self._modules = []

    def _replace_step(self, layer_binding: LayerBinding) -> None:
        module = layer_binding.engine.module
        method, devices = module.quant_method, _devices(module)
        step = method.process_weights_after_loading

        def first_time(_: object) -> None:
            method.process_weights_after_loading = refuse_reload
            offloaded = _devices(module) != devices or self.is_in_host_memory(module)
            self._prepare(layer_binding, lambda: step(module))
            self._unfilled.append(layer_binding)
            # An offloaded layer is on the GPU only during this call.
            if offloaded or not self._waiting:
                self._fill()
            if not self._waiting:
                self._proofs.clear()  # they hold GPU memory
                self._report(layer_binding.engine.rank)

        method.process_weights_after_loading = first_time

    def _prepare(self, layer_binding: LayerBinding, step: Step) -> None:
        try:
            if proof := self._proofs.get(layer_binding.kind):
                self.repeat(layer_binding, step, proof)
            else:
                self._proofs[layer_binding.kind] = self.prove(layer_binding, step)
            self.replaced_scalars |= layer_binding.settle_scalars()
        except Exception:
            # What was read so far is unchecked, and damage may look like any other fault.
            with Transport(torch.device("cpu"), self._threads) as transport:
                fill_layers(layer_binding.output, {layer_binding.slots: {}}, transport)
            raise
        self._waiting.remove(layer_binding.engine.name)

    def _fill(self) -> None:
        start, last = time.perf_counter(), self._unfilled[-1]
        layers = {
            layer_binding.slots: layer_binding.destinations() for layer_binding in self._unfilled
        }
        with Transport(layers[last.slots]["gemm1_weights"].device, self._threads) as transport:
            self._bytes += fill_layers(last.output, layers, transport)
        self._seconds += time.perf_counter() - start
        self._unfilled.clear()

    def _report(self, rank: int) -> None:
        self._log.info(
            "moeconv: rank %d read and checked %.2f GB of experts in %.2f s (%.1f GB/s, "
            "%d threads)",
            rank,
            self._bytes / 1e9,
            self._seconds,
            self._bytes / 1e9 / self._seconds,
            self._threads,
        )


def _devices(module: torch.nn.Module) -> list[torch.device]:
    return [parameter.device for parameter in module.parameters()]
