"""KV connectors know a model by its path. An output that replaces the model changes that.

Two models, each in a folder named `shards`, would then read each other's KV from one store. So
such a folder's name must end with a mark of its source, which every output of it has in common.
"""

import os
from enum import Enum

from moeconv.errors.problems import Problem


class PathUse(Enum):
    """What a connector does with the model's path."""

    HANDSHAKE = "compares it with a peer's"
    KEYS = "keys shared KV by it"


def marked_name(location: str, fingerprint: str) -> str:
    """The location itself, if it has the mark."""
    location, mark = location.rstrip("/"), fingerprint[:12]
    if location.endswith(mark):
        return location
    return os.path.join(os.path.dirname(location), f"model-{mark}")


def identity_problem(location: str, fingerprint: str) -> Problem | None:
    """For a server whose connector keys shared KV by this name."""
    if (name := marked_name(location, fingerprint)) == location.rstrip("/"):
        return None
    return Problem(
        "unsupported_feature",
        f"The KV connector knows a model by its path, and another model could be at {location} "
        "too. The two would then read each other's KV.",
        f"Serve these shards as {name}, a name that only this model gets: rename them, or make "
        "that a link to them.",
    )
