"""A known answer, at start-up: the engine's own expert kernel against the shard's reference.

Each rank does it alone, for one layer of each kind, once the weights are in.
"""

import logging
import os
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moeconv.engines.engine import Engine
from moeconv.errors import CheckFailed
from moeconv.serve.activations import EngineActivation
from moeconv.serve.binding import LayerBinding
from moeconv.serve.known_answer_tokens import TOKENS, Question, make_questions, relative_error
from moeconv.serve.layers import EngineLayer

VARIABLE = "MOECONV_KNOWN_ANSWER"
_BATCH = 128  # with fewer tokens and E8M0 off, vLLM runs Triton in place of DeepGEMM
WORKSPACE_BYTES = 900e6  # which leaves room under 1 GB for the tokens and their scales

Swap = tuple[object, str, object]  # an object, an attribute of it, and that one's value for a while


class NotRun(Exception):
    """Why this layer cannot be asked. It says nothing against the layer."""


class Routes(NamedTuple):
    """Each token's whole weight goes to one expert, whether or not the kernel routes for itself."""

    weights: Tensor  # float32 [tokens, top_k]
    ids: Tensor  # int32 [tokens, top_k]
    logits: Tensor  # float32 [tokens, experts]

    @classmethod
    def to(cls, expert: int, tokens: Tensor, top_k: int, experts: int) -> "Routes":
        # The other choices are the experts just before it, in uneven numbers. So a grouped GEMM
        # has to find its rows behind theirs, and behind their padding.
        is_shifted = torch.arange(len(tokens))[:, None] % 3 == 0
        before = 1 + (torch.arange(top_k - 1) + is_shifted) % (experts - 1)
        ids = (expert - torch.nn.functional.pad(before, (1, 0))) % experts
        weights = (torch.arange(top_k) == 0).float().repeat(len(ids), 1)
        # Softmax, sigmoid and the renormalized scores all make ones and zeros of these.
        logits = torch.where(torch.arange(experts) == ids[:, :1], 16, -32).float()
        return cls(*(each.to(tokens.device) for each in (weights, ids.int(), logits)))


class Kernel(Protocol):
    """One layer's expert kernel. Making it raises NotRun if it cannot be called alone."""

    name: str
    dtype: torch.dtype  # of its tokens
    top_k: int
    routed_scale: float  # which some kernels apply, and others leave to the model

    def __call__(self, tokens: Tensor, slot: int) -> Tensor:
        """The output of the expert in this slot: this rank's term, perhaps padded."""


def check_known_answer(
    engine: Engine,
    layer_bindings: Sequence[LayerBinding],
    kernel_of: Callable[[EngineLayer], Kernel],
    log: logging.Logger,
) -> None:
    if not layer_bindings or os.environ.get(VARIABLE) == "0":
        return
    device = torch.empty(0, device="cuda").device
    for layer_binding in asked_layers(layer_bindings):
        layer = layer_binding.engine
        try:
            passed = _check(engine, layer_binding, kernel_of, device)
        except Exception as error:
            if isinstance(error, CheckFailed):
                raise
            _require_working_gpu(engine, layer, device)
            log.warning(
                "moeconv: rank %d did not run the known answer for %s: %s",
                layer.rank,
                layer.name,
                error.args[0] if isinstance(error, NotRun) else _describe(error),
            )
            log.debug("moeconv: %s", traceback.format_exc())  # a record must not hold the tensors
        else:
            log.info("moeconv: rank %d has the known answer: %s", layer.rank, passed)
    torch.cuda.empty_cache()  # or a later small tensor could pin a large block


