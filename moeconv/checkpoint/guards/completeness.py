"""Signs that a saver or a download lost a file, though the index agrees with those that remain."""

import re
from collections.abc import Iterable, Iterator

from moeconv.checkpoint.experts.names import layer_number, split_layer
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.guards.lost_modules import lost_modules
from moeconv.checkpoint.guards.settings import as_list, scopes
from moeconv.checkpoint.model import Model
from moeconv.errors import abbreviate
from moeconv.errors.problems import Problem

_PART = re.compile(r"(.*?)([0-9]{1,6})([-_]of[-_]([0-9]{1,6})\.safetensors)")
_ROUTER = re.compile(r"(.+?)\.(?:gate|router)(?:\.\w+)?\.(?:weight|e_score_correction_bias)")
_TABLES = {
    "lm_head": re.compile(
        r"(?:^|\.)(?:lm_head|head|output|output_layer|embed_out|unembed)\.weight"
    ),
    "embed_tokens": re.compile(r"(?:^|\.)(?:\w*embed\w*|wte)\.weight"),
}
_OTHER_MODEL = re.compile("mtp|talker|code2wav|vision|visual|audio")
_MOST_SIGNS = 6
_GENERATES = re.compile("CausalLM|Generation|LMHead")


def incomplete(model: Model) -> Problem | None:
    names = [entry.name for entry in model.common if ".experts." not in entry.name]
    # Such a model's layers are each of their own kind, and may be empty.
    pruned = bool(model.config.text.get("block_configs"))
    signs = [
        *(() if pruned else _absent_layers(model, names)),
        *_unpaired_routers(model, names),
        *_absent_tables(model, names),
        *(lost_modules(model) if "vocab_size" in model.config.text and not pruned else ()),
    ]
    if not signs:
        return None
    found = "; ".join([*_absent_files(model.weights.headers), *signs][:_MOST_SIGNS])
    return Problem(
        "incomplete_checkpoint",
        f"The checkpoint looks incomplete: {found}.",
        "Get or export it again.",
    )


def numbering_warning(model: Model) -> str | None:
    """A gap alone proves nothing: publishers drop a file that held only a draft or a tower."""
    found = "; ".join([*_absent_files(model.weights.headers)][:_MOST_SIGNS])
    return f"The checkpoint's files are not numbered in full: {found}." if found else None


def _absent_files(files: Iterable[str]) -> Iterator[str]:
    sets: dict[tuple[str, str], dict[int, re.Match[str]]] = {}
    for match in filter(None, map(_PART.fullmatch, files)):
        sets.setdefault((match[1], match[3]), {})[int(match[2])] = match
    for (stem, ending), held in sets.items():
        first = held[min(held)]
        # Counted from 0, a set has no sure end: gpt-oss's is M, and MiniMax-M2.5's is M - 2.
        numbers = range(max(held)) if 0 in held else range(1, int(first[4]) + 1)
        if (absent := next((n for n in numbers if n not in held), None)) is not None:
            count = len(numbers) - sum(n in numbers for n in held)
            more = f", nor {count - 1} more of that set" if count > 1 else ""
            yield f"its weights do not include {stem}{absent:0{len(first[2])}}{ending}{more}"


def _absent_layers(model: Model, names: list[str]) -> Iterator[str]:
    """Counted under the experts' own root, as a vision tower numbers its layers too."""
    held: dict[str, set[int]] = {parts[0]: set() for p in model.layers if (parts := split_layer(p))}
    for parts in map(split_layer, (*names, *model.layers, *model.passed_through)):
        if parts and parts[0] in held:
            held[parts[0]].add(parts[1])
    # An unknown model, or a second one in the checkpoint, may count its layers in another way.
    counted = model.family is not UNKNOWN and len(held) == 1
    for root, numbers in held.items():
        last = max(layer_number(p) or 0 for p in model.layers if p.startswith(root))
        count = max(last, (counted and model.config.integer("num_hidden_layers")) or 0)
        if (absent := next((n for n in range(count) if n not in numbers), None)) is not None:
            yield f"it has no tensor of {root}{absent}"


def _unpaired_routers(model: Model, names: list[str]) -> Iterator[str]:
    """A tensor is taken for a router only if, in some layer, its like lies beside experts."""
    routed = [*model.layers, *(p for p, why in model.passed_through.items() if why != "shared")]
    blocks = {p.rsplit(".", up)[0] for p in routed for up in (1, 2)}  # Gemma's lie under `.moe`
    routers = {match[1]: match[0] for match in map(_ROUTER.fullmatch, names) if match}

    def within_layer(name: str) -> str:
        return parts[2] if (parts := split_layer(name)) else name

    paired = {within_layer(name) for block, name in routers.items() if block in blocks}
    idle = [n for block, n in routers.items() if block not in blocks and within_layer(n) in paired]
    if idle:
        yield f"there are no experts beside the router {abbreviate(sorted(idle), 2)}"
    unrouted = [
        p for p in model.layers if not any(p.rsplit(".", up)[0] in routers for up in (1, 2))
    ]
    if paired and unrouted:
        yield f"there is no router beside {abbreviate(unrouted, 2)}"


def _absent_tables(model: Model, names: list[str]) -> Iterator[str]:
    config = model.config
    classes = as_list(config.root.get("architectures"))
    if classes and not any(_GENERATES.search(str(name)) for name in classes):
        return
    ties = [scope.get("tie_word_embeddings") for _, scope in scopes(config)]
    # Experts alone, as for a kernel's test, are no model that an engine could be given.
    whole = "vocab_size" in config.text and any("norm" in name for name in names)
    untied = not any(ties) and (False in ties or (whole and not model.family.tied))
    own = [n for n in names if layer_number(n) is None and not _OTHER_MODEL.search(n)]
    absent = [table for table, pattern in _TABLES.items() if not any(map(pattern.search, own))]
    if untied and absent:
        yield f"it has no {' and no '.join(absent)}, and tie_word_embeddings is not true"
    elif whole and model.family is not UNKNOWN and len(absent) == len(_TABLES):
        yield "it has no embed_tokens"
