"""DeepSeek-V4. Its first layers take a token's experts from a table, and only weigh them."""

from moeconv.checkpoint.families.family import Family, top_k, unknown_routing, usual
from moeconv.checkpoint.files.config import Config
from moeconv.experts import Routing


def _routing(config: Config, block: str) -> Routing:
    if config.word("scoring_func") not in (None, "sqrtsoftplus") or config.layer is None:
        return unknown_routing(config, block)
    kinds = config.text.get("mlp_layer_types")  # transformers saves this in place of the count
    if isinstance(kinds, list):
        count, hashed = kinds.count("hash_moe"), "hash_moe" in kinds[config.layer :][:1]
    else:
        count = config.integer("num_hash_layers") or 0
        hashed = config.layer < count
    return Routing(
        "sqrtsoftplus_topk",
        top_k(config),
        renormalize=config.flag("norm_topk_prob", default=True),
        scale=config.number("routed_scaling_factor") or 1.0,
        bias=None if hashed else f"{block}.gate.bias",
        hash_layers=count,
        hash_table=f"{block}.gate.tid2eid" if hashed else None,
    )


_DEFAULTS = usual(6, 2048, routed_scaling_factor=1.5, swiglu_limit=10.0)

DEEPSEEK_V4 = Family(("deepseek_v4",), _routing, defaults=_DEFAULTS | {"num_hash_layers": 3})
DEEPSEEK_V41 = Family(("deepseek_v41", "deepseek_v41_text"), _routing, defaults=_DEFAULTS)
