"""The configs that an engine will read, and the manifest's maths, are those of the source."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from moeconv.checkpoint.config import CONFIG, INTERMEDIATE_KEYS, SHARED_SIZE_KEY, Config
from moeconv.checkpoint.families import UNKNOWN, find_family
from moeconv.checkpoint.families.family import named_activation
from moeconv.checks.report import Failure
from moeconv.engines import quant_config as naming
from moeconv.errors import CheckFailed, Refusal, abbreviate
from moeconv.experts import Activation
from moeconv.runtime.progress import warn
from moeconv.shards.manifest import COMMON, Manifest
from moeconv.shards.output import Output

T = TypeVar("T")

_ABSENT = object()


def check_configs(output: Output) -> list[Failure]:
    """Against the copies in origin/, so that it needs no source."""
    manifest = output.manifest
    try:
        served, original = output.served_config(), output.source_config()
        renamed = not manifest.unservable or served.quantization() != original.quantization()
        if naming.is_foreign(original) and renamed:
            original = naming.renamed(manifest, original, list(output.entries(COMMON)))
        sizes = {manifest.moe_tp * spec.rank_intermediate for spec in manifest.layers.values()}
        problems = config_differences(served, original, sizes)
        stated = served.integer(*INTERMEDIATE_KEYS)
        if not manifest.unservable and stated is not None and {stated} != sizes:
            problems.append(f"{CONFIG} gives an intermediate size of {stated}, not {min(sizes)}.")
        problems += _other_activation(manifest, original)
    except (CheckFailed, Refusal) as error:
        problems = [str(error)]
    else:
        _advise_on_routing(manifest, original)
    return [Failure("checksums", problem) for problem in problems]


def require_same_maths(output: Output, source: Config, label: str) -> None:
    """Both configs are read by today's rules, so what a release has learned does not count."""
    prefix = next(iter(output.manifest.layers)).removesuffix(".experts")

    def maths(config: Config) -> dict[str, object]:
        family = find_family(config)
        return {
            "activation": _or_none(lambda: family.activation(config)),
            "routing": _or_none(lambda: family.routing(config, prefix)),
        }

    try:
        ours, theirs = maths(output.source_config()), maths(source)
    except CheckFailed:  # the other checks report that
        return
    for key in (key for key in ours if ours[key] != theirs[key]):
        raise Refusal(
            f"{label} is not the source of {output.path}: its {CONFIG} gives the {key} "
            f"{theirs[key]}, not {ours[key]}."
        )


def config_differences(served: Config, original: Config, padded_sizes: set[int]) -> list[str]:
    allowed = dict.fromkeys(INTERMEDIATE_KEYS, padded_sizes)
    if original.repeats_shared_size:
        allowed[SHARED_SIZE_KEY] = {size * original.shared_experts for size in padded_sizes}
    problems = [f"{name} is missing." for name in original.files if name not in served.files]
    for name, document in served.files.items():
        keys = [
            ".".join(path)[:80]
            for path, value in _differences(document, original.files.get(name, {}))
            if not (type(value) is int and value in allowed.get(path[-1], ()))
        ]
        if keys:
            problems.append(f"{name} differs from the source's in {abbreviate(keys)}.")
    return problems


def _differences(
    found: Any, wanted: Any, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(found, dict) and isinstance(wanted, dict):
        for key in found | wanted:
            yield from _differences(found.get(key, _ABSENT), wanted.get(key, _ABSENT), (*path, key))
    elif found != wanted and repr(found) != repr(wanted):  # a NaN is not equal to itself
        yield path, found


def _other_activation(manifest: Manifest, config: Config) -> list[str]:
    """An earlier release may not have known the family, so its reading only gets a warning."""
    own = _or_none(lambda: find_family(config).activation(config))
    for taken in dict.fromkeys(spec.activation for spec in manifest.layers.values()):
        if taken == own or not taken.known:
            continue
        if override := manifest.activation_override:
            named = _or_none(lambda: named_activation(override.strip().lower(), config))
            explained = named is None or named.name == taken.name
        else:
            explained = own is None or taken == _or_none(lambda: UNKNOWN.activation(config))
        difference = (
            f"The shards' activation is {_text(taken)}, and {CONFIG} gives "
            f"{_text(own) if own else 'one that moeconv cannot read in full'}."
        )
        if not explained:
            return [difference]
        warn([difference])
    return []


def _advise_on_routing(manifest: Manifest, config: Config) -> None:
    """It changes no byte of the shards, and an engine takes it from the config."""
    prefix, spec = next(iter(manifest.layers.items()))
    today = _or_none(lambda: find_family(config).routing(config, prefix.removesuffix(".experts")))
    known = today and "unknown" not in (today.method, spec.routing.method)
    if known and today != spec.routing:
        warn([f"The manifest's routing is {spec.routing}, but {CONFIG} is now read as {today}."])


def _or_none(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except Refusal:
        return None


def _text(activation: Activation) -> str:
    constants = [f"{key} {value:g}" for key, value in activation.constants.items()]
    return activation.name + (f" ({', '.join(constants)})" if constants else "")
