"""The configs that an engine will read, and the manifest's maths, are those of the source."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from moeconv.checkpoint.describe import stated_routing
from moeconv.checkpoint.experts.names import layer_number
from moeconv.checkpoint.families import UNKNOWN, Family, find_family
from moeconv.checkpoint.families.family import named_activation
from moeconv.checkpoint.files.config import QUANT_CONFIG, SHARED_SIZE_KEY, Config
from moeconv.checkpoint.files.sizes import INTERMEDIATE, Sizes
from moeconv.checkpoint.modules import find_modules
from moeconv.checks.report import Failure
from moeconv.engines.configs import quant_config as naming
from moeconv.engines.configs.reading import Reading
from moeconv.engines.configs.repairs import STEPS, Step, repaired
from moeconv.engines.serving import ENGINES
from moeconv.engines.shared_expert import with_stored_size
from moeconv.errors import CheckFailed, Refusal, abbreviate
from moeconv.experts import Activation, Routing
from moeconv.runtime.progress import warn
from moeconv.shards.manifest import COMMON, Manifest
from moeconv.shards.reading import Shards

T = TypeVar("T")

_ABSENT = object()


def check_configs(output: Shards) -> list[Failure]:
    """Against the copies in origin/, so that it needs no source."""
    manifest = output.manifest
    try:
        served, original = output.served_config(), output.source_config()
        common = list(output.entries(COMMON))
        original, problems = _with_recorded_repairs(manifest, original, common)
        renamed = not manifest.unservable or served.quantization() != original.quantization()
        if naming.is_foreign(original) and renamed:
            original = naming.renamed(manifest, original, common)
        original = with_stored_size(original, served, output.entries(COMMON))
        sizes = {spec.config_intermediate(manifest.moe_tp) for spec in manifest.layers.values()}
        problems += _beyond_padding(served, original, sizes, common)
        problems += [] if manifest.unservable else _other_size(manifest, served)
        problems += _other_activation(manifest, original)
    except (CheckFailed, Refusal) as error:
        problems = [str(error)]
    else:
        _advise_on_routing(manifest, original)
    return [Failure("checksums", problem) for problem in problems]


def require_same_maths(output: Shards, source: Config, label: str) -> None:
    """Both configs are read by today's rules, so what a release has learned does not count."""
    try:
        original = output.source_config()
    except CheckFailed:  # the other checks report that
        return
    for prefix in output.manifest.layers:
        for what, read in (("activation", _activation), ("routing", _routing)):
            ours, theirs = (read(find_family(c), c, prefix) for c in (original, source))
            if ours != theirs:
                raise Refusal(
                    f"{label} is not the source of {output.label}: its {source.name} gives the "
                    f"{what} {theirs}, not {ours}.",
                    code="other_source",
                )


def _activation(family: Family, config: Config, prefix: str) -> Activation | None:
    return _or_none(lambda: family.activation(family.view(config, layer_number(prefix))))


def _routing(family: Family, config: Config, prefix: str) -> Routing | None:
    return _or_none(lambda: stated_routing(family, config, prefix))


def _other_size(manifest: Manifest, served: Config) -> list[str]:
    sizes = Sizes(served)
    for prefix, spec in manifest.layers.items():
        padded = spec.config_intermediate(manifest.moe_tp)
        if (stated := sizes.stated(INTERMEDIATE, prefix, padded)) not in (None, padded):
            return [f"{served.name} gives an intermediate size of {stated}, not {padded}."]
    return []


def _with_recorded_repairs(
    manifest: Manifest, original: Config, common: Collection[str]
) -> tuple[Config, list[str]]:
    recorded = {repair.step for repair in manifest.repairs}
    if not recorded or manifest.engine not in ENGINES:
        return original, []
    modules = find_modules(original, common)
    config, done = repaired(
        ENGINES[manifest.engine], original, common, modules, lambda step, _: step.name in recorded
    )
    idle = [step.name for step in STEPS if step.name in recorded - done.keys()]
    return config, [
        f"The manifest records {name}, which the source does not need." for name in idle
    ]


