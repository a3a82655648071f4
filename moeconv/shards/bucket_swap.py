"""Moving a staged turn's files into place, once they are whole and checked.

A bucket cannot rename, so the server copies them, while there is no manifest. They stay in the
turn's folder until the new manifest is there, so a run that is killed resumes as any other does.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from moeconv.errors import CheckFailed, MoeconvError
from moeconv.shards.bucket_edits import keep_edits
from moeconv.shards.bucket_files import MEMO, Uploader
from moeconv.shards.identity import are_parts_of_one_output
from moeconv.shards.manifest import MANIFEST, Manifest, parse_edited_manifest
from moeconv.stores.bucket.client import Object
from moeconv.stores.bucket.store import BucketStore

_COPIES_AT_ONCE = 16


def swap_in(uploader: Uploader, manifest: Manifest, earlier: Manifest | None) -> None:
    """All but the manifest. `earlier` stays, as do the ranks of this turn's other runs."""
    bucket, objects = uploader.bucket, uploader.bucket.listing()
    found, withdrawn = bucket.get(MANIFEST), uploader.withdrawn in objects
    held = _parsed(found[0]) if found else None
    stays = held if held and withdrawn and _stays(held, manifest, earlier) else None
    listed, sent = stays.files if stays else {}, uploader.claims_in(objects)
    staged = {name: objects.get(uploader.place(name)) for name in sent & manifest.files.keys()}
    # A run that has published a file deletes the staged one.
    new = {n: one for n, one in staged.items() if one or listed.get(n) != manifest.files[n]}
    uploader.require_turn()
    require_files(bucket.url, manifest, {**objects, **new})
    if held:
        keep_edits(BucketStore(bucket, objects), held, manifest.files, manifest.files.keys() - new)
    if not withdrawn or (found and not stays):
        bucket.put(uploader.key(MANIFEST), manifest.to_bytes())
        bucket.delete([MANIFEST, MEMO])
        bucket.delete({*uploader.turn.replaces} - {*manifest.files, *sent})
        bucket.put(uploader.withdrawn, b"")
    with ThreadPoolExecutor(_COPIES_AT_ONCE, thread_name_prefix="moeconv") as pool:
        list(pool.map(lambda name: uploader.install(name, manifest.files[name]), new))


def require_files(url: str, manifest: Manifest, there: Mapping[str, Object | None]) -> None:
    for name, record in manifest.files.items():
        if not (found := there.get(name)) or found.size != record.bytes:
            raise CheckFailed(
                f"{name} was sent to {url}, but has since been deleted or replaced.",
                "Run the same command again.",
                code="damaged_output",
            )


def _parsed(data: bytes) -> Manifest | None:
    try:
        return parse_edited_manifest(data)
    except MoeconvError:
        return None


def _stays(held: Manifest, manifest: Manifest, earlier: Manifest | None) -> bool:
    return not held.edited and (held == earlier or are_parts_of_one_output(held, manifest))
