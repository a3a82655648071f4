"""The repairs of a config. Each needs only configs and tensors' names, so `verify` can redo it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from moeconv.checkpoint.families import UNKNOWN, find_family
from moeconv.checkpoint.files.config import CONFIG, QUANT_CONFIG, Config, Json
from moeconv.checkpoint.guards.settings import as_list, as_object
from moeconv.checkpoint.modules import PROJECTIONS, Module
from moeconv.engines.configs import quant_config
from moeconv.engines.configs.reading import (
    AUTO_ROUND,
    MODELOPT,
    SECTION,
    Reading,
    edited,
    text_place,
)
from moeconv.engines.configs.schemes import (
    COMPRESSED,
    FP8,
    MIXED,
    Schemes,
    expects_fp4,
    marks_mxfp4,
)
from moeconv.engines.engine import Engine
from moeconv.errors import abbreviate
from moeconv.formats import FORMATS, FP8_BLOCK, MXFP4, NVFP4

_BLOCK = list(FP8_BLOCK.parts["scales"].block)
_LIST_KEYS = ("ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert")


@dataclass(frozen=True)
class Mended:
    config: Config
    cause: str
    stock: str = "refuses"


@dataclass(frozen=True)
class Step:
    name: str  # as the manifest records it
    # Given the modules that pass through. None if the config does not have what it mends.
    mend: Callable[[Reading, Sequence[Module]], Mended | None]
    # Whether that is a fault, given the experts that are converted and their formats.
    needed: Callable[[Reading, Sequence[tuple[Module, str]]], bool] = lambda *_: True


def _all_are(format: str) -> Callable[[Reading, Sequence[tuple[Module, str]]], bool]:
    return lambda _, experts: all(own == format for _, own in experts)


def _is_misfit(reading: Reading, experts: Sequence[tuple[Module, str]]) -> bool:
    schemes = Schemes(reading)
    found = ((schemes.of(module), format) for module, format in experts if schemes.known)
    return any(scheme and not scheme.takes(format) for scheme, format in found)


def _drop_stale_section(reading: Reading, modules: Sequence[Module]) -> Mended | None:
    """ModelOpt leaves the section of the model that it started from, and the engines prefer it."""
    config = reading.config
    if reading.file != CONFIG or reading.algorithm or not quant_config.declared_algorithm(config):
        return None
    for place in (CONFIG,), text_place(config):
        config = edited(config, place, {SECTION: None})
    if not config.quantization():
        return None
    return Mended(config, f"{CONFIG} says {reading.method}, and hides {QUANT_CONFIG}")


def _name_modelopt(reading: Reading, modules: Sequence[Module]) -> Mended | None:
    section, separate = reading.section, reading.file == QUANT_CONFIG
    if not reading.method.startswith(MODELOPT) or not reading.algorithm:
        return None
    if quant_config.is_foreign(reading.config):
        return None
    if not reading.facts.mistakes_modelopt(section, separate):
        return None
    method = f"{MODELOPT}_mixed" if reading.algorithm == MIXED else MODELOPT
    cause = f"the engine cannot tell the method from {reading.file}"
    if not separate:
        return Mended(reading.with_settings(quant_method=method), cause)
    flat = {key: value for key, value in section.items() if key != "exclude_modules"}
    flat |= {"quant_method": method, "ignore": as_list(section.get(reading.list_key))}
    flat["kv_cache_scheme"] = quant_config.cache_scheme(reading.config)
    return Mended(edited(reading.config, (CONFIG,), {SECTION: flat}), cause)


def _auto_round(reading: Reading, types: tuple[str, ...], section: Json) -> Mended | None:
    data_type = reading.section.get("data_type")
    if reading.method != AUTO_ROUND or data_type not in types:
        return None
    config = edited(reading.config, reading.place[:-1], {reading.place[-1]: section})
    return Mended(config, f"the engines run no experts in AutoRound's {data_type}")


def _plain(modules: Sequence[Module]) -> list[str]:
    pieces = (name for m in modules for name, scaled in m.pieces.items() if not scaled)
    return [name for name in pieces if "norm" not in name.rpartition(".")[2]]


def _auto_round_nvfp4(reading: Reading, modules: Sequence[Module]) -> Mended | None:
    """Its tensors are compressed-tensors' already."""
    fp4 = {"num_bits": 4, "type": "float", "symmetric": True}
    fp4 |= {"strategy": "tensor_group", "group_size": 16}
    inputs = fp4 | {"dynamic": "local"} if reading.section.get("act_bits") == 4 else None
    group = {
        "targets": ["Linear"],
        "weights": fp4 | {"dynamic": False},
        "input_activations": inputs,
    }
    section = {"quant_method": COMPRESSED, "format": f"{NVFP4.name}-pack-quantized"}
    groups = {"config_groups": {"group_0": group}, "ignore": _plain(modules)}
    return _auto_round(reading, ("nv_fp", "nv_fp4"), section | groups)


