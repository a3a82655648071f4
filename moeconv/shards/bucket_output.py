"""An output in a bucket, as `Workspace` is one in a folder. bucket_files.py gives the protocol."""

import dataclasses
import uuid
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import xxhash

from moeconv.errors import MoeconvError, Refusal, abbreviate
from moeconv.io.jsonfile import as_json, dump
from moeconv.runtime.progress import warn
from moeconv.shards.bucket_files import (
    CLAIM,
    MARK,
    MEMO,
    NO_TURN,
    STAGED,
    WORK,
    Claim,
    Turn,
    Uploader,
    claimed_names,
    read_turn,
)
from moeconv.shards.bucket_swap import require_files, swap_in
from moeconv.shards.identity import are_parts_of_one_output, conversion_id
from moeconv.shards.joining import rank_manifest, with_ranks_found
from moeconv.shards.manifest import MANIFEST, Manifest, is_tensor_file, parse_manifest
from moeconv.shards.partial import joined
from moeconv.shards.reading import UNFINISHED
from moeconv.stores.bucket.client import PART_BYTES, Bucket, Object
from moeconv.stores.bucket.store import BucketStore
from moeconv.stores.paths import Location
from moeconv.stores.store import Store, is_inner_path

CHECKPOINT = "checkpoint-"  # begins the identity of what `pad` or `merge` writes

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
        found, self.objects = self.bucket.get(MANIFEST), self.bucket.listing()
        if found:
            try:
                self.held = self._parse(found[0], self.objects)
            except MoeconvError as error:
                self._damage = error
        self.uploader = Uploader(self.bucket, self._turn or NO_TURN)

    def _parse(self, manifest: bytes, objects: dict[str, Object]) -> Manifest:
        """As a reader takes it: with the ranks that another tool has copied beside it."""
        return with_ranks_found(parse_manifest(manifest), BucketStore(self.bucket, objects))[0]

    def store(self, staged: bool = False) -> BucketStore:
        """What lies there now. If `staged`, as `finish` will leave it."""
        objects, uploader = self.bucket.listing(), self.uploader
        places = {name: uploader.place(name) for name in uploader.claims_in(objects) if staged}
        waiting = {n: objects[at]._replace(at=at) for n, at in places.items() if at in objects}
        return BucketStore(self.bucket, objects | waiting)

    @property
    def writing(self) -> str:
        """The identity of the unfinished work there, if any."""
        return self._turn.identity if self._turn else ""

    @property
    def awaits_swap(self) -> bool:
        """Whether the output there is one that a staged turn is to replace."""
        uploader, objects = self.uploader, self.objects
        return uploader.turn.staged and MANIFEST in objects and uploader.withdrawn not in objects

    @property
    def holds_other(self) -> bool:
        """Whether only `replace` can write there."""
        turn, held, identity = self._turn, self.held, self.identity
        if (turn and turn.identity != identity) or self.awaits_swap:
            return True
        return bool(self._damage or (held and identity_of(held) != identity))

    def continues(self, replace: bool) -> bool:
        """Whether `begin` goes on with the unfinished work there."""
        in_the_way = replace and MANIFEST in self.objects and not self.uploader.turn.staged
        return self.writing == self.identity and not in_the_way

    def swapping(self) -> Manifest | None:
        """What a run of this identity was about to publish, when it withdrew the old manifest."""
        if MANIFEST in self.objects or not self.continues(replace=True):
            return None
        found = self.bucket.get(self.uploader.key(MANIFEST))
        return parse_manifest(found[0]) if found else None

    def claims(self) -> dict[str, Claim]:
        """Of the current turn, for files that were sent or only begun."""
        names = sorted(self.uploader.claims_in(self.objects))
        with ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="moeconv") as pool:
            found = zip(names, pool.map(self.uploader.claimed, names), strict=True)
            return {name: claim for name, claim in found if claim}

    def finished(self) -> dict[str, Claim]:
        """The files of this identity's turn that are still as they were sent."""
        if self.writing != self.identity:
            return {}
        marked = {name.rsplit(".", 2)[0] for name in self.objects if name.endswith(MARK)}
        uploader = self.uploader
        return {
            name: claim
            for name, claim in self.claims().items()
            if (found := self.objects.get(uploader.place(name)))
            and found.size == claim.record.bytes
            # It has no mark if its run was killed just then.
            if uploader.key(name) not in marked or uploader.mark(name, found) in self.objects
        }

    def memo(self) -> bytes | None:
        """What `finish` was given, if no file of `held` has been replaced since."""
        found = self.held and MEMO in self.objects and self.bucket.get(MEMO)
        if not (found and self.held):
            return None
        versions, _, memo = found[0].partition(b"\n")
        return memo if versions == _versions(self.held, self.objects) else None

    def require_writable(self, files: Collection[str], replace: bool = False) -> None:
        """Refuses what `begin` would, and writes nothing."""
        if self._damage and not replace:
            raise self._damage
        if self.awaits_swap and not replace:
            raise Refusal(
                f"A run with --overwrite has begun to replace {self.url}.",
                "Let it finish, or run it again. Another run with --overwrite takes its place.",
                code="other_conversion",
            )
        if self.holds_other and not replace:
            raise Refusal(
                f"{self.url} holds {'other shards' if self.held else 'other unfinished work'}.",
                "Give another prefix, or add --overwrite to replace it.",
                code="other_conversion",
            )
        others = {n for n in self.objects if n[0] != "."} - self._earlier(files) - {MANIFEST}
        if others and self._turn:  # a listing may show another run's file, and not yet its claim
            others -= claimed_names(self.bucket.listing())
        if in_use := (self._turn or MANIFEST in self.objects):
            others &= set(files)
        if others:
            raise Refusal(
                f"{self.url} holds {abbreviate(sorted(others))}, which moeconv did not write.",
                "Move that away, or give another prefix." if in_use else "Give an empty prefix.",
                code="output_not_empty",
            )

    def begin(
        self, files: Collection[str], replace: bool = False, keep: Mapping[str, Claim] | None = None
    ) -> Uploader:
        """Join the runs of the same identity. Or have `finish` `replace` all, but for `keep`."""
        first = self._turn
        while True:
            self.require_writable(files, replace)
            turn, continues = self._turn, self.continues(replace)
            # Nodes that start together must not each replace what the others began.
            renews = continues and replace and turn == first
            stale = self._stale(files, keep or {}) if renews else set()
            self.resumed = bool(turn)
            if continues and not stale:
                return self.uploader
            staged, id = replace and bool(turn or MANIFEST in self.objects), uuid.uuid4().hex
            folder = turn.folder if turn and continues else STAGED + id if staged else id
            mine = Turn(self.identity, id, folder, sorted(self._earlier(files)) if staged else [])
            if self.bucket.put_if(UNFINISHED, dump(as_json(mine)), self._turn_seen):
                self.uploader = Uploader(self.bucket, mine)
                if turn:
                    self._take_over(stale)
                return self.uploader
            self.refresh()

    def _stale(self, files: Collection[str], keep: Mapping[str, Claim]) -> set[str]:
        """These may have been claimed with other bytes, which only a new turn can change."""
        kept = {name for name, claim in self.finished().items() if keep.get(name) == claim}
        return self.uploader.claims_in(self.objects).intersection([*files, *keep]) - kept

    def _take_over(self, stale: set[str]) -> None:
        """Other folders' claims stay until `end`, as they name files that may lie in place."""
        uploader, objects = self.uploader, self.objects
        self._abort_uploads(_places(self.bucket.listing()))
        work = [name for name in objects if name.startswith(WORK)]
        others = (name for name in work if not name.startswith(uploader.key("")))
        self.bucket.delete(name for name in others if not name.endswith(CLAIM))
        self.bucket.delete(map(uploader.place, stale))
        keys = set(map(uploader.key, stale))
        self.bucket.delete(n for n in work if n.endswith(MARK) and n.rsplit(".", 2)[0] in keys)
        self.bucket.delete(key + CLAIM for key in keys)

    def discard(self, files: Collection[str]) -> None:
        """The unfinished work there, whoever's it is."""
        self.begin(files, replace=True)
        self.abandon()
        self.refresh()

    def _earlier(self, files: Collection[str]) -> set[str]:
        """The files that moeconv has written there."""
        names = claimed_names(self.objects) | set(self.uploader.turn.replaces)
        if self.held:
            names |= _files_of(self.held)
        elif self._damage:
            names |= {name for name in self.objects if is_tensor_file(name) or name in files}
        elif self.writing == self.identity and self.identity.startswith(CHECKPOINT):
            names.update(files)  # it has no manifest, and `end` may have deleted the claims
        return {name for name in names if is_inner_path(name)}

    def finish(
        self, manifest: Manifest, memo: bytes | None, earlier: Manifest | None = None
    ) -> Manifest:
        """Publish it, with the ranks that other runs have published. Returns what is there.

        If `earlier` is still there, `manifest` takes its place as it is. A memo, even an empty one,
        vouches for every file of `manifest`: later runs do not read them.
        """
        uploader = self.uploader
        if uploader.turn.staged:
            swap_in(uploader, manifest, earlier)
        while True:
            found, objects = self.bucket.get(MANIFEST), self.bucket.listing()
            held = self._parse(found[0], objects) if found else None
            renewed = held if held == earlier else None
            if held and not renewed and not are_parts_of_one_output(held, manifest):
                raise Refusal(
                    f"Another run has written other shards to {self.url}.",
                    "Give another prefix, or add --overwrite to replace them.",
                    code="other_conversion",
                )
            whole = joined([manifest], held) if held and not renewed else manifest
            if whole is not held:
                self.uploader.require_turn()
            require_files(self.url, manifest, objects)
            if whole is held or self.bucket.put_if(MANIFEST, whole.to_bytes(), found and found[1]):
                break
        if whole is not held:
            self._withdraw_if_late(whole)
        if renewed:
            self.bucket.delete(renewed.files.keys() - whole.files.keys())
        if memo is not None:
            self.bucket.put(MEMO, _versions(whole, objects) + b"\n" + memo)
        if whole.absent_ranks:  # other runs may be writing those
            large = [name for name, file in manifest.files.items() if file.bytes > PART_BYTES]
            self._abort_uploads({*large, *map(uploader.place, large)})
            own = map(uploader.key, manifest.files)
            self.bucket.delete(key for key in own if key in objects)  # the staged copies
            if identity_of(whole) != self.identity:  # a refreshed config has another fingerprint
                self._rename_turn(identity_of(whole))
        else:
            self.end(whole.files)
        return whole

    def _rename_turn(self, identity: str) -> None:
        turn, seen = read_turn(self.bucket)
        if turn and turn.id == self.uploader.turn.id:
            renamed = dataclasses.replace(turn, identity=identity)
            self.bucket.put_if(UNFINISHED, dump(as_json(renamed)), seen)

    def _withdraw_if_late(self, manifest: Manifest) -> None:
        """A new turn may have begun its swap while the manifest was on its way."""
        turn, _ = read_turn(self.bucket)
        if turn and turn.id != self.uploader.turn.id:
            swapping = self.bucket.get(Uploader(self.bucket, turn).key(MANIFEST))
            found = swapping and self.bucket.get(MANIFEST)
            if found and found[0] == manifest.to_bytes() and turn.identity != self.identity:
                self.bucket.delete([MANIFEST])
            self.uploader.require_turn()

    def abandon(self) -> None:
        """Delete the files that no manifest lists, and stop every run that writes there."""
        files: Collection[str] = ()
        if found := self.bucket.get(MANIFEST):
            files = objects = self.bucket.listing()  # a manifest that cannot be read may list any
            with suppress(MoeconvError):
                files = _files_of(self._parse(found[0], objects))
        self.end(files)

    def end(self, files: Collection[str]) -> None:
        """End the turn, and keep only these of its files."""
        turn, _ = read_turn(self.bucket)
        if not turn or turn.id != self.uploader.turn.id:
            return
        objects = self.bucket.listing()
        self._abort_uploads(
            n for n in _places(objects) if n not in objects or objects[n].size > PART_BYTES
        )
        self.bucket.delete(objects.keys() & {*claimed_names(objects), *turn.replaces} - set(files))
        self.bucket.delete(name for name in objects if name.startswith(WORK))
        self.bucket.delete([UNFINISHED])

    def _abort_uploads(self, names: Iterable[str]) -> None:
        try:
            self.bucket.abort_uploads(list(names))
        except MoeconvError as error:
            if self.resumed:  # else no run was killed
                rule = "Give the bucket a lifecycle rule that aborts incomplete multipart uploads."
                warn([f"{error.cause} An earlier run may have left some. {rule}"])


def _files_of(manifest: Manifest) -> set[str]:
    return {*manifest.files, *map(rank_manifest, manifest.present_ranks)}


def _places(objects: Collection[str]) -> set[str]:
    """Wherever a claimed file may be on its way to."""
    staged = (name for name in objects if name.startswith(WORK + STAGED) and name.endswith(CLAIM))
    return claimed_names(objects) | {name.removesuffix(CLAIM) for name in staged}


def _versions(manifest: Manifest, objects: dict[str, Object]) -> bytes:
    versions = [name in objects and objects[name].version for name in sorted(manifest.files)]
    return xxhash.xxh3_128_hexdigest(dump(versions)).encode()
