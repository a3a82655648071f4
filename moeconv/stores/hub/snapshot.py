"""A repository at one commit: its files, their digests on the Hub, and ranges of their bytes."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import RepoFile, constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from moeconv.errors import CheckFailed, Unavailable
from moeconv.runtime.progress import Advance, warn
from moeconv.stores.digests import file_digests, hub_digests
from moeconv.stores.hub import timeouts
from moeconv.stores.hub.cache import is_hash
from moeconv.stores.hub.client import call, connect


@dataclass(frozen=True)
class RemoteFile:
    size: int
    digest: str | None  # None where a mirror gives none

    @classmethod
    def of(cls, file: RepoFile) -> "RemoteFile":
        digest = file.lfs.sha256 if file.lfs else file.blob_id
        return cls(file.size, digest if is_hash(digest) else None)

    def differs(self, size: int, digests: set[str]) -> bool:
        return size != self.size or (self.digest is not None and self.digest not in digests)


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    private: bool
    files: dict[str, RemoteFile]

    @classmethod
    def open(cls, repo: str, revision: str | None) -> "Snapshot":
        """The only place where a revision is resolved. Every later request names the commit."""
        api = connect(repo)
        info = call(repo, lambda: api.model_info(repo, revision=revision))
        if not info.sha or not is_hash(info.sha):
            raise Unavailable(
                f"The Hub names no commit for {repo}.", "Check HF_ENDPOINT.", code="hub_unavailable"
            )
        tree = call(repo, lambda: [*api.list_repo_tree(repo, revision=info.sha, recursive=True)])
        files = {entry.path: RemoteFile.of(entry) for entry in tree if isinstance(entry, RepoFile)}
        return cls(repo, info.sha, bool(info.private), files)

    def read(self, name: str) -> bytes:
        """A whole file, checked. The caller has bounded its size."""
        file = self.files[name]
        for last_try in (False, True):
            data = self.read_range(name, 0, file.size)
            if not file.differs(len(data), hub_digests([data], len(data))):
                break
            self.report_corrupted(name, last_try)
        return data

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        if start == stop:
            return b""
        url = hf_hub_url(self.repo, name, revision=self.commit)
        asked = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        timeout = max(timeouts.SILENCE, constants.HF_HUB_DOWNLOAD_TIMEOUT)

        def request() -> bytes:
            headers, data = build_hf_headers(headers=asked), bytearray()
            with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
                hf_raise_for_status(response)
                if response.status_code != 206 and stop - start < self.files[name].size:
                    raise Unavailable(
                        f"The server of {self.repo} ignores range requests.",
                        "Download the model with `hf download`, and give its folder.",
                        code="hub_unavailable",
                    )
                for piece in response.iter_bytes():
                    data += piece
                    if len(data) > stop - start:
                        break
            if len(data) != stop - start:
                raise ConnectionError(f"{len(data):,} bytes of {name} came, not {stop - start:,}")
            return bytes(data)

        return call(self.repo, request)

    def matches(self, name: str, path: Path, advance: Advance) -> bool:
        return not self.files[name].differs(path.stat().st_size, file_digests(path, advance))

    def report_corrupted(self, name: str, last_try: bool) -> None:
        problem = f"{name} from {self.repo} does not match its checksum"
        if last_try:
            raise CheckFailed(
                f"{problem}, twice, and was not kept. Either the download is corrupted on its way, "
                "or the repository's file is.",
                "Check any proxy or mirror.",
                code="damaged_file",
            )
        warn([f"{problem}. Downloading it again."])
