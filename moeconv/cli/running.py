"""What every command shares: progress, one JSON document, and the exit status."""

import json
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

from typer import Exit, Typer, TyperException
from typer.main import get_group

from moeconv.cli.streams import protect_streams, stdout_failure
from moeconv.cli.terminal import Notices, say, show_progress
from moeconv.cli.usage import usage_problem
from moeconv.errors import MoeconvError, Unavailable, system_errors
from moeconv.errors.problems import Problem
from moeconv.runtime.progress import log, shown_on

T = TypeVar("T")

_INTERRUPTED = 130


def run(work: Callable[[], T], show: Callable[[T], None], as_json: bool) -> None:
    handler = Notices()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with system_errors(), shown_on(show_progress):
            result: Any = work()
    except MoeconvError as error:
        report = getattr(error, "report", None)
        if report and not as_json:
            from moeconv.cli.show_report import show_report

            (show if hasattr(report, "problems") else show_report)(report)
        raise Exit(
            fail(error.problem, error.exit_code, as_json, report and report.to_json())
        ) from None
    except KeyboardInterrupt:
        problem = Problem("interrupted", "Interrupted.", "Run the same command to go on.")
        fail(problem, _INTERRUPTED, as_json)
        sys.stdout.flush()
        os._exit(_INTERRUPTED)  # without waiting for threads: every run can be killed safely
    finally:
        log.removeHandler(handler)
    if as_json:
        print(json.dumps({"ok": True, **result.to_json()}, indent=2))
    else:
        show(result)
    if lost := stdout_failure():
        cause = f"The command is done, but its result could not be printed: {lost.strerror}."
        if as_json:
            raise Exit(fail(Problem("system_error", cause), Unavailable.exit_code, as_json=False))
        if not isinstance(lost, BrokenPipeError):  # as under `head`, which has read its fill
            say(f"warning: {cause}", "yellow", error=True)


def fail(
    problem: Problem, status: int, as_json: bool, details: dict[str, Any] | None = None
) -> int:
    message = str(problem)
    first, *rest = message.split("\n") if details else [message]
    say(f"error: {first} [{problem.code}]", "bold red", error=True)
    for line in rest:
        say(f"  {line}", error=True)
    if as_json:
        failure = {"ok": False, "error": message, **asdict(problem), "exit_code": status}
        print(json.dumps((details or {}) | failure, indent=2))
    return status


def _end_on_signals() -> None:
    """Linux drops a signal to a container's first process, unless that has a handler for it."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if os.getpid() == 1 and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: os._exit(128 + received))


def run_app(app: Typer) -> None:
    _end_on_signals()
    protect_streams()
    # Typer would take the = of -o=FOLDER for the folder's first letter.
    words = [re.sub("^-o=", "--output=", word) for word in sys.argv[1:]]
    group = get_group(app)
    try:
        status = group.main(words, "moeconv", standalone_mode=False)
    except TyperException as error:
        status = fail(usage_problem(error, words, group.commands), 2, "--json" in words)
    sys.exit(status or 0)
