"""`demo`: the whole job, on a small synthetic checkpoint."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moeconv.api.shard import shard
from moeconv.api.verify import verify
from moeconv.checks.report import Report
from moeconv.errors import Refusal, system_errors
from moeconv.shards.manifest import Manifest
from moeconv.stores.paths import Location, user_path
from moeconv.testing.synthetic import Synthetic


@dataclass(frozen=True)
class Demo:
    path: Path | None  # where the checkpoint and the shards were kept, if they were
    manifest: Manifest
    report: Report

    def to_json(self) -> dict[str, Any]:
        kept = self.path and str(self.path)
        return {**self.manifest.to_json(), "output": kept, "report": self.report.to_json()}


@system_errors()
def demo(out: Location | None = None) -> Demo:
    """Write an NVFP4 checkpoint with intermediate size 704, shard it at TP 4, and verify it.

    Args:
        out: A new folder in which to keep both. By default they are deleted.
    """
    with ExitStack() as stack:
        folder = user_path(
            stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        )
        if folder.is_file() or any(folder.glob("*")):
            raise Refusal(
                f"{folder} already holds something.",
                "Give -o a new or empty folder.",
                code="output_not_empty",
            )
        source = Synthetic("nvfp4", intermediate=704).write(folder / "checkpoint")
        shards = shard(source, folder / "shards", tp=4, backend="trtllm", verify=False)
        report = verify(shards.path, source, record=True)
        return Demo(None if out is None else folder, shards.manifest, report)
