"""Read as the kernel reads them, and summed over ranks, the shards give the source's output."""

import math
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from itertools import product

import numpy as np
import torch

from moeconv.checks.report import Failure, Measurement, Report
from moeconv.checks.scope import ExpertGroup, shared_out
from moeconv.checks.source_output import SourceExperts
from moeconv.errors import Unavailable
from moeconv.experts import LayerSpec
from moeconv.formats.decode import token_errors
from moeconv.kernels.reference import Stored, run_experts
from moeconv.runtime.processes import Runner
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads, worker_count
from moeconv.serve.transport import Transport
from moeconv.shards.changes import Change, Ledger, lossy_steps
from moeconv.shards.reading import Shards, StoredLayer
from moeconv.targets.target import stored_name

TOLERANCE = 1e-5
_RECORD_PRECISION = 1e-4  # a transform and this check round their sums differently
_TOO_FAR = f"the worst token's relative error is {{:.3g}}; the limit is {TOLERANCE:g}."

# Experts are computed several at a time. A GPU would otherwise wait for Python's calls.
_CPU_BATCH_BYTES, _GPU_BATCH_BYTES = 2**22, 2**27

# Each token's spread before the activation. The last ones pass gpt-oss's clamp of 7.
_SPREADS = (0.25, 0.5, 1.0, 1.0, 2.0, 3.0, 5.0, 8.0)


def check_reference(
    output: Shards,
    groups: list[ExpertGroup],
    device: torch.device,
    workers: int | None,
    report: Report,
    whole_layers: Collection[str],
    run: Runner | None,
) -> None:
    """Of `whole_layers`, `groups` has every expert, so their loss can be held to its record."""
    groups = shared_out(groups, workers)
    units = []
    for group in groups:
        stored = {rank: output.layer(rank, group.prefix) for rank in group.ranks}
        units.append(Unit(partial(_check_group, stored, group, device), group.nbytes))
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, min(threads, worker_count(workers) // len(units))))
    try:
        results = run("Reference", units) if run else run_on_threads("Reference", units, workers)
    except RuntimeError as fault:
        if not isinstance(fault, torch.OutOfMemoryError) and "CUDA error" not in str(fault):
            raise
        reason = str(fault).partition("\n")[0].partition(". ")[0] or "out of memory"
        raise Unavailable(
            f"The reference could not run on {device} ({reason}).",
            "Give fewer --workers, of which two share one process, or --device cpu.",
            code="system_error",
        ) from None
    finally:
        torch.set_num_threads(threads)
    worst: dict[str, float] = defaultdict(float)
    changes: dict[str, list[Change]] = defaultdict(list)
    for group, (error, failures, changed) in zip(groups, results, strict=True):
        worst[group.prefix] = max(worst[group.prefix], error)
        changes[group.prefix] += changed
        report.failures += failures
    for prefix in filter(worst.__contains__, output.manifest.layers):
        report.measurements.append(Measurement(prefix, "reference", worst[prefix], TOLERANCE))
        if prefix in whole_layers:
            _hold_to_record(output, prefix, changes[prefix], report)


@torch.no_grad()
def _check_group(
    stored: dict[int, StoredLayer], group: ExpertGroup, device: torch.device, advance: Advance
) -> tuple[float, list[Failure], list[Change]]:
    ledger = Ledger(group.prefix, group.sharder.source.format)
    each = group.nbytes // len(group.experts)
    budget = _CPU_BATCH_BYTES if device.type == "cpu" else _GPU_BATCH_BYTES
    size = min(max(budget // each, 1), len(group.experts))
    worst, failures = 0.0, []
    with Transport(device, threads=1) as transport:
        source = SourceExperts(group.sharder, group.ranks, transport.upload, size, ledger)
        for start in range(0, len(group.experts), size):
            experts = group.experts[start : start + size]
            x, projected = _tokens(source.load(experts), group.sharder.spec, experts, device)
            partials = {
                rank: run_experts(layer.tensors, _read(layer, experts, transport), x)
                for rank, layer in stored.items()
            }
            total = sum(partials.values(), torch.zeros_like(x))
            errors = token_errors(total, source.finish(projected, group.ranks)).amax(1).tolist()
            worst = max(worst, *errors)
            if max(errors) > TOLERANCE:
                failures += [
                    Failure("reference", _TOO_FAR.format(error), group.prefix, rank, expert)
                    for expert, error, rank in zip(
                        experts, errors, _furthest_off(source, projected, partials), strict=True
                    )
                    if error > TOLERANCE
                ]
            advance(each * len(experts))
    return worst, failures, [change for rank in group.ranks for change in ledger.changes(rank)]


def _read(layer: StoredLayer, experts: list[int], transport: Transport) -> Stored:
    """Bytes whose rows need only be looked up go from the file straight to the device."""
    tensors, direct = layer.tensors, {}
    for gemm, part in product(tensors.spec.gemms, tensors.part_formats):
        if tensors.part_formats[part].dtype == np.uint8 and not tensors.stored(part).decoders:
            name, shape = (
                stored_name(gemm, part),
                (len(experts), *tensors.logical_shape(gemm, part)),
            )
            path, offset = layer.locate(name, experts)
            if path:
                direct[name] = transport.read_unchecked(path, offset, math.prod(shape)).view(shape)
    return {**direct, **layer.read(experts, layer.entries.keys() - direct)}


def _tokens(
    source: SourceExperts, spec: LayerSpec, experts: list[int], device: torch.device
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Random tokens, scaled to each expert so that its activation is used over its whole range."""
    seeded = (torch.Generator().manual_seed(expert) for expert in experts)
    x = torch.stack([torch.randn(len(_SPREADS), spec.hidden, generator=each) for each in seeded])
    projected = source.project(x := x.to(device))
    live = (projected[0] != 0).sum((1, 2))
    # Not without limit: a dead expert's weights would call for tokens that overflow.
    gain = (live / projected[0].double().square().sum((1, 2))).sqrt().clamp_max(1e4)
    gains = torch.where(live > 0, gain, 1).float()[:, None, None] * x.new_tensor(_SPREADS)[:, None]
    return x * gains, [y * gains for y in projected]


def _furthest_off(
    source: SourceExperts, projected: list[torch.Tensor], partials: dict[int, torch.Tensor]
) -> list[int]:
    """For each expert, the rank whose term is furthest from the source's."""
    ranks = list(partials)
    distances = torch.stack(
        [(partials[rank] - source.finish(projected, [rank])).norm(dim=(1, 2)) for rank in ranks]
    )
    return [ranks[n] for n in distances.nan_to_num(torch.inf).argmax(0).tolist()]


def _hold_to_record(output: Shards, prefix: str, changes: list[Change], report: Report) -> None:
    """The weights differ from the source's by no more than the manifest admits."""
    # An inherited record comes first, so one of this conversion's own replaces it.
    recorded = {s.step: s.relative_error for s in output.manifest.lossy if s.layer == prefix}
    for step in lossy_steps(changes):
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
