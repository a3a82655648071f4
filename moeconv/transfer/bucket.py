"""Copying shards into a bucket, with no copy on this machine's disk."""

from collections.abc import Collection, Mapping
from functools import partial

from moeconv.convert.carried import SmallFile
from moeconv.errors import CheckFailed, Refusal
from moeconv.io.writer import FileRecord
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads, worker_count
from moeconv.shards.bucket_edits import keep_edits
from moeconv.shards.bucket_files import Claim, Uploader
from moeconv.shards.bucket_output import BucketOutput, identity_of
from moeconv.shards.files import check_files, passing
from moeconv.shards.identity import agree, are_parts_of_one_output, claims
from moeconv.shards.manifest import Manifest
from moeconv.shards.partial import joined
from moeconv.shards.reading import Shards
from moeconv.shards.shared_files import refuse_unlisted
from moeconv.stores.paths import Location
from moeconv.stores.store import TRANSFERS, read_pieces
from moeconv.transfer.copy import CopyOptions, Pushed, Sink


class BucketSink(Sink):
    def __init__(self, location: Location, options: CopyOptions) -> None:
        self.location, self.overwrite = location, options.overwrite
        self.workers = TRANSFERS if options.workers is None else worker_count(options.workers)
        options.require_none_for_the_hub(f"{location} is in a bucket")

    def preflight(self, draft: Manifest, files: Mapping[str, SmallFile]) -> None:
        output = BucketOutput(self.location, identity_of(draft))
        output.require_writable(files)
        output.bucket.put(probe := ".moeconv-probe", b"")  # a reader's credentials fail here
        output.bucket.delete([probe])

    def receive(self, shards: Shards) -> Pushed:
        manifest, files = shards.manifest, shards.manifest.files
        output = BucketOutput(self.location, identity_of(manifest), shards.store)
        output.require_writable(files, self.overwrite)
        held = output.held or output.swapping()
        other = (held and not are_parts_of_one_output(held, manifest)) or any(
            files.get(name, claim.record) != claim.record for name, claim in output.claims().items()
        )
        if other and not self.overwrite:
            raise Refusal(
                f"{output.url} holds other shards.",
                "Give another prefix, or add --overwrite to `pull` or `push` to replace them.",
                code="other_conversion",
            )
        replacing = bool(other) or output.holds_other
        # Other ranks of the same conversion stay, even if its small files are replaced.
        whole = (
            joined([held], manifest) if held and agree(claims(held), claims(manifest)) else manifest
        )
        there = self._sound_files(output, held, whole.files, files)
        uploader = output.begin(files, replacing, keep=there)
        if held and not uploader.turn.staged:  # so files are mended in place
            keep_edits(output.store(), held, files, there)
        units = [
            Unit(partial(_send, shards, uploader, name), record.bytes)
            for name, record in files.items()
            if name not in there
        ]
        run_on_threads("Copying", units, self.workers)
        whole = output.finish(whole, output.memo() or b"")
        refuse_unlisted(output.store(), whole.files)
        return Pushed(output.url, None, output.url, None, whole)

    def _sound_files(
        self,
        output: BucketOutput,
        held: Manifest | None,
        files: Mapping[str, FileRecord],
        copied: Collection[str],
    ) -> dict[str, Claim]:
        """Those that need not be sent. One that others may have touched is read to be sure."""
        there = {n: claim for n, claim in output.finished().items() if files.get(n) == claim.record}
        listed = {
            name: record
            for name, record in (held.files if held else {}).items()
            if files.get(name) == record and name not in there
        }
        trusted = output.memo() is not None and not self.overwrite
        damage = {} if trusted else check_files(output.store(), listed, self.workers)
        if lasting := [name for name in damage if not (self.overwrite and name in copied)]:
            raise CheckFailed(
                f"{output.url} is damaged: {damage[lasting[0]]}",
                "Copy the shards that hold that file again, with --overwrite.",
                code="damaged_output",
            )
        return there | {name: Claim(file) for name, file in listed.items() if name not in damage}


def _send(shards: Shards, uploader: Uploader, name: str, advance: Advance) -> None:
    record = shards.manifest.files[name]
    with passing(shards.store, name, record) as store:
        uploader.put(name, read_pieces(store, name), record, advance=advance)
