"""All that an unmodified engine would get wrong with a source, under one command."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from moeconv.checkpoint.dialects import quark
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.scalars import Scalars, is_usable, scalar_name
from moeconv.checkpoint.files.config import QUANT_CONFIG
from moeconv.checkpoint.guards.samples import stored_part
from moeconv.checkpoint.model import Model
from moeconv.convert.input_scales import can_fill, unusable_names
from moeconv.engines.configs import quant_config
from moeconv.engines.configs.reading import Reading
from moeconv.engines.configs.schemes import COMPRESSED, FP8
from moeconv.engines.engine import Engine
from moeconv.engines.layer_context import (
    AUTO,
    MISPLACED_SCALES,
    SPLIT_REFUSED,
    LayerContext,
    ScaleFault,
    Verdict,
)
from moeconv.engines.shared_expert import stock_shared_problem
from moeconv.errors import abbreviate
from moeconv.errors.problems import Code, Problem
from moeconv.launch.command import Launch
from moeconv.launch.syntax import Flaw
from moeconv.shards.manifest import Manifest

_CODES: dict[ScaleFault, Code] = {
    "untied": "unequal_scales",
    "input_missing": "missing_tensor",
    "input_largest": "bad_values",
    "input_zero": "bad_values",
}


class Finding(NamedTuple):
    code: Code
    verdict: Verdict


def unknown_names(launch: Launch, strict: bool = False) -> Iterator[Flaw]:
    """Backends that no known release has; or if `strict`, that the command's own lacks.

    Only one that looks like a slip has changes.
    """
    engine, settings = launch.engine, launch.settings
    if not engine.known:
        return
    for flag in engine.flags.names:
        is_kernel = f"--{flag}" == engine.backend_flag
        if flag in settings.unexpanded or not (is_kernel or settings.written(flag)):
            continue
        name = launch.engine_args.backend if is_kernel else settings.choice(flag, "")
        own = engine.flags.taken(flag, engine.release)
        lenient = not strict and (name in engine.flags.taken(flag) or _is_variant(name, own))
        if name not in own and not lenient:
            close = difflib.get_close_matches(name, own, n=1, cutoff=0.8)
            cause = f"{engine.title} {engine.release} has no --{flag} {name}."
            remedy = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(own)}."
            yield Flaw(Problem("bad_launch", cause, remedy), {flag: close[0]} if close else {})


def _is_variant(name: str, known: list[str]) -> bool:
    """A known name with a word put in, as nightly builds have them, is no slip."""
    words = name.split("_")
    return any("_".join(words[:n] + words[n + 1 :]) in known for n in range(1, len(words) - 1))


def other_method(launch: Launch, model: Model) -> str | None:
    """The command's --quantization, if it is not the config's. An engine stops, or requantizes.

    It overrules the flag for ModelOpt's methods.
    """
    reading = Reading(launch.engine, model.config)
    method = reading.method
    stated = method in (FP8, COMPRESSED, *quark.DIALECT.methods)
    if not stated or "moe_quant_algo" in reading.section:
        return None
    if not launch.settings.written("quantization"):
        return None
    asked = launch.settings.choice("quantization", AUTO)
    if asked.lower().replace("_", "-") in (AUTO, method, *launch.engine.other_kernels):
        return None
    # A family may have its own name for the method, as DeepSeek-V4 has for FP8.
    return None if reading.is_a((asked.removesuffix(f"_{method}"),)) else asked


def method_problem(launch: Launch, model: Model, shards: bool) -> Problem | None:
    """Shards cannot be requantized."""
    if not shards and "quantization" in launch.settings.unexpanded:
        return None
    asked = other_method(launch, model)
    reading, facts = Reading(launch.engine, model.config), launch.engine.flags
    starts = asked in facts.other_methods or reading.is_a(facts.overruling)
    if not asked or (starts and not shards):
        return None
    held = ", which the shards hold" if shards else ""
    return Problem(
        "bad_launch",
        f"--quantization {asked} is not {reading.file}'s {reading.method}{held}.",
        "Leave it out: the engine reads the method from the config.",
    )


def stock_findings(
    engine: Engine,
    model: Model,
    draft: Manifest,
    contexts: list[LayerContext],
    scalars: Mapping[str, Scalars],
) -> list[Finding]:
    """None is "right". `scalars` are those that have been read."""
    split = engine.stock_outcome(contexts)
    is_split = split in (SPLIT_REFUSED, MISPLACED_SCALES)
    found = [Finding("bad_split" if is_split else "unservable", split)]
    found += _scale_findings(engine, model, contexts, scalars)
    found += (Finding("bad_config", each) for each in _config_verdicts(engine, model, draft))
    if draft.allowed:
        doubt = Verdict("unknown", f"--allow let through {abbreviate(draft.allowed)}")
        found.append(Finding("unservable", doubt))
    found += (Finding("bad_values", each) for each in _idle_matrices(model, scalars))
    found += (Finding("bad_launch", Verdict("wrong", s.cause)) for s in engine.switches(contexts))
    if stock_shared_problem(engine, draft, model, contexts[0].engine_args):
        refused = Verdict("refuses", "it cannot split the shared expert's FP8 blocks")
        found.append(Finding("bad_split", refused))
    return [each for each in dict.fromkeys(found) if each.verdict.outcome != "right"]


def scale_faults(
    model: Model, scalars: Mapping[str, Scalars], filled: bool = False
) -> frozenset[ScaleFault]:
    """`filled`: those that remain once `pad` has filled the input scales that it can."""
    found: set[ScaleFault] = set()
    for prefix, layer in model.layers.items():
        own = scalars.get(prefix)
        mended = filled and own and can_fill(layer, own)
        found.update(f for f in _layer_faults(layer, own) if f == "untied" or not mended)
    return frozenset(found)


def _layer_faults(layer: SourceLayer, scalars: Scalars | None) -> Iterator[ScaleFault]:
    if scalars and any((scale != scale[:, :1]).any() for scale in scalars.global_scale.values()):
        yield "untied"
    if not layer.has("input_scale"):
        return
    for gemm in layer.gemms:
        given = np.zeros((layer.experts, len(gemm.roles)), bool)
        for group in layer.find(gemm, "input_scale"):
            experts = slice(None) if group.pattern.stacked else [*group.entries]
            given[experts, group.roles_in(gemm)] = True
        if not given.all():
            yield "input_missing"
        if scalars and (values := scalars.input_scale[gemm][given]).size:
            if not is_usable(values.max()):
                yield "input_largest"
            elif not is_usable(values.min()):
                yield "input_zero"


def _scale_findings(
    engine: Engine, model: Model, contexts: list[LayerContext], scalars: Mapping[str, Scalars]
) -> Iterator[Finding]:
    for fault in sorted(scale_faults(model, scalars)):
        where = ""
        if fault != "untied" and scalars:
            names = (n for p, own in scalars.items() for n in unusable_names(model.layers[p], own))
            kind = [n for n in names if (n in model.weights.tensors) != (fault == "input_missing")]
            where = f" ({abbreviate(kind)})" if kind else ""
        for context in (replace(d, scale_faults=frozenset({fault})) for d in contexts):
            for kernel in engine.kernels(context):
                if verdict := engine.scale_fault(context, kernel):
                    yield Finding(_CODES[fault], verdict._replace(reason=verdict.reason + where))


def _config_verdicts(engine: Engine, model: Model, draft: Manifest) -> Iterator[Verdict]:
    config = model.config
    for repair in draft.repairs:
        yield Verdict.of(repair.stock, repair.cause.removesuffix("."))
    if quant_config.is_foreign(config):
        name = quant_config.declared_algorithm(config)
        yield Verdict("refuses", f"it cannot read experts in ModelOpt's {name}")
    elif engine.configs.demands_whole_file and quant_config.completed(config, ()) != config:
        yield Verdict("refuses", f"{QUANT_CONFIG} lacks its producer, or a key that it needs")


def _idle_matrices(model: Model, scalars: Mapping[str, Scalars]) -> Iterator[Verdict]:
    """ModelOpt exports an all-zero matrix as NaN beside a global scale of 0. One tells for all."""
    idle = (
        (model.layers[prefix], own, gemm, int(expert), int(role))
        for prefix, own in scalars.items()
        for gemm, zero in own.all_zero.items()
        for expert, role in np.argwhere(zero)
    )
    if not (first := next(idle, None)):
        return
    layer, own, gemm, expert, role = first
    name = scalar_name(layer, gemm, "global_scale", expert, role)
    part, part_format = [*layer.format.parts.items()][-1]  # the block scales, or else the codes
    stored = stored_part(model.store, layer, own, gemm, part, expert)[role]
    if part_format.valid and not part_format.valid(stored):
        reason = "that matrix holds NaN, and so does the answer to any token that reaches it"
        yield Verdict("wrong", f"{name} is 0. It keeps the bytes, {reason}")
    else:
        yield Verdict("unknown", f"{name} is 0, and it may divide by that")
