"""The seconds of each stage of a load, for the debug log."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise

import torch

# Each stage as it ended, and when. Other threads, which only work alongside, have none.
_ends: ContextVar[list[tuple[str, float]] | None] = ContextVar("moeconv_stages", default=None)


@contextmanager
def timing(log: logging.Logger) -> Iterator[None]:
    ends = [("", time.perf_counter())] if log.isEnabledFor(logging.DEBUG) else None
    token = _ends.set(ends)
    try:
        yield
        ended("the rest")
    finally:
        _ends.reset(token)
    if ends:
        seconds: dict[str, float] = defaultdict(float)
        for (_, start), (stage, end) in pairwise(ends):
            seconds[stage] += end - start
        stages = ", ".join(f"{stage} {total:.3f}" for stage, total in seconds.items())
        log.debug("moeconv: the load took %.3f s: %s", ends[-1][1] - ends[0][1], stages)


def ended(stage: str) -> None:
    """All since the last stage ended counts for this one, and so does what it left to the GPU."""
    if ends := _ends.get():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        ends.append((stage, time.perf_counter()))
