"""What moeconv must know about an engine: plain facts, which need no engine installed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from moeconv.checkpoint.files.config import Config
from moeconv.engines.layer_context import (
    AUTO,
    SPLIT_REFUSED,
    Changes,
    EngineArgs,
    LayerContext,
    ScaleFault,
    Settings,
    Verdict,
    WrongResult,
)
from moeconv.formats import FORMATS, MXFP4
from moeconv.parallel import ParallelConfig
from moeconv.targets import TARGETS
from moeconv.targets.portable import PORTABLE

# For each stored tensor, the attribute of the engine's layer that its kernel is given.
# "a|b" means the first of the two that exists: the engines' names vary with the dialect.
ParamNames = Mapping[str, str]


@dataclass(frozen=True)
class BackendBinding:
    """How an engine runs one format on one backend."""

    backend: str | None  # its name for the backend; None if it may choose any
    param_names: ParamNames
    hidden_alignment: int = 1  # what it pads the hidden size to
    gated_alignment: int = 1  # what it pads a rank's intermediate size to
    ungated_alignment: int = 1
    # These three go by a target's first architecture, so a GPU that is added to it needs no entry.
    # What else the command needs, as arguments and as environment variables:
    arguments: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    environment: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    requantizes: tuple[str, ...] = ()  # the architectures on which its layout step does
    scale_floor: float | None = None  # what its layout step raises float32 block scales to
    uneven_experts: bool = False  # whether ranks may hold different numbers of experts
    # Whether it has an already-processed mode, and which scalars that wants, by parameter.
    processed: Mapping[str, str] | None = None


def portable_bindings() -> dict[tuple[str, str], BackendBinding]:
    """An engine's own step lays these out, so only biases are in doubt: it takes gpt-oss's."""
    biases = {MXFP4.name: {"gemm1_bias": "w13_bias", "gemm2_bias": "w2_bias"}}
    return {(PORTABLE, name): BackendBinding(None, biases.get(name, {})) for name in FORMATS}


@dataclass(frozen=True)
class Syntax:
    """How an engine's launch command is written."""

    programs: tuple[tuple[str, ...], ...]  # the words that start it
    model_flag: tuple[str, ...]  # empty if the model needs none
    flags: Mapping[str, str]  # each spelling of those that moeconv reads, and its long name
    switches: tuple[str, ...]  # those that take no value
    objects: tuple[str, ...]  # those that take a JSON object
    backends: tuple[str, ...]  # its names for the kernels that moeconv has no layouts for
    engine_args: Callable[[Settings], EngineArgs]
    # Given the environment too: an option under which a kernel wants other bytes or scalars.
    changes_layout: Callable[[Settings, Mapping[str, str]], str | None]
    # What shards need changed, by long name, given whether the model has shared experts.
    for_shards: Callable[[Settings, bool], Changes]
    # The flags that name a model's files, or change its config.
    tokenizer: str
    tokenizer_revision: str
    config_path: str
    overrides: str
    paths: Mapping[str, str | None]  # the others, each with the flag that pins its revision
    code_revision: str | None = None
    # The flags that it sets by itself for this model.
    implied: Callable[[Settings, Config], dict[str, Any]] = lambda settings, config: {}
    # The changes that replace flags which the tested releases no longer take.
    updated: Callable[[Settings], Changes] = lambda settings: {}
    # Flags of another engine or an older release, which would stop it; and what it takes for each.
    mistaken: Mapping[str, str] = field(default_factory=dict)
    underscores: bool = True  # whether they may stand for the dashes inside a flag
    spells_booleans: bool = False  # whether a config file's `true` is a value, but for a switch
    image: str | None = None  # the container image that has the command as its entry point


def spellings(*flags: str) -> dict[str, str]:
    """Each is a long name, followed by any other spellings with their dashes."""
    rows = [flag.split() for flag in flags]
    return {spelled: name for name, *others in rows for spelled in (f"--{name}", *others)}


