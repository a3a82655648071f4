"""What a loader says in a release of an engine with which it was not tested."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version

from moeconv.engines.engine import Engine
from moeconv.engines.serving import releases_of
from moeconv.errors import Unavailable


def installed_release(engine: Engine) -> str:
    try:
        return version(engine.name).partition("+")[0]  # a build's own suffix, such as +cu130
    except PackageNotFoundError:
        return "of unknown release"


def release_problem(engine: Engine) -> str:
    return (
        f"moeconv's loader does not work with {engine.title} {installed_release(engine)}. Install "
        f"{_tested(engine)}, or serve the output of `moeconv pad`, which needs no plugin."
    )


@contextmanager
def release_checked(engine: Engine) -> Iterator[None]:
    """In an untested release: warn, and explain the errors that a changed interface raises."""
    release = installed_release(engine)
    if any(each.release == release for each in releases_of(engine.name)):
        yield
        return
    logging.getLogger(f"{engine.name}.moeconv").warning(
        "moeconv is tested with %s, and this is %s. The layout is still proved before serving.",
        _tested(engine),
        release,
    )
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise Unavailable(
            f"{release_problem(engine)} It met {type(error).__name__}: {error}",
            code="engine_release",
        ) from error


def _tested(engine: Engine) -> str:
    return f"{engine.title} {' or '.join(each.release for each in releases_of(engine.name))}"
