"""A time limit on every request that huggingface_hub makes for moeconv.

Most of its methods take no timeout, and wait for ever. They share one HTTP client, so a hook on
that gives a limit to each request without one. The client may be the program's own, set up for a
proxy: it is kept, and the hook does nothing while moeconv is not calling. hf_xet limits itself.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from huggingface_hub.utils import _http, get_session

# Seconds without a byte: a transfer that keeps moving has no limit. The Hub gives a commit 60 s.
SILENCE = 60
_PHASES = ("connect", "read", "write", "pool")

_lock = threading.Lock()
_calls = 0  # not a context variable, as the library uploads on threads of its own


@contextmanager
def time_limit() -> Iterator[None]:
    global _calls
    with _lock:
        _hooked(get_session())
        # After a failed connection the library makes a new client, in the middle of a call. It
        # has no public way to read its factory, and the public setter closes the client in use.
        factory = getattr(_http, "_GLOBAL_CLIENT_FACTORY", None)
        if factory and not isinstance(factory, _HookingFactory):
            _http._GLOBAL_CLIENT_FACTORY = _HookingFactory(factory)
        _calls += 1
    try:
        yield
    finally:
        with _lock:
            _calls -= 1


@dataclass(frozen=True)
class _HookingFactory:
    make_client: Callable[[], Any]

    def __call__(self) -> Any:
        return _hooked(self.make_client())


def _hooked(client: Any) -> Any:
    if _limit not in (hooks := client.event_hooks["request"]):
        hooks.append(_limit)
    return client


def _limit(request: Any) -> None:
    """A default on the client would not do: the library passes `timeout=None`, which lifts it."""
    if _calls:
        given = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {p: given.get(p) or SILENCE for p in _PHASES}
