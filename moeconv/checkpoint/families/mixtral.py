"""Mixtral and Granite."""

from moeconv.checkpoint.families.family import Family, top_k, usual
from moeconv.checkpoint.files.config import Config
from moeconv.experts import Routing


def _routing(config: Config, block: str) -> Routing:
    return Routing("topk_softmax", top_k(config))


MIXTRAL = Family(
    ("mixtral", "granitemoe", "granitemoeshared", "granitemoehybrid"), _routing, defaults=usual(2)
)
