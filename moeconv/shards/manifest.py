"""moeconv.json. docs/format.md describes every key."""

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Any

from moeconv.checkpoint.describe import can_route
from moeconv.checkpoint.experts.scalars import is_usable
from moeconv.checkpoint.families.family import Stacking
from moeconv.errors import CheckFailed, Damaged, Refusal, abbreviate
from moeconv.errors.problems import Problem
from moeconv.experts import InputScales, LayerSpec
from moeconv.formats.dtypes import FLOATS
from moeconv.io import limits
from moeconv.io.jsonfile import as_json, decode, dump, parse_object, require_within_limits
from moeconv.io.writer import FileRecord
from moeconv.parallel import ParallelConfig
from moeconv.runtime.spans import as_range, parse_spans
from moeconv.shards.changes import Change, LossyStep, Repair
from moeconv.shards.compat import SEAL, SEALED, is_edited, seal
from moeconv.shards.document import DIGEST, KeyPath, digest, holds, put_back, unknown_keys
from moeconv.stores.store import MANIFEST, is_inner_path
from moeconv.targets import Target, find_target
from moeconv.targets.rank_tensors import RankTensors

FORMAT_VERSION = 1
DRAFTS_VERSION = 2  # only with `drafts`: an earlier release would look for their experts in common/

COMMON = "common"
ORIGIN = "origin"
ORIGIN_HEADERS = f"{ORIGIN}/headers.safetensors"
ORIGIN_FILES = f"{ORIGIN}/files"

EDITED = Problem(
    "damaged_output",
    f"{MANIFEST} has been edited or damaged: it does not match its digest.",
    "Restore it, or make the output again with --overwrite.",
)

_UPGRADE = "Upgrade moeconv."
_TENSOR_FILE = re.compile(
    rf"(?:rank-(?P<rank>0|[1-9][0-9]{{0,3}})|{COMMON}|{ORIGIN})/[\w-]+\.safetensors"
)
_RESERVED = re.compile(rf"(?:{MANIFEST}|{COMMON}|{ORIGIN}|rank-[0-9]+)(?:/.*)?")


def rank_folder(rank: int) -> str:
    return f"rank-{rank}"


def rank_of(file: str) -> int | None:
    """The rank that a file belongs to; None if it is for every rank."""
    match = _TENSOR_FILE.fullmatch(file)
    return int(match["rank"]) if match and match["rank"] else None


def is_tensor_file(name: str) -> bool:
    """Whether a conversion makes it. Every other file is a config, or is carried as it is."""
    return bool(_TENSOR_FILE.fullmatch(name))


def is_output_file(name: str) -> bool:
    """Whether moeconv could have written a file of this name."""
    if not is_inner_path(name) or "/." in f"/{name}":
        return False
    own = is_tensor_file(name) or name.startswith(f"{ORIGIN_FILES}/")
    return own or not _RESERVED.fullmatch(name)


@dataclass(frozen=True)
class Source:
    id: str | None
    commit: str | None
    fingerprint: str
    model_type: str | None
    samples: str | None = None  # a digest of a little of every expert, where ranks share none


