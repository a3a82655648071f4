"""Text and progress on a terminal, or as plain lines in a log."""

import logging
import shutil
import sys
import textwrap
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from moeconv.errors import printable
from moeconv.runtime.progress import Advance, size_text

_LOG_EVERY = 10.0  # seconds
_NARROWEST = 20  # of a column that wraps


def say(line: object = "", style: str = "", *, error: bool = False) -> None:
    """One line, never wrapped, so that commands in it can be copied."""
    stream = sys.stderr if error else sys.stdout
    if style and stream.isatty():
        from rich.console import Console
        from rich.text import Text

        Console(file=stream).print(Text(printable(line), style), soft_wrap=True)
    else:
        print(printable(line), file=stream, flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The last column wraps between its words, to fit the terminal."""
    cells = [headings, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)][:-1]
    room = max(shutil.get_terminal_size().columns - sum(widths), _NARROWEST)
    for number, (*row, last) in enumerate(cells):
        start = "".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        lines = textwrap.wrap(last, room, break_long_words=False, break_on_hyphens=False)
        for line in lines or [""]:
            say((start + line).rstrip(), "" if number else "bold")
            start = " " * len(start)


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"warning: {record.getMessage()}", "yellow", error=True)
        else:
            say(record.getMessage(), error=True)


@contextmanager
def show_progress(description: str, total: int) -> Iterator[Advance]:
    with (_bar if sys.stderr.isatty() else _log_lines)(description, total) as advance:
        yield advance


@contextmanager
def _bar(description: str, total: int) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description:<10}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task(printable(description), total=total)
        yield lambda nbytes: bar.advance(task, nbytes)
        bar.update(task, completed=total)


@contextmanager
def _log_lines(description: str, total: int) -> Iterator[Advance]:
    lock, done = threading.Lock(), 0
    start = shown = time.monotonic()

    def advance(nbytes: int) -> None:
        nonlocal done, shown
        with lock:
            done += nbytes
            if done and (now := time.monotonic()) - shown >= _LOG_EVERY:
                shown, rate = now, done / (now - start)
                left = max(0, total - done) / rate
                amount = f"{size_text(done)} of {size_text(total)}"
                say(f"{description}: {amount}, {size_text(rate)}/s, {left:.0f} s left", error=True)

    yield advance
    seconds = max(time.monotonic() - start, 1e-6)
    say(
        f"{description}: {size_text(total)} in {seconds:.1f} s, {size_text(total / seconds)}/s",
        error=True,
    )
