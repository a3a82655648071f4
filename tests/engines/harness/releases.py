"""Which release of an engine is being tested."""

from importlib.metadata import version

from packaging.version import Version


def before(package, release):
    """For what only older releases need. It can go once the window has moved past `release`."""
    return Version(version(package)) < Version(release)
