"""What `check` found."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from moeconv.convert.options import ForRelease
from moeconv.errors import CheckFailed
from moeconv.errors.problems import Code


@dataclass(frozen=True)
class Remedy:
    kind: Literal["flag", "pad", "shard"]
    text: str
    command: str | None  # moeconv's, to run first
    serve_command: str  # in place of the one that was checked


@dataclass(frozen=True)
class Found:
    code: Code
    cause: str
    remedy: str  # the cheapest
    remedies: list[Remedy] = field(default_factory=list)  # cheapest first; none if no command helps
    worker: str | None = None  # whose command has it, where there are several


@dataclass(frozen=True)
class CheckedWorker(ForRelease):
    name: str
    engine: str
    shards: str | None  # where those lie that it serves; None if it serves a checkpoint
    kernel: str | None
    weight_bytes: int | None  # the least that its fullest GPU holds
    node_bytes: int | None = None  # what a node would read of shards, where the source is sound


@dataclass(frozen=True)
class Checked:
    source: str
    source_bytes: int | None  # of a checkpoint
    problems: list[Found]
    not_judged: list[str]
    notes: list[str]
    allowed: list[str]  # the codes that --allow let through
    workers: list[CheckedWorker]

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_json(self) -> dict[str, Any]:
        first = {f.name: getattr(self.workers[0], f.name) for f in dataclasses.fields(ForRelease)}
        return {"ok": self.ok, **dataclasses.asdict(self), **first}


class ProblemsFound(CheckFailed):
    """Its code, cause and remedy are the first problem's."""

    def __init__(self, checked: Checked) -> None:
        first = checked.problems[0]
        super().__init__(first.cause, first.remedy, code=first.code)
        self.report, self.problems = checked, checked.problems

    def __reduce__(self) -> tuple[type, tuple[Checked]]:
        return type(self), (self.report,)
