"""What moeconv must know about an engine: plain facts, which need no engine installed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from moeconv.engines.configs.facts import ConfigFacts
from moeconv.engines.flags import FlagFacts
from moeconv.engines.layer_context import (
    AUTO,
    SPLIT_REFUSED,
    Kernels,
    LayerContext,
    ScaleFault,
    Switch,
    Verdict,
    WrongResult,
)
from moeconv.engines.split import Split
from moeconv.formats import FORMATS
from moeconv.parallel import ParallelConfig
from moeconv.targets import TARGETS
from moeconv.targets.portable import PORTABLE

# For each stored tensor, the attribute of the engine's layer that its kernel is given.
# "a|b" means the first of the two that exists: the engines' names vary with the dialect.
ParamNames = Mapping[str, str]
Flags = dict[str, int | None]  # by long name, for `as_words`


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

    def alignment(self, gated: bool) -> int:
        return self.gated_alignment if gated else self.ungated_alignment


def portable_bindings(biases: Mapping[str, ParamNames]) -> dict[tuple[str, str], BackendBinding]:
    """An engine's own step lays these out, so only biases are in doubt. They are by format."""
    return {(PORTABLE, name): BackendBinding(None, biases.get(name, {})) for name in FORMATS}


@dataclass(frozen=True)
class Engine:
    """One release of an engine. An older one is a `replace` of the newest: see `window.py`."""

    name: str  # as `--engine` takes it
    title: str
    release: str
    serve: tuple[str, ...]  # the command, up to the model
    shard_arguments: tuple[str, ...]  # what shards need and an ordinary checkpoint does not
    backend_flag: str
    parallel_flags: Callable[[ParallelConfig], Flags]
    mixes_tp_and_ep: bool
    configs: ConfigFacts
    flags: FlagFacts
    bindings: Mapping[tuple[str, str], BackendBinding]  # by backend and format
    other_kernels: Kernels  # those that moeconv has no layouts for
    padded_formats: tuple[str, ...]  # whose steps pad a rank's size, whatever the kernel
    kernels: Callable[[LayerContext], Kernels]
    split: Callable[[LayerContext, Kernels], Split | None]  # of the source, where that is right
    # Given a kernel: why the engine would not take it, and what it would get wrong.
    kernel_problem: Callable[[LayerContext, str], str | None]
    stock_fault: Callable[[LayerContext, str], Verdict | None]  # in how it splits the source
    scale_fault: Callable[[LayerContext, str], Verdict | None]  # with the source's scalars
    notes: Callable[[LayerContext, Kernels], Iterable[str]]  # on what its layout step changes
    wrong_result: Callable[[LayerContext, str], WrongResult | None] = lambda context, kernel: None
    switch: Callable[[LayerContext, str], Switch | None] = lambda context, kernel: None
    # Whether it runs ModelOpt's block FP8 outside the routed experts too.
    modelopt_block_linears: bool = False
    more_ranks_than_experts: bool = False  # whether redundant experts allow that
    uneven_experts: bool = False  # whether any kernel lets ranks hold different numbers of them
    absent_flags: tuple[str, ...] = ()  # those that only other releases take, by long name
    kernels_without_shards: tuple[str, ...] = ()  # whose layers the loader does not know
    known: bool = True  # False outside the window, where these are the nearest release's facts

    def parallel_arguments(self, parallel: ParallelConfig) -> list[str]:
        return as_words(self.parallel_flags(parallel))

    def usual_all_to_all(self, parallel: ParallelConfig) -> str | None:
        """Under a command that gives only these sizes."""
        return AUTO if parallel.dp > 1 and parallel.ep > 1 and not self.mixes_tp_and_ep else None

    def kernel_name(self, context: LayerContext) -> str:
        """For people."""
        kernels = self.kernels(context)
        unnamed = f"one for {context.engine_args.all_to_all}"
        return unnamed if kernels == (AUTO,) else " or ".join(kernels)

    def switches(self, contexts: Iterable[LayerContext]) -> list[Switch]:
        found = (self.switch(d, kernel) for d in contexts for kernel in self.kernels(d))
        return list(dict.fromkeys(filter(None, found)))

    def beyond_limits(self, context: LayerContext, kernel: str) -> str | None:
        """Why that kernel would stop at its first call. The engines pick it without looking."""
        spec = context.spec
        for target in (target for target in TARGETS if target.format.name == spec.format):
            binding = self.bindings.get((target.backend, spec.format))
            needed = target.limits.problem(spec.experts, spec.routing.top_k)
            if binding and binding.backend == kernel and needed:
                return f"its {kernel} kernel needs {needed}"
        return None

    def would_run(self, context: LayerContext, backend: str) -> bool:
        """Whether the command would start and be right if its `backend_flag` said this."""
        asked = replace(context, engine_args=replace(context.engine_args, backend=backend))
        faults = self.kernel_problem, self.wrong_result, self.beyond_limits
        return not any(fault(asked, kernel) for fault in faults for kernel in self.kernels(asked))

    def stock_outcome(
        self, contexts: Iterable[LayerContext], scale_faults: frozenset[ScaleFault] = frozenset()
    ) -> Verdict:
        """The worst of any kind of layer."""
        contexts = [replace(d, scale_faults=scale_faults) for d in contexts]
        scales = (self.scale_fault(d, kernel) for d in contexts for kernel in self.kernels(d))
        outcomes = [*map(self._stock_outcome, contexts), *filter(None, scales)]
        return max(outcomes, key=lambda each: each.severity)

    def _stock_outcome(self, context: LayerContext) -> Verdict:
        kernels, size, asked = (
            self.kernels(context),
            context.stock_size,
            context.engine_args.backend,
        )
        for kernel in kernels:
            if cause := self.kernel_problem(context, kernel) or self.beyond_limits(context, kernel):
                return Verdict("refuses", cause)
            if context.spec.intermediate % context.engine_args.parallel.moe_tp:
                return SPLIT_REFUSED
            if wrong := self.wrong_result(context, kernel):
                return Verdict("wrong", wrong.cause)
        fault, *others = (self.stock_fault(context, kernel) for kernel in kernels)
        if fault and all(others):  # or it may pick one that has none
            return fault
        # The kernels that moeconv has layouts for have been tried at awkward sizes.
        tried = any(binding.backend in kernels for binding in self.bindings.values())
        if not tried and asked not in (AUTO, *self.other_kernels):
            return Verdict("unknown", f"moeconv does not know {asked[:40]}")
        tried |= bool((split := self.split(context, kernels)) and split.refines)
        if size % 64 and not tried and context.format not in self.padded_formats:
            name = self.kernel_name(context)
            return Verdict("unknown", f"moeconv does not know whether {name} takes {size} columns")
        mends = ", as it pads or refines the scale blocks" if context.splits_block else ""
        return Verdict("right", f"it splits the experts soundly{mends}")


def as_words(flags: Mapping[str, object]) -> list[str]:
    """True is a switch, and None leaves a flag out."""
    words = []
    for name, value in flags.items():
        if value is not None:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words
