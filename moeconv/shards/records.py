"""What `pad` and `merge` leave beside a checkpoint, which has no manifest.

moeconv-pad.json says what a padded checkpoint was made of, and has the checksums of its files.
moeconv-lossy.json lists the lossy transforms that the weights have been through. It travels with
the small files, so that shards made of that checkpoint still say what was lost.
"""

import dataclasses
from dataclasses import dataclass, field

from moeconv.errors import Damaged, Refusal, abbreviate
from moeconv.io.jsonfile import decode, dump, parse_object, read_json_bytes
from moeconv.io.writer import FileRecord
from moeconv.shards.changes import LossyStep, Repair
from moeconv.stores.store import Store, is_inner_path

LOSSY_RECORD = "moeconv-lossy.json"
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
    def read(cls, store: Store) -> "PadRecord":
        document = parse_object(read_json_bytes(store, PAD_RECORD), PAD_RECORD, invalid=Damaged)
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


@dataclass(frozen=True)
class _Record:
    lossy: list[LossyStep]


def lossy_record(steps: list[LossyStep]) -> bytes:
    return dump(dataclasses.asdict(_Record(_as_inherited(steps))))


def inherited_steps(store: Store) -> list[LossyStep]:
    if LOSSY_RECORD not in store.names():
        return []
    document = parse_object(read_json_bytes(store, LOSSY_RECORD), LOSSY_RECORD)
    return _as_inherited(decode(_Record, document, LOSSY_RECORD).lossy)


def require_same_history(made_of: list[LossyStep], source: Store, output: str) -> None:
    """For a failed comparison. No one is at fault if only one side has had a lossy transform."""
    if other := {step.step for step in set(made_of) ^ set(inherited_steps(source))}:
        raise Refusal(
            f"{source.label} is not the source of {output}: they differ by an earlier "
            f"{abbreviate(sorted(other))}, which changed values.",
            "Give --source the very shards or checkpoint that it was made of.",
            code="other_source",
        )


def describe_inherited(steps: list[LossyStep]) -> list[str]:
    """A warning, for a result that has no manifest to show them in."""
    if not steps:
        return []
    names, worst = sorted({step.step for step in steps}), max(s.relative_error for s in steps)
    return [
        f"These weights are not the original's: an earlier {abbreviate(names)} changed them by up "
        f"to {worst:.2%}. {LOSSY_RECORD} records it."
    ]


def _as_inherited(steps: list[LossyStep]) -> list[LossyStep]:
    return [dataclasses.replace(step, inherited=True) for step in steps]
