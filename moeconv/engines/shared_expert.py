"""The engines split a shared expert by TP, and refuse to split its FP8 blocks."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.sizes import Sizes, shared_size, with_shared_size
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.modules import is_draft
from moeconv.engines.configs.reading import Reading
from moeconv.engines.engine import Engine
from moeconv.engines.layer_context import EngineArgs
from moeconv.errors.problems import Problem
from moeconv.experts import ceil_div, round_up
from moeconv.io.header import Entry
from moeconv.shards.manifest import Manifest

_SCALES = re.compile(r"(.*\.shared?_experts?\.(?:down_proj|w2))\.(?:weight_)?scale(?:_inv)?")
_BLOCK = 128


def _widths(config: Config, tensors: Mapping[str, Entry]) -> dict[str, int]:
    """Of each shared expert that is in blocks, by its down projection."""
    widths = {}
    for match in filter(None, (_SCALES.fullmatch(name) for name in tensors if ".share" in name)):
        codes, scales = tensors.get(f"{match[1]}.weight"), tensors[match[0]]
        if not codes or len(codes.shape) != 2 or is_draft(config, match[1]):
            continue
        if tuple(ceil_div(size, _BLOCK) for size in codes.shape) == scales.shape:
            widths[match[1]] = codes.shape[1]
    return widths


def _source_widths(model: Model) -> dict[str, int]:
    if "shared_widths" not in vars(model):  # kept, as the model's properties are
        vars(model)["shared_widths"] = _widths(model.config, model.weights.tensors)
    return dict(vars(model)["shared_widths"])


def _ranks(engine: Engine, manifest: Manifest, config: Config, asked: EngineArgs | None) -> int:
    """Those that it is split over. A family's code may pad it, or be told to keep it whole."""
    parallel = asked.parallel if asked else manifest.parallel
    asked = asked or EngineArgs(parallel, all_to_all=engine.usual_all_to_all(parallel))
    reading, facts = Reading(engine, config), engine.configs
    whole = (name for name, types in facts.whole_shared_expert.items() if reading.is_a(types))
    told = any(asked.environment.get(name, "").lower() in ("1", "true") for name in whole)
    if asked.all_to_all or told or reading.is_a(facts.pads_shared_expert):
        return 1
    return parallel.ranks if engine.mixes_tp_and_ep else parallel.tp


def shared_problem(
    engine: Engine, manifest: Manifest, model: Model, config: Config, asked: EngineArgs | None
) -> Problem | None:
    """`config` is the one that the engine will read. `asked`: by a launch command."""
    tp, prefix = _ranks(engine, manifest, config, asked), next(iter(manifest.layers))
    spec = manifest.layers[prefix]
    size, grown = spec.config_intermediate(manifest.moe_tp), None
    if size != spec.intermediate and Sizes(model.config).shared_follows(prefix):
        grown = size * config.shared_experts
    elif shared_size(config) != shared_size(model.config):
        grown = shared_size(config)
    for module, width in _source_widths(model).items():
        if (blocks := ceil_div(grown or width, _BLOCK)) % tp:
            return Problem(
                "unservable",
                f"{engine.title} cannot split the {blocks} FP8 blocks of {module} over {tp} ranks.",
                "Use a TP size that divides that.",
            )
    return None


def stock_shared_problem(
    engine: Engine, manifest: Manifest, model: Model, asked: EngineArgs
) -> Problem | None:
    """With the source's shared expert, which padding has not widened."""
    layers = {p: replace(spec, engine_pads=True) for p, spec in manifest.layers.items()}
    return shared_problem(engine, replace(manifest, layers=layers), model, model.config, asked)


def with_whole_blocks(
    engine: Engine, manifest: Manifest, model: Model, config: Config, asked: EngineArgs | None
) -> Config:
    """Where the shared expert has a size of its own: the least that gives ranks whole blocks."""
    size, tp = shared_size(config), _ranks(engine, manifest, config, asked)
    if not size or set(_source_widths(model).values()) != {size} or not ceil_div(size, _BLOCK) % tp:
        return config
    return with_shared_size(config, round_up(size, _BLOCK * tp))


def alignment_for_whole_blocks(
    engine: Engine, manifest: Manifest, model: Model, config: Config, asked: EngineArgs | None
) -> int | None:
    """Where the routed experts' size is its size too, so that they must grow with it."""
    follows = Sizes(model.config).shared_follows(next(iter(manifest.layers)))
    if not (follows and shared_problem(engine, manifest, model, config, asked)):
        return None
    tp = _ranks(engine, manifest, config, asked)
    return _BLOCK * tp // math.gcd(tp, manifest.moe_tp * config.shared_experts)


def with_stored_size(source: Config, served: Config, tensors: Mapping[str, Entry]) -> Config:
    """For `verify`: the source's config with an output's shared size, if its tensors have that."""
    size = shared_size(served)
    fits = size != shared_size(source) and set(_widths(served, tensors).values()) == {size}
    return with_shared_size(source, size) if fits else source
