"""What a transform declares."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moeconv.experts import LayerSpec, Matrices
from moeconv.formats import Format


@dataclass(frozen=True)
class Loss:
    """Sums of squares over a matrix: of the change in its weights, and of the weights before."""

    squared_error: float = 0.0
    squared_norm: float = 0.0


@dataclass(frozen=True)
class ValueTransform:
    name: str
    lossy: bool  # whether it needs --allow-lossy; otherwise it is a repair, and only warns
    reason: str
    # bool [experts, roles]: the matrices that it must change. It may not look at the codes. It is
    # also asked before any weight is read, with no parts, so that a run can be refused early.
    touches: Callable[[Matrices], np.ndarray]
    change: Callable[[Matrices, int, int, Format], Loss]  # one expert's one role, in place
    alters: Callable[[Format], list[str]]  # the parts and scalars of a matrix that it rewrites
    concerns: Callable[[LayerSpec], bool] = lambda spec: True
