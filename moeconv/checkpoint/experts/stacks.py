"""Whether a model's stacks are [experts, out, in] or transposed, where its family does not say."""

from contextlib import suppress

from moeconv.checkpoint.experts.diagnosis import UnknownLayout
from moeconv.checkpoint.experts.names import parse
from moeconv.checkpoint.experts.recognise import recognise
from moeconv.checkpoint.families.family import Family, Stacking
from moeconv.checkpoint.files.config import HIDDEN_KEYS, Config
from moeconv.checkpoint.files.sizes import INTERMEDIATE, Sizes
from moeconv.errors import Refusal
from moeconv.io.header import Entry

_MODEL_WIDTH_KEYS = (*HIDDEN_KEYS, "d_model", "dim", "n_embd")


def is_fused(tensors: dict[str, Entry]) -> bool:
    """Whether gate and up share a tensor. No shape tells in which order."""
    return any(parsed and len(parsed[0].roles) > 1 for parsed in map(parse, tensors))


def find_stacking(
    family: Family, config: Config, prefix: str, tensors: dict[str, Entry]
) -> Stacking | None:
    """From one layer: the only way to read it that gives the config's sizes."""
    patterns = {parsed[0] for parsed in map(parse, tensors) if parsed}
    is_open = family.either_way or (family.stacking is None and not is_fused(tensors))
    if not is_open or not any(pattern.stacked for pattern in patterns):
        return family.stacking
    sizes = Sizes(config)
    hidden = sizes.at(prefix).value(*_MODEL_WIDTH_KEYS)
    readings = {}
    for stacking in (Stacking(), Stacking(transposed=True)):
        with suppress(Refusal):
            readings[stacking] = recognise(prefix, tensors, stacking)
    fitting = [
        stacking
        for stacking, layer in readings.items()
        if layer.hidden == hidden or sizes.keys_giving(INTERMEDIATE, prefix, layer.intermediate)
    ]
    if len(fitting) == 1:
        return fitting[0]
    if family.stacking or not readings:  # then reading it says what is wrong
        return family.stacking or Stacking()
    raise UnknownLayout(
        f"The model_type is unknown, and the sizes in {config.name} do not tell whether the stacks "
        f"of {prefix} are transposed."
    )
