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
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_module_registration_hook

from moeconv.errors import MoeconvError
from moeconv.shards.load import Fill, empty_layer
from moeconv.shards.output import Output
from moeconv.shards.slots import Slots
from moeconv.shards.transport import Transport

# Each piece takes the GIL from the engine's thread twice, so they are few and large.
PIECE_BYTES = 16 * 2**20
MOST_THREADS = 8


class Staging:
    def __init__(self, output: Output, rank: int, device: torch.device, threads: int) -> None:
        self.bytes, self.seconds = 0, 0.0
        self._vacated: dict[Module, list[_Vacated]] = {}
        self._staged: dict[Slots, Mapping[str, torch.Tensor]] = {}
        self._cancelled = threading.Event()
        try:
            for prefix in list(output.manifest.layers)[:-1]:
                slots = Slots.of_rank(output.manifest, rank, prefix)
                self._staged[slots] = empty_layer(output, rank, prefix, device).tensors
            fill = Fill(output, self._staged)
        except (MoeconvError, OSError, torch.OutOfMemoryError):  # as with files still on the Hub
            self._staged.clear()
            fill = Fill(output, {})
        stream = None
        if device.type == "cuda":  # on a stream of their own, the copies do not hold up the engine
            (stream := torch.cuda.Stream(device)).wait_stream(torch.cuda.current_stream(device))
        thread = ThreadPoolExecutor(1, "moeconv-load")
        self._read = thread.submit(self._run, fill, device, stream, min(threads, MOST_THREADS))
        thread.shutdown(wait=False)

    @contextmanager
    def vacating(self, kinds: tuple[type[Module], ...]) -> Iterator[None]:
        """Layers of these kinds give up their weights' memory on becoming part of a model."""

        def on_joining(_parent: Module, _name: str, module: Module | None) -> None:
            if isinstance(module, kinds) and module not in self._vacated:
                self._vacated[module] = [
                    _Vacated(weight)
                    for weight in module.parameters(recurse=False)
                    if weight.ndim > 2 and weight.untyped_storage().nbytes() == weight.nbytes > 0
                ]
                # vLLM has torch keep large blocks whole. From the cache, the next layer's dense
                # weight would take one of these for good, though it is up to 20 MiB too large.
                torch.cuda.empty_cache()

        with register_module_module_registration_hook(on_joining):
            yield

    def expect(self, layers: Mapping[Module, Slots]) -> None:
        """The layers that the engine has built for the shards. Any others load as ever."""
        if not self._staged.keys() <= set(layers.values()):
            self.drop()
        for module in self._vacated.keys() - layers.keys():
            self.restore(module)

    def restore(self, module: Module) -> None:
        for weight in self._vacated.pop(module, ()):
            weight.restore()

    def move_in(self, slots: Slots, destinations: Mapping[str, torch.Tensor]) -> bool:
        """Waits for the read. False if the layer is not staged."""
        if slots in self._staged and self._read.exception():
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

    def _run(
        self, fill: Fill, device: torch.device, stream: torch.cuda.Stream | None, threads: int
    ) -> None:
        start = time.perf_counter()
        if stream:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        with Transport(
            device, threads, piece_bytes=PIECE_BYTES, cancelled=self._cancelled
        ) as mover:
            self.bytes = fill.run(mover)
        self.seconds = time.perf_counter() - start


class _Vacated:
    """A weight without its memory. Its storage stays the same object, so earlier views stay true.

    An engine starts a weight as zeros, as ones or uninitialised, and may yet zero it. Meanwhile one
    element stands for all of it.
    """

    def __init__(self, parameter: Parameter) -> None:
        self._parameter, self._data = parameter, parameter.data
        self._size = self._data.untyped_storage().nbytes()
        self._element = self._data[(0,) * parameter.ndim].clone()
        parameter.data = self._element.expand_as(self._data)
        _free([self._data])

    def restore(self) -> None:
        if self._parameter.data_ptr() == self._element.data_ptr():  # else it was given other data
            self._data.untyped_storage().resize_(self._size)
            self._parameter.data = self._data.copy_(self._element)
            _free([self._element])  # a view of it must not pass for the weight


def _free(tensors: Iterable[torch.Tensor]) -> None:
    """Whatever still refers to them, such as the traceback of a failed read."""
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
