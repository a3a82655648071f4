"""Llama 4. The routing weight multiplies an expert's input, not its output."""

from moeconv.checkpoint.families.family import Family, Stacking, top_k, usual
from moeconv.checkpoint.files.config import Config
from moeconv.experts import Routing


def _routing(config: Config, block: str) -> Routing:
    return Routing("top1_sigmoid", top_k(config), weight_on_input=True)


LLAMA4 = Family(
    ("llama4", "llama4_text"), _routing, stacking=Stacking(transposed=True), defaults=usual(1)
)
