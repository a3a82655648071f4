"""compressed-tensors, which llm-compressor writes."""

from moeconv.checkpoint.dialects.dialect import Dialect, Example, Exclusions, Suffix
from moeconv.checkpoint.dialects.modelopt import MODULE_SETTINGS
from moeconv.checkpoint.dialects.rules import FORMAT_NAME, ByModule, any_value, object_with
from moeconv.formats.int4 import EVERY_INT4

_TENSOR = {
    "type": ("float", "int"),  # the tensors tell which integers, and any but INT4 are refused
    "symmetric": (True,),
    "actorder": (False, "weight", "static"),  # "group" permutes the columns
    **any_value("num_bits group_size strategy block_structure dynamic scale_dtype zp_dtype"),
    **any_value("observer observer_kwargs"),
}
_GROUP = {
    **MODULE_SETTINGS,  # ModelOpt writes config_groups too
    "format": FORMAT_NAME,
    "weights": _TENSOR,
    "input_activations": _TENSOR,
    "output_activations": (),
    **any_value("targets"),
}
_TRANSFORM = {
    "apply": {
        "location": ("weight_input", "weight_output", "q_attn", "k_cache"),  # folded; attention
        **any_value("targets inverse ignore"),
    },
    **any_value("type randomize requires_grad head_dim precision"),
}

DIALECT = Dialect(
    methods=("compressed-tensors", "compressed_tensors"),
    suffixes={
        "weight": Suffix("codes"),
        "weight_packed": Suffix("codes"),
        "weight_scale": Suffix("scales"),
        "weight_global_scale": Suffix("global_scale", reciprocal=True),
        "weight_shape": Suffix("shape"),
        "input_scale": Suffix("input_scale"),
        "input_global_scale": Suffix("input_scale", reciprocal=True),
    },
    format_names={
        "nvfp4-pack-quantized": ("nvfp4",),
        "mxfp4-pack-quantized": ("mxfp4",),
        "mxfp8-quantized": ("mxfp8",),
        "float-quantized": ("fp8_block", "fp8_tensor", "fp8_channel"),
        "pack-quantized": tuple(format.name for format in EVERY_INT4),
        **dict.fromkeys(("mixed-precision", "naive-quantized"), ()),
    },
    format_keys=("format",),
    settings={
        "quantization_status": ("compressed", "frozen"),
        "config_groups": ByModule(_GROUP),
        "transform_config": {"config_groups": ByModule(_TRANSFORM)},
        "sparsity_config": object_with("format", "dense"),  # the zeros are stored
        **any_value("kv_cache_scheme global_compression_ratio version"),
    },
    exclusions=Exclusions(("ignore",)),
    examples={
        "nvfp4": Example(
            {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
            {
                "codes": "weight_packed",
                "scales": "weight_scale",
                "global_scale": "weight_global_scale",
                "input_scale": "input_global_scale",
            },
        ),
        "fp8_channel": Example(
            {"quant_method": "compressed-tensors", "format": "float-quantized"},
            {"codes": "weight", "scales": "weight_scale"},
        ),
        **{
            format.name: Example(
                {"quant_method": "compressed-tensors", "format": "pack-quantized"},
                {"codes": "weight_packed", "scales": "weight_scale"},
            )
            for format in EVERY_INT4
        },
    },
)
