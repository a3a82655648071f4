"""An output in a bucket, as `Workspace` is one in a folder. bucket_files.py gives the protocol."""

import time
import uuid
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace as changed

import xxhash

from moeconv.errors import CheckFailed, MoeconvError, Refusal, abbreviate
from moeconv.io.jsonfile import as_json, dump
from moeconv.runtime.progress import warn
from moeconv.shards.bucket_files import CLAIM, MARK, WORK, Claim, Turn, Uploader, read_turn
from moeconv.shards.identity import are_parts_of_one_output, conversion_id
from moeconv.shards.joining import rank_manifest
from moeconv.shards.manifest import MANIFEST, Manifest, is_tensor_file, parse_manifest
from moeconv.shards.partial import joined
from moeconv.shards.reading import UNFINISHED
from moeconv.stores.bucket.client import PART_BYTES, Bucket, Object, stall_seconds
from moeconv.stores.bucket.store import BucketStore
from moeconv.stores.paths import Location
from moeconv.stores.store import Store, is_inner_path

_MEMO = ".moeconv-memo"
_AT_ONCE = 32


def identity_of(manifest: Manifest) -> str:
    """The same for every rank of a conversion, and for its draft."""
    return f"{conversion_id(manifest)}-{manifest.source.fingerprint}"


