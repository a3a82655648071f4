"""A two-layer transformers model of each family, named after its `model_type`.

Layer 1 always has experts. The intermediate sizes are awkward to cut on purpose.
"""

import transformers

VOCABULARY = 64


def _base(hidden, **settings):
    return {
        "hidden_size": hidden,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 128,
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | settings


def _like_mixtral(hidden, intermediate, experts, top_k=2, **settings):
    sizes = {"intermediate_size": intermediate, "num_local_experts": experts}
    return _base(hidden, num_experts_per_tok=top_k, **sizes, **settings)


def _like_qwen(hidden, intermediate, experts, **settings):
    sizes = {"moe_intermediate_size": intermediate, "num_experts": experts}
    return _base(hidden, num_experts_per_tok=2, **sizes, **settings)


def _like_deepseek(hidden, intermediate, experts, groups=1, **settings):
    return _base(
        hidden,
        moe_intermediate_size=intermediate,
        n_routed_experts=experts,
        n_shared_experts=1,
        num_experts_per_tok=2,
        n_group=groups,
        topk_group=1,
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
        **settings,
    )


def _causal(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def deepseek_v3(hidden=256, intermediate=512, experts=8):
    settings = _like_deepseek(hidden, intermediate, experts, groups=2, first_k_dense_replace=1)
    del settings["head_dim"]
    # Every attention matrix is a whole number of 128 x 128 blocks.
    ranks = {"q_lora_rank": 128, "kv_lora_rank": 128}
    heads = {"qk_rope_head_dim": 128, "qk_nope_head_dim": 64, "v_head_dim": 64}
    return _causal("deepseek_v3", settings | ranks | heads)


def gemma4(hidden=256, intermediate=704, experts=8):
    text = _base(
        hidden,
        enable_moe_block=True,
        moe_intermediate_size=intermediate,
        num_experts=experts,
        top_k_experts=2,
        layer_types=["sliding_attention", "full_attention"],
        global_head_dim=64,
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=VOCABULARY,
    )
    return transformers.Gemma4ForConditionalGeneration(transformers.Gemma4Config(text_config=text))


def glm4_moe(hidden=256, intermediate=384, experts=8):
    settings = _like_deepseek(hidden, intermediate, experts, first_k_dense_replace=1)
    return _causal("glm4_moe", settings)


def gpt_oss(hidden=320, intermediate=448, experts=4):
    settings = _like_mixtral(hidden, intermediate, experts, max_position_embeddings=131072)
    return _causal("gpt_oss", settings)


def granitemoe(hidden=256, intermediate=192, experts=8):
    return _causal("granitemoe", _like_mixtral(hidden, intermediate, experts, top_k=3))


def llama4(hidden=256, intermediate=384, experts=4):
    text = _like_mixtral(hidden, intermediate, experts, top_k=1, interleave_moe_layer_step=2)
    vision = {"hidden_size": 16, "intermediate_size": 64, "image_size": 28}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= dict.fromkeys(("vision_output_dim", "projector_input_dim"), 32)
    config = transformers.Llama4Config(
        text_config=text | {"intermediate_size_mlp": 128},
        vision_config=vision | {"projector_output_dim": 32},
    )
    return transformers.Llama4ForConditionalGeneration(config)


def minimax_m2(hidden=256, intermediate=128, experts=4):
    return _causal("minimax_m2", _like_mixtral(hidden, intermediate, experts))


def mixtral(hidden=256, intermediate=384, experts=4):
    return _causal("mixtral", _like_mixtral(hidden, intermediate, experts))


def nemotron_h(hidden=384, intermediate=448, experts=8, latent=None):
    settings = _like_deepseek(
        hidden,
        intermediate,
        experts,
        layers_block_type=["full_attention", "moe"],
        moe_latent_size=latent,
        moe_shared_expert_intermediate_size=2 * intermediate,
    )
    del settings["num_hidden_layers"]  # follows from the block types
    return _causal("nemotron_h", settings)


def qwen3_5_moe(hidden=256, intermediate=128, experts=8):
    text = _like_qwen(
        hidden,
        intermediate,
        experts,
        shared_expert_intermediate_size=128,
        layer_types=["linear_attention", "full_attention"],
    )
    del text["intermediate_size"]
    for part in ("key", "value"):
        text |= {f"linear_num_{part}_heads": 2, f"linear_{part}_head_dim": 32}
    vision = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": hidden}
    vision |= {"depth": 1, "num_heads": 2, "patch_size": 4, "num_position_embeddings": 16}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3_5MoeForConditionalGeneration(config)


def qwen3_moe(hidden=256, intermediate=384, experts=4):
    return _causal("qwen3_moe", _like_qwen(hidden, intermediate, experts, norm_topk_prob=True))
