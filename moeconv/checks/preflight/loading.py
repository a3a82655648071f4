"""Whether the command's own flags let the engine load this model, and on the GPUs that it has."""

import difflib
import re
from collections.abc import Iterator

from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.modules import is_draft
from moeconv.convert.findings import method_problem, other_method
from moeconv.errors.problems import Problem
from moeconv.launch.command import Launch, Pasted
from moeconv.launch.kubernetes import Pod
from moeconv.launch.syntax import Flaw
from moeconv.stores.paths import is_bucket_url

_LOADER = "load-format"
_DRAFT = re.compile("mtp|nextn|draft|dspark")
_LIMIT, _VISIBLE = "nvidia.com/gpu", "CUDA_VISIBLE_DEVICES"
_PLAIN_KINDS = ("Pod", "Deployment", "StatefulSet", "Job")  # an operator may add nodes
# Signs that ranks may run elsewhere, or that some flags are not in sight.
_SPREAD = re.compile(
    r"--(nnodes|node.rank|headless|dist|nccl.init|master|config|data.parallel.(?!size(=|$)))"
    r"|(^|\s)-(n|r|dp[a-z])\b|(\b|_)ray(\b|_)|VLLM_DP_|\b(srun|mpirun|torchrun)\b",
    re.IGNORECASE,
)


def loading_flaws(launch: Launch, model: Model, location: str) -> Iterator[Flaw]:
    """With a checkpoint that the command finds at `location`."""
    if problem := method_problem(launch, model, shards=False):
        yield Flaw(problem, {"quantization": None})
    if _LOADER in launch.settings.unexpanded:
        return
    facts, title, name = launch.engine.flags, launch.engine.title, _loader(launch)
    is_known = name in (*facts.loaders, *facts.other_loaders)
    # A name that is no slip may be a plugin's.
    close = difflib.get_close_matches(name, (*facts.loaders, *facts.other_loaders), 1, 0.8)
    meant = None
    if name == "dummy":
        cause = f"With --{_LOADER} dummy, {title} makes up its weights."
    elif name == "moeconv":
        cause = f"--{_LOADER} moeconv reads shards, and this is a checkpoint."
    elif is_bucket_url(location) and facts.bucket_loaders and name not in facts.bucket_loaders:
        cause = f"{title} cannot read a model in a bucket with --{_LOADER} {name}."
    elif close and not is_known and launch.engine.known:
        cause, meant = f"{title} has no --{_LOADER} {name}.", close[0]
    else:
        return
    remedy = f"Did you mean {meant}?" if meant else f"Leave out --{_LOADER}."
    yield Flaw(Problem("bad_launch", cause, remedy), {_LOADER: meant})


def loading_doubts(launch: Launch, model: Model) -> Iterator[str]:
    settings, facts = launch.settings, launch.engine.flags
    if _LOADER in settings.unexpanded or _loader(launch) not in facts.loaders:
        yield f"What the loader of --{_LOADER} reads."
    if "quantization" in settings.unexpanded or other_method(launch, model) in facts.other_methods:
        yield "What --quantization makes of the weights."
    for flaw in launch.syntax.against_outputs(settings):
        yield from (f"What --{flag} does to the experts." for flag in flaw.changes)


def _loader(launch: Launch) -> str:
    given = launch.settings.written(_LOADER)
    return launch.settings.choice(_LOADER, "auto").lower() if given else "auto"


def draft_problem(launch: Launch, model: Model) -> Problem | None:
    """The command asks for the checkpoint's own draft, and there is none."""
    elsewhere = (launch.settings.written(flag) for flag, pin in launch.syntax.paths.items() if pin)
    if not launch.engine_args.drafts or any(elsewhere):
        return None
    if model.family is UNKNOWN or model.weights.extra_files:
        return None
    if any(_DRAFT.search(name) or is_draft(model.config, name) for name in model.weights.tensors):
        return None
    return Problem(
        "incomplete_checkpoint",
        "The command speculates with the checkpoint's own draft, and it has no tensor of one.",
        "Serve a checkpoint that has its MTP layer, or leave out the speculative flags.",
    )


def gpu_problem(launch: Launch) -> Problem | None:
    """Only where every rank is sure to run on one node, whose GPUs the launch counts."""
    settings, stages = launch.settings, launch.engine.flags.stages
    if not isinstance(launch, Pasted) or stages in settings.unexpanded:
        return None
    host, asked = launch.host, launch.engine_args
    hidden = launch.assumptions or any("$" in word for word in asked.arguments)
    text = " ".join((host.command.text, *asked.arguments, *asked.environment))
    if hidden or _SPREAD.search(text):
        return None
    counts = {}
    if re.fullmatch(r"\d+(,\d+)*", visible := asked.environment.get(_VISIBLE, "")):
        counts[_VISIBLE] = visible.count(",") + 1
    if isinstance(host, Pod):
        if not any(owner.get("kind") in _PLAIN_KINDS for owner in host.container.owners[:1]):
            return None
        if re.fullmatch(r"\d{1,4}", limit := str(host.container.limits.get(_LIMIT))):
            counts[f"the limit on {_LIMIT}"] = int(limit)
    needed = asked.parallel.ranks * max(settings.count(stages), 1)
    if not (short := [name for name, count in counts.items() if count < needed]):
        return None
    return Problem(
        "bad_launch",
        f"The command needs {needed} GPUs, and {short[0]} gives it {counts[short[0]]}.",
        f"Give it {needed} GPUs in {' and in '.join(short)}.",
    )
