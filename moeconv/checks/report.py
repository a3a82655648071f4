"""What a verification found."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from moeconv.errors import CheckFailed
from moeconv.runtime.spans import to_spans
from moeconv.shards.manifest import Verification

_SHOWN = 5


@dataclass(frozen=True)
class Failure:
    method: str
    message: str
    layer: str | None = None
    rank: int | None = None
    expert: int | None = None

    def __str__(self) -> str:
        places = {"layer": self.layer, "rank": self.rank, "expert": self.expert}
        where = ", ".join(f"{name} {value}" for name, value in places.items() if value is not None)
        return f"{self.method}: {where}{': ' if where else ''}{self.message}"


@dataclass(frozen=True)
class Measurement:
    """A layer's worst error by one method, and what it was held to."""

    layer: str
    method: str
    error: float
    tolerance: float
    note: str = ""


@dataclass
class Report:
    scope: str  # "sample" or "all"
    ranks: list[int]
    absent_ranks: list[int]
    methods: list[str] = field(default_factory=list)  # those that ran
    measurements: list[Measurement] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    gpu: str | None = None  # on which the kernel ran
    libraries: dict[str, str] = field(default_factory=dict)
    # The layers whose activation is unknown, so that their values were checked by bytes alone.
    bytes_only: list[str] = field(default_factory=list)
    sampled: list[str] = field(default_factory=list)  # methods that ran on less than `scope`

    @property
    def ok(self) -> bool:
        return not self.failures

    def to_json(self) -> dict[str, Any]:
        document = dataclasses.asdict(self)
        for measurement in document["measurements"]:
            if not math.isfinite(measurement["error"]):  # JSON has no infinity
                measurement["error"] = None
        return {"ok": self.ok, **document}

    def records(self) -> list[Verification]:
        """For the manifest."""
        plain = Verification("", self.scope, to_spans(self.ranks))
        on_gpu = dataclasses.replace(plain, gpu=self.gpu, libraries=self.libraries)
        kinds = dict.fromkeys(self.sampled, dataclasses.replace(plain, scope="sample"))
        kinds["kernel"] = on_gpu
        return [dataclasses.replace(kinds.get(m, plain), method=m) for m in self.methods]

    def raise_if_failed(self) -> None:
        if self.failures:
            raise VerificationFailed(self)


class VerificationFailed(CheckFailed):
    code = "verification_failed"

    def __init__(self, report: Report) -> None:
        lines = [str(failure) for failure in report.failures[:_SHOWN]]
        if (rest := len(report.failures) - _SHOWN) > 0:
            lines.append(f"... and {rest} more.")
        heading = (
            "Verification failed. Do not deploy this output. Unless a line below has a remedy, "
            "write it again: `shard` and `pull` take --overwrite, and `pad` a new folder."
        )
        failed = {failure.method for failure in report.failures}
        if "bytes" in failed and "checksums" in set(report.methods) - failed:
            heading += " Its files are as written, so first see whether the source has changed."
        super().__init__("\n".join([heading, *lines]))
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[Report]]:
        return type(self), (self.report,)