def config_differences(
    served: Config, original: Config, padded_sizes: set[int], common: Collection[str]
) -> list[str]:
    """For what `pad` wrote, which names no engine: it may have the repairs for any one."""
    if not (problems := _beyond_padding(served, original, padded_sizes, common)):
        return []
    modules = find_modules(original, common)

    def is_made(step: Step, reading: Reading) -> bool:
        return not step.mend(Reading(reading.engine, served), modules)

    for engine in ENGINES.values():
        config, _ = repaired(engine, original, common, modules, is_made)
        problems = min(_beyond_padding(served, config, padded_sizes, common), problems, key=_length)
    return problems


def _length(problems: list[str]) -> int:
    return sum(map(len, problems))


def _beyond_padding(
    served: Config, original: Config, padded_sizes: set[int], common: Collection[str]
) -> list[str]:
    if served.files.get(QUANT_CONFIG) != original.files.get(QUANT_CONFIG):
        original = naming.completed(original, common)  # which the first release did not do

    def is_padding(key: str, value: Any) -> bool:
        if key == SHARED_SIZE_KEY and original.repeats_shared_size:
            return value in {size * original.shared_experts for size in padded_sizes}
        names_size = INTERMEDIATE.may_be(key) or key == original.spelling("intermediate_size")
        return names_size and value in padded_sizes

    problems = [f"{name} is missing." for name in original.files if name not in served.files]
    for name, document in served.files.items():
        keys = [
            ".".join(path)[:80]
            for path, value in _differences(document, original.files.get(name, {}))
            if not (type(value) is int and is_padding(path[-1], value))
        ]
        if keys:
            problems.append(
                f"{name} differs from the source's in {abbreviate([*dict.fromkeys(keys)])}."
            )
    return problems


def _differences(
    found: Any, wanted: Any, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(found, dict) and isinstance(wanted, dict):
        for key in found | wanted:
            yield from _differences(found.get(key, _ABSENT), wanted.get(key, _ABSENT), (*path, key))
    elif isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
        if found != wanted:
            for item, other in zip(found, wanted, strict=True):
                yield from _differences(item, other, path)
    elif found != wanted and repr(found) != repr(wanted):  # a NaN is not equal to itself
        yield path, found


def _other_activation(manifest: Manifest, config: Config) -> list[str]:
    """An earlier release may not have known the family, so its reading only gets a warning."""
    family = find_family(config)
    earlier = (UNKNOWN, dataclasses.replace(family, defaults={}))
    pairs = {(s.activation, _activation(family, config, p)): p for p, s in manifest.layers.items()}
    for (taken, own), prefix in pairs.items():
        if taken == own or not taken.known:
            continue
        if override := manifest.activation_override:
            named = _or_none(lambda: named_activation(override.strip().lower(), config))
            explained = named is None or named.name == taken.name
        else:
            explained = own is None or taken in (_activation(f, config, prefix) for f in earlier)
        difference = (
            f"The shards' activation is {_text(taken)}, and {config.name} gives "
            f"{_text(own) if own else 'one that moeconv cannot read in full'}."
        )
        if not explained:
            return [difference]
        warn([difference])
    return []


def _advise_on_routing(manifest: Manifest, config: Config) -> None:
    """It changes no byte of the shards, and an engine takes it from the config."""
    prefix, spec = next(iter(manifest.layers.items()))
    today = _routing(find_family(config), config, prefix)
    if today is None or "unknown" in (today.method, spec.routing.method):
        return
    if dataclasses.replace(today, bias=spec.routing.bias) != spec.routing:  # the tensors name that
        warn(
            [f"The manifest's routing is {spec.routing}, but {config.name} is now read as {today}."]
        )


def _or_none(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except Refusal:
        return None


def _text(activation: Activation) -> str:
    constants = [f"{key} {value:g}" for key, value in activation.constants.items()]
    return activation.name + (f" ({', '.join(constants)})" if constants else "")
