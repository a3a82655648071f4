"""Tiny checkpoints written by the real quantizers, each with its producer's own answer.

    case = exported("gemma4-nvfp4")
    case.path, case.prefix, case.answer["output"]

Nothing in this package imports moeconv. The producers run in a subprocess, on first use;
reading the cache needs none of them.
"""

from .cache import Exported, exported
from .recipes import DEFECTIVE, FAMILY_NAMES, NAMES

__all__ = ["DEFECTIVE", "FAMILY_NAMES", "NAMES", "Exported", "exported"]
