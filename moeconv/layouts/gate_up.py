"""Ways to join gate and up, from [roles, rows, columns] to [rows, columns].

With a single role they change nothing, so one chain serves both GEMMs, gated or not.
"""

import numpy as np

from moeconv.experts import Shape
from moeconv.layouts.layout import Chain
from moeconv.layouts.rearrange import Rearrange, split_axes


class _SwapRoles:
    def shape(self, shape: Shape) -> Shape:
        return shape

    def apply(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        batch, axes = split_axes(batch, shape)
        return batch[:, ::-1] if axes[0] else batch  # two roles are one axis, and one is none

    undo = apply


GATE_THEN_UP = Rearrange("role n k -> (role n) k")
UP_THEN_GATE = Chain(_SwapRoles(), GATE_THEN_UP)
UP_GATE_ALTERNATING = Chain(_SwapRoles(), Rearrange("role n k -> (n role) k"))
