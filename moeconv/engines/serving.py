"""The list of engines, and the command that serves an output in one."""

import json
import os
import shlex
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from moeconv.checkpoint.files.config import Config
from moeconv.engines.engine import BackendBinding, Engine
from moeconv.engines.sglang import releases as sglang
from moeconv.engines.vllm import releases as vllm
from moeconv.engines.window import nearest
from moeconv.errors import Refusal
from moeconv.shards.manifest import Manifest

WINDOWS = (vllm.WINDOW, sglang.WINDOW)  # the first engine is the default
RELEASES = tuple(engine for window in WINDOWS for engine in window.engines())  # oldest first
ENGINES = {engine.name: engine for engine in RELEASES}  # the newest of each
SHARDS_VARIABLE = "MOECONV_SHARDS"


def releases_of(name: str) -> list[Engine]:
    return [engine for engine in RELEASES if engine.name == name]


def find_engine(name: str, release: str | None = None) -> Engine:
    """By default its newest. Outside the window it is not `known`, and has the nearest's facts."""
    if not (releases := releases_of(name)):
        raise Refusal(
            f"--engine {name[:40]} is unknown.",
            f"Choose from {', '.join(ENGINES)}.",
            code="bad_option",
        )
    return releases[-1] if release is None else nearest(releases, release)


def installed_release(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def bindings(engine: Engine, manifest: Manifest) -> dict[str, BackendBinding]:
    """By layer, for shards that the engine can run."""
    return {
        p: engine.bindings[manifest.backend, spec.format] for p, spec in manifest.layers.items()
    }


def same_configs(one: Config, other: Config) -> bool:
    """As text, in which NaN equals itself."""
    return json.dumps(one.files, sort_keys=True) == json.dumps(other.files, sort_keys=True)


def serve_command(
    manifest: Manifest,
    location: str,
    revision: str | None = None,
    release: str | None = None,
    more: Sequence[str] = (),
) -> str | None:
    """None if the shards were written as unservable, or for an engine of a later release."""
    if manifest.unservable or manifest.engine not in ENGINES:
        return None
    engine = find_engine(manifest.engine, release)
    for prefix, binding in bindings(engine, manifest).items():
        if manifest.layers[prefix].experts % manifest.moe_ep and not binding.uneven_experts:
            return None  # they were made for a launch command with redundant experts
    return command(engine, manifest, location, revision, (*engine.shard_arguments, *more))


def command(
    engine: Engine, manifest: Manifest, location: str, revision: str | None, more: Sequence[str]
) -> str:
    used = [(b, manifest.target(p).archs[0]) for p, b in bindings(engine, manifest).items()]
    words = [
        *dict.fromkeys(word for b, arch in used for word in b.environment.get(arch, ())),
        *engine.serve,
        as_argument(location),
        *([f"--revision={revision}"] if revision else []),
        *more,
        *engine.parallel_arguments(manifest.parallel),
        *([engine.backend_flag, backend] if (backend := used[0][0].backend) else []),
        *dict.fromkeys(word for b, arch in used for word in b.arguments.get(arch, ())),
    ]
    return " ".join(map(quoted, words))


def as_argument(location: str) -> str:
    return f"./{location}" if location.startswith("-") else location


def quoted(word: str) -> str:
    """For a shell. What a terminal would hide or obey is spelled out by its bytes, in $'...'."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = (
        c if c.isprintable() and c not in "'\\" else "".join(f"\\{b:03o}" for b in os.fsencode(c))
        for c in word
    )
    return f"$'{''.join(spelled)}'"
