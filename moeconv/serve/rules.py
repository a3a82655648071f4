"""What a loader decides from a manifest alone. `check` asks the same, so this needs no torch."""

from dataclasses import replace

from moeconv.engines.engine import Engine
from moeconv.engines.servability import binding_problem
from moeconv.shards.manifest import Manifest
from moeconv.shards.reading import Shards
from moeconv.shards.source_digests import config_digests
from moeconv.targets.gpus import ANY_ARCH
from moeconv.targets.portable import PORTABLE


def as_portable(manifest: Manifest) -> Manifest:
    """As it would be if the same slices had been left in checkpoint form."""
    if not manifest.kernel_ready:
        return manifest
    layers = {
        prefix: replace(spec, layout_version=1, scale_dtype=spec.scale_dtype or "F32")
        for prefix, spec in manifest.layers.items()
    }
    return replace(manifest, backend=PORTABLE, arch=ANY_ARCH, layers=layers)


def has_source_configs(output: Shards) -> bool:
    """By digests, as a node need not have origin/."""
    recorded = output.manifest.source_digests
    configs = {name: digest for name, digest in recorded.items() if name.endswith(".json")}
    return configs == config_digests(output.served_config())


def mismatch(
    engine: Engine, manifest: Manifest, prefix: str, arch: str, kernel: str, location: str
) -> str | None:
    """Why the engine will not take kernel-ready bytes, if that is plain without a proof."""
    target = manifest.target(prefix)
    if not target.kernel_ready:
        return None
    if problem := binding_problem(engine, manifest):
        return problem.cause
    binding = engine.bindings[manifest.backend, manifest.layers[prefix].format]
    for what, ours, theirs, fits in (
        ("GPU", manifest.arch, arch, manifest.runs_on(arch)),
        ("backend", binding.backend, kernel, False),
        ("engine", manifest.engine, engine.name, not target.engines),
    ):
        if not fits and ours != theirs:
            return f"The {what} is {ours} in {location}, but {theirs} here."
    return None
