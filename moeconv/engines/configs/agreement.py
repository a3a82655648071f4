"""Holding a source's tensors against the config that an engine will build the model from."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from moeconv.checkpoint.dialects.dialect import Kind
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.towers import tower_of
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.modules import (
    Module,
    experts_module,
    find_modules,
    is_draft,
    matrices,
    stored_formats,
)
from moeconv.engines.configs import quant_config
from moeconv.engines.configs.reading import AUTO_ROUND, MODELOPT, Reading, is_head
from moeconv.engines.configs.repairs import EXCLUDE_DRAFTS, Step, repaired
from moeconv.engines.configs.schemes import FP8, Schemes
from moeconv.engines.engine import Engine
from moeconv.engines.layer_context import EngineArgs
from moeconv.engines.serving import ENGINES
from moeconv.errors.problems import GET_AGAIN, Code, Problem
from moeconv.formats import FORMATS
from moeconv.formats.dtypes import FLOATS
from moeconv.shards.changes import Repair

_ROUTER = re.compile(r"[0-9]\.(\w+\.)?(gate|router|router\.layer|shared_expert_gate)$")
_PAIR: tuple[Kind, Kind] = ("codes", "scales")
_ONE_REVISION = "Get the configs and the weights from one revision."


@dataclass(frozen=True)
class Agreement:
    config: Config  # repaired
    repairs: list[Repair]
    problems: list[Problem]  # of the source: refused, whatever the backend
    load_problem: Problem | None  # what the engine would stop at
    every_problem: list[Problem]  # of which `problems` has one of each code


def agreement(engine: Engine, model: Model, engine_args: EngineArgs | None) -> Agreement:
    """It depends on no backend or size, so it is kept with the model, as its properties are."""
    drafts = engine_args.drafts if engine_args else None
    key = engine.name, engine.release, drafts
    found: dict[object, Agreement] = vars(model).setdefault("agreements", {})
    if key not in found:
        found[key] = _hold(engine, model, drafts)
    return found[key]


def _hold(engine: Engine, model: Model, drafts: bool | None) -> Agreement:
    names = [entry.name for entry in model.common]
    modules = find_modules(model.config, names)
    experts = [(_as_module(layer), layer.format.name) for layer in model.layers.values()]

    def wanted(step: Step, reading: Reading) -> bool:
        return drafts is not False if step is EXCLUDE_DRAFTS else step.needed(reading, experts)

    config, done = repaired(engine, model.config, names, modules, wanted)
    repairs = [Repair(step, mended.cause, mended.stock) for step, mended in done.items()]
    schemes = Schemes(Reading(engine, config))
    loaded = [module for module in modules if drafts is not False or not module.draft]
    problems = [*_missing_tensors(model, schemes, loaded, drafts)]
    stop = None
    if not quant_config.is_foreign(config):  # or its config is written anew, from the tensors
        stop = _unknown_method(engine, schemes.reading) or _misfit(engine, schemes, experts)
        if schemes.known and not stop:
            problems += _mismatches(engine, model, schemes, [*(m for m, _ in experts), *loaded])
    # One of each code is enough. By name, the one that no --allow lets through comes first.
    first = {problem.code: problem for problem in reversed(problems)}
    return Agreement(config, repairs, [first[code] for code in sorted(first)], stop, problems)


def _as_module(layer: SourceLayer) -> Module:
    patterns = (group.pattern for group in layer.tensor_groups)
    firsts = (f"0.{pattern.projection}" for pattern in patterns if not pattern.stacked)
    return experts_module(layer.prefix, firsts, scaled=True)


def _unknown_method(engine: Engine, reading: Reading) -> Problem | None:
    """Why the engine would stop at the config itself."""
    facts, section, method = reading.facts, reading.section, reading.method
    if not section:
        return None
    key, known = "quant_method", method in facts.methods
    if method.startswith(MODELOPT):
        key, known = "quant_algo", reading.algorithm in facts.algorithms
    elif method == AUTO_ROUND:
        key, known = "data_type", str(section.get("data_type")).startswith(facts.auto_round_types)
    elif method == FP8 and reading.names_model and "activation_scheme" not in section:
        return Problem(
            "unservable",
            f"{engine.title} needs an activation_scheme in {reading.file}.",
            'Add "static" if the checkpoint has input scales, and else "dynamic".',
        )
    if known:
        return None
    return Problem(
        "unservable",
        f"{engine.title} runs no experts under {reading.file}'s {key}, "
        f"{str(section.get(key))[:60]!r}.",
        "Export the model in ModelOpt's or compressed-tensors' format.",
    )


def _misfit(
    engine: Engine, schemes: Schemes, experts: Sequence[tuple[Module, str]]
) -> Problem | None:
    for module, format in experts:
        if schemes.known and (scheme := schemes.of(module)) and not scheme.takes(format):
            return Problem(
                "unservable",
                f"By {schemes.reading.file}, {engine.title} takes {module.name} for "
                f"{scheme.formats[0]}, but it is {format}.",
                _ONE_REVISION,
            )
    return None


def _missing_tensors(
    model: Model, schemes: Schemes, modules: Sequence[Module], drafts: bool | None
) -> Iterator[Problem]:
    """An engine leaves a quantized linear's absent tensor uninitialised, and starts."""
    reading, tensors = schemes.reading, model.weights.tensors
    stored = matrices(entry.name for entry in model.common)
    owners = {piece: module for module in modules for piece in module.pieces}
    usual = _usual_suffixes(model, stored)
    for name, kinds in stored.items():
        if "embed" in name:  # a table may be in FP8 with no scale, or share one with others
            continue
        module = owners.get(name) or Module(name, {name: True})
        codes, scales = (tensors.get(kinds.get(kind, "")) for kind in _PAIR)
        needed: list[Kind] = []
        if not codes:
            needed = ["codes"] if ".weight_" in kinds.get("scales", "") else []
        elif any(codes.dtype in format.codes.dtypes for format in FORMATS.values()):
            needed = ["scales"] if len(codes.shape) > 1 else []
            formats = stored_formats(codes, scales) if scales else []
            if formats and all(f.scales and f.has_global_scale for f in formats):
                needed.append("global_scale")
            linear = name in owners and not module.experts
            if linear and schemes.known and (scheme := schemes.of(module)) and scheme.calibrated:
                needed += ["input_scale"] if scheme.takes(*(f.name for f in formats)) else []
        if not (absent := next((kind for kind in needed if kind not in kinds), None)):
            continue
        draft = is_draft(model.config, name)
        if draft and drafts is False:
            continue
        sure = reading.follows_config(module) or (scales and not tower_of(name))
        code: Code = "missing_tensor" if sure and (drafts or not draft) else "module_mismatch"
        remedy = GET_AGAIN
        if absent == "input_scale":
            remedy += f" If only its weights are quantized, make {reading.file} say so."
        whose = "the draft's" if draft else "that"
        cause = f"{name}.{usual[absent]} is missing, and {whose} linear is wrong without it."
        yield Problem(code, cause, remedy)


