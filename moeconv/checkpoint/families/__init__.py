"""What differs between models: activation, routing and stacking. One file a family."""

from moeconv.checkpoint.families.deepseek import (
    DEEPSEEK,
    GLM4,
    GLM4_LITE,
    GLM5,
    GLM5_NEXT,
    MIMO,
    NEMOTRON_H,
)
from moeconv.checkpoint.families.deepseek_v4 import DEEPSEEK_V4, DEEPSEEK_V41
from moeconv.checkpoint.families.family import Family, stated_activation, unknown_routing
from moeconv.checkpoint.families.gemma import GEMMA4
from moeconv.checkpoint.families.gpt_oss import GPT_OSS
from moeconv.checkpoint.families.kimi import KIMI_K3, KIMI_LINEAR
from moeconv.checkpoint.families.ling import LING
from moeconv.checkpoint.families.llama4 import LLAMA4
from moeconv.checkpoint.families.minimax import MINIMAX, MINIMAX_M3
from moeconv.checkpoint.families.mistral import MISTRAL
from moeconv.checkpoint.families.mixtral import MIXTRAL
from moeconv.checkpoint.families.qwen import QWEN2, QWEN3, QWEN3_5, QWEN3_NEXT, QWEN3_OMNI, QWEN3_VL
from moeconv.checkpoint.families.step import STEP
from moeconv.checkpoint.files.config import Config

FAMILIES = (
    DEEPSEEK,
    DEEPSEEK_V4,
    DEEPSEEK_V41,
    GEMMA4,
    GLM4,
    GLM4_LITE,
    GLM5,
    GLM5_NEXT,
    GPT_OSS,
    KIMI_K3,
    KIMI_LINEAR,
    LING,
    LLAMA4,
    MIMO,
    MINIMAX,
    MINIMAX_M3,
    MISTRAL,
    MIXTRAL,
    NEMOTRON_H,
    QWEN2,
    QWEN3,
    QWEN3_5,
    QWEN3_NEXT,
    QWEN3_OMNI,
    QWEN3_VL,
    STEP,
)

# No shape tells how a fused tensor orders gate and up, so an unknown model's are refused.
UNKNOWN = Family((), unknown_routing, stated_activation, stacking=None, tied=True)


def find_family(config: Config) -> Family:
    known = (f for name in config.model_types for f in FAMILIES if name in f.model_types)
    return next(known, UNKNOWN)