def _auto_round_fp8(reading: Reading, modules: Sequence[Module]) -> Mended | None:
    section = {"quant_method": FP8, "activation_scheme": "dynamic", "weight_block_size": _BLOCK}
    return _auto_round(reading, ("fp", FP8), section | {"ignored_layers": _plain(modules)})


def _state_block_size(reading: Reading, modules: Sequence[Module]) -> Mended | None:
    if reading.method != FP8 or reading.section.get("weight_block_size"):
        return None
    config = reading.with_settings(weight_block_size=_BLOCK)
    return Mended(config, f"{reading.file} has no weight_block_size", "wrong")


def _state_activation_scheme(reading: Reading, modules: Sequence[Module]) -> Mended | None:
    """With blocks, the engines take only one."""
    section = reading.section
    if reading.method != FP8 or "activation_scheme" in section:
        return None
    if not (section.get("weight_block_size") and reading.names_model):
        return None
    config = reading.with_settings(activation_scheme="dynamic")
    return Mended(config, f"{reading.file} has no activation_scheme")


def _mark_fp8_experts(reading: Reading, modules: Sequence[Module]) -> Mended | None:
    config = reading.config
    if reading.method != FP8 or not reading.is_a(reading.facts.goes_by_expert_dtype):
        return None
    if not expects_fp4(reading):
        return None
    for place in (CONFIG,), text_place(config):
        config = edited(config, place, {"expert_dtype": FP8})
    return Mended(config, f'the experts are FP8, and expert_dtype is not "{FP8}"')


def _mark_mxfp4_experts(reading: Reading, modules: Sequence[Module]) -> Mended | None:
    facts = reading.facts
    if reading.method != FP8 or marks_mxfp4(reading):
        return None
    if reading.is_a(facts.goes_by_expert_dtype + facts.goes_by_tensors):
        return None
    key = next(iter(facts.mxfp4_keys))
    config = reading.with_settings(**{key: MXFP4.name})
    return Mended(config, f'the experts are MXFP4, and {key} is not "{MXFP4.name}"')


def unlisted(reading: Reading, modules: Sequence[Module]) -> list[Module]:
    """Those that are not quantized, and that the engine would build quantized."""
    schemes = Schemes(reading)
    if not (schemes.known and reading.exclusion) or quant_config.is_foreign(reading.config):
        return []
    plain = (m for m in modules if not m.quantized and reading.follows_config(m))
    return [m for m in plain if schemes.of(m) and not reading.leaves_out(m)]


