"""Read as the kernel reads them, and summed over ranks, the shards give the source's output."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial

import torch

from moeconv.checks.report import Failure, Measurement, Report
from moeconv.checks.scope import ExpertGroup, shared_out
from moeconv.checks.source_output import SourceExpert
from moeconv.formats.decode import token_errors
from moeconv.kernels.reference import run_expert
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads, worker_count
from moeconv.shards.changes import Ledger, lossy_steps
from moeconv.shards.output import Output

TOLERANCE = 1e-5
_RECORD_PRECISION = 1e-4  # a transform and this check round their sums differently

# Each token's spread before the activation. The last ones pass gpt-oss's clamp of 7.
_SPREADS = (0.25, 0.5, 1.0, 1.0, 2.0, 3.0, 5.0, 8.0)


def check_reference(
    output: Output,
    groups: list[ExpertGroup],
    device: torch.device,
    workers: int | None,
    report: Report,
    whole_layers: Collection[str],
) -> None:
    """Of `whole_layers`, `groups` has every expert, so their loss can be held to its record."""
    ledgers = {group.prefix: Ledger(group.prefix, group.sharder.source.format) for group in groups}
    groups = shared_out(groups, workers)
    units = [
        Unit(partial(_check_group, output, g, device, ledgers[g.prefix]), g.nbytes) for g in groups
    ]
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, min(threads, worker_count(workers) // len(units))))
    try:
        results = run_on_threads("Reference", units, workers)
    finally:
        torch.set_num_threads(threads)
    worst: dict[str, float] = defaultdict(float)
    for group, (error, failures) in zip(groups, results, strict=True):
        worst[group.prefix] = max(worst[group.prefix], error)
        report.failures += failures
    for prefix in filter(worst.__contains__, output.manifest.layers):
        report.measurements.append(Measurement(prefix, "reference", worst[prefix], TOLERANCE))
        if prefix in whole_layers:
            _hold_to_record(output, prefix, ledgers[prefix], report)


@torch.no_grad()
def _check_group(
    output: Output, group: ExpertGroup, device: torch.device, ledger: Ledger, advance: Advance
) -> tuple[float, list[Failure]]:
    stored = {rank: output.layer(rank, group.prefix) for rank in group.ranks}
    worst, failures = 0.0, []
    for expert in group.experts:
        source = SourceExpert(group.sharder, expert, group.ranks, device, ledger)
        x, projected = _tokens(source, group, expert, device)
        partials = {
            r: run_expert(layer.tensors, layer.read_expert(expert), x)
            for r, layer in stored.items()
        }
        total = sum(partials.values(), torch.zeros_like(x))
        error = float(token_errors(total, source.finish(projected, group.ranks)).max())
        worst = max(worst, error)
        if error > TOLERANCE:
            distance = {r: (y - source.finish(projected, [r])).norm() for r, y in partials.items()}
            rank = max(distance, key=lambda r: float(distance[r].nan_to_num(torch.inf)))
            message = (
                f"the worst token's relative error is {error:.3g}; the limit is {TOLERANCE:g}."
            )
            failures.append(Failure("reference", message, group.prefix, rank, expert))
        advance(group.nbytes // len(group.experts))
    return worst, failures


def _tokens(
    source: SourceExpert, group: ExpertGroup, seed: int, device: torch.device
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Random tokens, scaled to this expert so that its activation is used over its whole range."""
    spec = group.sharder.spec
    x = torch.randn(len(_SPREADS), spec.hidden, generator=torch.Generator().manual_seed(seed))
    projected = source.project(x := x.to(device))
    live = projected[0][projected[0] != 0].double()
    # Not without limit: a dead expert's weights would call for tokens that overflow.
    gain = min(1 / float(live.square().mean().sqrt()), 1e4) if len(live) else 1.0
    gains = gain * torch.tensor(_SPREADS, device=device)[:, None]
    return x * gains, [y * gains for y in projected]


def _hold_to_record(output: Output, prefix: str, ledger: Ledger, report: Report) -> None:
    """The weights differ from the source's by no more than the manifest admits."""
    # An inherited record comes first, so one of this conversion's own replaces it.
    recorded = {s.step: s.relative_error for s in output.manifest.lossy if s.layer == prefix}
    for step in lossy_steps(change for rank in report.ranks for change in ledger.changes(rank)):
        allowed = recorded.get(step.step, 0.0)
        report.measurements.append(
            Measurement(prefix, "lossy", step.relative_error, allowed, step.step)
        )
        if (
            step.step not in recorded
            or step.relative_error > allowed * (1 + _RECORD_PRECISION) + 1e-7
        ):
            message = (
                f"{step.step} moves the weights by {step.relative_error:.4g}; the manifest records "
                f"{recorded.get(step.step, 'no such transform')}."
            )
            report.failures.append(Failure("reference", message, prefix))
