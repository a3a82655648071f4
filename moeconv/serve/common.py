"""Speeding up the engine's own load of common/.

An engine maps each file and copies its rank's slice of each tensor, so it reads no byte that it
does not need. But it copies from pageable memory, on one thread. Here the large copies go through
the transport.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from moeconv.serve.transport import LEAST_PIECE_BYTES, PIECE_BYTES, Transport


@contextmanager
def threaded_copies(device: torch.device, threads: int) -> Iterator[None]:
    with Transport(device, threads) as transport, _ThreadedCopies(device, transport):
        yield


class _ThreadedCopies(torch.overrides.TorchFunctionMode):
    def __init__(self, device: torch.device, transport: Transport) -> None:
        super().__init__()
        self._device, self._transport = device, transport

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.copy_ and len(args) == 2 and self._suits(*args):
            self._transport.copy(*(tensor.detach().view(torch.uint8) for tensor in args))
            return args[0]
        return function(*args, **(kwargs or {}))

    def _suits(self, destination: torch.Tensor, source: object) -> bool:
        """Whether it is a plain copy of a large matrix out of host memory."""
        return (
            type(source) is torch.Tensor
            and type(destination) in (torch.Tensor, torch.nn.Parameter)
            and (source.device.type, destination.device.type) == ("cpu", self._device.type)
            and (source.dtype, source.shape) == (destination.dtype, destination.shape)
            and source.ndim == 2
            and source.stride(1) == 1
            and destination.is_contiguous()
            and source.nbytes >= 2 * LEAST_PIECE_BYTES
            and source.nbytes // len(source) <= PIECE_BYTES
        )
