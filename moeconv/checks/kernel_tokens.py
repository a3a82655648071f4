"""The tokens that the kernel check sends through a layer, and the source's answer for them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from moeconv.checks.scope import ExpertGroup
from moeconv.checks.source_output import SourceExperts
from moeconv.experts import LayerSpec
from moeconv.formats.decode import upload
from moeconv.kernels.call import Call
from moeconv.kernels.precision import Precision
from moeconv.kernels.routing import Logits, TopK, route
from moeconv.runtime.progress import Advance

BATCH_SIZES = (1, 7, 300)  # kernels choose their tiles by the number of tokens
_ALONE = 256  # at least so many more tokens go to one expert each, where no other dilutes a fault
_FROM_LOGITS = 32
_MOST_GAIN = 1e4  # a dead expert's weights would call for tokens that overflow
# A static input scale suits values whose peak is this fraction of the largest that it can hold.
_LOWEST_PEAK, _HIGHEST_PEAK = 1 / 256, 1 / 2


@dataclass(frozen=True)
class Batch:
    rows: slice  # of the trial's tokens
    topk: TopK
    router: Logits | None = None  # if the kernel is to find these routes itself


@dataclass(frozen=True)
class Trial:
    """Batches of tokens for one layer. In the last, each token has one expert."""

    groups: list[ExpertGroup]
    batches: list[Batch]
    weights: Tensor  # [tokens, experts]: every batch's routes, and 0 elsewhere
    hidden: Tensor

    def source(self, group: ExpertGroup) -> SourceExperts:
        return SourceExperts(group.sharder, group.ranks, partial(upload, device=self.hidden.device))

    def sources(self) -> Iterator[tuple[ExpertGroup, int, SourceExperts]]:
        """Each lasts until the next is asked for."""
        for group in self.groups:
            source = self.source(group)
            yield from ((group, expert, source.load(expert)) for expert in group.experts)

    def sent_to(self, expert: int) -> tuple[Tensor, Tensor, Tensor | float]:
        """The expert's rows, its inputs, and what multiplies its outputs."""
        (rows,) = torch.where(self.weights[:, expert] != 0)
        weights = self.weights[rows, expert, None]
        if self.groups[0].sharder.spec.routing.weight_on_input:
            return rows, self.hidden[rows] * weights, 1.0
        return rows, self.hidden[rows], weights


