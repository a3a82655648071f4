"""AMD Quark. Its tensors have ModelOpt's names."""

from moeconv.checkpoint.dialects.dialect import Dialect, Example, Exclusions, Suffix
from moeconv.checkpoint.dialects.rules import ByModule, any_value, object_with

_TENSOR = {
    "dtype": ("fp4", "fp8_e4m3"),
    "symmetric": (True,),
    "scale_format": ("e8m0", "e4m3", "float32"),
    "mx_element_dtype": ("fp4", "fp8_e4m3"),
    **any_value("qscheme ch_axis group_size block_size is_dynamic is_scale_quant scale_type"),
    **any_value("round_method scale_calculation_mode observer_cls"),
}
_MODULE = {
    "weight": _TENSOR,
    "input_tensors": _TENSOR,
    "output_tensors": (),
    "bias": (),
    **any_value("target_device"),
}
_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_FOLDED_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "smooth", "smoothquant", "autosmoothquant")

DIALECT = Dialect(
    methods=("quark",),
    suffixes={
        "weight": Suffix("codes"),
        "weight_scale": Suffix("scales"),
        "input_scale": Suffix("input_scale"),
    },
    settings={
        "global_quant_config": _MODULE,
        "layer_quant_config": ByModule(_MODULE),
        "layer_type_quant_config": ByModule(_MODULE),
        "algo_config": object_with("name", *_FOLDED_ALGORITHMS),
        "export": {
            "pack_method": ("reorder",),
            "weight_format": ("real_quantized",),
            **any_value("kv_cache_group min_kv_scale"),
        },
        **any_value("quant_mode softmax_quant_spec kv_cache_quant_config kv_cache_post_rope"),
    },
    exclusions=Exclusions(("exclude",)),
    examples={
        "mxfp4": Example(
            {
                "quant_method": "quark",
                "global_quant_config": {
                    "weight": _MXFP4 | {"is_dynamic": False},
                    "input_tensors": _MXFP4 | {"is_dynamic": True},
                },
                "export": {"pack_method": "reorder", "weight_format": "real_quantized"},
            },
            {"codes": "weight", "scales": "weight_scale"},
        )
    },
)