@contextmanager
def swapped(swaps: Iterable[Swap]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, value in swaps:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def asked_layers(layer_bindings: Sequence[LayerBinding]) -> list[LayerBinding]:
    """The middle of each kind: first and last layers have the extreme scales and odd routers."""
    device = torch.empty(0, device="cuda").device
    kinds = defaultdict(list)
    for each in layer_bindings:
        spec, layer = each.output.manifest.layers[each.prefix], each.engine
        sizes = spec.hidden, spec.rank_intermediate
        kinds[layer.backend, spec.format, sizes, spec.biased, spec.activation].append(each)
    choices = [
        [each for each in kind if not _offloaded(each.engine, device)] or kind
        for kind in kinds.values()
    ]
    return [layers[len(layers) // 2] for layers in choices]


def _offloaded(layer: EngineLayer, device: torch.device) -> list[Tensor]:
    away = [parameter for parameter in layer.module.parameters() if parameter.device != device]
    return away if any(each.ndim > 1 for each in away) else []  # a scalar may belong on the host


@torch.no_grad()
def _check(
    engine: Engine,
    layer_binding: LayerBinding,
    kernel_of: Callable[[EngineLayer], Kernel],
    device: torch.device,
) -> str:
    start, layer = time.perf_counter(), layer_binding.engine
    spec = layer_binding.output.manifest.layers[layer_binding.prefix]
    if not spec.activation.known:
        raise NotRun("moeconv does not know the model's activation.")
    kernel = kernel_of(layer)
    with torch.device("cpu"), _one_thread():  # an engine may have made the GPU the default
        questions = make_questions(layer_binding)
    if not questions:
        raise NotRun("the experts that were tried are dead, or do not fit their input scales.")
    asked = time.perf_counter()
    batch = batch_size(len(layer.experts), kernel.top_k, spec.padded_hidden, spec.rank_intermediate)
    # An offloaded layer is brought to the GPU, as it is for each forward pass.
    with swapped((each, "data", each.data.to(device)) for each in _offloaded(layer, device)):
        errors = [_error(kernel, question, batch, device) for question in questions]
    end, gpu = time.perf_counter(), torch.cuda.get_device_name()
    error, worst = max(zip(errors, questions, strict=True), key=lambda e: e[0] / e[1].limit)
    if error <= worst.limit:
        return (
            f"{layer.name}, {kernel.name} on {gpu}, error {error:.3f} (limit {worst.limit:.2f}), "
            f"{end - start:.2f} s ({end - asked:.2f} s in the kernel)"
        )
    # Portable shards leave the activation to the engine, and are the advice where the two differ.
    if not layer.activation.computes(wanted := EngineActivation.wanted_by(spec.activation)):
        raise NotRun(f"the engine computes {layer.activation}, and the reference {wanted}.")
    raise _wrong_answer(
        f"{layer.name}: {kernel.name} of {engine.title} {engine.release} gives a wrong "
        f"answer on {gpu}: the error of expert {layer.experts[worst.slot]} is {error:.2g}, and the "
        f"limit is {worst.limit:.2g}."
    )


@contextmanager
def _one_thread() -> Iterator[None]:
    """Beside other ranks, torch's threads spend most of their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def batch_size(experts: int, top_k: int, hidden: int, intermediate: int) -> int:
    """The tokens to send in a call. DeepGEMM has up to two BF16 workspaces, with a row for each
    choice of a token, and 128 rows of padding for each expert that the batch may reach."""
    workspaces = 2 * 2 * (_BATCH * top_k + 128 * experts) * max(hidden, 2 * intermediate)
    return _BATCH if workspaces <= WORKSPACE_BYTES else TOKENS


def _error(kernel: Kernel, question: Question, batch: int, device: torch.device) -> float:
    tokens, answer = (
        each.repeat(batch // TOKENS, 1) for each in (question.tokens, question.answer)
    )
    output = kernel(tokens.to(kernel.dtype).to(device), question.slot).cpu()
    if output.ndim != 2 or len(output) != len(tokens):
        raise NotRun(f"{kernel.name} leaves the model to add up its experts' outputs.")
    got = output[:, : tokens.shape[1]]
    return min(relative_error(got, scale * answer) for scale in (1, kernel.routed_scale))


def _require_working_gpu(engine: Engine, layer: EngineLayer, device: torch.device) -> None:
    """After an illegal access, every later call would fail, far from its cause."""
    try:
        torch.ones(1).to(device).cpu()
    except RuntimeError as error:
        raise _wrong_answer(
            f"{layer.name}: the {layer.backend} kernel of {engine.title} "
            f"{engine.release} crashed the GPU when it was asked for a known answer."
        ) from error


def _wrong_answer(cause: str) -> CheckFailed:
    return CheckFailed(
        cause,
        f"Serve with another kernel or release of the engine. {VARIABLE}=0 leaves out this check.",
        code="wrong_answer",
    )


def _describe(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)[:-5:-1]
    places = ", from ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]} (at {places})"