def make_trial(
    groups: list[ExpertGroup], call: Call, device: torch.device, brief: bool = False
) -> Trial:
    """Tokens for these groups' experts, which the kernel's input format holds exactly.

    A `brief` trial has the last batch alone: some libraries compile for seconds for each size.
    """
    spec, random = groups[0].sharder.spec, torch.Generator().manual_seed(0)
    experts = torch.tensor([expert for group in groups for expert in group.experts])
    plans: list[tuple[TopK, Logits | None]] = [
        (_random_topk(spec, experts, size, random), None) for size in BATCH_SIZES if not brief
    ]
    if call.routes_itself(spec) and not brief:
        router = _clear_logits(spec, random)
        on_device = Logits(*(t.to(device) for t in router if t is not None))
        plans.append((route(spec.routing, router), on_device))
    alone = experts.repeat_interleave(max(4, -(-_ALONE // len(experts))))[:, None]
    plans.append((TopK(alone.int(), torch.ones(alone.shape)), None))

    batches, count = [], 0
    for topk, logits in plans:
        rows = slice(count, count := count + len(topk.ids))
        batches.append(Batch(rows, TopK(*(t.to(device) for t in topk)), logits))
    weights = torch.zeros(count, spec.experts, device=device)
    for batch in batches:
        weights[batch.rows].scatter_(1, batch.topk.ids.long(), batch.topk.weights)
    noise = torch.randn(count, spec.hidden, generator=random).to(device)
    trial = Trial(groups, batches, weights, noise)
    hidden = (noise * _gains(trial, call.precision)).bfloat16()
    return replace(trial, hidden=call.precision.quantize(hidden, _gscales(trial)[0]).values)


def answers(trial: Trial, precision: Precision, advance: Advance) -> tuple[Tensor, Tensor]:
    """The source's output: in float32, and with both GEMMs' inputs rounded as a kernel does."""
    exact, rounded = torch.zeros_like(trial.hidden), torch.zeros_like(trial.hidden)
    first, second = _gscales(trial)
    for group, expert, source in trial.sources():
        rows, x, weights = trial.sent_to(expert)
        both = source.project(torch.cat([x, precision.quantize(x, first).values]))
        h, h_rounded = source.activations(both).chunk(2)
        h = torch.cat([h, precision.quantize(h_rounded, second).values])
        for total, y in zip((exact, rounded), source.down(h, group.ranks).chunk(2), strict=True):
            total.index_add_(0, rows, y * weights)
        advance(group.nbytes // len(group.experts))
    return exact, rounded


def _random_topk(spec: LayerSpec, experts: Tensor, tokens: int, random: torch.Generator) -> TopK:
    top_k = min(spec.routing.top_k or 2, len(experts))
    chosen = torch.rand(tokens, len(experts), generator=random).topk(top_k).indices
    weights = 0.25 + 0.75 * torch.rand(tokens, top_k, generator=random)
    if spec.routing.weight_on_input:  # a power of two leaves the tokens exact
        weights = weights.log2().round().exp2()
    return TopK(experts[chosen].int(), weights)


def _clear_logits(spec: LayerSpec, random: torch.Generator) -> Logits:
    """Logits with no near tie, which a kernel's approximate sigmoid might break the other way."""
    noise = torch.rand(_FROM_LOGITS, spec.experts, generator=random)
    winners = route(spec.routing, Logits(noise, None)).ids.long()
    levels = torch.full_like(noise, -4.0).scatter_(1, winners, 0.0)
    return Logits(levels + 2 * noise.flip(0), 0.1 * torch.rand(spec.experts, generator=random))


def _gscales(trial: Trial) -> tuple[Tensor, Tensor]:
    scales = trial.groups[0].sharder.tensors.input_scales
    first, second = 1 / trial.hidden.new_tensor([scales.a1, scales.a2])
    return first, second


def _gains(trial: Trial, precision: Precision) -> Tensor:
    """[tokens, 1]: from quiet, where biases matter, to past the clamp, within the input scales."""
    limit = trial.groups[0].sharder.spec.activation.limit
    spreads = trial.hidden.new_tensor([2.0, 0.5, 1.0, limit or 3.0])  # before the activation
    gains = torch.full_like(trial.hidden[:, :1], _MOST_GAIN)
    first, second = _gscales(trial)
    for _, expert, source in trial.sources():
        rows, x, _ = trial.sent_to(expert)
        projected = source.project(x)
        width = (projected[0] != 0).sum(1, keepdim=True).clamp_min(1)  # without the padding
        spread = projected[0].norm(dim=1, keepdim=True) / width.sqrt()
        gain = (spreads[rows % len(spreads), None] / spread).clamp_max(_MOST_GAIN)
        if precision.largest:
            gain = _fit(gain, source, projected, precision.largest / second)
        gains[rows] = torch.minimum(gains[rows], gain)
    if precision.largest:
        room = precision.largest / first / trial.hidden.abs().amax(1, keepdim=True)
        gains = torch.minimum(gains, room)
    return gains


def _fit(gain: Tensor, source: SourceExperts, projected: list[Tensor], largest: Tensor) -> Tensor:
    """Move each gain until the second GEMM's input neither saturates nor underflows."""
    for _ in range(40):
        h = source.activations([y * gain for y in projected])
        peak = h.abs().amax(1, keepdim=True) / largest
        too_low, too_high = (peak < _LOWEST_PEAK) & (gain < _MOST_GAIN), peak > _HIGHEST_PEAK
        if not (too_low | too_high).any():
            break
        gain = gain * 1.5 ** (too_low.float() - too_high.float())
    return gain
