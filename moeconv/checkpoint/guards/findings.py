"""A fault is often found in every layer or file, and is reported once."""

import dataclasses
from collections.abc import Iterable

from moeconv.errors.problems import Problem


def first_of_each(found: Iterable[Problem | None]) -> list[Problem]:
    """The first problem of each code, which counts the others."""
    by_code: dict[str, list[Problem]] = {}
    for problem in filter(None, found):
        by_code.setdefault(problem.code, []).append(problem)
    return [_counting(first, len(others)) for first, *others in by_code.values()]


def _counting(problem: Problem, others: int) -> Problem:
    more = f" The like was found in {others} more." if others else ""
    return dataclasses.replace(problem, cause=problem.cause + more)
