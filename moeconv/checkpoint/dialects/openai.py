"""OpenAI's MXFP4, as in gpt-oss."""

from moeconv.checkpoint.dialects.dialect import Dialect, Example, Exclusions, Suffix

_METHODS = ("mxfp4", "gpt_oss_mxfp4")

DIALECT = Dialect(
    methods=_METHODS,
    suffixes={
        "blocks": Suffix("codes", transposable=False, block=32),  # [experts, out, in / 32, 16]
        "scales": Suffix("scales", transposable=False),
        "bias": Suffix("bias", transposable=False),
    },
    format_names={"mxfp4": ("mxfp4",)},
    exclusions=Exclusions(("modules_to_not_convert",), ignored_under=_METHODS),
    examples={
        "mxfp4": Example(
            {"quant_method": "mxfp4"}, {"codes": "blocks", "scales": "scales"}, "gpt_oss"
        )
    },
)