def _exclude(reading: Reading, modules: Sequence[Module]) -> Mended | None:
    if not (wrong := unlisted(reading, modules)):
        return None
    assert reading.exclusion
    names = []
    for module in wrong:
        if not module.experts:
            listing = [*module.pieces, module.name]
        elif reading.exclusion.experts:
            listing = [module.name]
        else:  # by the first expert's matrices, which not every model's code names as stored
            listing = [*module.pieces, *(f"{module.name}.0.{own}" for own in PROJECTIONS)]
        names += [own for name in listing for own in (name, reading.own_name(name))]
    key, section = reading.list_key, reading.section
    listed: object
    if reading.method == AUTO_ROUND:
        listed = as_object(section.get(key)) | {name: {"bits": 16} for name in names}
    else:  # a new list must not hide one that another engine reads
        lists = (section.get(other) for other in (key, *_LIST_KEYS))
        old = [entry for entry in as_list(next(filter(None, lists), [])) if type(entry) is str]
        listed = list(dict.fromkeys(old + names))
    shown = abbreviate([m.name if m.experts else min(m.pieces) for m in wrong], 2)
    cause = f"{reading.file} calls {shown} quantized, and the tensors are not"
    return Mended(reading.with_settings(**{key: listed}), cause, _stock(reading, wrong))


def _stock(reading: Reading, wrong: Sequence[Module]) -> str:
    """Packed weights have another shape. Into FP8 ones the engines cast, and have no scale."""
    # vLLM looks AutoRound's linears up in the source's files, though it finds none in shards.
    if wrong[0].draft or reading.method == AUTO_ROUND or find_family(reading.config) is UNKNOWN:
        return "unknown"
    formats = {name for s in map(Schemes(reading).of, wrong) if s for name in s.formats}
    return "refuses" if any(FORMATS[name].codes.block[1] > 1 for name in formats) else "wrong"


def _exclude_linears(reading: Reading, modules: Sequence[Module]) -> Mended | None:
    return _exclude(reading, [m for m in modules if not (m.draft or m.experts)])


def _exclude_experts(reading: Reading, modules: Sequence[Module]) -> Mended | None:
    return _exclude(reading, [m for m in modules if m.experts and not m.draft])


def _exclude_drafts(reading: Reading, modules: Sequence[Module]) -> Mended | None:
    return _exclude(reading, [m for m in modules if m.draft])


# In order. The lists come last, since they are read by the method that the others settle.
METHOD_STEPS = (
    Step("drop_stale_section", _drop_stale_section, _is_misfit),
    Step("name_modelopt_method", _name_modelopt),
    Step("auto_round_as_compressed_tensors", _auto_round_nvfp4, _all_are(NVFP4.name)),
    Step("auto_round_as_fp8", _auto_round_fp8, _all_are(FP8_BLOCK.name)),
    Step("state_block_size", _state_block_size, _all_are(FP8_BLOCK.name)),
    Step("state_activation_scheme", _state_activation_scheme),
    Step("mark_fp8_experts", _mark_fp8_experts, _all_are(FP8_BLOCK.name)),
    Step("mark_mxfp4_experts", _mark_mxfp4_experts, _all_are(MXFP4.name)),
)
EXCLUDE_LINEARS = Step("exclude_linears", _exclude_linears)
EXCLUDE_EXPERTS = Step("exclude_experts", _exclude_experts)
EXCLUDE_DRAFTS = Step("exclude_draft", _exclude_drafts)
STEPS = (*METHOD_STEPS, EXCLUDE_LINEARS, EXCLUDE_EXPERTS, EXCLUDE_DRAFTS)


def repaired(
    engine: Engine,
    config: Config,
    names: Collection[str],
    modules: Sequence[Module],
    wanted: Callable[[Step, Reading], bool],
) -> tuple[Config, dict[str, Mended]]:
    """The config after the wanted steps, and those that changed it. `names` are of common/."""
    done = {}
    for step in STEPS:
        if step is EXCLUDE_LINEARS:
            config = quant_config.completed(config, names)
        reading = Reading(engine, config)
        if wanted(step, reading) and (mended := step.mend(reading, modules)):
            config, done[step.name] = mended.config, mended
    return config, done
