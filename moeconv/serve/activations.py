"""The activation that an engine has built, in the manifest's terms."""

import math
from dataclasses import dataclass, field

from moeconv.experts import Activation

# FlashInfer has one GeGLU for both of GELU's forms, and SGLang has one name for them.
_SAME_KERNEL = {"geglu_tanh": "geglu"}


@dataclass(frozen=True)
class EngineActivation:
    name: str  # as in the manifest, or the engine's own for one that moeconv lacks
    constants: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, **constants: float | None) -> "EngineActivation":
        given = {key: float(value) for key, value in constants.items() if value is not None}
        return cls(name, given)

    @classmethod
    def wanted_by(cls, activation: Activation) -> "EngineActivation":
        return cls.of(**vars(activation))

    def computes(self, other: "EngineActivation") -> bool:
        return (
            _SAME_KERNEL.get(self.name, self.name) == _SAME_KERNEL.get(other.name, other.name)
            and self.constants.keys() == other.constants.keys()
            and all(
                math.isclose(value, other.constants[key], rel_tol=1e-6)
                for key, value in self.constants.items()
            )
        )

    def __str__(self) -> str:
        constants = ", ".join(f"{key} {value:g}" for key, value in self.constants.items())
        return f"{self.name} ({constants})" if constants else self.name
