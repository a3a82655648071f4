"""Sets of ranks or experts, written as in "0,2-5"."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from numbers import Integral
from typing import Any

from moeconv.errors import Refusal


def whole_number(value: object, name: str) -> int:
    """A caller's number as a plain int, which JSON can hold. NumPy's integers are welcome."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise Refusal(
            f"{name} is {value!r:.40}, of type {type(value).__name__}; it must be an integer.",
            code="bad_option",
        )
    return int(value)


def to_spans(numbers: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0])
    members = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in members)


def as_range(numbers: Sequence[int]) -> Sequence[int]:
    """A range if they are consecutive and rising, and otherwise as they are."""
    span = range(numbers[0], numbers[0] + len(numbers))
    return span if list(span) == list(numbers) else numbers


def select(chosen: str | int | Iterable[int], count: int, what: str) -> list[int]:
    """The chosen numbers, sorted. Each must be below `count`."""
    numbers: list[int] = []
    for span in sorted(parse_spans(chosen, count, what), key=lambda span: span.start):
        numbers += range(max(span.start, numbers[-1] + 1 if numbers else 0), span.stop)
    return numbers


def parse_spans(chosen: str | int | Iterable[int], count: int, what: str) -> list[range]:
    if isinstance(chosen, str):
        spans = [_parse(span, what) for span in dict.fromkeys(chosen.split(","))]
    else:
        numbers = (whole_number(each, f"The {what}") for each in _each(chosen))
        spans = [range(number, number + 1) for number in numbers]
    if not spans:
        raise Refusal(f"No {what}s were named.", "Write them as in 0,1 or 0-3.", code="bad_option")
    for span in spans:
        if span.start < 0 or span.stop > count:
            wrong = span.start if span.start < 0 else span.stop - 1
            raise Refusal(
                f"There is no {what} {wrong}: the {what}s are 0 to {count - 1}.", code="bad_option"
            )
    return spans


def _each(chosen: Any) -> Iterable[object]:
    """One number stands for itself."""
    try:
        return [chosen] if isinstance(chosen, bytes) else iter(chosen)
    except TypeError:
        return [chosen]


def _parse(span: str, what: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", span)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise Refusal(
            f"{span[:40]!r} names no {what}.", "Write them as in 0,1 or 0-3.", code="bad_option"
        )
    return range(int(match[1]), int(match[2] or match[1]) + 1)
