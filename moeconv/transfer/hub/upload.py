"""The commits of a push.

The Hub takes only so many files in a commit, so there are several, with the manifest in the last.
Each is worked out from the branch's head, and names that as its parent. A push that was killed,
or that another has overtaken, therefore only has to look at the branch again.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from moeconv.errors import CheckFailed, Refusal, abbreviate
from moeconv.runtime.progress import Advance, ignore, stage, warn
from moeconv.shards.files import matches
from moeconv.shards.manifest import MANIFEST, Manifest
from moeconv.shards.partial import joined
from moeconv.shards.reading import UNFINISHED, Shards
from moeconv.stores.digests import hub_digests
from moeconv.stores.hub.client import BranchMoved, CardRejected, call
from moeconv.transfer.hub.branch import CARD, Branch, Unfinished
from moeconv.transfer.hub.card import Card

_COMMIT_FILES = 100  # the Hub's advice, as a commit request has 60 s
_COMMIT_BYTES = 50 * 10**9
_CARD_BYTES = 2**20  # more than any card of ours has


def require_private(api: HfApi, repo: str) -> None:
    if not call(repo, lambda: api.model_info(repo)).private:
        raise Refusal(
            f"{repo} is public, so anyone could download these weights.",
            "Make it private on the Hub, or name another repository. To publish them, use "
            f"`moeconv push OUT {repo} --public`, after a `moeconv shard` without --push.",
            code="public_repository",
        )


def _stamped(card: bytes) -> bytes:
    """With a last line by which a later push can tell that nobody has edited it."""
    return card + f"\n<!-- moeconv {xxhash.xxh3_64_hexdigest(card)} -->\n".encode()


def _has_written_card(branch: Branch) -> bool:
    """Whether its README is a person's, in whole or in part."""
    if (file := branch.head.files.get(CARD)) is None:
        return False
    if file.size > _CARD_BYTES:
        return True
    text = branch.head.read(CARD)
    return bool(text.strip()) and text != _stamped(text.rpartition(b"\n<!-- ")[0])


