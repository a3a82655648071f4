"""`push`: shards to a branch on the Hub."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import quote

import numpy as np
from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import disable_progress_bars

from moeconv.convert.carried import SmallFile
from moeconv.engines.serving import serve_command
from moeconv.errors import CheckFailed, Refusal, allowed_codes, let_through, system_errors
from moeconv.runtime.progress import Advance, warn
from moeconv.runtime.workers import Unit, run_on_threads, worker_count
from moeconv.shards.manifest import MANIFEST, Manifest
from moeconv.shards.reading import Shards
from moeconv.stores.digests import file_digests
from moeconv.stores.hub.client import LOG_IN, TRANSFERS, NoRepository, NoRevision, call, connect
from moeconv.stores.paths import Location, without_url_secrets
from moeconv.stores.store import read_whole
from moeconv.transfer.hub.branch import CARD, Branch
from moeconv.transfer.hub.card import Card
from moeconv.transfer.hub.known_files import unknown_file_problems, unknown_files
from moeconv.transfer.hub.upload import Upload, require_private

MAIN = "main"


@dataclass(frozen=True)
class Pushed:
    repo: str
    revision: str
    url: str
    commit: str
    manifest: Manifest  # the branch's, which may have more ranks than were pushed
    allowed: list[str] = field(default_factory=list)  # the codes that this push let through
    unknown_files: list[str] = field(default_factory=list)  # uploaded all the same

    @property
    def serve_command(self) -> str | None:
        """Names the commit, so that every node loads the same shards. None until it has all."""
        if self.manifest.absent_ranks:
            return None
        return serve_command(self.manifest, self.repo, self.commit)

    def to_json(self) -> dict[str, Any]:
        return {
            "repo": self.repo,
            "revision": self.revision,
            "url": self.url,
            "commit": self.commit,
            "present_ranks": self.manifest.present_ranks,
            "absent_ranks": self.manifest.absent_ranks,
            "allowed": self.allowed,
            "unknown_files": self.unknown_files,
            "serve_command": self.serve_command,
        }


@system_errors()
def preflight(
    repo: str, draft: Manifest, files: Mapping[str, SmallFile], allow: Collection[str]
) -> None:
    """Refuse now what `push` would refuse after the conversion. This creates the repository."""

    def read(name: str) -> bytes:
        files[name].read_into(0, data := np.empty(files[name].nbytes, np.uint8))
        return data.tobytes()

    api = _log_in(repo)
    let_through(unknown_file_problems(unknown_files(files, read, draft.source)), allow)
    branch = _open_branch(api, repo, MAIN, public=False)
    with suppress(NoRepository):  # it exists, so the server lacks this endpoint
        call(repo, lambda: api.auth_check(repo, write=True))
    draft = replace(draft, files={name: file.record() for name, file in files.items()})
    if branch.unreadable or (branch.manifest and not branch.is_for(draft)):
        raise branch.taken()


@system_errors()
def push(
    out: Location,
    repo: str,
    *,
    revision: str | None = None,
    public: bool = False,
    base_model: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    allow: Iterable[str] = (),
) -> Pushed:
    """Check shards, and upload what their manifest lists, a model card, and the manifest last.

    An unfinished push is resumed.

    Args:
        out: The folder of shards. If the branch holds other ranks of them, those are kept.
        repo: The Hub repository, as "owner/name". It is created if need be.
        revision: The branch, which is created if need be.
        public: Make a new repository public, or accept one that is.
        base_model: The source's Hub id for the model card, if the manifest has none.
        overwrite: Replace other shards on that branch, and a README that someone wrote.
        workers: How many files are hashed or uploaded at once.
        allow: With "unknown_file", also upload the source's files that are of no known kind.
    """
    allow = allowed_codes(allow)
    output, name = Shards.open(out), revision or MAIN
    output.require_no_other_ranks()
    if CARD in output.manifest.files:
        raise Refusal(
            f"{MANIFEST} lists {CARD}, the model card's name.",
            "Convert the model again.",
            code="damaged_output",
        )
    if re.fullmatch(r"[0-9a-f]{40}|refs/.*", name):
        raise Refusal(
            f"{name} is no branch.", "Give --revision a name, such as tp8.", code="bad_option"
        )
    api = _log_in(repo)
    with suppress(NoRepository, NoRevision):  # what can be refused before every file is read
        if not public:
            require_private(api, repo)
        branch = Branch.open(repo, name)
        if not (overwrite or branch.vacant or branch.is_for(output.manifest)):
            raise branch.taken()
    read = partial(read_whole, output.store)
    unknown = unknown_files(output.manifest.files, read, output.manifest.source)
    allowed = let_through(unknown_file_problems(unknown), allow)
    units = [Unit(partial(_digests, output, n), f.bytes) for n, f in output.manifest.files.items()]
    found = run_on_threads("Checksums", units, workers)
    digests = dict(zip(output.manifest.files, found, strict=True))
    card = Card.of(output, base_model, unknown)

    branch = _open_branch(api, repo, name, public)
    if public and branch.head.private:
        warn([f"{repo} already exists, and stays private. Change that in its settings on the Hub."])
    warn(card.warnings(public=not branch.head.private))
    transfers = TRANSFERS if workers is None else worker_count(workers)
    upload = Upload(api, repo, name, output, digests, card, transfers, overwrite, public)
    with disable_progress_bars():
        commit, manifest = upload.run(branch)
    url = f"{api.endpoint}/{repo}" + (f"/tree/{quote(name, safe='')}" if name != MAIN else "")
    return Pushed(repo, name, without_url_secrets(url), commit, manifest, allowed, unknown)


def _log_in(repo: str) -> HfApi:
    api = connect(repo)
    if not get_token():
        raise Refusal(f"Pushing to {repo} needs a token that can write.", LOG_IN, code="hub_access")
    return api


def _digests(output: Shards, name: str, advance: Advance) -> set[str]:
    if damage := output.damage(name, lambda _: advance(0)):
        raise CheckFailed(
            f"{output.path} is damaged, so nothing was pushed: {damage}",
            "Get or make it again.",
            code="damaged_output",
        )
    return file_digests(output.path / name, advance)


def _open_branch(api: HfApi, repo: str, name: str, public: bool) -> Branch:
    call(repo, lambda: api.create_repo(repo, private=not public, exist_ok=True))
    if not public:
        require_private(api, repo)
    try:
        return Branch.open(repo, name)
    except NoRevision:
        # From the first commit: a branch made from main would begin as main's shards.
        first = call(repo, lambda: api.list_repo_commits(repo))[-1].commit_id
        call(repo, lambda: api.create_branch(repo, branch=name, revision=first, exist_ok=True))
        return Branch.open(repo, name)
