"""Each command's result, for people."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from moeconv.cli.terminal import say, table
from moeconv.errors import abbreviate
from moeconv.runtime.progress import size_text
from moeconv.runtime.spans import to_spans

if TYPE_CHECKING:
    from pathlib import Path

    from moeconv.api.demo import Demo
    from moeconv.api.inspect import CheckpointSummary, OutputSummary
    from moeconv.api.merge import Merged
    from moeconv.api.pad import Padded
    from moeconv.api.plan import Options, Preview
    from moeconv.api.pull import Pulled
    from moeconv.api.push import Pushed
    from moeconv.api.shard import Sharded
    from moeconv.checks.report import Report
    from moeconv.launch.launching import Launched
    from moeconv.shards.changes import Repair
    from moeconv.shards.manifest import Manifest

_BAR = 24


def show_shard(result: Sharded) -> None:
    from moeconv.shards.partial import unchecked_ranks

    manifest = result.manifest
    _heading(manifest)
    _ranks(manifest, manifest.present_ranks)
    _passed_through(manifest.passed_through)
    _lossy(manifest)
    _mended(manifest.repairs, manifest.allowed)
    if result.report:
        show_report(result.report)
    if unchecked := unchecked_ranks(manifest):
        which = "" if unchecked == manifest.present_ranks else f": ranks {to_spans(unchecked)}"
        say(f"Not verified{which}. `moeconv verify --source` checks everything.", "yellow")
    _written(result.bytes_written, result.path)
    if result.pushed:
        say(f"Pushed to {result.pushed.url}.", "bold green")
    _launched(result.launch)
    _serve(result.serve_command, manifest.unservable)


def show_report(report: Report) -> None:
    if report.measurements:
        rows = [
            (m.layer, m.method, f"{m.error:.2g}", f"{m.tolerance:.2g}", m.note)
            for m in report.measurements
        ]
        table(("Layer", "Method", "Worst error", "Limit", ""), rows)
    if report.absent_ranks:
        say(f"Ranks {to_spans(report.absent_ranks)} are absent, and were not checked.", "yellow")
    scope = "all" if report.scope == "all" else "a sample"
    failed = {failure.method for failure in report.failures}
    methods = [method for method in report.methods if method in failed] or report.methods
    outcome = "Passed" if report.ok else "Failed"
    whole = f"ranks {to_spans(report.ranks)}" if report.ranks else "the padded checkpoint"
    full = [method for method in methods if method not in report.sampled]
    parts = [f"{', '.join(full)}, on {scope} of {whole}"] * bool(full)
    parts += [f"{method}, on a sample of each layer" for method in methods if method not in full]
    say(f"{outcome}: {'; '.join(parts)}.", "bold")
    if report.bytes_only:
        say(
            f"The activation of {_layers(report.bytes_only)} is unknown, so the values were "
            "checked by bytes alone.",
            "yellow",
        )
    if "kernel" in report.methods:
        libraries = ", ".join(f"{name} {version}" for name, version in report.libraries.items())
        say(f"The real kernel ran on {report.gpu} ({libraries}).")
    elif report.methods == ["checksums"]:
        say("No values were checked: add --source for that.")
    else:
        say("The real kernel did not run.")


show_verify = show_report


def show_plan(result: Preview | Options) -> None:
    from moeconv.api.plan import Options

    if isinstance(result, Options):
        _options(result)
        return
    manifest = result.manifest
    _heading(manifest)
    _ranks(manifest, list(range(manifest.parallel.ranks)), result.rank_bytes)
    _passed_through(manifest.passed_through)
    say(
        f"Disk: {size_text(result.disk_bytes)}, of which every rank needs "
        f"{size_text(result.common_bytes)}. The source has {size_text(result.source_bytes)}."
    )
    _lossy(manifest)
    _mended(manifest.repairs, manifest.allowed)
    for step in result.lossy_steps:
        say(
            f"Lossy, if the values call for it (--allow-lossy): {step.step}, when {step.reason}.",
            "yellow",
        )
    if not result.lossy_steps:
        say(f"No {'further ' * bool(manifest.lossy)}transform is lossy.")
    _launched(result.launch)
    _serve(result.serve_command, manifest.unservable)


def _options(result: Options) -> None:
    def notes(option: Any) -> str:
        facts = {
            f"{option.empty_ranks} empty": option.empty_ranks,
            "may be lossy": option.may_be_lossy,
            "the engine cannot load it": not option.servable,
        }
        return ", ".join(note for note, holds in facts.items() if holds)

    best = result.recommended
    say(f"Recommended: {best.flags}", "bold green")
    say("It is the fewest ranks, with the least padding, that leave a third of each GPU free.")
    if not best.servable:
        say("The engine cannot load the best of these. `moeconv.load_rank` can.", "yellow")
    others = [option for option in result.options if option != best]
    sizes = [o for o in others if (o.backend, o.arch) == (best.backend, best.arch)]
    targets = [o for o in others if (o.tp, o.ep) == (best.tp, best.ep)]
    table(
        (
            "Backend",
            "Arch",
            "TP",
            "EP",
            "Padding",
            "Experts per rank",
            "Unmodified engine",
            "Shards",
        ),
        (
            (
                o.backend,
                o.arch,
                o.tp,
                o.ep,
                f"{o.padding:.0%}",
                size_text(o.rank_bytes),
                "splits a scale block" if o.engine_cuts_block else "-",
                notes(o) or "-",
            )
            for o in (best, *sizes, *targets)
        ),
    )
    if targets:
        say("For another backend's sizes, give --backend. --json lists them all.")


def show_inspect(result: CheckpointSummary | OutputSummary) -> None:
    from moeconv.api.inspect import OutputSummary

    if isinstance(result, OutputSummary):
        manifest = result.manifest
        _heading(manifest)
        _ranks(manifest, manifest.present_ranks)
        _passed_through(manifest.passed_through)
        _lossy(manifest)
        _mended(manifest.repairs, manifest.allowed)
        say(
            f"{len(manifest.files)} files, "
            f"{size_text(sum(f.bytes for f in manifest.files.values()))}."
        )
        if manifest.source.id:
            say(f"Source: {manifest.source.id} at {manifest.source.commit}.")
        checks = [
            f"{v.method} ({v.scope}, ranks {v.ranks}{f', {v.gpu}' * bool(v.gpu)})"
            for v in manifest.verification
        ]
        say(f"Verified: {', '.join(checks) or 'not yet'}.")
        for warning in manifest.warnings:
            say(f"warning: {warning}", "yellow")
        return
    family = "" if result.known_family else " (not a known family)"
    say(f"A checkpoint of type {result.model_type}{family}", "bold")
    if result.id:
        say(f"{result.id} at {result.commit}")
    say(f"{result.tensors:,} tensors in {result.files} files, {size_text(result.bytes)}.")
    for layer, prefixes in _alike(result.layers, maths=True):
        activation = layer.activation.name if layer.activation else "an unknown activation"
        extras = "".join([", biases"] * layer.biased + [", input scales"] * layer.input_scales)
        say(
            f"{_layers(prefixes)}: {layer.experts} {layer.format} experts of {layer.intermediate} "
            f"x {layer.hidden}, {activation}, {layer.routing.method} routing{extras}."
        )
    found = size_text(result.expert_bytes) if result.layers else "none found"
    say(f"Quantized routed experts: {found}.")
    _passed_through(result.passed_through)


def show_pad(result: Padded) -> None:
    sizes = f"from {result.intermediate} to {result.padded_intermediate}"
    if result.intermediate == result.padded_intermediate:
        say(
            f"The intermediate size, {result.intermediate}, needs no padding: the source serves "
            "as well."
        )
    else:
        say(f"Padded the intermediate size {sizes}.")
    _mended(result.repairs, result.allowed)
    _written(result.bytes_written, result.path)
    _launched(result.launch)
    _serve(result.serve_command, result.unservable)


def show_merge(result: Merged) -> None:
    if result.differing:
        table(("Transform", "Tensors changed"), Counter(result.differing.values()).items())
    outcome = (
        f"{len(result.differing):,} differ from the source's"
        if result.differing
        else "all are the source's, byte for byte"
    )
    if result.inherited:
        outcome += ", but that source had already been through a lossy transform"
    done = "Wrote {:,} tensors to {}" if result.bytes_written else "Found {:,} tensors in {}"
    say(f"{done.format(result.tensors, result.path)}; {outcome}.", "bold green")


def show_push(result: Pushed) -> None:
    say(f"Pushed to {result.url}, at commit {result.commit}.", "bold green")
    if absent := result.manifest.absent_ranks:
        say(f"It cannot be served until ranks {to_spans(absent)} are pushed too.", "yellow")
    else:
        _serve(result.serve_command, result.manifest.unservable)


def show_pull(result: Pulled) -> None:
    manifest = result.manifest
    _heading(manifest)
    say(f"{result.path} holds commit {result.commit}; its checksums match.", "bold green")
    _serve(result.serve_command, manifest.unservable)


def show_demo(result: Demo) -> None:
    say(
        "A synthetic checkpoint with Gemma 4's intermediate size, which TP 4 does not split into "
        "whole tiles."
    )
    _heading(result.manifest)
    _ranks(result.manifest, result.manifest.present_ranks)
    show_report(result.report)
    say(f"The files are in {result.path}." if result.path else "Add -o to keep the files.")


def _written(nbytes: int, path: Path) -> None:
    if nbytes:
        say(f"Wrote {size_text(nbytes)} to {path}.", "bold green")
    else:
        say(f"{path} is finished; no file had to be written.", "bold green")


def _heading(manifest: Manifest) -> None:
    say(
        f"Shards for {manifest.backend} on {manifest.arch}, for {manifest.engine}: "
        f"{manifest.parallel.flags}"
        if manifest.kernel_ready
        else f"Portable shards, for {manifest.engine}: {manifest.parallel.flags}",
        "bold",
    )
    if manifest.files and (absent := manifest.absent_ranks):
        say(f"Ranks here: {to_spans(manifest.present_ranks)}. Absent: {to_spans(absent)}.")


def _alike(layers: Mapping[str, Any], maths: bool = False) -> list[tuple[Any, list[str]]]:
    """Layers, grouped by format and sizes, and perhaps by their maths."""
    groups: dict[tuple[object, ...], tuple[Any, list[str]]] = {}
    for prefix, layer in layers.items():
        key = layer.format, layer.experts, layer.hidden, layer.intermediate
        more = (layer.activation, layer.routing.method) if maths else ()
        groups.setdefault((*key, *more), (layer, []))[1].append(prefix)
    return list(groups.values())


def _layers(prefixes: list[str]) -> str:
    return prefixes[0] if len(prefixes) == 1 else f"{len(prefixes)} layers"


def _ranks(manifest: Manifest, ranks: list[int], nbytes: list[int] | None = None) -> None:
    """Each rank's experts, and its columns as a bar of real ones against padding."""
    real, padding = ("█", "░") if "utf" in sys.stdout.encoding.lower() else ("#", ".")
    parallel = manifest.parallel
    for spec, prefixes in _alike(manifest.layers):
        hidden = f"{spec.hidden}" + f" (padded to {spec.padded_hidden})" * (
            spec.padded_hidden > spec.hidden
        )
        say(
            f"{_layers(prefixes)}: {spec.experts} {spec.format} experts, intermediate "
            f"{spec.intermediate}, hidden {hidden}."
        )
        rows = []
        for rank in ranks:
            columns = parallel.columns(rank, spec)
            filled = round(_BAR * len(columns) / spec.rank_intermediate)
            bar = (real * filled).ljust(_BAR, padding)
            bar += f" {len(columns)} + {spec.rank_intermediate - len(columns)}"
            size = size_text(nbytes[rank]) if nbytes else ""
            rows.append(
                (
                    rank,
                    to_spans(parallel.experts(rank, spec)),
                    to_spans(columns) or "none",
                    bar,
                    size,
                )
            )
        table(
            (
                "Rank",
                "Experts",
                "Columns",
                f"{real} real + {padding} padding",
                "All layers" * bool(nbytes),
            ),
            rows,
        )


