"""MiniMax's MXFP8, in which the experts may have a format of their own."""

from moeconv.checkpoint.dialects.dialect import Dialect, Exclusions
from moeconv.checkpoint.dialects.rules import FORMAT_NAME

DIALECT = Dialect(
    methods=("mxfp8",),
    format_names={"mxfp8": ("mxfp8",)},
    expert_format_keys=("moe_quant_algo",),
    settings={"moe_quant_format": FORMAT_NAME},
    exclusions=Exclusions(("ignored_layers",)),
)