@dataclass(frozen=True)
class Verification:
    method: str
    scope: str  # "sample" or "all"
    ranks: str
    gpu: str | None = None
    libraries: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    format_version: int
    backend: str
    arch: str
    engine: str
    tp: int
    dp: int
    moe_tp: int
    moe_ep: int
    source: Source
    layers: dict[str, LayerSpec]
    activation_override: str | None = None
    input_scales: dict[str, InputScales] = field(default_factory=dict)
    # For portable shards. They are not in the ranks' files, as a rank may need every expert's.
    expert_input_scales: dict[str, str] = field(default_factory=dict)
    passed_through: dict[str, str] = field(default_factory=dict)
    widened: dict[str, int] = field(default_factory=dict)  # tensors of common/: their `segments`
    lossy: list[LossyStep] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    unservable: str | None = None  # why the engine cannot load these shards
    verification: list[Verification] = field(default_factory=list)
    files: dict[str, FileRecord] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    allowed: list[str] = field(default_factory=list)  # the codes that --allow let through
    repairs: list[Repair] = field(default_factory=list)  # of the configs; values have `changes`
    source_digests: dict[str, str] = field(default_factory=dict)  # see shards/source_digests.py
    drafts: list[str] = field(default_factory=list)  # those of `layers` that are a draft's (MTP)
    moeconv_version: str | None = field(default=None, compare=False)  # that first wrote it
    stacking: Stacking | None = field(default=None, compare=False)  # the source's, if recorded
    # Keys of a later release, which are written back as they were read.
    carried: dict[KeyPath, Any] = field(default_factory=dict, compare=False, repr=False)
    edited: bool = field(default=False, compare=False)  # its digest did not fit when it was read

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig(self.tp, self.dp, self.moe_ep)

    @property
    def inherited(self) -> list[LossyStep]:
        return [step for step in self.lossy if step.inherited]

    @property
    def present_ranks(self) -> list[int]:
        return sorted({rank for file in self.files if (rank := rank_of(file)) is not None})

    @property
    def absent_ranks(self) -> list[int]:
        return sorted(set(range(self.parallel.ranks)) - set(self.present_ranks))

    def target(self, prefix: str) -> Target:
        format, version = self.layers[prefix].format, self.layers[prefix].layout_version
        target = find_target(self.backend, self.arch, self.engine, format, version)
        if target is None:
            raise Refusal(
                f"{MANIFEST} has {format[:40]} for {self.backend[:40]} on {self.arch[:40]} and "
                f"{self.engine[:40]}, in layout_version {version}: a target that this release "
                "does not know.",
                _UPGRADE,
                code="newer_format",
            )
        return target

    @property
    def kernel_ready(self) -> bool:
        """False if the engine lays the weights out itself."""
        return all(self.target(prefix).kernel_ready for prefix in self.layers)

    def runs_on(self, arch: str) -> bool:
        """Whether the same kernels take the same bytes on that architecture."""
        return all(
            find_target(self.backend, arch, self.engine, spec.format, spec.layout_version)
            is self.target(prefix)
            for prefix, spec in self.layers.items()
        )

    def rank_tensors(self, prefix: str) -> RankTensors:
        scales = self.input_scales.get(prefix, InputScales())
        each = self.expert_input_scales.get(prefix)
        return RankTensors(self.target(prefix), self.layers[prefix], scales, each)

    def placement(self) -> dict[str, dict[str, Any]]:
        """Each rank's experts and source columns, layer by layer, as [start, stop)."""
        parallel = self.parallel
        return {
            str(rank): {
                "ep_rank": parallel.ep_rank(rank),
                "tp_rank": parallel.tp_rank(rank),
                "layers": {
                    prefix: {
                        **_slots_as_json(parallel.experts(rank, spec)),
                        "columns": [(real := parallel.columns(rank, spec)).start, real.stop],
                    }
                    for prefix, spec in self.layers.items()
                },
            }
            for rank in range(parallel.ranks)
        }

    def known_keys(self) -> dict[str, Any]:
        """The fields as JSON, and nothing that is derived from them."""
        document = as_json(dataclasses.replace(self, carried={}))
        del document["carried"], document["edited"]
        return document

    def to_json(self, placed: bool = True) -> dict[str, Any]:
        document = self.known_keys()
        document |= {"ranks": self.placement()} if placed else {}
        document[SEAL] = seal(document)
        put_back(document, self.carried)
        return document | {DIGEST: digest(document)}

    def to_bytes(self, placed: bool = True) -> bytes:
        """Refuses to give what `parse_manifest` would refuse for its size."""
        document = self.to_json(placed)
        try:
            _require_few_records(document)
            require_within_limits(data := dump(document), MANIFEST)
        except Refusal as error:
            foreign = [name for name in self.files if not name.isascii()]
            rename = f" Or give {abbreviate(foreign, 2)} an ASCII name." if foreign else ""
            cause = f"The manifest could not be read again: {error.cause}"
            raise Refusal(cause, f"Use fewer ranks.{rename}", code="over_limit") from None
        return data


def _slots_as_json(experts: list[int]) -> dict[str, list[int]]:
    held = as_range(experts)
    return {"experts": [held.start, held.stop]} if isinstance(held, range) else {"slots": experts}


def parse_manifest(data: bytes, placed: bool = True) -> Manifest:
    """A manifest that is safe to act on, and is as it was written."""
    manifest = parse_edited_manifest(data, placed)
    if manifest.edited:
        raise CheckFailed.of(EDITED)
    return manifest


def parse_edited_manifest(data: bytes, placed: bool = True) -> Manifest:
    """A manifest that is safe to act on, edited or not. `placed`: it must have `ranks`."""
    document = parse_object(data, MANIFEST, invalid=Damaged)
    manifest = _decode(document)
    known = manifest.known_keys()
    if placed:
        known["ranks"] = manifest.placement()
        _require(holds(document.get("ranks"), known["ranks"]), "ranks")
    _require(isinstance(document.get(SEAL, {}), dict), SEAL)
    edited = is_edited(document, known)
    known |= {SEAL: dict.fromkeys(SEALED), DIGEST: None}
    carried = dict(unknown_keys(document, known))
    return dataclasses.replace(manifest, carried=carried, edited=edited)


def _require_few_records(document: dict[str, Any]) -> None:
    for key, value in document.items():
        if isinstance(value, list | dict) and len(value) > limits.MANIFEST_RECORDS:
            raise Refusal(
                f"{MANIFEST}: {key[:60]} passes the limit of {limits.MANIFEST_RECORDS:,}.",
                code="over_limit",
            )


