"""A problem as data: a stable code, a cause and a remedy. docs/troubleshooting.md has each code."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

GET_AGAIN = "Get or export the checkpoint again."

# These rest on a heuristic, so `--allow CODE` lets them through.
Heuristic = Literal[
    "doubtful_setting",
    "edited_file",
    "implausible_scales",
    "incomplete_checkpoint",
    "module_mismatch",
    "nan_weights",
    "outlier_input_scale",
    "unknown_file",
    "zero_run",
    "zero_scale",
]
Code = Literal[
    Heuristic,
    # What was asked for
    "bad_launch",
    "bad_option",
    "needs_lossy",
    "no_target",
    "not_found",
    "strict",
    "unsupported_location",
    # The source
    "bad_config",
    "bad_values",
    "damaged_file",
    "file_not_carried",
    "missing_tensor",
    "not_quantized",
    "other_source",
    "over_limit",
    "source_changed",
    "unknown_activation",
    "unknown_layout",
    "unsafe_path",
    # The output
    "damaged_output",
    "missing_ranks",
    "newer_format",
    "other_conversion",
    "output_locked",
    "output_not_empty",
    "unfinished_output",
    "verification_failed",
    # The engine
    "bad_split",
    "does_not_fit",
    "engine_mismatch",
    "engine_release",
    "unequal_scales",
    "unservable",
    "unsupported_feature",
    "wrong_answer",
    # The Hub
    "hub_access",
    "hub_unavailable",
    "public_repository",
    # A bucket
    "bucket_access",
    "bucket_unavailable",
    # The machine
    "interrupted",
    "missing_dependency",
    "no_space",
    "system_error",
    "worker_failed",
]

HEURISTICS: tuple[Code, ...] = get_args(Heuristic)
CODES: tuple[Code, ...] = get_args(Code)


@dataclass(frozen=True)
class Problem:
    code: Code
    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".rstrip()


def first_of_each(found: Iterable[Problem | None]) -> list[Problem]:
    """The first of each code, which counts the others: a fault is often in every layer or file."""
    by_code: dict[str, list[Problem]] = {}
    for problem in filter(None, found):
        by_code.setdefault(problem.code, []).append(problem)
    return [
        replace(first, cause=f"{first.cause} The like was found in {len(others)} more.")
        if others
        else first
        for first, *others in by_code.values()
    ]
