"""The quantization keys that are understood or harmless, and the values at which they are.

Harmless means that an expert is still its codes times its scales, applied to the layer's input as
it is. Keys that only state sizes take any value, since the tensors decide those. A null or empty
value says nothing, so it is harmless under any key.

A key's rule is a tuple of its harmless values, in lower case; a test of its value; the rules of
its own keys; or `ByModule`. A list is harmless if each of its items is.
"""

from dataclasses import dataclass
from typing import Any

from moeconv.checkpoint.guards.settings import as_object
from moeconv.formats import FORMATS


@dataclass(frozen=True)
class ByModule:
    """An object whose keys name modules, or groups of them."""

    each: dict[str, Any]


def _any_value(keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), lambda value: True)


_FORMAT_NAMES = (
    *(name for format in FORMATS.values() for name in format.declared_as),
    *("mixed_precision", "mixed-precision", "naive-quantized", "fp4"),
    *("w4a16_mxfp4", "w4a8_nvfp4_fp8"),  # these differ only in the activations' precision
)

_MODELOPT_MODULE = {
    "quant_algo": _FORMAT_NAMES,
    "has_zero_point": (False,),
    "pre_quant_scale": (False,),
    **_any_value("group_size"),
}
_MODELOPT = {
    **_MODELOPT_MODULE,
    "quantized_layers": ByModule(_MODELOPT_MODULE),
    **_any_value("producer exclude_modules kv_cache_quant_algo kv_cache_quantized_layers"),
    **_any_value("kv_cache_schema_version kv_cache_deployment_supported"),
}

# transformers' own, as DeepSeek, Qwen, MiniMax and OpenAI write them.
_NATIVE = {
    "activation_scheme": ("dynamic", "static"),
    "fmt": ("e4m3", "float8_e4m3fn"),
    "scale_fmt": ("float", "ue8m0"),
    "dequantize": (False,),
    **dict.fromkeys(("expert_dtype", "store_dtype"), _FORMAT_NAMES),
    **dict.fromkeys(("moe_quant_algo", "moe_quant_format"), _FORMAT_NAMES),
    **_any_value("weight_block_size weight_per_tensor act_per_tensor packed_modules_mapping"),
    **_any_value("modules_to_not_convert modules_to_convert ignored_layers"),
}

_COMPRESSED_TENSOR = {
    "type": ("float",),
    "symmetric": (True,),
    "actorder": (False, "weight", "static"),  # "group" permutes the columns
    **_any_value("num_bits group_size strategy block_structure dynamic scale_dtype zp_dtype"),
    **_any_value("observer observer_kwargs"),
}
_TRANSFORM = {
    "apply": {
        "location": ("weight_input", "weight_output", "q_attn", "k_cache"),  # folded; attention
        **_any_value("targets inverse ignore"),
    },
    **_any_value("type randomize requires_grad head_dim precision"),
}
_COMPRESSED_TENSORS = {
    "format": _FORMAT_NAMES,
    "quantization_status": ("compressed", "frozen"),
    "config_groups": ByModule(
        {
            **_MODELOPT_MODULE,
            "format": _FORMAT_NAMES,
            "weights": _COMPRESSED_TENSOR,
            "input_activations": _COMPRESSED_TENSOR,
            "output_activations": (),
            **_any_value("targets"),
        }
    ),
    "transform_config": {"config_groups": ByModule(_TRANSFORM)},
    "sparsity_config": lambda value: as_object(value).get("format") == "dense",  # zeros are stored
    **_any_value("ignore kv_cache_scheme global_compression_ratio version"),
}

_QUARK_TENSOR = {
    "dtype": ("fp4", "fp8_e4m3"),
    "symmetric": (True,),
    "scale_format": ("e8m0", "e4m3", "float32"),
    "mx_element_dtype": ("fp4", "fp8_e4m3"),
    **_any_value("qscheme ch_axis group_size block_size is_dynamic is_scale_quant scale_type"),
    **_any_value("round_method scale_calculation_mode observer_cls"),
}
_QUARK_MODULE = {
    "weight": _QUARK_TENSOR,
    "input_tensors": _QUARK_TENSOR,
    "output_tensors": (),
    "bias": (),
    **_any_value("target_device"),
}
_FOLDED_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "smooth", "smoothquant", "autosmoothquant")
_QUARK = {
    "global_quant_config": _QUARK_MODULE,
    "layer_quant_config": ByModule(_QUARK_MODULE),
    "layer_type_quant_config": ByModule(_QUARK_MODULE),
    "algo_config": lambda value: as_object(value).get("name") in _FOLDED_ALGORITHMS,
    "export": {
        "pack_method": ("reorder",),
        "weight_format": ("real_quantized",),
        **_any_value("kv_cache_group min_kv_scale"),
    },
    **_any_value("exclude quant_mode softmax_quant_spec kv_cache_quant_config kv_cache_post_rope"),
}

_AUTOROUND_MODULE = {
    "sym": (True,),
    "data_type": lambda value: str(value).startswith(("mx_fp", "nv_fp", "fp", "float", "bf")),
    **_any_value("bits group_size act_bits act_data_type act_group_size act_sym act_dynamic"),
}
_AUTOROUND = {
    **_AUTOROUND_MODULE,
    "packing_format": ("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static"),
    "extra_config": ByModule(_AUTOROUND_MODULE),
    **_any_value("autoround_version provider block_name_to_quantize to_quant_block_names"),
    # How it was tuned.
    **_any_value("iters lr minmax_lr nsamples seqlen batch_size gradient_accumulate_steps amp"),
    **_any_value("dataset enable_quanted_input enable_minmax_tuning enable_norm_bias_tuning"),
    **_any_value("low_gpu_mem_usage model_free"),
}

_METHODS = """fp8 mxfp4 gpt_oss_mxfp4 mxfp8 compressed-tensors compressed_tensors quark auto-round
    modelopt modelopt_fp4 modelopt_fp8 modelopt_mxfp8 modelopt_mixed"""

KNOWN: dict[str, Any] = {
    "quant_method": tuple(_METHODS.split()),
    **_MODELOPT,
    **_NATIVE,
    **_COMPRESSED_TENSORS,
    **_QUARK,
    **_AUTOROUND,
}
