"""What is served, chosen by the engine and the GPU's architecture."""

import json
import shlex
from dataclasses import dataclass, replace

from moeconv.engines.serving import ENGINES
from moeconv.parallel import ParallelConfig
from moeconv.targets import TARGETS
from tests.engines.harness.models import Recipe
from tests.server.launch import KEY, UNTIMED_INDUCTOR

# No size needs padding at TP 2, so a stock load slices where moeconv does, and rounds as it does.
RECIPES = {
    # vLLM runs Triton in DeepGEMM's place unless a rank has over 512 columns.
    "fp8_block": Recipe("fp8_block", intermediate=1280),
    "fp8_tensor": Recipe("fp8_tensor", intermediate=512),
    "int4": Recipe("int4", intermediate=512, quantized=()),
    "mxfp4": Recipe("mxfp4", "gpt_oss", intermediate=512, hidden=320),
    "mxfp8": Recipe("mxfp8", intermediate=512, quantized=()),
    "nvfp4": Recipe("nvfp4", intermediate=512),
}

_SIZES = "--cudagraph-capture-sizes 1 4"
_EPLB = {"window_size": 4, "step_interval": 8, "num_redundant_experts": 2, "use_async": False}
REBALANCED = r"Rearranged experts +in|rebalance end"  # vLLM also rehearses one, as "(profile)"
MODES = {
    "vllm": {
        "eager": "--enforce-eager",
        "graphs": f"{_SIZES} -cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY",
        "compiled": f"{_SIZES} {UNTIMED_INDUCTOR}",
        "offload": "--enforce-eager --cpu-offload-gb 1",
        "sleep": "--enforce-eager --enable-sleep-mode",
        "preload": "--enforce-eager",
        "eplb": "--enforce-eager --enable-eplb --eplb-config "
        f"'{json.dumps(_EPLB | {'communicator': 'torch_gloo'})}'",
        "mtp": "--enforce-eager --speculative-config "
        """'{"method": "mtp", "num_speculative_tokens": 1}'""",
    },
    "sglang": {
        "eager": "--disable-decode-cuda-graph",
        "graphs": "--cuda-graph-bs-decode 1 4",
        "sleep": f"--disable-decode-cuda-graph --enable-memory-saver --admin-api-key {KEY}",
        "eplb": "--disable-decode-cuda-graph --enable-eplb --eplb-rebalance-num-iterations 8 "
        "--ep-num-redundant-experts 2",
        "mtp": "--disable-decode-cuda-graph --speculative-algorithm EAGLE "
        "--speculative-num-steps 1 --speculative-eagle-topk 1 --speculative-num-draft-tokens 2",
    },
}


@dataclass(frozen=True)
class Case:
    engine: str
    arch: str
    backend: str  # moeconv's name, the engine's for portable shards, or "auto" for `--launch`
    recipe: Recipe | str  # or one of the whole models
    mode: str = "eager"
    tp: int = 1
    ep: int = 1
    pp: int = 1
    # What is served: the shards, or with no plugin the `source` or `moeconv pad`'s output.
    # `swapped` shards have two experts' down matrices exchanged, and `damaged` ones a flipped bit.
    # `damaged_common` ones have that in common/. `stale` ones are of a model with other attention.
    weights: str = "shards"
    standalone: bool = False  # whether the shards replace the model, or MOECONV_SHARDS names them
    in_bucket: bool = False  # whether the shards are served from an S3 server
    common_format: str | None = None
    made_for: str | None = None  # if the shards were made for another backend
    made_for_ep: int | None = None  # if the shards were made for another size than `ep`
    fault: str | None = None  # in the engine's layout step: a function of server_patches.py

    def __str__(self):
        sizes = f"ep{self.ep}" if self.ep > 1 else f"pp{self.pp}" if self.pp > 1 else f"tp{self.tp}"
        sizes += f"_from_ep{self.made_for_ep}" if self.made_for_ep else ""
        backend = f"{self.backend}_from_{self.made_for}" if self.made_for else self.backend
        model = self.recipe
        if isinstance(model, Recipe):
            model = f"{model.dialect}_{model.intermediate}"
        form = "standalone" if self.standalone else None
        words = backend, model, sizes, self.mode, self.weights, form, self.common_format, self.fault
        return "-".join(filter(None, (*words, "bucket" if self.in_bucket else None)))

    @property
    def ranks(self):
        return self.tp * self.pp

    @property
    def flags(self):
        """Beyond the printed command's."""
        flags = shlex.split(MODES[self.engine][self.mode])
        if self.made_for_ep:  # the last of a flag counts
            flags += ENGINES[self.engine].parallel_arguments(ParallelConfig(self.tp, 1, self.ep))
        if self.pp > 1:
            flags += ["--pipeline-parallel-size", str(self.pp)]
        if self.common_format and self.engine == "vllm":
            extra = json.dumps({"common_format": self.common_format})
            flags += ["--model-loader-extra-config", extra]
        elif self.common_format:
            flags += ["--load-format", self.common_format]
        return flags

    def stock(self, weights="source"):
        mode = "eager" if self.mode in ("sleep", "preload") else self.mode
        sizes = self.tp, self.ep, self.pp
        return Case(self.engine, self.arch, self.backend, self.recipe, mode, *sizes, weights)


