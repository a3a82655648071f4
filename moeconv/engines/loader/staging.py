"""Reading a rank's experts to the GPU while the engine still builds its model.

There is no room for a second copy of them. So each expert layer gives up its memory as soon as it
is built, and gets it back for its layout step, after which its staged copy is moved in and freed.
The last layer is not staged: its share of the memory is the room for that.

Staging is only a guess at what the engine will ask for. If it is wrong, or the read fails, the
layers are filled from their files, and that load reports any damage.
"""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from moeconv.shards.load import empty_layer, fill_layers
from moeconv.shards.output import Output
from moeconv.shards.slots import Slots
from moeconv.shards.transport import Transport

Tensors = Mapping[str, torch.Tensor]


class Staging:
    def __init__(self, output: Output, rank: int, device: torch.device, threads: int) -> None:
        self.bytes, self.seconds = 0, 0.0
        prefixes = list(output.manifest.layers)[:-1]
        self._slots = [Slots.of_rank(output.manifest, rank, prefix) for prefix in prefixes]
        self._vacated: dict[torch.nn.Module, list[tuple[torch.Tensor, int, torch.Tensor]]] = {}
        self._staged: dict[Slots, Tensors] = {}
        self._cancelled = threading.Event()
        # torch reuses freed memory only on the stream that it was taken on: the engine's.
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        thread = ThreadPoolExecutor(1, "moeconv-load")
        self._read = thread.submit(self._stage, output, rank, device, stream, threads)
        thread.shutdown(wait=False)

    @contextmanager
    def vacating(self, kind: type[torch.nn.Module]) -> Iterator[None]:
        """Layers of this kind give up their weights' memory on becoming part of a model."""

        def on_joining(_parent: object, _name: str, module: torch.nn.Module | None) -> None:
            if isinstance(module, kind) and module not in self._vacated:
                self._vacate(module)

        with register_module_module_registration_hook(on_joining):
            yield

    def expect(self, layers: Mapping[torch.nn.Module, Slots]) -> None:
        """The layers that the engine has built for the shards. Any others load as ever."""
        if not set(self._slots) <= set(layers.values()):
            self.drop()
        for module in self._vacated.keys() - layers.keys():
            self.restore(module)

    def restore(self, module: torch.nn.Module) -> None:
        for weight, size, initial in self._vacated.pop(module, ()):
            weight.untyped_storage().resize_(size)
            weight.copy_(initial)

    def move_in(self, slots: Slots, destinations: Tensors) -> bool:
        """Waits for the read. False if the layer is not staged."""
        if slots in self._slots and self._read.exception():
            self.drop()
        if (staged := self._staged.pop(slots, None)) is None:
            return False
        for name, destination in destinations.items():
            destination.view(staged[name].dtype).copy_(staged[name])
        _free(staged.values())
        return True

    def drop(self) -> None:
        self._cancelled.set()
        wait([self._read])
        self.bytes, self.seconds = 0, 0.0
        while self._staged:
            _free(self._staged.popitem()[1].values())
        self._slots.clear()

    def _stage(
        self,
        output: Output,
        rank: int,
        device: torch.device,
        stream: torch.cuda.Stream | None,
        threads: int,
    ) -> None:
        start = time.perf_counter()
        if stream:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        for slots in self._slots:
            self._staged[slots] = empty_layer(output, rank, slots.prefix, device).tensors
        if stream:  # on a stream of their own, the copies do not hold up the engine
            torch.cuda.set_stream(torch.cuda.Stream())
            torch.cuda.current_stream().wait_stream(stream)
        with Transport(device, threads, self._cancelled) as transport:
            self.bytes = fill_layers(output, self._staged, transport)
        self.seconds = time.perf_counter() - start

    def _vacate(self, module: torch.nn.Module) -> None:
        """The storage stays the same object, so any view that the engine has made stays true."""
        weights = [p.data for p in module.parameters(recurse=False) if p.ndim > 2 and p.numel()]
        # An engine starts a weight as zeros, as ones or uninitialised: one element tells which.
        self._vacated[module] = [
            (weight, weight.untyped_storage().nbytes(), weight[(0,) * weight.ndim].clone())
            for weight in weights
        ]
        _free(weights)


def _free(tensors: Iterable[torch.Tensor]) -> None:
    """Whatever still refers to them, such as the traceback of a failed read."""
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
