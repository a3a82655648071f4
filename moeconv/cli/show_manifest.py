"""What a manifest says of its shards, for people."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from moeconv.cli.terminal import say, table
from moeconv.errors import abbreviate
from moeconv.runtime.progress import size_text
from moeconv.runtime.spans import to_spans
from moeconv.shards.changes import Repair
from moeconv.shards.manifest import Manifest

_BAR = 24  # characters


def show_manifest(manifest: Manifest, rank_bytes: Sequence[int] = ()) -> None:
    """A plan's manifest has no ranks yet, so it comes with the size of each."""
    show_heading(manifest)
    for spec, prefixes in alike(manifest.layers):
        hidden = str(spec.hidden)
        if spec.padded_hidden > spec.hidden:
            hidden += f" (padded to {spec.padded_hidden})"
        say(
            f"{layers_text(prefixes)}: {spec.experts} {spec.format} experts, intermediate "
            f"{spec.intermediate}, hidden {hidden}."
        )
        _ranks(manifest, spec, rank_bytes)
    show_passed_through(manifest.passed_through)
    if manifest.lossy:
        rows = []
        for step in manifest.lossy:
            name = f"{step.step} (inherited)" if step.inherited else step.step
            rows.append((step.layer, name, f"{100 * step.relative_error:.3g}%"))
        table(("Layer", "Lossy transform", "Weight error"), rows)
    show_repairs(manifest.repairs, manifest.allowed)


def show_heading(manifest: Manifest) -> None:
    kind = "Portable shards"
    if manifest.kernel_ready:
        kind = f"Shards for {manifest.backend} on {manifest.arch}"
    say(f"{kind}, for {manifest.engine}: {manifest.parallel.flags}", "bold")
    if manifest.files and (absent := manifest.absent_ranks):
        say(f"Ranks here: {to_spans(manifest.present_ranks)}. Absent: {to_spans(absent)}.")


def _ranks(manifest: Manifest, spec: Any, rank_bytes: Sequence[int]) -> None:
    """Each rank's experts, and its columns as a bar of real ones against padding."""
    real, padding = ("█", "░") if "utf" in sys.stdout.encoding.lower() else ("#", ".")
    rows = []
    for rank in range(len(rank_bytes)) or manifest.present_ranks:
        experts = manifest.parallel.experts(rank, spec)
        columns = manifest.parallel.columns(rank, spec)
        filled = round(_BAR * len(columns) / spec.rank_intermediate)
        bar = (real * filled).ljust(_BAR, padding)
        bar += f" {len(columns)} + {spec.rank_intermediate - len(columns)}"
        size = size_text(rank_bytes[rank]) if rank_bytes else ""
        rows.append((rank, to_spans(experts), to_spans(columns) or "none", bar, size))
    sizes = "All layers" if rank_bytes else ""
    table(("Rank", "Experts", "Columns", f"{real} real + {padding} padding", sizes), rows)


def show_passed_through(modules: Mapping[str, str]) -> None:
    for reason in dict.fromkeys(modules.values()):
        names = [name for name, why in modules.items() if why == reason]
        say(f"Not converted ({reason}): {abbreviate(names, 2)}.")


def show_repairs(repairs: list[Repair], allowed: list[str]) -> None:
    for repair in repairs:
        say(f"Repaired ({repair.step}): {repair.cause}")
    if allowed:
        say(f"Let through by --allow: {', '.join(allowed)}.", "yellow")


def alike(layers: Mapping[str, Any], maths: bool = False) -> list[tuple[Any, list[str]]]:
    """Layers, grouped by format and sizes, and perhaps by their maths."""
    groups: dict[tuple[object, ...], tuple[Any, list[str]]] = {}
    for prefix, layer in layers.items():
        key = layer.format, layer.experts, layer.hidden, layer.intermediate
        more = (layer.activation, layer.routing.method) if maths else ()
        groups.setdefault((*key, *more), (layer, []))[1].append(prefix)
    return list(groups.values())


def layers_text(prefixes: list[str]) -> str:
    return prefixes[0] if len(prefixes) == 1 else f"{len(prefixes)} layers"
