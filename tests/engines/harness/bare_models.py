"""Checkpoints of experts and little else, for families that are awkward to write whole.

An engine leaves the weights that a quantized checkpoint lacks uninitialised, and no test runs them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

_SMALL = {
    "vocab_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "dtype": "bfloat16",
}
_MLA = {"kv_lora_rank": 512, "q_lora_rank": 256, "qk_rope_head_dim": 64}
_MLA |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


@dataclass(frozen=True)
class BareFamily:
    config: Callable  # of the hidden size, the intermediate size and the number of experts
    embedding: str
    prefix: str
    activation: Callable
    respell: Callable = lambda name, tensor: (name, tensor)
    stacked: bool = False  # one tensor for each projection, directly under the prefix
    files: tuple[str, str] = ("config.json", "model.safetensors")


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def _numbered(name, tensor):
    expert, projection, suffix = name.split(".")
    return f"{expert}.{NUMBERED[projection]}.{suffix}", tensor


def _kimi_k3(hidden, intermediate, experts):
    text = _SMALL | _MLA | {"model_type": "kimi_linear", "hidden_size": hidden}
    text |= {"architectures": ["KimiLinearForCausalLM"], "intermediate_size": 512}
    text |= {"moe_intermediate_size": intermediate, "num_experts": experts}
    text |= {"num_experts_per_token": 2, "first_k_dense_replace": 0, "mla_use_nope": True}
    text |= {"hidden_act": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": 1.5}
    text |= {"routed_expert_hidden_size": hidden, "topk_method": "noaux_tc"}
    text["linear_attn_config"] = {"full_attn_layers": [1, 2], "kda_layers": [], "head_dim": 128}
    text["linear_attn_config"] |= {"num_heads": 16, "short_conv_kernel_size": 4}
    vision = {"vt_num_hidden_layers": 1, "vt_hidden_size": 256, "vt_intermediate_size": 256}
    vision |= {"vt_num_attention_heads": 8, "mm_hidden_size": 256, "text_hidden_size": hidden}
    whole = {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3"}
    return whole | {"dtype": "bfloat16", "text_config": text, "vision_config": vision}


def _situ(gate, up):
    return 2 * torch.tanh(gate / 2) * torch.sigmoid(gate) * 1.5 * torch.tanh(up / 1.5)


def _deepseek_v4(hidden, intermediate, experts):
    config = _SMALL | {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"}
    config |= {"hidden_size": hidden, "moe_intermediate_size": intermediate}
    config |= {"n_routed_experts": experts, "n_shared_experts": 1, "num_experts_per_tok": 2}
    config |= {"hidden_act": "silu", "swiglu_limit": 1.5, "num_hash_layers": 0}
    config |= {"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True}
    config |= {"num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512}
    config |= {"qk_rope_head_dim": 64, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 8}
    config |= {"sliding_window": 128, "compress_ratios": [0, 0], "compress_rope_theta": 1e5}
    config |= {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 1, "routed_scaling_factor": 1.5}
    config |= {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 512, "rope_theta": 1e4}
    yarn = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64}
    return config | {"rope_scaling": yarn | {"beta_fast": 32, "beta_slow": 1}}


def _v4_spelling(name, tensor):
    name, tensor = _numbered(name, tensor)
    if tensor.dtype == torch.uint8:  # MXFP4
        tensor = tensor.view(torch.float8_e8m0fnu if "scale" in name else torch.int8)
    return name.removesuffix("_inv").replace("weight_scale", "scale"), tensor


def _v4_swiglu(gate, up):
    return torch.nn.functional.silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5)


def _like_deepseek(architecture, model_type, **settings):
    def config(hidden, intermediate, experts):
        sizes = {"hidden_size": hidden, "moe_intermediate_size": intermediate}
        sizes |= {"n_routed_experts": experts, "n_shared_experts": 1, "intermediate_size": 512}
        router = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
        router |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
        names = {"architectures": [architecture], "model_type": model_type}
        rest = {"first_k_dense_replace": 0, "num_key_value_heads": 16, "hidden_act": "silu"}
        return _SMALL | names | sizes | router | rest | settings

    return config


_HEADS = {"num_attention_heads": 64, "num_key_value_heads": 64}
_INDEXER = {"index_head_dim": 128, "index_n_heads": 32, "index_topk": 2048}
_glm_dsa = _like_deepseek("GlmMoeDsaForCausalLM", "glm_moe_dsa", **_MLA, **_HEADS, **_INDEXER)


def _kimi_k25(hidden, intermediate, experts):
    text = _like_deepseek("DeepseekV3ForCausalLM", "kimi_k2", **_MLA)(hidden, intermediate, experts)
    whole = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25"}
    return _kimi_k3(hidden, intermediate, experts) | whole | {"text_config": text}


def _qwen3_5(hidden, intermediate, experts):
    text = _SMALL | {"model_type": "qwen3_5_moe_text", "hidden_size": hidden, "head_dim": 256}
    text |= {"moe_intermediate_size": intermediate, "shared_expert_intermediate_size": 2048}
    text |= {"num_experts": experts, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    text |= {"layer_types": ["full_attention"] * 2, "full_attention_interval": 1}
    vision = {"depth": 1, "hidden_size": 1024, "intermediate_size": 1024, "num_heads": 8}
    whole = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}
    vision |= {"out_hidden_size": hidden}
    return whole | {"dtype": "bfloat16", "text_config": text, "vision_config": vision}


def _minimax_m3(hidden, intermediate, experts):
    config = _SMALL | {"architectures": ["MiniMaxM3SparseForCausalLM"], "hidden_size": hidden}
    config |= {"model_type": "minimax_m3_vl_text", "intermediate_size": intermediate}
    config |= {"shared_intermediate_size": intermediate, "n_shared_experts": 1}
    config |= {"num_local_experts": experts, "num_experts_per_tok": 2, "num_key_value_heads": 4}
    return config | {"scoring_func": "sigmoid", "use_routing_bias": True}


def clamped_swiglu(gate, up):
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)


def _step(hidden, intermediate, experts):
    config = _SMALL | {"architectures": ["Step3p5ForCausalLM"], "model_type": "step3p5"}
    config |= {"hidden_size": hidden, "moe_intermediate_size": intermediate, "head_dim": 128}
    config |= {"moe_num_experts": experts, "moe_top_k": 2, "moe_layers_enum": "0,1"}
    config |= {"num_attention_groups": 8, "layer_types": ["full_attention"] * 2}
    config |= {"use_moe_router_bias": True, "need_fp32_gate": True, "norm_expert_weight": True}
    return config | {"share_expert_dim": 1024, "moe_router_scaling_factor": 3.0, "rope_theta": 1e4}


def _mistral(hidden, intermediate, experts):
    moe = {"num_experts": experts, "num_experts_per_tok": 2, "expert_hidden_dim": intermediate}
    moe |= {"first_k_dense_replace": 0, "num_shared_experts": 1, "routed_scale": 1.0}
    moe |= {"route_every_n": 1, "num_expert_groups": 1, "num_expert_groups_per_tok": 1}
    params = _MLA | {"dim": hidden, "n_layers": 2, "n_heads": 16, "n_kv_heads": 16, "moe": moe}
    params |= {"vocab_size": 256, "hidden_dim": 512, "head_dim": 192, "norm_eps": 1e-6}
    params["llama_4_scaling"] = {"original_max_position_embeddings": 1024, "beta": 0.1}
    return params | {"rope_theta": 1e4, "max_position_embeddings": 1024}


def _ling(hidden, intermediate, experts):
    config = _like_deepseek("BailingMoeV3ForCausalLM", "bailing_hybrid", **_MLA)
    own = {"num_experts": experts, "layer_group_size": 1, "head_dim": 128, "use_bias": False}
    own |= {"moe_shared_expert_intermediate_size": 1024, "num_nextn_predict_layers": 0}
    return config(hidden, intermediate, experts) | own | {"pad_token_id": 0, "eos_token_id": 1}


_EMBEDDING, _PREFIX = "model.embed_tokens.weight", "model.layers.{}.mlp.experts"

BARE_FAMILIES = {
    "glm4_moe": BareFamily(
        _like_deepseek("Glm4MoeForCausalLM", "glm4_moe", head_dim=128), _EMBEDDING, _PREFIX, swiglu
    ),
    "glm_moe_dsa": BareFamily(_glm_dsa, _EMBEDDING, _PREFIX, swiglu),
    "kimi_k25": BareFamily(
        _kimi_k25, f"language_model.{_EMBEDDING}", f"language_model.{_PREFIX}", swiglu
    ),
    "qwen3_5_moe": BareFamily(
        _qwen3_5,
        "model.language_model.embed_tokens.weight",
        "model.language_model.layers.{}.mlp.experts",
        swiglu,
    ),
    "minimax_m3": BareFamily(
        _minimax_m3,
        _EMBEDDING,
        "model.layers.{}.block_sparse_moe.experts",
        clamped_swiglu,
        _numbered,
    ),
    "step3p5": BareFamily(_step, _EMBEDDING, "model.layers.{}.moe", swiglu, stacked=True),
    "mistral": BareFamily(
        _mistral,
        "tok_embeddings.weight",
        "layers.{}.experts",
        swiglu,
        _numbered,
        files=("params.json", "consolidated.safetensors"),
    ),
    "bailing_hybrid": BareFamily(_ling, "model.word_embeddings.weight", _PREFIX, swiglu),
    "kimi_k3": BareFamily(
        _kimi_k3,
        "language_model.model.embed_tokens.weight",
        "language_model.model.layers.{}.block_sparse_moe.experts",
        _situ,
        _numbered,
    ),
    "deepseek_v4": BareFamily(
        _deepseek_v4, "embed.weight", "layers.{}.ffn.experts", _v4_swiglu, _v4_spelling
    ),
}
