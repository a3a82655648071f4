"""NVIDIA ModelOpt."""

from moeconv.checkpoint.dialects.dialect import Dialect, Example, Exclusions, Kind, Suffix
from moeconv.checkpoint.dialects.rules import FORMAT_NAME, ByModule, any_value

MODULE_SETTINGS = {
    "quant_algo": FORMAT_NAME,
    "has_zero_point": (False,),
    "pre_quant_scale": (False,),
    **any_value("group_size"),
}


def _example(algorithm: str, suffixes: dict[Kind, str]) -> Example:
    section = {"quant_method": "modelopt", "quant_algo": algorithm}
    return Example(section, {"codes": "weight", **suffixes})


DIALECT = Dialect(
    methods=("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"),
    suffixes={
        "": Suffix("codes"),  # of a stack
        "weight": Suffix("codes"),
        "weight_scale": Suffix("scales"),
        "weight_scale_2": Suffix("global_scale"),
        "input_scale": Suffix("input_scale"),
    },
    format_names={
        **dict.fromkeys(("nvfp4", "w4a16_nvfp4"), ("nvfp4",)),
        **dict.fromkeys(("mxfp4", "w4a8_mxfp4_fp8"), ("mxfp4",)),
        **dict.fromkeys(("fp8_pb_wo", "fp8_block_scales"), ("fp8_block",)),
        "mxfp8": ("mxfp8",),
        "fp8": ("fp8_tensor",),
        "fp8_per_channel_per_token": ("fp8_channel",),
        **dict.fromkeys(("mixed_precision", "w4a16_mxfp4", "w4a8_nvfp4_fp8"), ()),
    },
    format_keys=("quant_algo",),
    settings={
        **MODULE_SETTINGS,
        "quantized_layers": ByModule(MODULE_SETTINGS),
        **any_value("producer kv_cache_quant_algo kv_cache_quantized_layers"),
        **any_value("kv_cache_schema_version kv_cache_deployment_supported"),
    },
    exclusions=Exclusions(("exclude_modules", "ignore"), ignored_under=("w4a8_mxfp4_fp8",)),
    examples={
        "nvfp4": _example(
            "NVFP4",
            {
                "scales": "weight_scale",
                "global_scale": "weight_scale_2",
                "input_scale": "input_scale",
            },
        ),
        "mxfp4": _example("MXFP4", {"scales": "weight_scale"}),
        "mxfp8": _example("MXFP8", {"scales": "weight_scale"}),
        "fp8_tensor": _example(
            "FP8", {"global_scale": "weight_scale", "input_scale": "input_scale"}
        ),
    },
)
