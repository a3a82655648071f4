"""An engine's window of releases. Each is the newest, with the differences that hold for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from packaging.version import InvalidVersion, Version

from moeconv.engines.engine import Engine
from moeconv.engines.layer_context import Kernels, LayerContext
from moeconv.engines.split import Split

Change = Callable[[Engine], Engine]


@dataclass(frozen=True)
class Difference:
    """How some releases differ from the newest. It goes once the window has passed `last`."""

    first: str
    last: str
    what: str  # a sentence for the manual
    changes: Sequence[Change]

    def holds_for(self, release: str) -> bool:
        return Version(self.first) <= Version(release) <= Version(self.last)


@dataclass(frozen=True)
class Window:
    newest: Engine
    releases: Sequence[str]  # oldest first
    differences: Sequence[Difference]

    def engines(self) -> list[Engine]:
        return [self._engine(release) for release in self.releases]

    def _engine(self, release: str) -> Engine:
        engine = replace(self.newest, release=release)
        for difference in self.differences:
            for change in difference.changes if difference.holds_for(release) else ():
                engine = change(engine)
        return engine


def parse_release(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def nearest(engines: Sequence[Engine], release: str) -> Engine:
    """Among one engine's, oldest first. A candidate, a rebuild and a patch count as their release.

    A nightly build is never known: its number says only which release it follows.
    """
    if not (version := parse_release(release)):
        return replace(engines[-1], release=release, known=False)
    base, listed = Version(version.base_version), {Version(e.release): e for e in engines}
    series = [v for v in listed if (v.major, v.minor) == (base.major, base.minor)]
    among = series or [*listed]
    taken = max((v for v in among if v <= base), default=among[0])
    known = min(listed) <= base <= max(listed) and not version.is_devrelease
    name = listed[taken].release if Version(version.public) == taken else version.public
    return replace(listed[taken], release=name, known=known)


# The kinds of difference. A rule is given a layer and a kernel, and says None of most.


def asking_first(**rules: Callable[[LayerContext, str], object]) -> Change:
    """Each rule goes before the engine's own of that name, such as `stock_fault`."""

    def joined(first: Callable[..., object], then: Callable[..., object]) -> Any:
        return lambda context, kernel: first(context, kernel) or then(context, kernel)

    return lambda engine: replace(
        engine, **{name: joined(rule, getattr(engine, name)) for name, rule in rules.items()}
    )


def lacking(rule: Callable[[LayerContext, str], str | None]) -> Change:
    """Where the rule gives a cause, that kernel is refused by name, and passed over by `auto`."""

    def change(engine: Engine) -> Engine:
        names = {binding.backend for binding in engine.bindings.values() if binding.backend}

        def kernels(context: LayerContext) -> Kernels:
            absent = context.absent_kernels | {name for name in names if rule(context, name)}
            return engine.kernels(replace(context, absent_kernels=absent))

        return replace(asking_first(kernel_problem=rule)(engine), kernels=kernels)

    return change


def choosing_as(seen: Callable[[LayerContext], LayerContext]) -> Change:
    """It picks the kernel that the newest would pick for this other layer."""
    return lambda engine: replace(engine, kernels=lambda context: engine.kernels(seen(context)))


def splitting(rule: Callable[[LayerContext, Kernels], Split | None]) -> Change:
    return lambda engine: replace(engine, split=lambda *a: rule(*a) or engine.split(*a))


def rebinding(key: tuple[str, str], **fields: Any) -> Change:
    return lambda engine: replace(
        engine, bindings={**engine.bindings, key: replace(engine.bindings[key], **fields)}
    )


def having(**fields: Any) -> Change:
    return lambda engine: replace(engine, **fields)
