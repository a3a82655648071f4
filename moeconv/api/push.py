"""`push`: shards to a branch on the Hub, to a bucket or to a folder."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from moeconv.convert.carried import SmallFile
from moeconv.convert.relaunch import Relaunch, launch_options
from moeconv.errors import allowed_codes, system_errors
from moeconv.launch.reading import LaunchInput
from moeconv.shards.manifest import Manifest
from moeconv.shards.reading import Shards
from moeconv.stores.open import FOLDER, kind_of_destination, open_store
from moeconv.stores.paths import Location, user_path
from moeconv.transfer.copy import CopyOptions, Pushed, copy, open_sink


@system_errors()
def preflight(
    repo: str, draft: Manifest, files: Mapping[str, SmallFile], allow: Collection[str]
) -> None:
    """Refuse now what `push` would refuse after the conversion. This creates a repository."""
    options = CopyOptions(allow=frozenset(allow))
    open_sink(kind_of_destination(repo), repo, options).preflight(draft, files)


@system_errors()
def push(
    out: Location,
    repo: Location,
    *,
    revision: str | None = None,
    public: bool = False,
    base_model: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    allow: Iterable[str] = (),
    launch: LaunchInput | None = None,
    gpu: str | None = None,
    engine_version: str | None = None,
) -> Pushed:
    """Check shards, and copy what their manifest lists, and that last. The Hub gets a model card.

    An unfinished push is resumed.

    Args:
        out: The shards, in any store. If `repo` holds other ranks of them, those are kept.
        repo: The Hub repository, as "owner/name", a bucket's URL, or a folder. A repository or a
            folder is created if need be. A new folder is written as a path, such as "./name".
        revision: The branch, which is created if need be.
        public: Make a new repository public, or accept one that is.
        base_model: The source's Hub id for the model card, if the manifest has none.
        overwrite: Replace other shards on that branch, and a README that someone wrote.
        workers: How many files are hashed or copied at once.
        allow: With "unknown_file", also upload the source's files that are of no known kind.
        launch, gpu, engine_version: As for `shard`. The serve command is then that one, for the
            copy. By default the GPU is the one that the shards were made for.
    """
    options = CopyOptions(overwrite, workers, revision, public, base_model, allowed_codes(allow))
    shards = Shards.open(out)
    shards.require_no_other_ranks()
    kind = kind_of_destination(repo, shards.store.path)
    if launch is None:
        return copy(shards, open_sink(kind, repo, options))
    serving = launch_options(shards, launch, gpu, engine_version)
    place = user_path(repo) if kind is FOLDER else str(repo).rstrip("/")
    if relaunch := None if shards.manifest.absent_ranks else Relaunch.of(shards, serving):
        relaunch.at(place)  # which refuses before the copy
    pushed = copy(shards, open_sink(kind, repo, options))
    if pushed.manifest.absent_ranks:
        return pushed
    relaunch = relaunch or Relaunch.of(Shards.read(open_store(place, pushed.commit)), serving)
    return replace(
        pushed, launch=relaunch.at(f"{place}@{pushed.commit}" if pushed.commit else place)
    )
