"""The model card. Whatever comes from a checkpoint or a manifest stays text in it."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from moeconv.engines.serving import serve_command
from moeconv.errors import Refusal, printable
from moeconv.runtime.spans import to_spans
from moeconv.shards.manifest import MANIFEST, ORIGIN_FILES, Manifest
from moeconv.shards.reading import Shards
from moeconv.stores.store import read
from moeconv.transfer.hub.branch import CARD

_FRONT_MATTER_BYTES = 2**16
_MOST_ITEMS = 20  # of a list; the manifest has them all
_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_LICENCE_KEYS = {
    "license": re.compile(r"[a-z0-9][a-z0-9.+_-]{0,99}"),
    "license_name": re.compile(r"\w[\w .+-]{0,199}", re.ASCII),
    "license_link": re.compile(r"https?://[\w.~:/?#@&=%+-]{1,500}|\w[\w.-]{0,199}", re.ASCII),
}
_NOTICE = re.compile(r"licen[cs]e|notice|copying|use_policy", re.IGNORECASE)


@dataclass(frozen=True)
class Card:
    base_model: str | None
    licence: dict[str, str]  # as the keys of the front matter
    notices: list[str]  # files
    gated: bool
    unknown_files: Sequence[str]  # that are uploaded all the same
    metadata: bool = True  # whether the front matter names the licence and the source

    @classmethod
    def of(
        cls, output: Shards, base_model: str | None, unknown_files: Sequence[str] = ()
    ) -> "Card":
        if base_model is not None and not _HUB_ID.fullmatch(base_model):
            raise Refusal(
                f"--base-model is {base_model[:200]!r}.",
                "Write it as owner/name.",
                code="bad_option",
            )
        source = base_model or output.manifest.source.id or ""
        front = _front_matter(output)
        if isinstance(front.get("license"), str):
            front["license"] = front["license"].lower()
        licence = {
            key: value
            for key, pattern in _LICENCE_KEYS.items()
            if isinstance(value := front.get(key), str) and pattern.fullmatch(value)
        }
        notices = [name for name in output.manifest.files if _NOTICE.match(name)]
        gated = any(key.startswith("extra_gated_") for key in front)
        named = source if _HUB_ID.fullmatch(source) else None
        return cls(named, licence, notices, gated, unknown_files)

    def without_metadata(self) -> "Card":
        return dataclasses.replace(self, metadata=False)

    def warnings(self, public: bool) -> list[str]:
        found = {
            "The card names no source. Add --base-model.": not self.base_model,
            "The source names no licence. Check that you may share these shards.": (
                not self.licence and not self.notices
            ),
            "The source is gated, and these shards are public.": self.gated and public,
        }
        return [warning for warning, applies in found.items() if applies]

    def to_bytes(self, manifest: Manifest, repo: str, revision: str) -> bytes:
        front: dict[str, Any] = {"tags": ["moeconv"]}
        if self.metadata:
            front |= self.licence
        if self.metadata and self.base_model:
            # The Hub knows no relation for "laid out anew", and would otherwise guess one.
            front |= {"base_model": self.base_model, "base_model_relation": "quantized"}
        sections = {
            "Target": _items(self._facts(manifest)),
            "Serving": _serving(manifest, repo, None if revision == "main" else revision),
            "Verification": _verification(manifest),
            "Changed values": _changes(manifest),
            "Repairs": _items([f"{_code(r.step)}: {_code(r.cause)}" for r in manifest.repairs]),
            "Let through with --allow": _items(self._allowed(manifest)),
            "Warnings": _items([_code(warning) for warning in manifest.warnings]),
        }
        parts = [
            f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
            f"# {_code(repo)}",
            "A quantized Mixture-of-Experts checkpoint, sharded by moeconv into the tensors that "
            "each rank's kernel takes. It loads only through moeconv; `moeconv merge` rebuilds an "
            f"ordinary checkpoint. `{MANIFEST}` has the checksums and every detail.",
            *(f"## {title}\n\n{text}" for title, text in sections.items() if text),
        ]
        return ("\n\n".join(parts) + "\n").encode()

    def _allowed(self, manifest: Manifest) -> list[str]:
        return [
            *map(_code, manifest.allowed),
            *(f"`unknown_file`: {_code(name)}" for name in self.unknown_files),
        ]

    def _facts(self, manifest: Manifest) -> list[str]:
        source, formats = manifest.source, sorted({s.format for s in manifest.layers.values()})
        of_it = source.commit and self.base_model == source.id
        licence = [*self.licence.values(), *self.notices[:_MOST_ITEMS]]
        return [
            f"Source: {_code(self.base_model) if self.base_model else 'not named'}"
            + (f" at {_code(source.commit)}" if of_it else ""),
            f"Licence, the source's: {', '.join(map(_code, licence)) or 'not named'}",
            f"Kernel: {_code(manifest.backend)} on {_code(manifest.arch)}, for "
            f"{_code(manifest.engine)}",
            f"Experts: {', '.join(map(_code, formats))}, in {len(manifest.layers)} layers",
            f"Sizes: `{manifest.parallel.flags}` (MoE TP {manifest.moe_tp}, EP {manifest.moe_ep})",
            f"Ranks here: {to_spans(manifest.present_ranks)}, of {manifest.parallel.ranks}",
        ]


def _front_matter(output: Shards) -> dict[str, Any]:
    """Of the source's own card."""
    wanted = f"{ORIGIN_FILES}/{CARD}".lower()
    if not (name := next((n for n in output.manifest.files if n.lower() == wanted), None)):
        return {}
    size = min(output.store.size(name) or 0, _FRONT_MATTER_BYTES)
    start = read(output.store, name, 0, size).decode("utf-8-sig", errors="replace")
    match = re.match(r"\s*---[ \t\r]*\n(.*?)\n---", start, re.DOTALL)
    try:
        # This loader makes only strings, lists and dicts, and does not expand merge keys.
        front = yaml.load(match[1], yaml.BaseLoader) if match else None
    except (yaml.YAMLError, RecursionError, ValueError):
        return {}
    return front if isinstance(front, dict) else {}


