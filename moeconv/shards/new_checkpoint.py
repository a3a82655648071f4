"""Where `pad` and `merge` write a checkpoint: a folder, or a bucket. Its config appears last."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from moeconv.checkpoint.dialects.mistral import PARAMS
from moeconv.checkpoint.files.config import CONFIG
from moeconv.errors import Refusal
from moeconv.io.space import require_space
from moeconv.shards.bucket_checkpoint import bucket_checkpoint, finished_checkpoint
from moeconv.shards.manifest import MANIFEST
from moeconv.shards.output_dir import OutputDir
from moeconv.shards.workspace import WORK, claim
from moeconv.stores.store import FileStore, Folder, Store, is_inner_path

_IDENTITY = "checkpoint"  # of every such run: an unfinished one is begun again


def require_plain_names(files: list[str]) -> None:
    for name in files:
        if not is_inner_path(name) or name.startswith(".") or name == MANIFEST:
            raise Refusal(
                f"{name[:200]!r} cannot be the name of a checkpoint's file.", code="unsafe_path"
            )


def files_at(place: Path | str) -> FileStore | None:
    """What lies there. In a folder, that is all finished only after `clear_unfinished`."""
    return Folder(place) if isinstance(place, Path) else finished_checkpoint(place)


def clear_unfinished(folder: Path | str) -> None:
    """Remove what a killed run left. In a bucket that stays, to be resumed."""
    if not isinstance(folder, Path):
        return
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


def new_checkpoint(
    place: Path | str, sizes: Mapping[str, int], identity: str, source: Store
) -> AbstractContextManager[OutputDir]:
    """For files of these names and sizes. A bucket resumes a run of the same `identity`."""
    require_plain_names(files := list(sizes))
    last = CONFIG if CONFIG in files else PARAMS  # without it, no engine loads the others
    if isinstance(place, Path):
        return _in_folder(place, sizes, last)
    return bucket_checkpoint(place, files, last, identity, source)


@contextmanager
def _in_folder(folder: Path, sizes: Mapping[str, int], last: str) -> Iterator[OutputDir]:
    """The files move to `folder` only if all goes well."""
    with claim(folder) as workspace:
        output_dir = workspace.begin(_IDENTITY, sizes, staged=True, restart=False)
        try:
            require_space(folder, sum(sizes.values()))
            yield output_dir
            workspace.install(last)
        except BaseException:
            workspace.abandon()
            raise
        workspace.finish()
