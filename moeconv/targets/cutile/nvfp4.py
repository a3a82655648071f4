"""NVFP4 weights with BF16 activations, for FlashInfer's cuTile kernel: NVFP4 on Hopper."""

from moeconv.formats import NVFP4
from moeconv.targets import storage
from moeconv.targets.epilogue import OutputScales
from moeconv.targets.target import Alignment, Target

TARGET = Target(
    name="cutile-nvfp4-sm90",
    backend="cutile",
    format=NVFP4,
    archs=("sm90",),
    alignment=Alignment(gated=64, ungated=64, hidden=64),  # prepare_cutile_nvfp4_weights
    call="moeconv.kernels.cutile:NVFP4",
    parts={
        "codes": storage.gate_first("U8"),
        "scales": storage.gate_first("F8_E4M3"),
    },
    epilogue=OutputScales(),
)