def _decode(document: dict[str, Any]) -> Manifest:
    version = document.get("format_version")
    newest = DRAFTS_VERSION if document.get("drafts") else FORMAT_VERSION
    if type(version) is int and version > newest:
        raise Refusal(
            f"{MANIFEST} has format_version {version}, from a newer moeconv; this one reads up to "
            f"{newest}.",
            _UPGRADE,
            code="newer_format",
        )
    _require_few_records(document)
    manifest = decode(Manifest, document | {"carried": {}, "edited": False}, MANIFEST)
    _require(min(manifest.tp, manifest.dp, manifest.moe_ep) > 0, "tp, dp or moe_ep")
    ranks = manifest.tp * manifest.dp
    _require(ranks <= limits.RANKS and ranks % manifest.moe_ep == 0, "tp, dp or moe_ep")
    _require(manifest.format_version == newest, "format_version")
    _require(manifest.moe_tp == manifest.parallel.moe_tp, "moe_tp")
    _require(0 < len(manifest.layers) <= limits.LAYERS, "layers")
    _require(not manifest.drafts or set(manifest.drafts) < manifest.layers.keys(), "drafts")
    _require(len(manifest.layers) * ranks <= limits.RANK_LAYERS, "layers")
    _require(sum(spec.experts for spec in manifest.layers.values()) <= limits.ALL_EXPERTS, "layers")
    for prefix in manifest.layers:
        _check_layer(manifest, prefix)
    for name, record in manifest.files.items():
        if not is_output_file(name):
            raise Refusal(
                f"{MANIFEST} lists {name[:200]!r}, which is outside an output's layout.",
                code="unsafe_path",
            )
        sound = record.bytes >= 0 and re.fullmatch(r"[0-9a-f]{32}", record.xxh3_128)
        _require(not record.blocks or record.blocks.digests(record.bytes), f"files.{name}")
        _require(sound and (rank_of(name) or 0) < ranks, f"files.{name}")
    _require(manifest.present_ranks, "files")
    _require(all(runs > 0 for runs in manifest.widened.values()), "widened")
    once = {(change.layer, change.rank, change.step) for change in manifest.changes}
    _require(len(once) == len(manifest.changes), "changes")
    for change in manifest.changes:
        _check_change(change, manifest.layers.get(change.layer), ranks)
    return manifest


def _check_change(change: Change, spec: LayerSpec | None, ranks: int) -> None:
    summable = all(0 <= value < 1e300 for value in (change.squared_error, change.squared_norm))
    _require(spec and summable and 0 <= change.rank < ranks, "changes")
    assert spec
    for role, spans in change.experts.items():
        try:
            known = role in ("gate", "up", "down") and parse_spans(spans, spec.experts, "expert")
        except Refusal:
            known = False
        _require(known, "changes")


def _check_layer(manifest: Manifest, prefix: str) -> None:
    spec, where = manifest.layers[prefix], f"layers.{prefix[:200]}"
    _require(0 < spec.layout_version < 2**31, where)
    target, activation = manifest.target(prefix), spec.activation
    alignment = target.alignment.intermediate(activation.gated)
    width = spec.rank_intermediate * manifest.moe_tp
    scales = manifest.input_scales.get(prefix)
    _require(
        len(prefix) <= limits.NAME_LENGTH
        and can_route(spec.routing, spec.experts)
        and manifest.moe_ep <= spec.experts <= limits.EXPERTS
        and 0 < spec.hidden <= spec.padded_hidden
        and 0 < spec.intermediate <= width
        and spec.padded_hidden * width <= limits.PADDED_MATRIX_VALUES
        and spec.padded_hidden % target.alignment.hidden == 0
        and spec.rank_intermediate % alignment == 0
        and (target.bias or not spec.biased)
        and activation.name in target.activations
        and activation.is_well_formed
        and spec.scale_dtype in (FLOATS if target.keeps_scale_dtype else (None,))
        and (target.epilogue.takes_input_scales if scales else not target.needs_input_scales)
        and (scales is None or all(1e-38 < scale < 1e38 for scale in (scales.a1, scales.a2)))
        and spec.scale_padding in (None, *range(128)),
        where,
    )
    if prefix in manifest.expert_input_scales:
        try:
            each = manifest.rank_tensors(prefix).expert_input_scales.values()
            sound = all(is_usable(values).all() for values in each)
        except ValueError:
            sound = False
        _require(sound, f"expert_input_scales.{prefix[:200]}")


def _require(condition: object, key: str) -> None:
    if not condition:
        raise Damaged(
            f"{MANIFEST} is damaged: {key} is not valid.",
            "Get the output again.",
            code="damaged_output",
        )
