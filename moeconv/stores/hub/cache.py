"""What the Hub cache holds. Nothing here makes a request."""

from pathlib import Path

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from moeconv.runtime.progress import Advance
from moeconv.stores.digests import DIGEST, file_digests

_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")


def is_hash(name: str | None) -> bool:
    """Whether it is a commit's full id or a file's digest, and so always means the same bytes."""
    return bool(DIGEST.fullmatch(name or ""))


def cached(repo: str, name: str, revision: str | None) -> Path | None:
    found = try_to_load_from_cache(repo, name, revision=revision)
    return Path(found) if isinstance(found, str) else None


def is_as_downloaded(path: Path) -> bool:
    """Whether nothing has written to a cached file since: the client makes its link last."""
    return path.is_symlink() and path.exists() and path.stat().st_mtime <= path.lstat().st_mtime


def matches_its_name(name: str, path: Path, advance: Advance) -> bool:
    """A blob is named by its digest, unless the cache has no links."""
    blob = path.resolve().name
    return not is_hash(blob) or blob in file_digests(path, advance)


def snapshot_folder(repo: str, commit: str) -> Path:
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / repo_folder_name(repo_id=repo, repo_type="model") / "snapshots" / commit


def holds_checkpoint(repo: str, revision: str | None, download_dir: str | None) -> bool:
    """Whether weights lie in this revision's root, as they never do in an output.

    An engine keeps the config in the Hub cache, even if it has another folder for the weights.
    """
    config = cached(repo, "config.json", revision) or cached(repo, "params.json", revision)
    if config is None:
        return False
    cache = config.parents[3]
    roots = [
        Path(folder, config.parent.relative_to(cache)) for folder in (cache, download_dir or cache)
    ]
    return any(path.suffix in _WEIGHTS for root in roots for path in root.glob("*"))
