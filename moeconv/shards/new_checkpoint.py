"""The folder of a checkpoint that `pad` or `merge` writes. Its files appear together."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moeconv.checkpoint.dialects.mistral import PARAMS
from moeconv.checkpoint.files.config import CONFIG
from moeconv.errors import Refusal
from moeconv.shards.manifest import MANIFEST
from moeconv.shards.output_dir import OutputDir
from moeconv.shards.workspace import WORK, claim
from moeconv.stores.store import is_inner_path

_IDENTITY = "checkpoint"  # of every such run: an unfinished one is begun again


def require_plain_names(files: list[str]) -> None:
    for name in files:
        if not is_inner_path(name) or name.startswith(".") or name == MANIFEST:
            raise Refusal(
                f"{name[:200]!r} cannot be the name of a checkpoint's file.", code="unsafe_path"
            )


def clear_unfinished(folder: Path) -> None:
    """Remove what a killed run left. All that is there afterwards was finished."""
    if (folder / MANIFEST).exists():
        raise Refusal(
            f"{folder} holds shards.", "Give -o a new or empty folder.", code="output_not_empty"
        )
    if (folder / WORK).exists():
        with claim(folder) as workspace:
            runs = filter(None, (w.unfinished() for w in (workspace, *workspace.others())))
            if any(run.identity != _IDENTITY for run in runs):
                raise Refusal(
                    f"{folder} holds unfinished shards.",
                    "Give -o a new or empty folder.",
                    code="output_not_empty",
                )
            workspace.abandon()


@contextmanager
def new_checkpoint(folder: Path, files: list[str]) -> Iterator[OutputDir]:
    """A place to write a checkpoint, from which it moves to `folder` only if all goes well."""
    require_plain_names(files)
    with claim(folder) as workspace:
        output_dir = workspace.begin(_IDENTITY, files, staged=True, restart=False)
        try:
            yield output_dir
            # Without its config, no engine loads it.
            workspace.install(last=CONFIG if CONFIG in files else PARAMS)
        except BaseException:
            workspace.abandon()
            raise
        workspace.finish()
