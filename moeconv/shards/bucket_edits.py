"""Keeping the small files that someone has edited in a bucket, as swap.py does in a folder."""

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

from moeconv.errors import Refusal
from moeconv.io.writer import FileRecord, record_of
from moeconv.runtime.progress import warn
from moeconv.shards.identity import small_files
from moeconv.shards.manifest import Manifest
from moeconv.shards.swap import edited_names
from moeconv.stores.bucket.store import BucketStore
from moeconv.stores.store import TRANSFERS, read_pieces, read_whole


def keep_edits(
    store: BucketStore, old: Manifest, new: Mapping[str, FileRecord], staying: Collection[str]
) -> None:
    """Copy each to NAME.edited, before it is replaced or deleted. A rerun makes no second copy."""

    def keep(name: str) -> str | None:
        try:
            if record_of(read_pieces(store, name)) in (old.files[name], new.get(name)):
                return None
            data = read_whole(store, name)
        except Refusal as error:
            if error.code != "source_changed":
                raise
            return None  # another node has kept it, and replaced it
        return next(kept for kept in edited_names(name) if store.bucket.put_if(kept, data, None))

    names = [name for name in small_files(old) if name in store.objects and name not in staying]
    with ThreadPoolExecutor(TRANSFERS, thread_name_prefix="moeconv") as pool:
        kept = {name: at for name, at in zip(names, pool.map(keep, names), strict=True) if at}
    for name, at in kept.items():
        warn([f"{name} was not as moeconv wrote it. It is kept as {store.label}/{at}."])
