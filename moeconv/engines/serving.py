"""What an engine needs of an output's configs, and the command that serves it."""

import shlex
from collections.abc import Sequence

from moeconv.checkpoint.config import Config
from moeconv.shards.manifest import Manifest


def engine_config(manifest: Manifest, config: Config, common: Sequence[str]) -> Config:
    """The configs with the quantization named as the engine knows it.

    `config` already has the padded intermediate size. `common` names the unconverted tensors.
    """
    return config


def obstacle(manifest: Manifest, config: Config, common: Sequence[str]) -> str | None:
    """Why the engine cannot load these shards, if it cannot."""
    return None


def padded_obstacle(manifest: Manifest, config: Config, common: Sequence[str]) -> str | None:
    """Why the unmodified engine cannot load the padded checkpoint, if it cannot."""
    return None


def serve_command(manifest: Manifest, location: str, revision: str | None = None) -> str:
    return shlex.join(["vllm", "serve", location, "--load-format", "moeconv"])


def padded_serve_command(manifest: Manifest, location: str) -> str:
    return shlex.join(["vllm", "serve", location])
