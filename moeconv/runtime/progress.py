"""Progress and warnings. Progress is shown only where a display is set."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from moeconv.errors import Refusal

Advance = Callable[[int], None]  # takes the bytes done since the last call
Display = Callable[[str, int], AbstractContextManager[Advance]]

log = logging.getLogger("moeconv")

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def warn(warnings: Sequence[str], strict: bool = False) -> None:
    if strict and warnings:
        raise Refusal(f"--strict makes this warning an error: {warnings[0]}", code="strict")
    for warning in warnings:
        log.warning("%s", warning)


def ignore(nbytes: int) -> None:
    pass


def stage(description: str, nbytes: int) -> AbstractContextManager[Advance]:
    """A stage of work of known size. Its `Advance` may be called from any thread."""
    display = _display.get()
    return display(description, nbytes) if display else nullcontext(ignore)


@contextmanager
def shown_on(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.2f} TB"
