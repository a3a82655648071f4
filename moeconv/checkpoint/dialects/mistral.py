"""Mistral's own format: params.json beside consolidated*.safetensors.

Its settings are given transformers' names, as vLLM's transformers_utils/configs/mistral.py does.
"""

from typing import Any

from moeconv.checkpoint.dialects.dialect import Dialect, Suffix

PARAMS = "params.json"
STEM = "consolidated"  # vLLM takes a model for Mistral's if any file, at any depth, starts so
INDEX = f"{STEM}.safetensors.index.json"
MODEL_TYPE = "mistral"

DIALECT = Dialect(
    methods=(),
    suffixes={"qscale_weight": Suffix("scales"), "qscale_act": Suffix("input_scale")},
    settings={
        "qformat_weight": ("fp8_e4m3",),
        "qscheme_weight": ("tensor", "block"),
        "qscheme_act": ("no_scales", "tensor", "block"),
        "block_size_in": (128,),
        "block_size_out": (128,),
    },
)

# Where params.json keeps each of transformers' settings.
PLACES = {
    "hidden_size": ("dim",),
    "num_hidden_layers": ("n_layers",),
    "intermediate_size": ("hidden_dim",),
    "hidden_act": ("activation",),
    "tie_word_embeddings": ("tied_embeddings",),
    "quantization_config": ("quantization",),
    "n_routed_experts": ("moe", "num_experts"),
    "moe_intermediate_size": ("moe", "expert_hidden_dim"),
    "n_shared_experts": ("moe", "num_shared_experts"),
    "routed_scaling_factor": ("moe", "routed_scale"),
    "n_group": ("moe", "num_expert_groups"),
}
_RENAMED = {place: name for name, place in PLACES.items()}


def as_config(params: dict[str, Any]) -> dict[str, Any]:
    """One flat object. A setting with no name in transformers keeps its own."""
    moe = params["moe"] if isinstance(params.get("moe"), dict) else {}
    places: dict[tuple[str, ...], Any] = {(k,): v for k, v in params.items() if v is not moe}
    places |= {("moe", key): value for key, value in moe.items()}
    stated = {_RENAMED.get(at, at[-1]): value for at, value in places.items() if value is not None}
    return stated | {"model_type": MODEL_TYPE}
