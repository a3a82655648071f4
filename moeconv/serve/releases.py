"""The release of the engine that is running, and what a loader says outside the window."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from moeconv.engines.engine import Engine
from moeconv.engines.serving import find_engine, installed_release, releases_of
from moeconv.errors import Unavailable


def running(name: str) -> Engine:
    return find_engine(name, installed_release(name) or "of unknown release")


def release_problem(name: str) -> str:
    engine = running(name)
    return (
        f"moeconv's loader does not work with {engine.title} {engine.release}. Install "
        f"{_window(engine)}, or serve the output of `moeconv pad`, which needs no plugin."
    )


@contextmanager
def release_checked(name: str) -> Iterator[Engine]:
    """Outside the window: warn, and explain the errors that a changed interface raises."""
    if (engine := running(name)).known:
        yield engine
        return
    logging.getLogger(f"{name}.moeconv").warning(
        "moeconv is tested with %s, and this is %s. The layout is still proved before serving.",
        _window(engine),
        engine.release,
    )
    try:
        yield engine
    except (ImportError, AttributeError, TypeError) as error:
        raise Unavailable(
            f"{release_problem(name)} It met {type(error).__name__}: {error}", code="engine_release"
        ) from error


def _window(engine: Engine) -> str:
    oldest, *_, newest = releases_of(engine.name)
    return f"{engine.title} {oldest.release} to {newest.release}"