def _passed_through(modules: Mapping[str, str]) -> None:
    for reason in Counter(modules.values()):
        names = [name for name, why in modules.items() if why == reason]
        say(f"Not converted ({reason}): {abbreviate(names, 2)}.")


def _lossy(manifest: Manifest) -> None:
    if manifest.lossy:
        rows = [
            (s.layer, s.step + " (inherited)" * s.inherited, f"{100 * s.relative_error:.3g}%")
            for s in manifest.lossy
        ]
        table(("Layer", "Lossy transform", "Weight error"), rows)


def _mended(repairs: list[Repair], allowed: list[str]) -> None:
    for repair in repairs:
        say(f"Repaired ({repair.step}): {repair.cause}")
    if allowed:
        say(f"Let through by --allow: {', '.join(allowed)}.", "yellow")


def _launched(launch: Launched | None) -> None:
    if launch:
        say(launch.why)
        verdict = {"right": "is right", "refuses": "refuses to start", "wrong": "is silently wrong"}
        outcome = verdict.get(launch.stock, "may not be right")
        say(f"With the source, the unmodified engine {outcome}: {launch.stock_reason}.", "bold")
        for note in launch.notes:
            say(note, "yellow")


def _serve(command: str | None, reason: str | None) -> None:
    if command:
        say("Serve with:")
        for line in f"  {command}".expandtabs().split("\n"):  # a launch command may have several
            say(line)
    else:
        say(f"The engine cannot load this: {reason}", "yellow")
