"""MXFP8 weights for DeepGEMM's grouped GEMMs."""

from moeconv.formats import MXFP8
from moeconv.targets import storage
from moeconv.targets.target import Alignment, Target

TARGET = Target(
    name="deepgemm-mxfp8-sm100",
    backend="deepgemm",
    format=MXFP8,
    archs=("sm100",),
    alignment=Alignment(gated=128, ungated=128, hidden=128),  # DeepGEMM's check_sf_layout
    call="moeconv.kernels.deepgemm:MXFP8",
    parts={
        "codes": storage.gate_first("F8_E4M3"),
        "scales": storage.DEEPGEMM_MX_SCALES,
        "bias": storage.PLAIN_BIAS,
    },
)
