"""MXFP4 weights for DeepGEMM's grouped GEMMs."""

from moeconv.formats import MXFP4
from moeconv.targets import storage
from moeconv.targets.target import Alignment, Target

TARGET = Target(
    name="deepgemm-mxfp4-sm100",
    backend="deepgemm",
    format=MXFP4,
    archs=("sm100",),
    alignment=Alignment(gated=128, ungated=128, hidden=128),  # DeepGEMM's check_sf_layout
    call="moeconv.kernels.deepgemm:MXFP4",
    parts={
        "codes": storage.gate_first("U8"),
        "scales": storage.DEEPGEMM_MX_SCALES,
        "bias": storage.PLAIN_BIAS,
    },
)