@dataclass(frozen=True)
class Engine:
    name: str  # as `--engine` takes it
    title: str
    tested_releases: tuple[str, ...]  # in any other, the loader warns
    serve: tuple[str, ...]  # the command, up to the model
    shard_arguments: tuple[str, ...]  # what shards need and an ordinary checkpoint does not
    backend_flag: str
    parallel_arguments: Callable[[ParallelConfig], list[str]]
    mixes_tp_and_ep: bool
    bindings: Mapping[tuple[str, str], BackendBinding]  # by backend and format
    syntax: Syntax
    kernel: Callable[[LayerContext], str]  # the one that it picks, as `backend_flag` names it
    # Given a kernel: why it would not run, and what it would get wrong.
    refusal: Callable[[LayerContext, str], str | None]
    stock_fault: Callable[[LayerContext, str], Verdict | None]  # in how it splits the source
    scale_fault: Callable[[LayerContext, str], Verdict | None]  # with the source's scalars
    # What its layout step changes, and what these changes to the command lose.
    notes: Callable[[LayerContext, Mapping[str, Any]], Iterable[str]]
    wrong_result: Callable[[LayerContext, str], WrongResult | None] = lambda deployed, kernel: None
    # Whether it runs ModelOpt's block FP8 outside the routed experts too.
    modelopt_block_linears: bool = False
    more_ranks_than_experts: bool = False  # whether redundant experts allow that

    def beyond_limits(self, deployed: LayerContext, kernel: str) -> str | None:
        """Why that kernel would stop at its first call. The engines pick it without looking."""
        spec = deployed.spec
        for target in (target for target in TARGETS if target.format.name == spec.format):
            binding = self.bindings.get((target.backend, spec.format))
            needed = target.limits.unmet(spec.experts, spec.routing.top_k)
            if binding and binding.backend == kernel and needed:
                return f"its {kernel} kernel needs {needed}"
        return None

    def would_run(self, deployed: LayerContext, kernel: str) -> bool:
        """Whether the command would start and be right if it named this kernel."""
        asked = replace(deployed, engine_args=replace(deployed.engine_args, backend=kernel))
        faults = self.refusal, self.wrong_result, self.beyond_limits
        return not any(fault(asked, kernel) for fault in faults)

    def stock_outcome(
        self, deployed: Iterable[LayerContext], scale_faults: frozenset[ScaleFault] = frozenset()
    ) -> Verdict:
        """The worst of any kind of layer."""
        deployed = [replace(d, scale_faults=scale_faults) for d in deployed]
        scales = filter(None, (self.scale_fault(d, self.kernel(d)) for d in deployed))
        outcomes = [*map(self._stock_outcome, deployed), *scales]
        return max(outcomes, key=lambda each: each.severity)

    def _stock_outcome(self, deployed: LayerContext) -> Verdict:
        kernel, size = self.kernel(deployed), deployed.stock_size
        if reason := self.refusal(deployed, kernel) or self.beyond_limits(deployed, kernel):
            return Verdict("refuses", reason)
        if deployed.spec.intermediate % deployed.engine_args.parallel.moe_tp:
            return SPLIT_REFUSED
        if wrong := self.wrong_result(deployed, kernel):
            return Verdict("wrong", wrong.cause)
        if fault := self.stock_fault(deployed, kernel):
            return fault
        # FlashInfer's kernels have been tried at awkward sizes, and MXFP4's steps all pad.
        pads = any(kernel == binding.backend for binding in self.bindings.values())
        if not pads and deployed.engine_args.backend not in (AUTO, *self.syntax.backends):
            return Verdict("unknown", f"moeconv does not know {deployed.engine_args.backend[:40]}")
        if size % 64 and not pads and deployed.format != MXFP4.name:
            return Verdict(
                "unknown", f"moeconv does not know whether {kernel} takes {size} columns"
            )
        mends = ", as it pads or refines the scale blocks" if deployed.splits_block else ""
        return Verdict("right", f"it splits the experts soundly{mends}")
