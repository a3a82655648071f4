"""DeepSeek's FP8, which transformers, Qwen and others write too."""

from moeconv.checkpoint.dialects.dialect import Dialect, Example, Exclusions, Suffix
from moeconv.checkpoint.dialects.rules import any_value

# The model types whose experts are MXFP4 under this method, unless `expert_dtype` says otherwise.
FP4_BY_DEFAULT = ("deepseek_v4",)

DIALECT = Dialect(
    methods=("fp8",),
    suffixes={
        "weight": Suffix("codes"),
        "weight_scale_inv": Suffix("scales"),  # a multiplier, despite its name
        "scale_inv": Suffix("scales"),
        "scale": Suffix("scales"),
        "activation_scale": Suffix("input_scale"),
    },
    format_names={"fp8": ("fp8_block", "fp8_tensor"), "fp4": ()},
    expert_format_keys=("store_dtype", "expert_dtype", "routed_experts_quant_method"),
    settings={
        "activation_scheme": ("dynamic", "static"),
        "fmt": ("e4m3", "float8_e4m3fn"),
        "scale_fmt": ("float", "ue8m0"),
        "dequantize": (False,),
        **any_value("weight_block_size weight_per_tensor act_per_tensor"),
        **any_value("packed_modules_mapping modules_to_convert"),
    },
    exclusions=Exclusions(("ignored_layers", "modules_to_not_convert")),
    examples={
        "fp8_block": Example(
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            {"codes": "weight", "scales": "weight_scale_inv"},
        )
    },
)
