"""What differs between models: activation, routing and stacking. One file a family."""

from moeconv.checkpoint.config import Config
from moeconv.checkpoint.families.deepseek import DEEPSEEK, NEMOTRON_H
from moeconv.checkpoint.families.family import Family, stated_activation, top_k
from moeconv.checkpoint.families.gemma import GEMMA4
from moeconv.checkpoint.families.gpt_oss import GPT_OSS
from moeconv.checkpoint.families.llama4 import LLAMA4
from moeconv.checkpoint.families.minimax import MINIMAX
from moeconv.checkpoint.families.mixtral import MIXTRAL
from moeconv.checkpoint.families.qwen import QWEN3, QWEN3_5
from moeconv.experts import Routing

FAMILIES = (DEEPSEEK, GEMMA4, GPT_OSS, LLAMA4, MINIMAX, MIXTRAL, NEMOTRON_H, QWEN3, QWEN3_5)

# No shape tells how a stacked tensor orders gate and up, so an unknown model's are refused.
UNKNOWN = Family(
    (), lambda config, block: Routing("unknown", top_k(config)), stated_activation, stacking=None
)


def find_family(config: Config) -> Family:
    known = (f for name in config.model_types for f in FAMILIES if name in f.model_types)
    return next(known, UNKNOWN)
