"""What to say of a checkpoint that moeconv does not understand: what it saw, with no blame."""

import re
from collections.abc import Iterable

from moeconv.checkpoint.dialects import SETTINGS
from moeconv.checkpoint.families.family import TOP_K_KEYS
from moeconv.checkpoint.files.config import EXPERTS_KEYS, HIDDEN_KEYS, INTERMEDIATE_KEYS, Config
from moeconv.errors import Refusal, abbreviate
from moeconv.experts import Shape
from moeconv.formats import FORMATS
from moeconv.formats.dtypes import FLOATS
from moeconv.io.header import Entry

_OF_EXPERTS = re.compile("expert|moe|router")
_READ = {*EXPERTS_KEYS, *HIDDEN_KEYS, *INTERMEDIATE_KEYS, *TOP_K_KEYS}
_NUMBER = re.compile(r"[0-9]+")
_UNSUPPORTED = "This layout is not supported."
SUPPORTED = f"moeconv takes {', '.join(FORMATS)}"

# By the end of a tensor's name.
_INTEGER_FEATURES = {
    "g_idx": "reorders the groups (activation ordering by group)",
    "qweight": "is packed as GPTQ and AWQ pack integers",
    "zero_point": "holds zero points (asymmetric quantization)",
}


class UnknownLayout(Refusal):
    """The tensors fit no layout that moeconv reads, and nothing shows that they are damaged."""

    code = "unknown_layout"


class WrongAxis(UnknownLayout):
    """A stack's shapes are those of codes that are packed along the output axis."""


def explained(error: UnknownLayout, config: Config, tensors: Iterable[Entry]) -> Refusal:
    """With what was seen of these tensors. A producer is blamed only if the config names it."""
    said = (str(section.get("quant_algo")).upper() for _, section in config.quantization())
    if isinstance(error, WrongAxis) and any("MXFP4" in algorithm for algorithm in said):
        return Refusal(
            f"{error} ModelOpt 0.49 exports stacked MXFP4 experts so. No kernel reads that, and no "
            "reordering fixes it: quantize the model again, to NVFP4 or FP8.",
            code="unknown_layout",
        )
    return Refusal(f"{error} {_UNSUPPORTED} {_seen(config, tensors, 2)}", code="unknown_layout")


def other_integers(entries: Iterable[Entry]) -> str | None:
    """Integer schemes other than compressed-tensors' symmetric one."""
    found = {end: e for e in entries for end in _INTEGER_FEATURES if e.name.endswith(end)}
    features = [f"{found[end].name} {_INTEGER_FEATURES[end]}" for end in sorted(found)]
    if not features:
        return None
    return (
        f"{', and '.join(features)}. moeconv takes INT4 only as compressed-tensors packs it, "
        "symmetric and with its groups in order: quantize the original model that way."
    )


def unknown_format(codes: Entry, scales: Entry, matrix: Shape) -> str:
    """What it probably is. `matrix` is the [rows, columns] of one projection."""
    rows, columns = matrix
    verdict = "That is no known format"
    if codes.dtype == "I32" and codes.shape[-1] * 8 == columns:
        verdict = "That is INT4, but not in groups of 16, 32, 64, 128 or 256"
    elif codes.dtype == "I32" and codes.shape[-1] * 4 == columns:
        verdict = "That is how compressed-tensors packs INT8"
    elif codes.dtype in ("U8", "I8") and scales.dtype in FLOATS:
        verdict = "That is how INT8 models, and ModelOpt's INT4 ones, are stored"
    return (
        f"{codes.name} in {codes.file} is {codes.dtype} {list(codes.shape)}, with scales "
        f"{scales.dtype} {list(scales.shape)}, for a matrix of {rows} x {columns}. {verdict}: "
        f"{SUPPORTED}."
    )


def no_experts(label: str, config: Config, tensors: list[Entry]) -> str:
    """For a checkpoint in which none were found."""
    seen = _seen(config, tensors, 3)
    if may_have_experts(config, tensors):
        return f"moeconv finds no experts that it can read in {label}. {_UNSUPPORTED} {seen}"
    return (
        f"{label} seems to have no routed experts: neither {config.name} nor a tensor's name "
        f"speaks of any. {seen} Give a quantized Mixture-of-Experts checkpoint."
    )


def may_have_experts(config: Config, tensors: list[Entry]) -> bool:
    stated = any(value and _OF_EXPERTS.search(key) for key, value in config.text.items())
    return stated or any(
        _OF_EXPERTS.search(e.name) or (len(e.shape) == 3 and min(e.shape) > 1 and e.nbytes > 2**16)
        for e in tensors
    )


def unread_keys(config: Config) -> list[str]:
    """Those that may say how the experts are stored."""
    keys = [key for _, section in config.quantization() for key in section if key not in SETTINGS]
    keys += [k for k, v in config.text.items() if v and _OF_EXPERTS.search(k) and k not in _READ]
    return [key[:60] for key in dict.fromkeys(keys)]


def _seen(config: Config, tensors: Iterable[Entry], most: int) -> str:
    kinds: dict[str, Entry] = {}  # one of each, whatever its layer and its expert
    for entry in sorted(tensors, key=lambda entry: -entry.nbytes):
        if len(kinds) == most:
            break
        kinds.setdefault(_NUMBER.sub("", entry.name), entry)
    largest = ", ".join(f"{e.name[:100]} ({e.dtype} {list(e.shape)})" for e in kinds.values())
    unread = f" Keys not read: {abbreviate(keys, 6)}." if (keys := unread_keys(config)) else ""
    return f"Largest tensors: {largest or 'none'}.{unread}"