def _usual_suffixes(model: Model, stored: dict[str, dict[Kind, str]]) -> dict[Kind, str]:
    """How this checkpoint spells each kind: as its other linears do, or else its experts."""
    usual: dict[Kind, str] = {"codes": "weight", "scales": "weight_scale"}
    usual |= {"global_scale": "weight_scale_2", "input_scale": "input_scale"}
    for layer in model.layers.values():
        usual |= {g.pattern.kind: g.pattern.suffix for g in layer.tensor_groups if g.pattern.suffix}
    peers = (kinds for kinds in stored.values() if "scales" in kinds)
    counts = Counter((k, name.rpartition(".")[2]) for kinds in peers for k, name in kinds.items())
    return usual | {kind: suffix for (kind, suffix), _ in reversed(counts.most_common())}


def _mismatches(
    engine: Engine, model: Model, schemes: Schemes, modules: Sequence[Module]
) -> Iterator[Problem]:
    """Quantized modules that the engine would build otherwise. Names tell that, so not surely."""
    stored = matrices(entry.name for entry in model.common)
    for module in modules:
        if module.quantized and (found := _mismatch(engine, model, schemes, module, stored)):
            yield Problem("module_mismatch", *found)


def _mismatch(
    engine: Engine,
    model: Model,
    schemes: Schemes,
    module: Module,
    stored: dict[str, dict[Kind, str]],
) -> tuple[str, str] | None:
    reading, file = schemes.reading, schemes.reading.file
    name = module.name if module.experts else next(p for p, own in module.pieces.items() if own)
    again = "Export the model with it left unquantized."
    if not reading.follows_config(module):
        if model.family is UNKNOWN or reading.method == AUTO_ROUND or not _ROUTER.search(name):
            return None
        able = [n for n, e in ENGINES.items() if Reading(e, reading.config).follows_config(module)]
        other = f" Or give --engine {able[0]}." if able else ""
        return f"{name} is quantized, and {engine.title} never quantizes it.", again + other
    if plain := [piece for piece, scaled in module.pieces.items() if not scaled]:
        cause = f"{name} is quantized and {plain[0]} is not, but {engine.title} fuses them."
        return cause, "Export the model with both quantized, or neither."
    if reading.exclusion and (entry := reading.entry_against(module)):
        cause = f"{name} is quantized, but {entry[:100]!r} in {file} leaves it out."
        return cause, f"Take that entry out of {reading.list_key}, or make it narrower."
    if not (scheme := schemes.of(module)):
        cause = f"{name} is quantized, but by {file} {engine.title} builds it unquantized."
        remedy = again if is_head(name) or not reading.exclusion else _ONE_REVISION
        return (cause, remedy) if schemes.understood else None
    if module.experts:
        return None
    for piece in module.pieces:
        codes, scales = (model.weights.tensors.get(stored[piece].get(k, "")) for k in _PAIR)
        if codes and codes.dtype in FLOATS:
            return f"{piece} has scales, but its weight is {codes.dtype}.", _ONE_REVISION
        formats = [f.name for f in stored_formats(codes, scales)] if codes and scales else []
        if not scheme.takes(*formats):
            cause = f"{piece} is {formats[0]}, but by {file} it is {scheme.formats[0]}."
            return cause, _ONE_REVISION
    return None