@dataclass
class Upload:
    api: HfApi
    repo: str
    revision: str
    output: Shards
    digests: dict[str, set[str]]  # of each listed file, as the Hub may give them
    card: Card
    transfers: int
    overwrite: bool
    public: bool  # whether the repository may be
    _stored: dict[str, CommitOperationAdd] = field(default_factory=dict)  # but not yet committed
    _committed: set[str] = field(default_factory=set)

    def run(self, branch: Branch) -> tuple[str, Manifest]:
        """The finished branch's commit and manifest."""
        with stage("Uploading", sum(map(self._size, self._absent(branch)))) as advance:
            while True:
                try:
                    if not branch.is_for(self.output.manifest):
                        self._begin(branch)
                    elif absent := self._absent(branch):
                        self._send(branch, absent, advance)
                    else:
                        return self._finish(branch)
                except BranchMoved:
                    if (moved := Branch.open(self.repo, self.revision)).head == branch.head:
                        raise
                    branch = moved
                    continue
                except CardRejected as error:
                    if self.card == (plain := self.card.without_metadata()):
                        raise
                    warn([f"{error} The licence and the source are named only in the card's text."])
                    self.card = plain
                branch = Branch.open(self.repo, self.revision)

    def _begin(self, branch: Branch) -> None:
        """Take the earlier manifest away in one commit, before any file that it lists changes."""
        begun = UNFINISHED in self._committed  # two pushes must not replace each other for ever
        if not branch.vacant and (begun or not self.overwrite):
            raise branch.taken(self.output.manifest)
        if begun:
            raise self._lost(UNFINISHED)
        stale = sorted(branch.own_files() - set(self.digests))
        if self._keeps_card(branch):
            stale.remove(CARD)
        others = branch.head.files.keys() - {*stale, *self.digests}
        if branch.unreadable and (left := sorted(n for n in others if not n.startswith("."))):
            warn(
                [
                    f"{branch.label} keeps {abbreviate(left)}, which may belong to the shards that "
                    "are replaced. An engine reads such files: delete them on the Hub if they do."
                ]
            )
        note = CommitOperationAdd(UNFINISHED, Unfinished.of(self.output.manifest).to_bytes())
        self._commit(branch, "Begin an upload of shards", [note], stale)
        self._committed.add(UNFINISHED)

    def _send(self, branch: Branch, absent: list[str], advance: Advance) -> None:
        if lost := self._committed.intersection(absent):
            raise self._lost(min(lost))
        batch, nbytes = [], 0
        for name in absent[:_COMMIT_FILES]:
            if nbytes < _COMMIT_BYTES:
                batch.append(name)
                nbytes += self._size(name)
        new = [name for name in batch if name not in self._stored]
        for start in range(0, len(new), self.transfers):
            self._store(group := new[start : start + self.transfers])
            advance(sum(map(self._size, group)))
        self._commit(branch, f"Add {len(batch)} files", [self._stored[name] for name in batch])
        self._committed.update(batch)

    def _store(self, names: list[str]) -> None:
        """The client sends nothing that the Hub already has."""
        with TemporaryDirectory(prefix="moeconv-") as scratch:
            with ThreadPoolExecutor(self.transfers, thread_name_prefix="moeconv") as pool:
                contents = pool.map(partial(self._content, Path(scratch)), names)
                files = {n: CommitOperationAdd(n, c) for n, c in zip(names, contents, strict=True)}
            self._check_visibility()
            request = partial(
                self.api.preupload_lfs_files,
                self.repo,
                [*files.values()],
                revision=self.revision,
                num_threads=self.transfers,
                free_memory=False,
            )
            call(self.repo, request)
            for file in files.values():
                # What the Hub keeps in Git goes with the commit, when the scratch copy is gone.
                if self.output.store.streamed and file._upload_mode == "regular":
                    file.path_or_fileobj = Path(str(file.path_or_fileobj)).read_bytes()
        self._stored |= files

    def _content(self, scratch: Path, name: str) -> Path:
        store, sound = self.output.store, partial(matches, self.output.manifest.files)
        return store.path_of(name) or store.download(name, scratch, sound, ignore)

    def _finish(self, branch: Branch) -> tuple[str, Manifest]:
        own = self.output.manifest
        manifest = joined([branch.manifest], own) if branch.manifest else own
        files = {MANIFEST: manifest.to_bytes()}
        if self._keeps_card(branch):
            warn(
                [
                    f"{branch.label} keeps its {CARD}, which someone wrote or edited. "
                    "`moeconv push --overwrite` replaces it with the model card."
                ]
            )
        else:
            files[CARD] = _stamped(self.card.to_bytes(manifest, self.repo, self.revision))
        changed = [
            CommitOperationAdd(name, data)
            for name, data in files.items()
            if not self._holds(branch, name, len(data), hub_digests([data], len(data)))
        ]
        if not changed:
            return branch.head.commit, manifest
        title = f"Add shards for {manifest.parallel.flags}"
        note = [UNFINISHED] if UNFINISHED in branch.head.files else []
        return self._commit(branch, title, changed, note), manifest

    def _keeps_card(self, branch: Branch) -> bool:
        return not self.overwrite and _has_written_card(branch)

    def _check_visibility(self) -> None:
        """Before each thing that is sent: an upload takes hours, and the setting may change."""
        if not self.public:
            require_private(self.api, self.repo)

    def _absent(self, branch: Branch) -> list[str]:
        return [n for n, d in self.digests.items() if not self._holds(branch, n, self._size(n), d)]

    def _holds(self, branch: Branch, name: str, size: int, digests: set[str]) -> bool:
        file = branch.head.files.get(name)
        if file is None or file.differs(size, digests):
            return False
        return file.digest is not None or name in self._committed

    def _lost(self, name: str) -> CheckFailed:
        return CheckFailed(
            f"{name} was sent, but {self.repo} does not hold it as it is listed. It changed "
            "meanwhile, here or there, or the repository's .gitignore names it.",
            "Push again.",
            code="damaged_output",
        )

    def _size(self, name: str) -> int:
        return self.output.manifest.files[name].bytes

    def _commit(
        self,
        branch: Branch,
        title: str,
        added: Sequence[CommitOperationAdd],
        deleted: Sequence[str] = (),
    ) -> str:
        self._check_visibility()
        request = partial(
            self.api.create_commit,
            self.repo,
            [*added, *(CommitOperationDelete(name, is_folder=False) for name in deleted)],
            commit_message=title,
            revision=self.revision,
            parent_commit=branch.head.commit,
        )
        return call(self.repo, request).oid