def _serving(manifest: Manifest, repo: str, revision: str | None) -> str:
    if not (command := serve_command(manifest, repo, revision)):
        return f"The engine cannot load these shards: {_code(manifest.unservable or 'unknown')}"
    if absent := manifest.absent_ranks:
        return f"These shards cannot be served yet: ranks {to_spans(absent)} are still to come."
    command = printable(command)
    fence = "``" + _ticks(command)
    return f"With moeconv installed beside the engine:\n\n{fence}sh\n{command}\n{fence}"


def _verification(manifest: Manifest) -> str:
    lines = [
        f"{_code(record.method)}: {'all' if record.scope == 'all' else 'a sample'} of "
        f"ranks {_code(record.ranks)}" + (f", on {_code(record.gpu)}" if record.gpu else "")
        for record in manifest.verification
    ]
    if not any(record.method == "kernel" for record in manifest.verification):
        lines.append("No run of the real kernel is recorded.")
    return _items(["Every file matched its checksum when it was uploaded.", *lines])


def _changes(manifest: Manifest) -> str:
    lossy = [
        f"{_code(step.layer)}: {_code(step.step)}, relative error {step.relative_error:.3g}"
        for step in manifest.lossy
    ]
    repairs = sorted({(c.layer, c.step) for c in manifest.changes if not c.lossy})
    repaired = [f"{_code(layer)}: {_code(step)}, a repair" for layer, step in repairs]
    return _items(lossy + repaired) or "None."


def _items(lines: list[str]) -> str:
    rest = [f"and {len(lines) - _MOST_ITEMS} more"] if len(lines) > _MOST_ITEMS else []
    return "\n".join(f"- {line}" for line in lines[:_MOST_ITEMS] + rest)


def _code(value: object) -> str:
    """A code span that the text cannot close."""
    text = printable(str(value)[:1000]).strip() or " "
    ticks = _ticks(text)
    return f"`{text}`" if ticks == "`" else f"{ticks} {text} {ticks}"


def _ticks(text: str) -> str:
    return max(re.findall("`+", text), default="") + "`"
