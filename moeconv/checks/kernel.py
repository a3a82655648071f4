"""The real kernel, summed over ranks, gives the source's output."""

import pkgutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from moeconv.checks.kernel_tokens import Trial, answers, make_trial
from moeconv.checks.report import Failure, Measurement, Report
from moeconv.checks.scope import ExpertGroup
from moeconv.errors import MoeconvError, Unavailable
from moeconv.formats.decode import open_device, token_errors
from moeconv.kernels.call import Call
from moeconv.kernels.libraries import Library, gpu_problem, no_long_builds
from moeconv.kernels.rank_layer import RankLayer
from moeconv.runtime.progress import Advance, log, stage
from moeconv.serve.load import load_layer
from moeconv.shards.manifest import Manifest
from moeconv.shards.reading import Shards

# A derived tolerance is this many times the worst error that simulated rounding gives.
DERIVED_MARGIN = 1.5
# A token whose output is below this fraction of the layer's largest, as a dead expert's is, is
# judged against that instead of against itself.
NEGLIGIBLE = 1e-3


def unavailable_reason(manifest: Manifest, device: str | None, may_compile: bool) -> str | None:
    """What the kernel needs and does not have here; None if it can run."""
    if not manifest.kernel_ready:
        return f"{manifest.backend} shards name no kernel: an engine picks one. Leave out --kernel."
    needs = f"The {manifest.backend} kernel for these shards needs"
    gpu = _gpu(device)
    if missing := gpu_problem(manifest.arch, gpu, manifest.runs_on):
        return f"{needs} {missing}. Run this on such a GPU, or leave out --kernel."
    for call in _calls(manifest):
        if missing := call.library.unavailable_reason():
            return f"{needs} {missing}"
        if not may_compile and (module := call.library.long_build(gpu)):
            return f"{needs} {call.library.name}'s {module}, which is not installed ready-built."
    return None


def check_kernel(
    output: Shards, groups: list[ExpertGroup], device: str | None, report: Report
) -> None:
    """A sample is run unasked: it builds nothing, and a library's failure only warns."""
    gpu, calls, asked = _gpu(device), _calls(output.manifest), report.scope == "all"
    if asked:
        for library in {call.library for call in calls}:
            _announce_compiles(library, gpu)
    try:
        with nullcontext() if asked else no_long_builds():
            _check_layers(output, groups, gpu, report)
    except Unavailable as error:
        if asked:
            raise
        log.warning("%s The sample was checked by the reference alone.", error)
        report.methods.remove("kernel")
        report.measurements[:] = [m for m in report.measurements if m.method != "kernel"]
        return
    report.gpu = torch.cuda.get_device_name(gpu)
    report.libraries = {"torch": str(torch.__version__)}
    report.libraries |= {call.library.module: call.library.version() for call in calls}


def _announce_compiles(library: Library, gpu: torch.device) -> None:
    if library.built_module is None:
        log.warning(
            f"{library.name} compiles a kernel for each size that it has not met before. That can "
            "take a few minutes."
        )
    elif module := library.long_build(gpu):
        log.warning(
            f"FlashInfer's {module} is not installed ready-built. Unless an earlier run compiled "
            "it, that starts now, and can take over an hour and 8 GB of memory a core. Install "
            "flashinfer-jit-cache to avoid it."
        )


def _gpu(device: str | None) -> torch.device:
    """`--device` chooses among GPUs. With `--device cpu` it concerns the reference alone."""
    if device and device.startswith("cuda") and torch.cuda.is_available():
        return open_device(device)
    return torch.device("cuda")


def _calls(manifest: Manifest) -> list[Call]:
    names = {manifest.target(prefix).call or "" for prefix in manifest.layers}
    return [pkgutil.resolve_name(name) for name in sorted(names)]


