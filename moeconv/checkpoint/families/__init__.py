"""What differs between models: activation, routing and stacking. One file a family."""

from moeconv.checkpoint.config import Config
from moeconv.checkpoint.families.deepseek import DEEPSEEK, DEEPSEEK_V4, NEMOTRON_H
from moeconv.checkpoint.families.family import Family, stated_activation, unknown_routing
from moeconv.checkpoint.families.gemma import GEMMA4
from moeconv.checkpoint.families.gpt_oss import GPT_OSS
from moeconv.checkpoint.families.kimi import KIMI_LINEAR
from moeconv.checkpoint.families.llama4 import LLAMA4
from moeconv.checkpoint.families.minimax import MINIMAX, MINIMAX_M3
from moeconv.checkpoint.families.mixtral import MIXTRAL
from moeconv.checkpoint.families.qwen import QWEN3, QWEN3_5, QWEN3_NEXT, QWEN3_VL

FAMILIES = (
    DEEPSEEK,
    DEEPSEEK_V4,
    GEMMA4,
    GPT_OSS,
    KIMI_LINEAR,
    LLAMA4,
    MINIMAX,
    MINIMAX_M3,
    MIXTRAL,
    NEMOTRON_H,
    QWEN3,
    QWEN3_5,
    QWEN3_NEXT,
    QWEN3_VL,
)

# No shape tells how a stacked tensor orders gate and up, so an unknown model's are refused.
UNKNOWN = Family((), unknown_routing, stated_activation, stacking=None)


def find_family(config: Config) -> Family:
    known = (f for name in config.model_types for f in FAMILIES if name in f.model_types)
    return next(known, UNKNOWN)
