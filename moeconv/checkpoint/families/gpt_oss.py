"""gpt-oss. Its config says `silu`, but its experts compute a clamped SwiGLU."""

from moeconv.checkpoint.families.family import Family, Stacking, named_activation, top_k, usual
from moeconv.checkpoint.files.config import Config
from moeconv.experts import Routing


def _routing(config: Config, block: str) -> Routing:
    return Routing("topk_softmax", top_k(config))


GPT_OSS = Family(
    ("gpt_oss",),
    _routing,
    activation=lambda config: named_activation("swiglu_clamped", config),
    stacking=Stacking(interleaved=True, transposed=True),
    defaults=usual(4),
)
