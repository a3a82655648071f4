"""Whether a model can be spread over so many GPUs: its attention heads, and its weights."""

import re

from moeconv.checkpoint.experts.names import split_layer
from moeconv.checkpoint.experts.towers import tower_of
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.modules import is_draft
from moeconv.engines.engine import Engine
from moeconv.errors.problems import Problem
from moeconv.parallel import ParallelConfig
from moeconv.runtime.progress import size_text
from moeconv.shards.manifest import Manifest
from moeconv.targets.gpus import Gpu

_ATTENTION = re.compile(r"\.\w*(?:attn|attention)\.")
_TABLE = re.compile("embed|gram")  # an engine may keep these in the host's memory
_GIB = 2**30  # no card has more than its nominal size in these: an "80 GB" H100 has 79.6
_USABLE = 0.9  # of a card. An engine keeps about the rest for itself


def heads_problem(engine: Engine, model: Model, tp: int) -> Problem | None:
    """As both engines' QKVParallelLinear has it. `tp` is that of attention."""
    heads, shared = (model.config.text.get(f"num_{k}_heads") for k in ("attention", "key_value"))
    if type(heads) is not int or heads < 1:
        return None
    if heads % tp:
        cause = f"{engine.title} cannot split {heads} attention heads over {tp} ranks."
    elif model.family is not UNKNOWN and type(shared) is int and shared % tp and tp % shared:
        cause = f"{engine.title} can neither split nor repeat {shared} KV heads over {tp} ranks."
    else:
        return None
    return Problem("bad_split", cause, "Use a TP size that divides them.")


def expert_bytes(manifest: Manifest) -> int:
    """On all ranks together, with the padding. A server may not load the drafts'."""
    specs = ((p, spec) for p, spec in manifest.layers.items() if p not in manifest.drafts)
    return manifest.moe_tp * sum(manifest.rank_tensors(p).nbytes(s.experts) for p, s in specs)


def rank_weights(model: Model, experts: int, parallel: ParallelConfig, stages: int = 1) -> int:
    """The least that the fullest GPU holds, given the bytes of all routed experts.

    Only attention counts as repeated under DP. Drafts, other towers and tables are left out, as an
    engine may not load them, and F32 counts as the BF16 that it may become.
    """
    if (found := vars(model).get("layer_bytes")) is None:  # kept, as the model's properties are
        found = vars(model)["layer_bytes"] = _layer_bytes(model)
    attention, rest = found
    return int((attention / parallel.tp + (experts + rest) / parallel.ranks) / stages)


def _layer_bytes(model: Model) -> tuple[int, int]:
    attention = rest = 0
    for name, dtype, *_, nbytes in model.common:
        if not split_layer(name) or tower_of(name) or _TABLE.search(name):
            continue
        held = 0 if is_draft(model.config, name) else nbytes // (2 if dtype == "F32" else 1)
        if _ATTENTION.search(name):
            attention += held
        else:
            rest += held
    return attention, rest


def leaves_room(weights: int, gpu: Gpu) -> bool:
    """For any KV cache at all."""
    return weights <= _USABLE * gpu.memory_gb * _GIB


def memory_problem(weights: int, gpu: Gpu) -> Problem | None:
    if weights <= gpu.memory_gb * _GIB:
        return None
    return Problem(
        "does_not_fit",
        f"A GPU would hold at least {size_text(weights)} of weights, and the {gpu.name} has "
        f"{gpu.memory_gb} GB.",
        'Use more GPUs. If yours has more memory, put that in --gpu, as in "H20 141GB".',
    )
