"""A two-layer model of any `model_type`, from the defaults of its own config class.

Only sizes are changed, so the routing and the activation are as transformers has them.
"""

import transformers

from .models import VOCABULARY

# Each applies to the config classes that have such a setting.
_EVERY_TOWER = {
    "intermediate_size": 128,
    "max_position_embeddings": 128,
    **dict.fromkeys(("num_attention_heads", "num_heads", "encoder_attention_heads"), 2),
    "num_key_value_heads": 2,
}
_OTHER_TOWERS = {
    **dict.fromkeys(("num_hidden_layers", "depth", "encoder_layers"), 1),
    **dict.fromkeys(("hidden_size", "d_model", "encoder_ffn_dim", "downsample_hidden_size"), 48),
    **dict.fromkeys(("out_hidden_size", "output_dim", "projection_intermediate_size"), 128),
    **dict.fromkeys(("pos_emb_height", "pos_emb_width", "patch_size"), 4),
    **dict.fromkeys(("image_size", "num_position_embeddings", "max_source_positions"), 16),
    "deepstack_visual_indexes": [],
}
_WRAPPER = {
    **dict.fromkeys(("projector_hidden_size", "projection_hidden_size"), 48),
    "enable_audio_output": False,
}
_LANGUAGE_MODEL = {
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "first_k_dense_replace": 1,
    "mlp_layer_types": ["dense", "sparse"],
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token"), 2),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank"), 32),
    **dict.fromkeys(("o_groups", "index_n_heads", "linear_num_heads", "mamba_n_heads"), 2),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("dense_intermediate_size", "shared_intermediate_size"), 128),
    **dict.fromkeys(("shared_expert_intermediate_size", "share_expert_dim"), 128),
}
_EXPERTS_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")


def shrunken(model_type, hidden=128, intermediate=384, experts=8, **settings):
    """`settings` are the language model's."""
    usual = transformers.AutoConfig.for_model(model_type)
    text = usual.get_text_config()
    size_key = "moe_intermediate_size" if "moe_intermediate_size" in vars(text) else None
    sizes = _LANGUAGE_MODEL | dict.fromkeys(_EXPERTS_KEYS, experts)
    sizes |= {"hidden_size": hidden, size_key or "intermediate_size": intermediate}

    def arguments(config):
        towers = [
            key for key in config.sub_configs if key not in ("talker_config", "code2wav_config")
        ]
        table = sizes if config is text else _WRAPPER if towers else _OTHER_TOWERS
        own = {key: value for key, value in (_EVERY_TOWER | table).items() if key in vars(config)}
        nested = {key: arguments(getattr(config, key)) for key in towers}
        return own | nested | (settings if config is text else {})

    config = type(usual)(**arguments(usual))
    if config.sub_configs:
        name = type(usual).__name__.removesuffix("Config") + "ForConditionalGeneration"
        if hasattr(transformers, name):
            return getattr(transformers, name)(config)
        return transformers.AutoModelForImageTextToText.from_config(config)
    return transformers.AutoModelForCausalLM.from_config(config)
