"""`push`: shards to a branch on the Hub, to a bucket or to a folder."""

from collections.abc import Collection, Iterable, Mapping

from moeconv.convert.carried import SmallFile
from moeconv.errors import allowed_codes, system_errors
from moeconv.shards.manifest import Manifest
from moeconv.shards.reading import Shards
from moeconv.stores.open import kind_of_destination
from moeconv.stores.paths import Location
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
    """
    options = CopyOptions(overwrite, workers, revision, public, base_model, allowed_codes(allow))
    shards = Shards.open(out)
    shards.require_no_other_ranks()
    return copy(shards, open_sink(kind_of_destination(repo, shards.store.path), repo, options))
