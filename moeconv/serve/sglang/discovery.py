"""Whether one of SGLang's model configs is for shards. It is asked of every model."""

import os
from typing import Any

from moeconv.errors import Refusal
from moeconv.serve.discovery import is_output

GUARD = "moeconv_no_updates"  # the name of reloads.Guard in a model


def refused_with_variable(what: str) -> Refusal:
    return Refusal(
        f"MOECONV_SHARDS is set, but with {what} SGLang would not load from those shards.",
        "Leave that out, or unset MOECONV_SHARDS.",
        code="unsupported_feature",
    )


def model_name(config: Any) -> str:
    """For a bucket, `model_path` is only a folder of its configs."""
    return str(getattr(config, "model_weights", config.model_path))


def names_output(config: Any, download_dir: str | None = None) -> bool:
    """The Hub is asked once for a config, so that the hooks agree if it answers only at times."""
    if not isinstance(getattr(config, "model_path", None), str):
        return False
    location, revision = model_name(config), getattr(config, "revision", None)
    answers = {} if os.path.exists(location) else vars(config).setdefault("_moeconv_answers", {})
    if (key := f"{location}@{revision}") not in answers:
        answers[key] = is_output(location, revision, download_dir)
    return answers[key]


def is_of_target(config: Any) -> bool:
    """Whether it is the served model, or a draft in that model's own checkpoint."""
    if not config.is_draft_model:
        return True
    from sglang.srt.runtime_context import get_model

    name, target = model_name(config), get_model()
    at_revision = os.path.isdir(name) or (config.revision or "main") == (target.revision or "main")
    return os.path.realpath(name) == os.path.realpath(target.model_path) and at_revision
