"""A verification's report, for people."""

from moeconv.checks.report import Report
from moeconv.cli.show_manifest import layers_text
from moeconv.cli.terminal import say, table
from moeconv.runtime.spans import to_spans


def show_report(report: Report) -> None:
    if report.measurements:
        rows = [
            (m.layer, m.method, f"{m.error:.2g}", f"{m.tolerance:.2g}", m.note)
            for m in report.measurements
        ]
        table(("Layer", "Method", "Worst error", "Limit", ""), rows)
    if report.absent_ranks:
        say(f"Ranks {to_spans(report.absent_ranks)} are absent, and were not checked.", "yellow")
    say(f"{'Passed' if report.ok else 'Failed'}: {_checks(report)}.", "bold")
    if report.bytes_only:
        say(
            f"The activation of {layers_text(report.bytes_only)} is unknown, so the values were "
            "checked by bytes alone.",
            "yellow",
        )
    if "kernel" in report.methods:
        libraries = ", ".join(f"{name} {version}" for name, version in report.libraries.items())
        say(f"The real kernel ran on {report.gpu} ({libraries}).")
    elif report.methods == ["checksums"]:
        advice = ": add --source for that" if report.ok else ""
        say(f"No values were checked{advice}.")
    else:
        say("The real kernel did not run.")


def _checks(report: Report) -> str:
    """The methods that failed, or else all that ran, with how much each one covered."""
    failed = {failure.method for failure in report.failures}
    methods = [method for method in report.methods if method in failed] or report.methods
    parts = []
    if unsampled := [method for method in methods if method not in report.sampled]:
        scope = "all" if report.scope == "all" else "a sample"
        whole = f"ranks {to_spans(report.ranks)}" if report.ranks else "the padded checkpoint"
        parts.append(f"{', '.join(unsampled)}, on {scope} of {whole}")
    parts += [f"{m}, on a sample of each layer" for m in methods if m in report.sampled]
    return "; ".join(parts)
