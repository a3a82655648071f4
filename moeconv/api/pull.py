"""`pull`: shards into a folder, or only some of their ranks."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from moeconv.convert.relaunch import Relaunch, launch_options
from moeconv.convert.verdict import Launched
from moeconv.engines.serving import installed_release, serve_command
from moeconv.errors import CheckFailed, Refusal, system_errors
from moeconv.launch.reading import LaunchInput
from moeconv.runtime.spans import to_spans
from moeconv.shards.manifest import Manifest
from moeconv.shards.reading import Shards
from moeconv.stores.open import kind_of, open_store
from moeconv.stores.paths import Location, user_place
from moeconv.transfer.copy import CopyOptions, copy, open_sink


@dataclass(frozen=True)
class Pulled:
    path: Path | str  # or a URL in a bucket
    repo: str
    commit: str | None
    manifest: Manifest
    launch: Launched | None = None

    @property
    def serve_command(self) -> str | None:
        return self.launch.serve_command if self.launch else self.standalone_command

    @property
    def standalone_command(self) -> str | None:
        if self.launch:
            return self.launch.standalone_command
        release = installed_release(self.manifest.engine) if self.manifest.engine else None
        return serve_command(self.manifest, str(self.path), release=release)

    def to_json(self) -> dict[str, Any]:
        return {
            "output": str(self.path),
            "repo": self.repo,
            "commit": self.commit,
            "present_ranks": self.manifest.present_ranks,
            "absent_ranks": self.manifest.absent_ranks,
            "serve_command": self.serve_command,
            "standalone_command": self.standalone_command,
            "launch": self.launch and asdict(self.launch),
        }


@system_errors()
def pull(
    repo: Location,
    out: Location,
    *,
    ranks: str | int | Iterable[int] | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    launch: LaunchInput | None = None,
    gpu: str | None = None,
    engine_version: str | None = None,
) -> Pulled:
    """Copy shards into a folder, check them, and write their manifest last.

    An unfinished pull is resumed.

    Args:
        repo: Where they are: a folder, a bucket's URL, or a Hub repository as "owner/name".
        out: The folder or the bucket's URL to write. Other ranks of these shards there are kept.
        ranks: Only these, as numbers or as in "0,2-5".
        revision: A branch, tag or commit of a repository.
        overwrite: Replace other or damaged shards in `out`.
        workers: How many files are copied at once.
        launch, gpu, engine_version: As for `shard`. The serve command is then that one, for the
            copy. By default the GPU is the one that the shards were made for.
    """
    to = user_place(out)
    sink = open_sink(kind_of(to), to, CopyOptions(overwrite, workers))
    shards = Shards.read(open_store(repo, revision, other_end=to if isinstance(to, Path) else None))
    said = None
    if launch is not None:
        said = Relaunch.of(shards, launch_options(shards, launch, gpu, engine_version)).at(to)
    if ranks is not None:
        shards = shards.share(ranks, Refusal)
    elif absent := shards.manifest.absent_ranks:
        raise CheckFailed(
            f"{repo} holds only part of the model: it lacks ranks {to_spans(absent)}.",
            "Push those first. To fetch the others, give --ranks "
            f"{to_spans(shards.manifest.present_ranks)}.",
            code="missing_ranks",
        )
    return Pulled(to, str(repo), shards.store.commit, copy(shards, sink).manifest, said)
