"""Scratch space in the temporary folder, and turns at it.

A turn is a lock on one of a few folders. So a run's threads, processes and Ray tasks on one machine
share them alike, and what a killed run left is known by its free lock.
"""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from moeconv.errors import Unavailable
from moeconv.io.locks import Lock
from moeconv.io.space import free_bytes
from moeconv.runtime.progress import Advance, size_text
from moeconv.runtime.workers import worker_count

_USABLE = 0.95  # of the free space
_PAUSE = 0.01  # seconds between looks for a free turn


@dataclass(frozen=True)
class Scratch:
    nbytes: int  # of one room of each kind, together
    workers: int | None = None  # by default, as the machine that it is used on has cores
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @contextmanager
    def room(self, kind: str, advance: Advance) -> Iterator[Path]:
        """An empty folder. Of each kind there is one more than workers, or as many as fit."""
        sweep(but=self.token)
        count = min(worker_count(self.workers) + 1, self.fitting())
        with self.turn(kind, count, advance) as slot, tempfile.TemporaryDirectory(dir=slot) as room:
            yield Path(room)

    @contextmanager
    def turn(self, kind: str, count: int, advance: Advance) -> Iterator[Path]:
        """Wait until fewer than `count` others have one of this kind."""
        root = _root()
        locks = {s: Lock(s) for s in (root / f"{self.token}-{kind}-{n}" for n in range(count))}
        while not (slot := next((s for s, lock in locks.items() if lock.acquire()), None)):
            advance(0)
            time.sleep(_PAUSE)
        try:
            _clear(slot, locks[slot])
            yield slot
        finally:
            locks[slot].release()

    def fitting(self) -> int:
        """How many rooms of each kind this machine has space for. It refuses if none."""
        root = _root()
        before, free, after = self._used(root), free_bytes(root), self._used(root)
        space = _USABLE * (free + max(before, after))
        if space < self.nbytes:
            raise Unavailable(
                f"A layer on its way needs {size_text(self.nbytes)} in {root.parent} on "
                f"{os.uname().nodename}, which has room for {size_text(space)}.",
                "Free some space, or set TMPDIR to a folder on a larger disk.",
                code="no_space",
            )
        return int(min(space / max(self.nbytes, 1), 2**20))

    def _used(self, root: Path) -> int:
        used = 0
        for folder, _, files in os.walk(root):
            if self.token not in folder:
                continue
            for name in files:
                with suppress(FileNotFoundError):
                    used += os.stat(os.path.join(folder, name)).st_blocks * 512
        return used


def sweep(but: str | None = None) -> None:
    """Delete what killed runs and workers have left."""
    for slot in _root().iterdir():
        if not (but and slot.name.startswith(but)) and (lock := Lock(slot)).acquire():
            _clear(slot, lock)
            lock.release()


def _root() -> Path:
    """This user's alone: weights pass through it."""
    root = Path(tempfile.gettempdir(), f"moeconv-scratch-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.is_symlink() or root.stat().st_uid != os.getuid():
        raise Unavailable(
            f"{root} is a link, or is another user's.",
            "Set TMPDIR to another folder.",
            code="unsafe_path",
        )
    return root


def _clear(slot: Path, lock: Lock) -> None:
    """Of what a holder that was killed left there."""
    if lock.supported:  # else its holder may be alive
        for room in slot.glob("*/"):
            shutil.rmtree(room, ignore_errors=True)
