"""Intel AutoRound. Its tensors have compressed-tensors' or DeepSeek's names."""

from moeconv.checkpoint.dialects.dialect import Dialect
from moeconv.checkpoint.dialects.rules import ByModule, any_value

_MODULE = {
    "sym": (True,),
    "data_type": lambda value: str(value).startswith(("mx_fp", "nv_fp", "fp", "float", "bf")),
    **any_value("bits group_size act_bits act_data_type act_group_size act_sym act_dynamic"),
}

DIALECT = Dialect(
    methods=("auto-round",),
    settings={
        **_MODULE,
        "packing_format": ("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static"),
        "extra_config": ByModule(_MODULE),
        **any_value("autoround_version provider block_name_to_quantize to_quant_block_names"),
        # How it was tuned.
        **any_value("iters lr minmax_lr nsamples seqlen batch_size gradient_accumulate_steps amp"),
        **any_value("dataset enable_quanted_input enable_minmax_tuning enable_norm_bias_tuning"),
        **any_value("low_gpu_mem_usage model_free"),
    },
)
