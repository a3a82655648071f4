"""An engine's window of releases. Each is the newest, with the differences that hold for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from packaging.version import InvalidVersion, Version

from moeconv.engines.engine import Engine


@dataclass(frozen=True)
class Difference:
    """How some releases differ from the newest. It goes once the window has passed `last`."""

    first: str
    last: str
    what: str  # a sentence for the manual
    apply: Callable[[Engine], Engine]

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
            if difference.holds_for(release):
                engine = difference.apply(engine)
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
