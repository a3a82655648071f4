"""Downloading whole files. One that fails its check is never kept."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.utils import tqdm

from moeconv.errors import Unavailable
from moeconv.io.space import free_bytes
from moeconv.runtime.progress import Advance, size_text
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.stores.hub.cache import cached
from moeconv.stores.hub.client import call
from moeconv.stores.hub.snapshot import Snapshot
from moeconv.stores.store import TRANSFERS, Check


def download_to_cache(snapshot: Snapshot, names: Iterable[str], sound: Check) -> dict[str, Path]:
    """Files that the cache already has are checked too: whoever fetched them may not have."""
    sizes = {name: snapshot.files[name].size for name in sorted(names)}
    needed = sum(n for name, n in sizes.items() if not cached(snapshot.repo, name, snapshot.commit))
    if (free := free_bytes(Path(constants.HF_HUB_CACHE))) < needed:
        raise Unavailable(
            f"Downloading {snapshot.repo} needs {size_text(needed)}, and the disk of "
            f"{constants.HF_HUB_CACHE} has {size_text(free)} free.",
            "Free some space, or set HF_HUB_CACHE to a folder on a larger disk.",
            code="no_space",
        )
    units = [Unit(partial(download, snapshot, name, None, sound), n) for name, n in sizes.items()]
    return dict(zip(sizes, run_on_threads("Fetching", units, TRANSFERS), strict=True))


def download(
    snapshot: Snapshot, name: str, folder: Path | None, sound: Check, advance: Advance
) -> Path:
    """One file, into the Hub cache or else into `folder`."""
    left = snapshot.files[name].size

    def show(nbytes: int) -> None:
        """A retry, or a check after a download, goes over bytes that are already counted."""
        nonlocal left
        counted = max(0, min(nbytes, left))
        left -= counted
        advance(counted)

    request: Callable[..., Any] = partial(
        hf_hub_download,
        snapshot.repo,
        name,
        revision=snapshot.commit,
        local_dir=folder,
        tqdm_class=_bar(show),
    )
    for last_try in (False, True):
        path = Path(call(snapshot.repo, partial(request, force_download=last_try)))
        with suppress(FileNotFoundError):  # another process found it corrupted first
            if sound(name, path, show):
                break
        path.resolve().unlink(missing_ok=True)  # in the cache, a link to the blob
        path.unlink(missing_ok=True)
        snapshot.report_corrupted(name, last_try)
    return path


def _bar(advance: Advance) -> type:
    """The client reports progress only to a tqdm of its own making."""
    own_thread = threading.current_thread()

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            # Xet has a second bar, for the compressed bytes on the wire.
            self._counts = not str(options.get("name")).endswith(".transfer")
            super().__init__(*args, **{**options, "disable": True})

        def update(self, n: float | None = 1) -> None:
            try:
                if self._counts:
                    advance(int(n or 0))
            except Exception:  # told to stop; hf_xet's threads would only print a traceback
                if threading.current_thread() is own_thread:
                    raise

    return Bar
