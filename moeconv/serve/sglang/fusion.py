"""SGLang may put a shared expert in a routed layer's last slot without asking whether it fits."""

import re
from collections.abc import Iterator, Sequence

from moeconv.errors import Refusal
from moeconv.formats.format import WHOLE_ROW
from moeconv.io.header import Entry
from moeconv.serve.binding import LayerBinding
from moeconv.serve.startup import Startup
from moeconv.shards.manifest import COMMON

_GATE = re.compile(r"(.*)\.shared_experts?\.(?:gate_proj|w1)\.weight(?:_packed)?")


def require_fitting_shared_experts(startup: Startup, bindings: Sequence[LayerBinding]) -> None:
    if not (fused := [binding for binding in bindings if binding.engine.fused_slots]):
        return
    entries = startup.output.entries(COMMON)
    gates = {match[1]: entry for name, entry in entries.items() if (match := _GATE.fullmatch(name))}
    for binding in fused:
        gate = gates.get(binding.prefix.rpartition(".")[0])
        if gate and (problem := next(_problems(binding, gate), None)):
            raise Refusal(
                f"SGLang would fuse {gate.name} with the routed experts, but {problem}.",
                "Add --disable-shared-experts-fusion.",
                code="unsupported_feature",
            )


def _problems(binding: LayerBinding, gate: Entry) -> Iterator[str]:
    layer, ranks = binding.meta_layer, binding.engine.moe_tp
    if gate.dtype in ("BF16", "F16", "F32"):
        yield "it is not quantized"
    scales = layer.target.format.parts.get("scales")
    block = scales.block[1] if scales else WHOLE_ROW
    if ranks > 1 and block != WHOLE_ROW and gate.shape[0] % (ranks * block):
        yield f"{ranks} ranks would split its blocks of scales"
