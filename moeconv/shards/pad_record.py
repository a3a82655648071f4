"""moeconv-pad.json: what a padded checkpoint was made of, and the checksums of its files."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from moeconv.checkpoint.files.weights import read_json_bytes
from moeconv.errors import Damaged, Refusal
from moeconv.io.jsonfile import decode, dump, parse_object
from moeconv.io.writer import FileRecord
from moeconv.shards.changes import Repair
from moeconv.stores.store import Folder, is_inner_path

PAD_RECORD = "moeconv-pad.json"


@dataclass(frozen=True)
class PadRecord:
    source: dict[str, str | None]  # its Hub id and commit, if known
    intermediate: int
    padded_intermediate: int
    # The first release wrote neither of these.
    fingerprint: str | None = None
    files: dict[str, FileRecord] = field(default_factory=dict)
    allowed: list[str] = field(default_factory=list)  # the codes that --allow let through
    repairs: list[Repair] = field(default_factory=list)  # of the configs

    @classmethod
    def read(cls, folder: Path) -> "PadRecord":
        document = parse_object(
            read_json_bytes(Folder(folder), PAD_RECORD), PAD_RECORD, invalid=Damaged
        )
        record = decode(cls, document, PAD_RECORD)
        if not all(map(is_inner_path, record.files)):
            raise Refusal(
                f"{PAD_RECORD} lists files outside its folder.",
                "Get the checkpoint again.",
                code="unsafe_path",
            )
        return record

    def to_bytes(self) -> bytes:
        return dump(dataclasses.asdict(self))