@torch.no_grad()
def _check_layers(
    output: Shards, groups: list[ExpertGroup], gpu: torch.device, report: Report
) -> None:
    layers = defaultdict(list)
    for group in groups:
        layers[group.prefix].append(group)
    with stage("Kernel", sum(group.nbytes for group in groups)) as advance:
        for prefix, layer_groups in layers.items():
            with _library_errors(prefix):
                _check_layer(output, layer_groups, gpu, advance, report)


def _check_layer(
    output: Shards, groups: list[ExpertGroup], gpu: torch.device, advance: Advance, report: Report
) -> None:
    prefix, sharder = groups[0].prefix, groups[0].sharder
    main: Call = pkgutil.resolve_name(sharder.tensors.target.call or "")
    calls = main.ways(sharder.spec.activation.name)
    trial = make_trial(groups, main, gpu, brief=report.scope == "sample")
    want, simulated = answers(trial, main.precision, advance)
    rounding = float(token_errors(simulated, want, NEGLIGIBLE).max())
    partials: list[dict[int, Tensor]] = [{} for _ in calls]  # by call, then by rank
    for group in groups:
        for rank in group.ranks:
            layer = load_layer(output, rank, prefix, gpu, group.experts)
            for call, by_rank in zip(calls, partials, strict=True):
                by_rank[rank] = by_rank.get(rank, 0) + _run(call, layer, trial)
            del layer  # before the next is loaded: the GPU need hold only one

    for call, by_rank in zip(calls, partials, strict=True):
        note, tolerance = f"{call.kernel}, {call.precision.name} input", call.precision.tolerance
        if tolerance is None:
            tolerance = DERIVED_MARGIN * rounding
            note += ", derived tolerance"
        errors = token_errors(sum(by_rank.values(), torch.zeros_like(want)), want, NEGLIGIBLE)
        worst = float(errors.max())
        report.measurements.append(Measurement(prefix, "kernel", worst, tolerance, note))
        if not worst <= tolerance:
            rank, expert = _blame(trial, by_rank, errors, tolerance)
            message = (
                f"the worst token's relative error is {worst:.3g}; the limit is {tolerance:.3g} "
                f"({note})."
            )
            if call is main and rounding > tolerance:
                message += f" Rounding the activations alone gives {rounding:.3g}."
            report.failures.append(Failure("kernel", message, prefix, rank, expert))


def _run(call: Call, layer: RankLayer, trial: Trial) -> Tensor:
    outputs = [
        call.from_logits(layer, trial.hidden[batch.rows], *batch.router)
        if batch.router
        else call(layer, trial.hidden[batch.rows], *batch.topk)
        for batch in trial.batches
    ]
    return torch.cat(outputs)


def _blame(
    trial: Trial, partials: dict[int, Tensor], errors: Tensor, tolerance: float
) -> tuple[int, int | None]:
    """The rank whose output for a failed token is furthest off, and the token's expert there."""
    alone = trial.batches[-1].rows
    first = alone.start if errors[alone].max() > tolerance else 0
    token = first + int(errors[first:].argmax())
    residuals = {rank: partial[token].clone() for rank, partial in partials.items()}
    experts: dict[int, int] = {}
    for group in trial.groups:
        for expert in (e for e in group.experts if trial.weights[token, e]):
            source = trial.source(group).load(expert)
            rows, x, weights = trial.sent_to(expert)
            for rank in group.ranks:
                residuals[rank] -= (source.output(x, [rank]) * weights)[rows == token][0]
                experts.setdefault(rank, expert)
    rank = max(residuals, key=lambda rank: float(residuals[rank].norm().nan_to_num(torch.inf)))
    return rank, experts.get(rank)


@contextmanager
def _library_errors(prefix: str) -> Iterator[None]:
    """A kernel that does not run has shown nothing about the shards, for or against."""
    try:
        yield
    except MoeconvError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:600]
        raise Unavailable(
            f"The kernel did not run for {prefix}: {type(error).__name__}: {reason}",
            code="missing_dependency",
        ) from error
