"""A launch command, written again with an output in its model's place."""

import re
from pathlib import Path
from typing import Any

from moeconv.checkpoint.files.config import EXPERTS_KEYS, HIDDEN_KEYS, INTERMEDIATE_KEYS, Config
from moeconv.checkpoint.model import Model
from moeconv.launch.command import Launch
from moeconv.launch.source_flags import SourceFlags
from moeconv.launch.syntax import Changes, Settings, Syntax, bad_launch
from moeconv.stores.paths import is_bucket_url

# The settings that give the experts' layers, sizes, format, activation and kind of router.
_OF_EXPERTS = re.compile(
    "|".join((*EXPERTS_KEYS, *HIDDEN_KEYS, *INTERMEDIATE_KEYS))
    + r"""|model_type|num_hidden_layers|first_k_dense_replace|moe_layer_freq|decoder_sparse_step
    |mlp_only_layers|mlp_layer_types|layers_block_type|hybrid_override_pattern|per_layer_config
    |(n|num)_shared_experts|\w*shared\w*_intermediate_size
    |quantization\w*|compression_config|expert_dtype
    |(mlp_)?hidden_act(ivation)?|\w*(swiglu|situ)\w*|scoring_func|topk_method""",
    re.VERBOSE,
)
_OF_LANGUAGE_MODEL = re.compile(r"(thinker|text|llm|language)_config")


def rewritten(
    launch: Launch, model: Model, output: Path | str, shards: bool, more: Changes
) -> tuple[str, Changes, list[str]]:
    """The command's new model, its other changes, and notes on them.

    An output that is text is a bucket's URL, or a Hub id with `@commit`. Refuses a flag with which
    it cannot be served.
    """
    syntax, settings = launch.syntax, launch.settings
    changes, updated = launch.updated()
    if shards:
        changes |= syntax.for_shards(settings)
    if isinstance(output, Path):
        elsewhere = launch.in_container or launch.changes_folder
        location, commit = str(output.absolute() if elsewhere else output), ""
    else:
        location, _, commit = (output, "", "") if is_bucket_url(output) else output.partition("@")
    source_flags = SourceFlags(launch, model, is_folder=isinstance(output, Path))
    changes |= more | source_flags.changes(location) | ({"revision": commit} if commit else {})
    changes |= override_changes(syntax, settings, model.config)
    return location, changes, [*updated, *source_flags.notes()]


def override_changes(syntax: Syntax, settings: Settings, config: Config) -> Changes:
    """Takes out what repeats the source's settings of the experts, as the output's may differ.

    Refuses any other override of them.
    """
    flag, given = syntax.overrides, settings.get(syntax.overrides, {})

    def kept(overrides: dict[str, Any], scope: dict[str, Any]) -> dict[str, Any]:
        rest: dict[str, Any] = {}
        for key, value in overrides.items():
            if _OF_LANGUAGE_MODEL.fullmatch(key) and isinstance(value, dict) and value:
                inner = scope[key] if isinstance(scope.get(key), dict) else {}
                rest |= {key: part} if (part := kept(value, inner)) else {}
            elif not _OF_EXPERTS.fullmatch(key):
                rest[key] = value
            elif value != scope.get(key, config.text.get(key)):
                raise bad_launch(
                    f"--{flag} changes {key[:60]}, but the experts are converted as {config.name} "
                    "describes them.",
                    f"Take it out of --{flag}. If it is right, set it in the source's "
                    f"{config.name}.",
                )
        return rest

    rest = kept(given, config.root)
    return settings.cutting(flag, rest) if rest != given else {}
