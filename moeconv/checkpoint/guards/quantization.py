"""Naming each quantization setting that is not known to leave the weights' meaning alone."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from moeconv.checkpoint.dialects import FORMAT_NAMES, SETTINGS
from moeconv.checkpoint.dialects.rules import FORMAT_NAME, ByModule
from moeconv.checkpoint.files.config import QUANT_CONFIG, Config
from moeconv.checkpoint.guards.settings import Setting, as_list, as_object, scopes
from moeconv.errors import abbreviate
from moeconv.errors.problems import Problem

_EMPTY: tuple[object, ...] = (None, "", [], {})
_MOST_NAMED = 20
_ROTATES = re.compile("rotation|hadamard")
# What belongs in a quantization section, but is also found beside one.
_MISPLACED = re.compile("rotation|hadamard|^(transform|sparsity|compression|quant)_config$")
# AutoRound's rotations and compressed-tensors' online ones. Other tools may have folded theirs.
_AT_RUN_TIME = re.compile(r"\.(rotation|hadamard)_config$|\.transform_config\..*\.location$")

_OTHER_MODULE = re.compile("attn|attention|[qkvo]_proj|in_proj|out_proj|lm_head|embed|vis(ion|ual)")
_EXPERT_MODULE = re.compile(r"expert|mlp|moe|ffn|feed_forward|gate|up_|down|w[123\[]|\(\?!")


class _NewKey(Setting):
    """One that no dialect lists. An engine reads the same config, or passes it over."""


def quantization_problems(config: Config) -> list[Problem]:
    """Known keys at values that may change what the weights mean, and rotations."""
    problems = []
    for file, found in _unknown_by_file(config):
        doubtful = _once(setting for setting in found if not _is_only_new(setting))
        if rotation := next((s for s in doubtful if _AT_RUN_TIME.search(s.path)), None):
            cause = (
                f"{file} sets {rotation}: the experts' activations are rotated at run time. No "
                "kernel here does that, so the shards would compute another model."
            )
            remedy = "Export it with no rotation, or only those that are folded into the weights."
            problems.append(Problem("unknown_layout", cause, remedy))
        elif doubtful:
            cause = (
                f"{file} sets {abbreviate(doubtful)}. The experts are read as codes times scales: "
                "if a setting changes that, the output is wrong and no check will show it."
            )
            problems.append(Problem("doubtful_setting", cause, "Export the model without it."))
    return problems


def quantization_warnings(config: Config) -> list[str]:
    """One for each file that has new keys."""
    return [
        f"{file} has quantization settings that moeconv does not know, and leaves to the engine: "
        f"{abbreviate(new, _MOST_NAMED)}."
        for file, found in _unknown_by_file(config)
        if (new := _once(filter(_is_only_new, found)))
    ]


def _is_only_new(setting: Setting) -> bool:
    return isinstance(setting, _NewKey) and not _ROTATES.search(setting.path.lower())


def _once(settings: Iterable[Setting]) -> list[Setting]:
    return list({setting.path: setting for setting in settings}.values())


def _unknown_by_file(config: Config) -> Iterator[tuple[str, Iterator[Setting]]]:
    yield config.name, _unknown_in_config(config)
    # Its settings lie under `quantization`, beside it, or both.
    yield (
        QUANT_CONFIG,
        _unknown("", config.files.get(QUANT_CONFIG), SETTINGS | {"quantization": SETTINGS}),
    )


def _unknown_in_config(config: Config) -> Iterator[Setting]:
    for path, scope in scopes(config):
        for key, value in scope.items():
            if key.lower() == "quantization_config":
                yield from _unknown(path + key, value, SETTINGS)
            elif value and _MISPLACED.search(key.lower()):
                yield _NewKey(path + key, value)


def _unknown(path: str, value: Any, rule: Any, of_experts: bool = True) -> Iterator[Setting]:
    """The settings in `value` that break its rule. Of other modules, only unknown keys count."""
    if value in _EMPTY:
        return
    if isinstance(value, list):
        for item in value:
            yield from _unknown(path, item, rule, of_experts)
    elif isinstance(value, dict) and isinstance(rule, ByModule):
        for name, item in value.items():
            reaches = _may_be_experts(as_object(item).get("targets") or name)
            yield from _unknown(f"{path}.*", item, rule.each, reaches)
    elif isinstance(value, dict) and isinstance(rule, dict):
        if targets := value.get("targets"):
            of_experts = _may_be_experts(targets)
        for key, item in value.items():
            inner = f"{path}.{key}".removeprefix(".")
            if key.lower() in rule:
                yield from _unknown(inner, item, rule[key.lower()], of_experts)
            elif item not in _EMPTY and (item or not _ROTATES.search(key.lower())):
                yield _NewKey(inner, item)
    elif of_experts and not _is_harmless(value, rule):
        yield Setting(path, value)


def _is_harmless(value: Any, rule: Any) -> bool:
    plain = value.strip().lower() if isinstance(value, str) else value
    if rule is FORMAT_NAME:
        rule = tuple(FORMAT_NAMES)
    return rule(plain) if callable(rule) else isinstance(rule, tuple) and plain in rule


def _may_be_experts(targets: Any) -> bool:
    """False only if each of these names or patterns is plainly some other module's."""
    names = (str(target).lower() for target in as_list(targets))
    return any(_EXPERT_MODULE.search(name) or not _OTHER_MODULE.search(name) for name in names)
