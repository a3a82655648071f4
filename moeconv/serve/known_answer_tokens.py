"""Tokens for a few of a rank's experts, their float32 answers, and how far off a kernel may be.

All of it is done on the CPU, so that the GPU's memory is left as the engine would have found it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.experts import ceil_div
from moeconv.formats import Format
from moeconv.formats.decode import activate
from moeconv.kernels.precision import E2M1_MAX, E2M1_VALUES, FP8_TENSOR, NVFP4, Precision, Quantized
from moeconv.kernels.reference import Stored, run_gemm
from moeconv.serve.binding import LayerBinding
from moeconv.serve.slots import Slots
from moeconv.targets.rank_tensors import RankTensors

TOKENS = 8  # for each expert
_EXPERTS, _TRIED = 3, 8  # the most that are asked, and that are read in search of a live one
_WEIGHTS = 2**25  # no further expert is read after so many
# The limit is a floor and a multiple of what rounding the down projection's input gives. The floor
# covers what is not simulated: rounded tokens, and weights that the engine requantizes to FP8.
_FLOOR, _MARGIN = 0.15, 2
_MOST_ROUNDING = 0.2  # with more, a wrong layout could pass
# Tokens are made as loud as these allow: gate and up differ little near zero.
_GAINS = [2.0**n for n in range(8, -5, -1)]  # in units of the input scale; powers of two are exact
_MOST_SPREAD = 2.5  # before the activation, and so short of any clamp
_LOUDEST = 16.0  # or a token that suits a weak expert could overflow float16 in a strong one
_FAINT = 1e-3  # kernels flush or clamp the scales of values that are fainter, each in its own way


@dataclass(frozen=True)
class Question:
    slot: int
    tokens: Tensor  # [tokens, hidden]
    answer: Tensor  # the rank's term of the expert's output
    limit: float


def make_questions(layer_binding: LayerBinding) -> list[Question]:
    """One for each of a few experts that are neither dead nor all padding on this rank."""
    output, engine, prefix = layer_binding.output, layer_binding.engine, layer_binding.prefix
    layer = output.manifest.rank_tensors(prefix)
    random, enough = torch.Generator().manual_seed(0), _enough(layer_binding)
    questions: list[Question] = []
    for read, slot in enumerate(_slots(layer_binding, random), 1):
        (run,) = Slots(prefix, engine.tp_rank, (engine.experts[slot],)).runs(output.manifest)
        stored = output.layer(run.rank, prefix).read(run.experts)
        if question := _question(layer, stored, slot, run.experts[0], random):
            questions.append(question)
        if len(questions) == _EXPERTS or (questions and read >= enough):
            break
    return questions


def likely_slots(layer_binding: LayerBinding) -> list[int]:
    """Those that `make_questions` reads, if it finds none of them dead."""
    slots = _slots(layer_binding, torch.Generator().manual_seed(0))
    return slots[: min(_EXPERTS, _enough(layer_binding))]


def _slots(layer_binding: LayerBinding, random: torch.Generator) -> list[int]:
    """The last comes first: a wrong stride does not move the first, which the proof has seen."""
    count = len(layer_binding.engine.experts)
    others = torch.randperm(count, generator=random, device="cpu").tolist()
    return list(dict.fromkeys([count - 1, 0, *others]))[:_TRIED]


def _enough(layer_binding: LayerBinding) -> int:
    spec = layer_binding.output.manifest.layers[layer_binding.prefix]
    return ceil_div(_WEIGHTS, 3 * spec.hidden * spec.rank_intermediate)


def relative_error(got: Tensor, want: Tensor) -> float:
    """Over all tokens. A NaN counts as infinite."""
    error = (got.double() - want.double()).norm() / want.double().norm()
    return float(error.nan_to_num(nan=torch.inf, posinf=torch.inf))


def _question(
    layer: RankTensors, stored: Stored, slot: int, expert: int, random: torch.Generator
) -> Question | None:
    spec, scales = layer.spec, layer.input_scales
    static, coarsest = _precisions(layer.target.format)
    assert static.largest
    # What saturates by the expert's own input scales. Kernels that take the layer's round more.
    most_x, most_h = (static.largest * s[expert].min() for s in layer.expert_input_scales.values())
    # Tokens that the coarsest precision holds exactly, and a zero, whose projection is the bias.
    noise = torch.randn(TOKENS + 1, spec.padded_hidden, generator=random, dtype=torch.float32)
    noise[:, spec.hidden :] = noise[-1] = 0
    x = (coarsest.quantize(noise, noise.new_ones(())).values * scales.a1).bfloat16().float()
    (projected,) = run_gemm(layer, spec.gemms[0], stored, x[None])
    x, bias = x[:-1, : spec.hidden], projected[:, -1:]
    linear = projected[:, :-1] - bias
    spread = _size(linear)

    for gain in _GAINS:
        projected = linear * gain + bias
        h = activate(spec.activation, projected[0], projected[-1])
        if (
            (gain * spread <= _MOST_SPREAD or gain == _GAINS[-1])
            and gain * scales.a1 <= _LOUDEST
            and gain * x.abs().max() <= most_x
            and h.abs().max() <= most_h / 2
        ):
            break
    else:
        return None

    rounded = [p.quantize(h, h.new_tensor(1 / scales.a2)).values for p in (static, coarsest)]
    outputs = run_gemm(layer, spec.gemms[1], stored, torch.cat([h, *rounded])[None])
    answer, *simulated = outputs[0, 0, :, : spec.hidden].split(TOKENS)
    rounding = max(relative_error(each, answer) for each in simulated)
    if _size(h) < _FAINT or _size(answer) < _FAINT * _size(h) or rounding > _MOST_ROUNDING:
        return None
    return Question(slot, x * gain, answer, _FLOOR + _MARGIN * rounding)


def _size(values: Tensor) -> float:
    """The root mean square, without the padding."""
    return float(values.norm() / values.count_nonzero().clamp_min(1).sqrt())


def _precisions(format: Format) -> tuple[Precision, Precision]:
    """Of those that kernels round activations to for such weights: the one with a static scale,
    whose range is the narrowest, and the coarsest."""
    if format.codes.block[1] == 1:  # a byte a weight
        return FP8_TENSOR, FP8_TENSOR
    return (NVFP4, NVFP4) if format.has_global_scale else (FP8_TENSOR, _MXFP4)


def _to_mxfp4(x: Tensor, gscale: Tensor) -> Quantized:
    blocks = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / E2M1_MAX).log2().ceil().exp2()
    grid = x.new_tensor(E2M1_VALUES)
    codes = torch.bucketize(blocks.abs() / scales, (grid[1:] + grid[:-1]) / 2)
    values = (grid[codes].copysign(blocks) * scales).flatten(-2)[..., : x.shape[-1]]
    return Quantized(codes, scales, values)


_MXFP4 = Precision("MXFP4", _to_mxfp4, None)