class BucketOutput:
    """Look at `held` and `finished`; then `begin`, put files with its uploader, and `finish`."""

    def __init__(self, location: Location, identity: str, source: Store | None = None) -> None:
        self.bucket, self.identity = Bucket(location), identity
        self.url, self.resumed = self.bucket.url, False
        if source and f"{self.url}/".startswith(f"{source.label}/"):
            raise Refusal(
                f"{self.url} is inside {source.label}, which is only read.",
                "Give another prefix.",
                code="bad_option",
            )
        self.refresh()

    def refresh(self) -> None:
        """Look again at what lies there."""
        self._turn, self._turn_seen = read_turn(self.bucket)
        self.held: Manifest | None = None  # of any conversion
        self._damage: MoeconvError | None = None
        if found := self.bucket.get(MANIFEST):
            try:
                self.held = parse_manifest(found[0])
            except MoeconvError as error:
                self._damage = error
        self.objects = self.bucket.listing()
        self.uploader = Uploader(self.bucket, self._turn.id if self._turn else "")

    def store(self) -> BucketStore:
        """What lies there now, for a check before `finish`."""
        return BucketStore(self.bucket)

    @property
    def writing(self) -> str:
        """The identity of the unfinished work there, if any."""
        return self._turn.identity if self._turn else ""

    @property
    def holds_other(self) -> bool:
        """Whether only `replace` can write there."""
        turn, held, identity = self._turn, self.held, self.identity
        if turn and (turn.identity != identity or turn.clearing is not None):
            return True
        return bool(self._damage or (held and identity_of(held) != identity))

    def claims(self) -> dict[str, Claim]:
        """Of the current turn, for files that were sent or only begun."""
        names = sorted(_claimed(self.objects, self.uploader.key(""))) if self._turn else []
        with ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="moeconv") as pool:
            found = zip(names, pool.map(self.uploader.claimed, names), strict=True)
            return {name: claim for name, claim in found if claim}

    def finished(self) -> dict[str, Claim]:
        """The files of the current turn that are still as they were sent."""
        marked = {name.rsplit(".", 2)[0] for name in self.objects if name.endswith(MARK)}
        uploader = self.uploader
        return {
            name: claim
            for name, claim in self.claims().items()
            if (found := self.objects.get(name)) and found.size == claim.record.bytes
            # It has no mark if its run was killed just then.
            if uploader.key(name) not in marked or uploader.mark(name, found) in self.objects
        }

    def memo(self) -> bytes | None:
        """What `finish` was given, if no file of `held` has been replaced since."""
        found = self.held and _MEMO in self.objects and self.bucket.get(_MEMO)
        if not (found and self.held):
            return None
        versions, _, memo = found[0].partition(b"\n")
        return memo if versions == _versions(self.held, self.objects) else None

    def require_writable(self, files: Collection[str], replace: bool = False) -> None:
        """Refuses what `begin` would, and writes nothing."""
        if self._damage and not replace:
            raise self._damage
        if self.holds_other and not replace:
            raise Refusal(
                f"{self.url} holds {'other shards' if self.held else 'other unfinished work'}.",
                "Give another prefix, or add --overwrite to replace it.",
                code="other_conversion",
            )
        others = {n for n in self.objects if n[0] != "."} - self._earlier(files) - {MANIFEST}
        if others and self._turn:  # a listing may show another run's file, and not yet its claim
            others -= _claimed(self.bucket.listing())
        if in_use := (self._turn or MANIFEST in self.objects):
            others &= set(files)
        if others:
            raise Refusal(
                f"{self.url} holds {abbreviate(sorted(others))}, which moeconv did not write.",
                "Move that away, or give another prefix." if in_use else "Give an empty prefix.",
                code="output_not_empty",
            )

    def begin(
        self, files: Collection[str], replace: bool = False, keep: dict[str, Claim] | None = None
    ) -> Uploader:
        """Join the runs of the same identity. Or `replace` all that is there, but for `keep`."""
        first = self._turn
        while True:
            if (turn := self._turn) and turn.identity == self.identity:
                if turn.clearing is not None and self._was_cleared():
                    replace = False
                    continue
                # Nodes that start together must not each replace what the others began.
                replace = turn.clearing is not None or (replace and turn == first)
            self.require_writable(files, replace)
            self.resumed = bool(turn)
            if turn and not replace:
                return self.uploader
            old = sorted(self._earlier(files) - set(keep or ())) if replace else None
            mine = Turn(self.identity, uuid.uuid4().hex, old)
            if seen := self.bucket.put_if(UNFINISHED, dump(as_json(mine)), self._turn_seen):
                self.uploader = Uploader(self.bucket, mine.id)
                if replace:
                    self._clear(mine, seen, keep or {})
                return self.uploader
            self.refresh()

    def _was_cleared(self) -> bool:
        """Waits for the run that is deleting an earlier output, unless that was killed."""
        waiting, deadline = self._turn, time.monotonic() + stall_seconds()
        while read_turn(self.bucket)[0] == waiting:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        self.refresh()
        return True

    def _clear(self, turn: Turn, seen: Object, keep: dict[str, Claim]) -> None:
        """The manifest goes first, so no reader takes what is left for an output."""
        self.bucket.delete([MANIFEST, _MEMO])
        for name, claim in keep.items():
            self.uploader.claim(name, claim)
        objects = self.bucket.listing()
        self._abort_uploads(_claimed(objects))
        self.bucket.delete({*(turn.clearing or ()), *_claimed(objects)} - set(keep))
        mine = self.uploader.key("")
        self.bucket.delete(n for n in objects if n.startswith(WORK) and not n.startswith(mine))
        self.bucket.put_if(UNFINISHED, dump(as_json(changed(turn, clearing=None))), seen)
        self.uploader.require_turn()
        self.refresh()

    def _earlier(self, files: Collection[str]) -> set[str]:
        """The files that moeconv has written there."""
        names = _claimed(self.objects) | set((self._turn and self._turn.clearing) or ())
        if self.held:
            names |= {*self.held.files, *map(rank_manifest, self.held.present_ranks)}
        elif self._damage:
            names |= {name for name in self.objects if is_tensor_file(name) or name in files}
        return {name for name in names if is_inner_path(name)}

    def finish(
        self, manifest: Manifest, memo: bytes = b"", earlier: Manifest | None = None
    ) -> Manifest:
        """Publish it, with the ranks that other runs have published. Returns what is there.

        If `earlier` is still there, `manifest` takes its place as it is.
        """
        while True:
            found = self.bucket.get(MANIFEST)
            held = parse_manifest(found[0]) if found else None
            renewed = held if held == earlier else None
            if held and not renewed and not are_parts_of_one_output(held, manifest):
                raise Refusal(
                    f"Another run has written other shards to {self.url}.",
                    "Give another prefix, or add --overwrite to replace them.",
                    code="other_conversion",
                )
            whole = joined([manifest], held) if held and not renewed else manifest
            objects = self.bucket.listing()
            if whole is not held:
                self.uploader.require_turn()
            self._require_files(manifest, objects)
            if whole is held or self.bucket.put_if(MANIFEST, whole.to_bytes(), found and found[1]):
                break
        if whole is not held:
            self._withdraw_if_late(whole)
        if renewed:
            self.bucket.delete(renewed.files.keys() - whole.files.keys())
        self.bucket.put(_MEMO, _versions(whole, objects) + b"\n" + memo)
        if whole.absent_ranks:  # other runs may be writing those
            self._abort_uploads(n for n, file in manifest.files.items() if file.bytes > PART_BYTES)
        else:
            self.end(whole.files)
        return whole

    def _withdraw_if_late(self, manifest: Manifest) -> None:
        """A new turn may have begun, and deleted the files, while the manifest was on its way."""
        turn, _ = read_turn(self.bucket)
        if turn and turn.id != self.uploader.turn:
            found = self.bucket.get(MANIFEST)
            if found and found[0] == manifest.to_bytes() and turn.identity != self.identity:
                self.bucket.delete([MANIFEST])
            self.uploader.require_turn()

    def _require_files(self, manifest: Manifest, objects: dict[str, Object]) -> None:
        for name, record in manifest.files.items():
            if name not in objects or objects[name].size != record.bytes:
                raise CheckFailed(
                    f"{name} was sent to {self.url}, but has since been deleted or replaced.",
                    "Run the same command again.",
                    code="damaged_output",
                )

    def abandon(self) -> None:
        """Delete the files that no manifest lists, and stop every run that writes there."""
        found = self.bucket.get(MANIFEST)
        self.end(parse_manifest(found[0]).files if found else ())

    def end(self, files: Collection[str]) -> None:
        """End the turn, and keep only these of its files."""
        turn, _ = read_turn(self.bucket)
        if not turn or turn.id != self.uploader.turn:
            return
        objects = self.bucket.listing()
        claimed = _claimed(objects)
        self._abort_uploads(n for n in claimed if n not in objects or objects[n].size > PART_BYTES)
        self.bucket.delete(claimed - set(files))
        self.bucket.delete(name for name in objects if name.startswith(WORK))
        self.bucket.delete([UNFINISHED])

    def _abort_uploads(self, names: Iterable[str]) -> None:
        try:
            self.bucket.abort_uploads(list(names))
        except MoeconvError as error:
            if self.resumed:  # else no run was killed
                rule = "Give the bucket a lifecycle rule that aborts incomplete multipart uploads."
                warn([f"{error.cause} An earlier run may have left some. {rule}"])


def _claimed(objects: Iterable[str], under: str = WORK) -> set[str]:
    claims = (name for name in objects if name.startswith(under) and name.endswith(CLAIM))
    names = (name.removeprefix(WORK).partition("/")[2].removesuffix(CLAIM) for name in claims)
    return set(filter(is_inner_path, names))


def _versions(manifest: Manifest, objects: dict[str, Object]) -> bytes:
    versions = [name in objects and objects[name].version for name in sorted(manifest.files)]
    return xxhash.xxh3_128_hexdigest(dump(versions)).encode()
