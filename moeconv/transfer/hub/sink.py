"""Copying shards to a branch: what may be published, and where."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from urllib.parse import quote

import numpy as np
from huggingface_hub import get_token
from huggingface_hub.utils import disable_progress_bars

from moeconv.convert.carried import SmallFile
from moeconv.errors import Refusal, let_through
from moeconv.runtime.progress import Advance, warn
from moeconv.runtime.workers import Unit, run_on_threads, worker_count
from moeconv.shards.files import checked
from moeconv.shards.manifest import MANIFEST, Manifest
from moeconv.shards.reading import Shards
from moeconv.stores.digests import file_digests, hub_digests
from moeconv.stores.hub.client import (
    LOG_IN,
    NoRepository,
    NoRevision,
    call,
    connect,
    is_repository_name,
)
from moeconv.stores.paths import Location, without_url_secrets
from moeconv.stores.store import TRANSFERS, read_pieces, read_whole
from moeconv.transfer.copy import CopyOptions, Pushed, Sink
from moeconv.transfer.hub.branch import CARD, Branch
from moeconv.transfer.hub.card import Card
from moeconv.transfer.hub.known_files import unknown_file_problems, unknown_files
from moeconv.transfer.hub.upload import Upload, require_private

MAIN = "main"


class HubSink(Sink):
    def __init__(self, location: Location, options: CopyOptions) -> None:
        self.repo, self.branch, self.options = str(location), options.revision or MAIN, options
        if not is_repository_name(self.repo):
            raise Refusal(
                f"{self.repo[:200]!r} is neither a folder nor a repository's name.",
                "Write a repository as owner/name, and a new folder as ./name.",
                code="bad_option",
            )
        if re.fullmatch(r"[0-9a-f]{40}|refs/.*", self.branch):
            raise Refusal(
                f"{self.branch} is no branch.",
                "Give --revision a name, such as tp8.",
                code="bad_option",
            )
        self.api = connect(self.repo)
        if not get_token():
            raise Refusal(
                f"Pushing to {self.repo} needs a token that can write.", LOG_IN, code="hub_access"
            )

    def preflight(self, draft: Manifest, files: Mapping[str, SmallFile]) -> None:
        """This creates the repository."""

        def read(name: str) -> bytes:
            files[name].read_into(0, data := np.empty(files[name].nbytes, np.uint8))
            return data.tobytes()

        unknown = unknown_files(files, read, draft.source)
        let_through(unknown_file_problems(unknown), self.options.allow)
        branch = self._open_branch()
        with suppress(NoRepository):  # it exists, so the server lacks this endpoint
            call(self.repo, lambda: self.api.auth_check(self.repo, write=True))
        draft = replace(draft, files={name: file.record() for name, file in files.items()})
        if branch.unreadable or (branch.manifest and not branch.is_for(draft)):
            raise branch.taken(draft)

    def receive(self, shards: Shards) -> Pushed:
        repo, name, options, files = self.repo, self.branch, self.options, shards.manifest.files
        self._refuse_early(shards.manifest)
        unknown = unknown_files(files, partial(read_whole, shards.store), shards.manifest.source)
        allowed = let_through(unknown_file_problems(unknown), options.allow)
        if not shards.store.streamed:  # else one pass gives both
            shards.require_sound(files, options.workers)
        units = [Unit(partial(_digests, shards, name), files[name].bytes) for name in files]
        digests = dict(zip(files, run_on_threads("Digests", units, options.workers), strict=True))
        card = Card.of(shards, options.base_model, unknown)

        branch = self._open_branch()
        if options.public and branch.head.private:
            warn([f"{repo} already exists, and stays private. Change that on the Hub."])
        warn(card.warnings(public=not branch.head.private))
        transfers = TRANSFERS if options.workers is None else worker_count(options.workers)
        upload = Upload(
            self.api,
            repo,
            name,
            shards,
            digests,
            card,
            transfers,
            options.overwrite,
            options.public,
        )
        with disable_progress_bars():
            commit, manifest = upload.run(branch)
        tree = f"/tree/{quote(name, safe='')}" if name != MAIN else ""
        url = without_url_secrets(f"{self.api.endpoint}/{repo}{tree}")
        return Pushed(repo, name, url, commit, manifest, allowed, unknown)

    def _refuse_early(self, manifest: Manifest) -> None:
        """What can be refused before every file is read."""
        if CARD in manifest.files:
            raise Refusal(
                f"{MANIFEST} lists {CARD}, the model card's name.",
                "Convert the model again.",
                code="damaged_output",
            )
        with suppress(NoRepository, NoRevision):
            if not self.options.public:
                require_private(self.api, self.repo)
            branch = Branch.open(self.repo, self.branch)
            if not (self.options.overwrite or branch.vacant or branch.is_for(manifest)):
                raise branch.taken(manifest)

    def _open_branch(self) -> Branch:
        api, repo, name, public = self.api, self.repo, self.branch, self.options.public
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


def _digests(shards: Shards, name: str, advance: Advance) -> set[str]:
    if path := shards.store.path_of(name):
        return file_digests(path, advance)
    record = shards.manifest.files[name]
    pieces = checked(read_pieces(shards.store, name), name, record)
    return hub_digests(pieces, record.bytes, advance)
