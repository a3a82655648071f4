"""ModelOpt's all-zero matrix: NaN bytes beside a global scale of 0.

The reader makes this repair, for every target, before it looks for NaNs. This is in no target's
list: it names and describes the repair for the manifest.
"""

from moeconv.transforms.transform import Loss, ValueTransform

ZERO_MATRIX = ValueTransform(
    name="zero_matrix",
    lossy=False,
    reason="a global scale of 0 marks an all-zero matrix, so its bytes are replaced by zeros",
    touches=lambda matrices: matrices.global_scale == 0,
    change=lambda matrices, expert, role, format: Loss(),
    alters=lambda format: [*format.part_formats(biased=False)],
)
