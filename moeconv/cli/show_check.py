"""What `check` found, for people."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moeconv.cli.terminal import say
from moeconv.runtime.progress import size_text

if TYPE_CHECKING:
    from moeconv.checks.preflight.result import Checked, CheckedWorker, Found


def show_check(result: Checked) -> None:
    for worker in result.workers:
        _worker(worker, result)
    for note in result.notes:
        say(note, "yellow")
    if result.allowed:
        say(f"Let through by --allow: {', '.join(result.allowed)}.", "yellow")
    say("Not judged:")
    for doubt in result.not_judged:
        say(f"  {doubt}")
    for problem in result.problems:
        _problem(problem)
    if result.ok:
        say("No problem was found.", "bold green")


def _worker(worker: CheckedWorker, result: Checked) -> None:
    served = f"the shards in {worker.shards}" if worker.shards else result.source
    name = f"{worker.name}: " if worker.name else ""
    say(f"{name}{worker.engine} {worker.engine_version} with {served}", "bold")
    if worker.engine_version_from in ("newest", "installed"):
        say(f"  It is the {worker.engine_version_from} release; --engine-version gives another.")
    if worker.kernel:
        say(f"  The experts run on {worker.kernel}.")
    if worker.weight_bytes:
        say(f"  A GPU holds at least {size_text(worker.weight_bytes)} of weights.")
    if worker.node_bytes and result.source_bytes:
        say(
            f"  Converting would gain nothing but time: a node would read "
            f"{size_text(worker.node_bytes)} of shards, and the source has "
            f"{size_text(result.source_bytes)}."
        )


def _problem(problem: Found) -> None:
    name = f"{problem.worker}: " if problem.worker else ""
    say(f"{name}{problem.cause} [{problem.code}]", "bold red")
    say(f"  {problem.remedy}")
    for remedy in problem.remedies[1:]:
        say(f"  Or: {remedy.text}")