def targets(engine, arch):
    """TP 1, eager, for each target that the engine can also load from the source."""
    pairs = {(t.backend, t.format.name) for t in TARGETS if arch in t.archs}
    pairs &= set(ENGINES[engine].bindings)
    pairs -= {("deepgemm", "mxfp4")}  # gpt-oss has biases, and vLLM reads no other MXFP4 export
    # The embeddings are large enough for the loader's threads to copy.
    return [
        Case(engine, arch, backend, replace(RECIPES[format], vocabulary=16384))
        for backend, format in sorted(pairs)
    ]


def block_fp8(engine, arch):
    """Kernel-ready shards, and portable ones of the same model."""
    ready = next(case for case in targets(engine, arch) if case.recipe.dialect == "fp8_block")
    return ready, replace(ready, backend="triton")


def equal_to_stock(engine, arch):
    """Pairs of servers whose answers must be the same."""
    one, portable = block_fp8(engine, arch)
    cases = [
        replace(case, mode=mode, **sizes)
        for case in (*targets(engine, arch), portable)
        for sizes in ({}, {"tp": 2}, {"tp": 2, "ep": 2})
        for mode in ("eager", "graphs")
    ]
    cases += [
        replace(case, mode=mode, standalone=standalone)
        for case in (one, portable)
        for mode, standalone in (("eager", True), ("sleep", False), ("preload", False))
        if mode in MODES[engine]
    ]
    cases += [replace(one, mode="sleep", standalone=True), replace(portable, made_for=one.backend)]
    cases += [replace(one, in_bucket=True, standalone=each) for each in (False, True)]
    cases += [replace(one, in_bucket=True, tp=2, ep=2, made_for_ep=4)]
    # With no backend in the command, SGLang fuses the shared expert, and vLLM splits blocks in two.
    cases += {
        "vllm": [Case(engine, arch, "auto", Recipe("fp8_block", intermediate=384), tp=2)],
        "sglang": [Case(engine, arch, "auto", "deepseek_v3_1of8")],
    }[engine]
    with_draft = Recipe("fp8_block", "deepseek_v3", intermediate=640, draft=True)
    cases += [replace(one, pp=2), replace(one, mode="mtp", recipe=with_draft)]
    cases += [replace(one, mode=mode) for mode in ("compiled", "offload") if mode in MODES[engine]]
    cases += [
        replace(one, common_format=name, standalone=True)
        for name in ("fastsafetensors", "instanttensor")
    ]
    cases += [replace(one, tp=2, ep=2, made_for_ep=4), replace(one, tp=2, ep=2, mode="eplb")]
    cases += [
        Case(engine, arch, "marlin", RECIPES[format], tp=tp)
        for format in ("int4", "nvfp4")
        for tp in (1, 2)
    ]
    padded = [
        replace(case, recipe=replace(case.recipe, intermediate=320), standalone=True)
        for case in targets(engine, arch)
        if case.recipe.family == "gpt_oss"
    ]
    # At TP 2 an engine slices 320 columns as 160 + 160, and moeconv as 256 + 64. Each rank rounds
    # its sum to BF16, so only a stock load with moeconv's slices can give the same bits.
    sliced = [replace(case, tp=2) for case in padded]
    return [(c, c.stock()) for c in cases + padded] + [(c, c.stock("padded")) for c in sliced]
