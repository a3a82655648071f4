"""The list of engines, and the command that serves an output in one."""

from collections.abc import Sequence

from moeconv.engines.engine import BackendBinding, Engine
from moeconv.engines.sglang.facts import SGLANG
from moeconv.engines.vllm.facts import VLLM
from moeconv.launch.shell import quoted
from moeconv.shards.manifest import Manifest

ENGINES = {engine.name: engine for engine in (VLLM, SGLANG)}


def bindings(engine: Engine, manifest: Manifest) -> dict[str, BackendBinding]:
    """By layer, for shards that the engine can run."""
    return {
        p: engine.bindings[manifest.backend, spec.format] for p, spec in manifest.layers.items()
    }


def serve_command(manifest: Manifest, location: str, revision: str | None = None) -> str | None:
    """None if the shards were written as unservable, or for an engine of a later release."""
    if manifest.unservable or not (engine := ENGINES.get(manifest.engine)):
        return None
    for prefix, binding in bindings(engine, manifest).items():
        if manifest.layers[prefix].experts % manifest.moe_ep and not binding.uneven_experts:
            return None  # they were made for a launch command with redundant experts
    return command(engine, manifest, location, revision, engine.shard_arguments)


def padded_serve_command(manifest: Manifest, location: str) -> str:
    return command(ENGINES[manifest.engine], manifest, location, None, ())


def command(
    engine: Engine, manifest: Manifest, location: str, revision: str | None, more: Sequence[str]
) -> str:
    used = [(b, manifest.target(p).archs[0]) for p, b in bindings(engine, manifest).items()]
    words = [
        *dict.fromkeys(word for b, arch in used for word in b.environment.get(arch, ())),
        *engine.serve,
        f"./{location}" if location.startswith("-") else location,
        *([f"--revision={revision}"] if revision else []),
        *more,
        *engine.parallel_arguments(manifest.parallel),
        *([engine.backend_flag, backend] if (backend := used[0][0].backend) else []),
        *dict.fromkeys(word for b, arch in used for word in b.arguments.get(arch, ())),
    ]
    return " ".join(map(quoted, words))
