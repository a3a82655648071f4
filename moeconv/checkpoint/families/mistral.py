"""Models in Mistral's own format. params.json has no model_type: vLLM goes by its keys."""

from moeconv.checkpoint.dialects.mistral import MODEL_TYPE
from moeconv.checkpoint.families.family import Family, top_k, unknown_routing
from moeconv.checkpoint.files.config import Config
from moeconv.experts import Routing


def _routing(config: Config, block: str) -> Routing:
    if config.key("dsa") or (config.integer("n_group") or 1) > 1:  # Large 4; a grouped softmax
        return unknown_routing(config, block)
    if not config.integer("n_shared_experts"):  # Mixtral
        return Routing("topk_softmax", top_k(config))
    scale = config.number("routed_scaling_factor") or 1.0
    return Routing("softmax_topk", top_k(config), renormalize=True, scale=scale)


MISTRAL = Family((MODEL_TYPE,), _routing)
