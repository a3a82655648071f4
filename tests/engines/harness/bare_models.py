"""Checkpoints of experts and little else, for families that transformers cannot write as published.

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
    "tie_word_embeddings": False,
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


BARE_FAMILIES = {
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
