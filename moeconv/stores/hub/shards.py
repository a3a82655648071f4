"""An output that lies in a repository."""

from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

from huggingface_hub import constants, hf_hub_download

from moeconv.errors import CheckFailed, Refusal, Unavailable, system_errors
from moeconv.io.jsonfile import refuse_oversized
from moeconv.io.writer import checksum
from moeconv.runtime.progress import Advance
from moeconv.runtime.spans import select, to_spans
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.shards import shared_files
from moeconv.shards.layer_files import files_holding
from moeconv.shards.manifest import MANIFEST, Manifest, parse_manifest
from moeconv.shards.reading import Shards
from moeconv.stores.digests import file_digests
from moeconv.stores.hub.cache import cached, is_as_downloaded, is_hash
from moeconv.stores.hub.client import TRANSFERS, call, connect
from moeconv.stores.hub.download import download_to_cache
from moeconv.stores.hub.snapshot import Snapshot

UNFINISHED = ".moeconv-upload.json"  # lies on a branch until its first manifest does
_OFFLINE = "and HF_HUB_OFFLINE is set."
_GO_ONLINE = "Unset it, or serve the folder that `moeconv pull` writes."


def read_json(snapshot: Snapshot, name: str) -> bytes:
    refuse_oversized(snapshot.files[name].size, name)
    return snapshot.read(name)


def read_manifest(snapshot: Snapshot) -> Manifest:
    if MANIFEST in snapshot.files:
        return parse_manifest(read_json(snapshot, MANIFEST))
    if UNFINISHED in snapshot.files:
        raise Refusal(
            f"The upload to {snapshot.repo} is unfinished: it has no {MANIFEST} yet.",
            "Wait for it, or run its `moeconv push` again.",
            code="unfinished_output",
        )
    raise Refusal(
        f"{snapshot.repo} has no {MANIFEST}, so it holds no shards.",
        "Give --revision if they are on another branch. If it is a checkpoint, convert it with "
        "`moeconv shard`.",
        code="not_found",
    )


def choose_ranks(repo: str, manifest: Manifest, ranks: str | int | Iterable[int]) -> list[int]:
    chosen, present = select(ranks, manifest.parallel.ranks, "rank"), manifest.present_ranks
    if absent := set(chosen) - set(present):
        raise Refusal(
            f"{repo} holds ranks {to_spans(present)} of {manifest.parallel.ranks}, and not "
            f"{to_spans(absent)}.",
            "Push those from where they were made.",
            code="missing_ranks",
        )
    return chosen


def require_files(snapshot: Snapshot, manifest: Manifest, names: Iterable[str]) -> None:
    """Find, before anything is downloaded, the damage that the listing shows."""
    for name in names:
        file, size = snapshot.files.get(name), manifest.files[name].bytes
        if file is None or file.size != size:
            found = f"has {file.size:,} bytes, not {size:,}" if file else "is missing"
            raise CheckFailed(
                f"{snapshot.repo} is damaged: {name} {found}.",
                "Push the shards again.",
                code="damaged_output",
            )


def matches(manifest: Manifest, name: str, path: Path, advance: Advance) -> bool:
    return checksum(path, advance) == manifest.files[name]


@system_errors()
def cache_manifest(repo: str, revision: str | None) -> Path:
    """The manifest, in its commit's folder of the cache. A cached commit needs no request."""
    if constants.HF_HUB_OFFLINE:
        connect(repo)
        if not (path := cached(repo, MANIFEST, revision)):
            raise Unavailable(
                f"The Hub cache has no {MANIFEST} of {repo}, {_OFFLINE}",
                _GO_ONLINE,
                code="hub_unavailable",
            )
        return path
    if is_hash(revision) and (path := cached(repo, MANIFEST, revision)):
        blob = path.resolve().name  # its digest, unless the cache has no links
        if not is_hash(blob) or blob in file_digests(path):
            return path
    snapshot = Snapshot.open(repo, revision)
    read_manifest(snapshot)  # for its refusals
    paths = download_to_cache(snapshot, [MANIFEST], lambda *file: not snapshot.differs(*file))
    # Asked for a branch, the client notes its commit in the cache, for a later run offline.
    call(repo, partial(hf_hub_download, repo, MANIFEST, revision=revision))
    return paths[MANIFEST]


@system_errors()
def cache_shared(repo: str, revision: str | None) -> Path:
    output = Shards.open(cache_manifest(repo, revision).parent)
    names = shared_files.shared_files(output.manifest)
    large = [n for n in names if output.manifest.files[n].bytes > shared_files.SMALL_BYTES]
    touched = {n for n in large if not is_as_downloaded(output.path / n)}
    _cache_files(repo, output, names, hashed={*names} - {*large} | touched, left_to_load=large)
    return output.path


@system_errors()
def cache_layers(repo: str, commit: str, layers: Collection[tuple[int, str]]) -> list[str]:
    output = Shards.open(cache_manifest(repo, commit).parent)
    choose_ranks(repo, output.manifest, {rank for rank, _ in layers})  # for its refusal
    names = files_holding(output.manifest, layers)
    touched = {name for name in names if not is_as_downloaded(output.path / name)}
    _cache_files(repo, output, names, hashed=touched)
    return names


def _cache_files(
    repo: str,
    output: Shards,
    names: list[str],
    hashed: Collection[str],
    left_to_load: Collection[str] = (),
) -> None:
    """Only files that the cache lacks, or holds damaged, need the Hub."""
    manifest = output.manifest
    units = [
        Unit(partial(output.damage, n, hashed=n in hashed), manifest.files[n].bytes * (n in hashed))
        for n in names
    ]
    found = zip(names, run_on_threads("Checksums", units, TRANSFERS), strict=True)
    if not (lacking := {name: damage for name, damage in found if damage}):
        return
    problem = f"In the Hub cache, {next(iter(lacking.values())).removesuffix('.')}"
    if constants.HF_HUB_OFFLINE:
        raise Unavailable(f"{problem}, {_OFFLINE}", _GO_ONLINE, code="hub_unavailable")
    try:
        snapshot = Snapshot.open(repo, output.path.name)
    except Unavailable as error:
        raise Unavailable(
            f"{problem}. {error.cause}", error.remedy, code="hub_unavailable"
        ) from None
    require_files(snapshot, manifest, lacking)
    if extra := shared_files.unlisted(snapshot.files, manifest.files):
        raise CheckFailed(
            f"{repo}: {extra[0]} is not in the manifest, but an engine would read it.",
            "Delete it there. To keep it, add it to the source, and shard and push that again.",
            code="damaged_output",
        )

    def sound(name: str, path: Path, advance: Advance) -> bool:
        if name in left_to_load and is_as_downloaded(path):
            return path.stat().st_size == manifest.files[name].bytes
        return matches(manifest, name, path, advance)

    download_to_cache(snapshot, lacking, sound)
