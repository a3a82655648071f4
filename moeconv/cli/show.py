"""Each command's result, for people."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from moeconv.cli import show_check as _check
from moeconv.cli.show_manifest import (
    alike,
    layers_text,
    show_heading,
    show_manifest,
    show_passed_through,
    show_repairs,
)
from moeconv.cli.show_report import show_report
from moeconv.cli.terminal import say, table
from moeconv.errors import printable
from moeconv.runtime.progress import size_text
from moeconv.runtime.spans import to_spans
from moeconv.shards.partial import unchecked_ranks

if TYPE_CHECKING:
    from pathlib import Path

    from moeconv.api.demo import Demo
    from moeconv.api.inspect import CheckpointSummary
    from moeconv.api.merge import Merged
    from moeconv.api.pad import Padded
    from moeconv.api.plan import Preview
    from moeconv.api.pull import Pulled
    from moeconv.api.push import Pushed
    from moeconv.api.shard import Sharded
    from moeconv.convert.comparison import Option as Choice
    from moeconv.convert.options import ForRelease
    from moeconv.convert.verdict import Launched
    from moeconv.shards.manifest import Manifest

show_verify, show_check = show_report, _check.show_check


def show_shard(result: Sharded) -> None:
    manifest = result.manifest
    show_manifest(manifest)
    if result.report:
        show_report(result.report)
    if unchecked := unchecked_ranks(manifest):
        which = "" if unchecked == manifest.present_ranks else f": ranks {to_spans(unchecked)}"
        say(f"Not verified{which}. `moeconv verify --source` checks everything.", "yellow")
    _written(result.bytes_written, result.path)
    if result.pushed:
        say(f"Pushed to {result.pushed.url}.", "bold green")
    _release(result)
    _launched(result.launch)
    _serve(result.serve_command, manifest.unservable)


def show_plan(result: Any) -> None:
    if hasattr(result, "recommended"):
        _comparison(result.recommended, result.options)
        _release(result)
    else:
        _preview(result)


def _preview(result: Preview) -> None:
    manifest = result.manifest
    show_manifest(manifest, result.rank_bytes)
    say(
        f"Disk: {size_text(result.disk_bytes)}, of which every rank needs "
        f"{size_text(result.common_bytes)}. The source has {size_text(result.source_bytes)}."
    )
    say(f"A node of {result.node_ranks} ranks reads {size_text(result.node_bytes)}.")
    for step in result.lossy_steps:
        say(
            f"Lossy, if the values call for it (--allow-lossy): {step.step}, when {step.reason}.",
            "yellow",
        )
    if not result.lossy_steps:
        say("No further transform is lossy." if manifest.lossy else "No transform is lossy.")
    _release(result)
    _launched(result.launch)
    _serve(result.serve_command, manifest.unservable)


def _comparison(best: Choice | None, options: list[Choice]) -> None:
    if best:
        say(f"Recommended: {best.flags}", "bold green")
        say(
            "It loads and fits. Rows are preferred that have no empty rank, leave a third of each "
            "GPU free, and use the fewest GPUs."
        )
    else:
        say("None of these both loads in the engine and fits the GPU.", "yellow")
    first = best or max(options, key=lambda option: (option.servable, option.tp))
    others = [option for option in options if option != first]
    sizes = [o for o in others if (o.backend, o.arch) == (first.backend, first.arch)]
    targets = [o for o in others if (o.tp, o.ep) == (first.tp, first.ep)]
    rows = [first, *sizes, *targets]
    causes = list(dict.fromkeys(option.problem for option in rows if option.problem))
    headings = "Backend", "Arch", "TP", "EP", "Padding", "Rank's experts", "Notes"
    table(headings, (_row(option, causes) for option in rows))
    for number, cause in enumerate(causes, 1):
        say(f"({number}) {cause}")
    if targets:
        say("For another backend's sizes, give --backend. --json lists them all.")


def _row(option: Choice, causes: list[str]) -> tuple[object, ...]:
    cause = f" ({causes.index(option.problem) + 1})" if option.problem else ""
    notes = {
        f"the engine cannot load it{cause}": not option.servable,
        "too large for the GPU": not option.fits,
        f"{option.empty_ranks} empty": option.empty_ranks,
        "may be lossy": option.may_be_lossy,
        "an even split cuts a scale block": option.engine_cuts_block,
    }
    return (
        option.backend,
        option.arch,
        option.tp,
        option.ep,
        f"{option.padding:.0%}",
        size_text(option.rank_bytes),
        ", ".join(note for note, holds in notes.items() if holds) or "loads and fits",
    )


def show_inspect(result: Any) -> None:
    if hasattr(result, "manifest"):
        _shards(result.manifest)
        _serve(result.serve_command, result.manifest.unservable)
    else:
        _checkpoint(result)


def _shards(manifest: Manifest) -> None:
    show_manifest(manifest)
    nbytes = sum(file.bytes for file in manifest.files.values())
    say(f"{len(manifest.files)} files, {size_text(nbytes)}.")
    if manifest.source.id:
        say(f"Source: {manifest.source.id} at {manifest.source.commit}.")
    if manifest.moeconv_version:
        say(f"Written by moeconv {manifest.moeconv_version}.")
    checks = []
    for check in manifest.verification:
        gpu = f", {check.gpu}" if check.gpu else ""
        checks.append(f"{check.method} ({check.scope}, ranks {check.ranks}{gpu})")
    say(f"Verified: {', '.join(checks) or 'not yet'}.")
    for warning in manifest.warnings:
        say(f"warning: {warning}", "yellow")


def _checkpoint(result: CheckpointSummary) -> None:
    family = "" if result.known_family else " (not a known family)"
    say(f"A checkpoint of type {result.model_type}{family}", "bold")
    if result.id:
        say(f"{result.id} at {result.commit}")
    say(f"{result.tensors:,} tensors in {result.files} files, {size_text(result.bytes)}.")
    for layer, prefixes in alike(result.layers, maths=True):
        activation = layer.activation.name if layer.activation else "an unknown activation"
        extras = ", biases" if layer.biased else ""
        extras += ", input scales" if layer.input_scales else ""
        say(
            f"{layers_text(prefixes)}: {layer.experts} {layer.format} experts of "
            f"{layer.intermediate} x {layer.hidden}, {activation}, {layer.routing.method} "
            f"routing{extras}."
        )
    found = size_text(result.expert_bytes) if result.layers else "none found"
    say(f"Quantized routed experts: {found}.")
    show_passed_through(result.passed_through)


def show_pad(result: Padded) -> None:
    sizes = {
        "intermediate size": (result.intermediate, result.padded_intermediate),
        "shared expert": (result.shared_intermediate, result.padded_shared_intermediate),
    }
    for what, (size, padded) in sizes.items():
        if size != padded:
            say(f"Padded the {what} from {size} to {padded}.")
    show_repairs(result.repairs, result.allowed)
    if result.copied:
        _written(result.bytes_written, result.path)
    else:
        say("The source needs no padding and no repair, so nothing was written.", "bold green")
    _release(result)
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
    commit = f", at commit {result.commit}" if result.commit else ""
    say(f"Pushed to {result.url}{commit}.", "bold green")
    if absent := result.manifest.absent_ranks:
        say(f"It cannot be served until ranks {to_spans(absent)} are pushed too.", "yellow")
    else:
        _launched(result.launch)
        _serve(result.serve_command, result.manifest.unservable)


def show_pull(result: Pulled) -> None:
    manifest = result.manifest
    show_heading(manifest)
    held = f"commit {result.commit}" if result.commit else "the shards"
    say(f"{result.path} holds {held}; its checksums match.", "bold green")
    if absent := manifest.absent_ranks:
        say(f"Ranks {to_spans(absent)} must be at the same path on the server's other nodes.")
    _launched(result.launch)
    _serve(result.serve_command, manifest.unservable)


def show_demo(result: Demo) -> None:
    say(
        "A synthetic checkpoint with Gemma 4's intermediate size, which TP 4 does not split into "
        "whole tiles."
    )
    show_manifest(result.manifest)
    show_report(result.report)
    say(f"The files are in {result.path}." if result.path else "Add -o to keep the files.")


def _written(nbytes: int, path: Path | str) -> None:
    if nbytes:
        say(f"Wrote {size_text(nbytes)} to {path}.", "bold green")
    else:
        say(f"{path} is finished; no file had to be written.", "bold green")


def _release(result: ForRelease) -> None:
    origin = {
        "option": "as --engine-version says",
        "image": "as the image's tag says",
        "installed": "which is installed here. For another, give --engine-version",
        "newest": "the newest that moeconv knows. For another, give --engine-version",
    }[str(result.engine_version_from)]
    say(f"This is for the engine's release {result.engine_version}, {origin}.")
    if not result.engine_version_known:
        say("moeconv does not know that release, and goes by the nearest that it does.", "yellow")


def _launched(launch: Launched | None) -> None:
    if launch:
        if launch.why:
            say(launch.why)
        for each in getattr(launch, "workers", ()):
            output = "this output" if each.served else "an output of its own"
            say(
                f"{each.name}: expert TP {each.moe_tp} and EP {each.moe_ep} on {each.kernel}, from "
                f"{output}. The unmodified engine {_outcome(each.stock)}."
            )
        outcome = _outcome(launch.stock)
        say(f"With the source, the unmodified engine {outcome}: {launch.stock_reason}.", "bold")
        for note in launch.notes:
            say(note, "yellow")


def _outcome(stock: str) -> str:
    verdict = {"right": "is right", "refuses": "refuses to start", "wrong": "is silently wrong"}
    return verdict.get(stock, "may not be right")


def _serve(command: str | None, reason: str | None) -> None:
    if command:
        say("Serve with:")
        lines = command.split("\n")  # those of a script or a manifest stay as they are
        for line in lines if len(lines) > 1 else [f"  {command}"]:
            print(*map(printable, line.split("\t")), sep="\t")
    elif reason:
        say(f"The engine cannot load this: {reason}", "yellow")
    else:
        say("No plain command serves these shards. Use the one that they were made for.")
