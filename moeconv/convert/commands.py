"""The commands that serve an output under `--launch`: the user's own, and the standalone one."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from moeconv.checkpoint.describe import fingerprint
from moeconv.checkpoint.experts.scalars import read_scalars
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.weights import read_weights
from moeconv.checkpoint.model import Model
from moeconv.convert.draft import Plan
from moeconv.convert.shard_store import source_shards
from moeconv.engines.kv_identity import PathUse, marked_name
from moeconv.engines.serving import quoted, same_configs
from moeconv.errors import Refusal
from moeconv.launch.command import Launch, Pasted
from moeconv.launch.host import Rewrite
from moeconv.launch.rewrite import rewritten
from moeconv.shards.source_digests import source_digests
from moeconv.stores.paths import is_bucket_url, is_hub_id, real_path
from moeconv.stores.store import Folder


@dataclass(frozen=True)
class Commands:
    serve: str
    standalone: str
    notes: list[str]  # on `serve`
    rewrites: tuple[Rewrite, Rewrite] | None = None  # that give those two, of a user's command


def commands(
    plan: Plan,
    launch: Launch,
    folder: Path | str,
    changes: Mapping[str, object],
    takes_as_is: bool,
) -> Commands:
    """`changes` are for the standalone one. `takes_as_is`: the other is right, and needs none."""
    model, shards = plan.model, plan.options.shards
    location, changes, notes = rewritten(launch, model, folder, shards, dict(changes))
    if not isinstance(launch, Pasted):
        command, _ = launch.printed(location, changes)
        return Commands(command, command, notes)
    served = replaced = launch.replacing(location, changes)
    unchanged = shards and takes_as_is and same_configs(plan.config, model.config)
    if unchanged and launch.keeps_model and not _serves_another(launch, plan):
        served, notes = launch.with_shards(
            str(folder.absolute()) if isinstance(folder, Path) else folder
        )
        notes += _dynamo_notes(launch)
    elif shards and (flag := launch.syntax.needs_source(launch.settings, launch.engine_args)):
        raise Refusal(
            f"With {flag} the engine loads weights again, which it cannot do where shards have "
            "to replace the model, as they do here.",
            f"Leave out {flag}.",
            code="unsupported_feature",
        )
    else:
        settings = launch.settings
        if "model" in settings.unexpanded and "served-model-name" not in settings.values:
            notes.append("Add --served-model-name, if clients ask for the model by its old name.")
        notes += _connector_notes(plan, launch, folder)
    if launch.in_container and isinstance(folder, Path):
        notes.append(
            "Mount the output at that path in the container, and add moeconv to its image."
        )
    elif launch.in_container:
        notes.append("Add moeconv to the container's image, and let it read that location.")
    (serve, hidden), (standalone, _) = (launch.host.printed([each]) for each in (served, replaced))
    return Commands(serve, standalone, [*launch.assumptions, *notes, *hidden], (served, replaced))


def _dynamo_notes(launch: Pasted) -> list[str]:
    if launch.is_dynamo and is_hub_id(launch.settings.written("model", "")):
        return [
            "Dynamo downloads a model of the Hub whole, unless it is cached, before the engine "
            "starts. The standalone command, in --json, does without the source."
        ]
    return []


def _serves_another(launch: Pasted, plan: Plan) -> bool:
    """Whether the command's model is plainly not the source. If in doubt, the loader checks."""
    settings, store = launch.settings, plan.model.store
    name = str(settings.written("model", ""))
    if not name or settings.written("load-format") == "moeconv":
        return True
    if (shards := source_shards(store)) and not shards.manifest.source_digests:
        return True  # of an earlier release, so that the loader could not check
    if any(key.endswith("_USE_MODELSCOPE") for key in launch.engine_args.environment):
        return True  # of another hub, which the engine downloads whole
    if "model" in settings.unexpanded:
        return False
    if is_bucket_url(name):
        return bool(shards) and name.rstrip("/") == str(plan.options.source).rstrip("/")
    if is_hub_id(name):
        revision = settings.written("revision", "main")
        pinned = revision in (store.commit, plan.options.revision or "main")
        return bool(store.id) and not (name == store.id and pinned)
    path = Path(os.path.expanduser(name))
    if real_path(path) == store.path:
        return bool(shards)
    elsewhere = launch.in_container or (launch.changes_folder and not path.is_absolute())
    return not elsewhere and os.path.exists(path) and not _is_copy(Folder(path), plan.model)


def _is_copy(folder: Folder, model: Model) -> bool:
    """As the loader will judge it."""
    try:
        config = Config.read(folder, model.config.name)
        if "speculators_config" in config.root:  # a draft, whose config names the model
            return True
        found = source_digests(folder, config, read_weights(folder))
    except (Refusal, OSError):
        return False
    if shards := source_shards(model.store):
        return found == shards.manifest.source_digests
    return found == source_digests(model.store, model.config, model.weights)


def _connector_notes(plan: Plan, launch: Launch, folder: Path | str) -> list[str]:
    """Refuses a name that two models could have, or that one model's servers would differ in."""
    if not (use := launch.syntax.path_use(launch.settings)):
        return []
    notes = [
        f"The KV connector knows the model by its path, and {use.value}. Serve it from that very "
        "path on every server that shares KV."
    ]
    if use is PathUse.HANDSHAKE and plan.manifest.moe_tp == 1:  # it serves every peer's EP size
        return notes
    model = plan.model
    mark = plan.manifest.source.fingerprint or fingerprint(
        model, {prefix: read_scalars(model.store, layer) for prefix, layer in model.layers.items()}
    )
    if (name := marked_name(str(folder), mark)) != str(folder):
        raise Refusal(
            f"The command's KV connector knows the model by its path, and {use.value}. The "
            "output has to replace the model here, so its path must say which model it is.",
            f"Give -o {quoted(name)}, a name that only this model gets. Servers that share KV "
            "need that very path: where their TP sizes differ, each on its own nodes or in its own "
            "container.",
            code="bad_option",
        )
    return notes
