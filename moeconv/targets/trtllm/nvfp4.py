"""NVFP4 weights and activations, for FlashInfer's `trtllm_fp4_block_scale_moe`."""

from moeconv.experts import USUAL_ACTIVATIONS
from moeconv.formats import NVFP4
from moeconv.targets import storage
from moeconv.targets.target import Alignment, Target
from moeconv.targets.trtllm import limits
from moeconv.targets.trtllm.epilogue import BiasBeforeScales
from moeconv.transforms.merge_scales import MERGE_SCALES_IF_CLAMPED

TARGET = Target(
    name="trtllm-nvfp4-sm100",
    backend="trtllm",
    format=NVFP4,
    archs=("sm100",),
    # Rows % 128 (trtllm-gen's checkAndUpdateBatchedGemmOptions), which gate and up fill together;
    # hidden % 256 (FlashInfer's _validate_fp4_nvfp4_hidden_size).
    alignment=Alignment(gated=64, ungated=128, hidden=256),
    call="moeconv.kernels.trtllm:NVFP4",
    limits=limits.USUAL,
    parts={
        "codes": storage.shuffled("U8"),
        "scales": storage.shuffled_swizzled("F8_E4M3"),
        "bias": storage.TRTLLM_BIAS,
    },
    epilogue=BiasBeforeScales(),
    transforms=(MERGE_SCALES_IF_CLAMPED,),
    activations=(*USUAL_ACTIVATIONS, "situ"),
)
