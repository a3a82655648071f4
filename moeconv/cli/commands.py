"""The commands. Each imports its work when it runs, so that --help is instant."""

from importlib import import_module
from typing import Any

import click
from click import argument, option

import moeconv
from moeconv.cli import options
from moeconv.cli.options import flag
from moeconv.cli.parsing import Commands
from moeconv.cli.running import run, run_app

_SOURCE = argument("source", metavar="[SRC]", default=".")
_SHARDS = argument("out", metavar="OUT")
_REPO = argument("repo", metavar="REPO")
_DEPLOYMENT = options.deployment(
    "trtllm",
    "By default the first that takes the model, on --gpu or --arch. Resharding keeps the old one.",
)


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  moeconv {line}" for line in lines)


def _call(name: str, arguments: dict[str, Any]) -> None:
    """Run the library function of this name, whose arguments are named as the command's."""
    as_json, context = arguments.pop("as_json"), click.get_current_context()
    for option_name in {"backend", "engine", "source"} & set(arguments):
        if context.get_parameter_source(option_name) is click.core.ParameterSource.DEFAULT:
            del arguments[option_name]  # so that --gpu, --launch or the source may choose it
    if arguments.pop("expert_parallel", False) and arguments["ep"] is None:
        arguments["ep"] = (arguments["tp"] or 1) * (arguments["dp"] or 1)
    show = getattr(import_module("moeconv.cli.show"), f"show_{name}")
    run(lambda: getattr(moeconv, name)(**arguments), show, as_json)


@click.group(
    cls=Commands,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_examples("demo", "plan ./model", "shard ./model --tp 4 --backend trtllm"),
)
@flag("--version", help="Print the version.")
@click.pass_context
def app(context: click.Context, version: bool) -> None:
    """Convert quantized Mixture-of-Experts checkpoints into verified, kernel-ready shards.

    Exit status: 0 done, 1 a check failed, 2 usage or input refused, 3 the environment,
    130 interrupted.
    """
    if version:
        print(f"moeconv {moeconv.__version__}")
        context.exit()
    if context.invoked_subcommand is None:
        print(context.get_help())
        context.exit(2)


@app.command(
    epilog=_examples(
        'shard --gpu H200 --launch "vllm serve owner/model -tp 8"',
        "shard ./model --tp 4 --backend trtllm",
        "shard owner/model --dp 4 --ep 4 --backend cutlass -o shards",
        "shard ./model --tp 16 --ranks 8-15 -o /local/shards",
        "shard shards-tp4 --tp 2 -o shards-tp2",
    )
)
@_SOURCE
@options.output()
@_DEPLOYMENT
@options.revision
@options.ranks
@options.workers
@option(
    "--verify/--no-verify",
    default=True,
    show_default=True,
    help="End by verifying a few experts of each rank.",
)
@flag("--allow-lossy", help="Allow transforms that change values.")
@options.allow
@options.strict
@options.overwrite
@options.align
@options.align_hidden
@options.activation
@option("--push", metavar="REPO", help="Then upload to the Hub.")
@option("--ray", metavar="ADDRESS", help="Convert on a Ray cluster.")
@options.as_json
def shard(**arguments: Any) -> None:
    """Shard a checkpoint, or reshard, then verify a few experts.

    SRC is a checkpoint's folder or Hub id, or a folder of shards; by default, the current folder.
    """
    _call("shard", arguments)


@app.command(
    epilog=_examples(
        "verify shards",
        "verify shards --source ./model --device cuda",
        "verify shards --source ./model --kernel",
    )
)
@_SHARDS
@option(
    "--source",
    metavar="SRC",
    help="The checkpoint or shards that it was made of. Without it, only checksums.",
)
@options.revision
@flag("--kernel", help="Also run the real kernel, on a GPU.")
@option("--device", help="Where to compute: cpu, cuda or cuda:N.")
@option(
    "--method",
    "methods",
    multiple=True,
    help="Only these of checksums, bytes, reference and kernel.",
)
@options.workers
@options.ranks
@options.allow
@flag("--record", help="Record the result in moeconv.json.")
@options.as_json
def verify(**arguments: Any) -> None:
    """Check every layer, rank and expert.

    OUT is a folder of shards, or what `pad` wrote.
    """
    _call("verify", arguments)


@app.command(epilog=_examples("plan owner/model", "plan ./model --tp 8 --ep 2 --backend cutlass"))
@_SOURCE
@options.output(help="The folder that `shard` would write.")
@options.deployment(None, "By default, as for `shard`.")
@options.revision
@options.allow
@options.align
@options.align_hidden
@options.activation
@options.as_json
def plan(**arguments: Any) -> None:
    """Show what `shard` would do and cost, from headers alone.

    SRC is a checkpoint's folder or Hub id, or a folder of shards; by default, the current folder.
    With no --launch, --tp, --dp or --ep, compare the sizes and backends.
    """
    _call("plan", arguments)


@app.command(epilog=_examples("inspect owner/model", "inspect shards --json"))
@argument("path", metavar="[PATH]", default=".")
@options.revision
@options.as_json
def inspect(**arguments: Any) -> None:
    """Show what a checkpoint or a folder of shards holds.

    PATH is a folder or a Hub id; by default, the current folder.
    """
    _call("inspect", arguments)


@app.command(epilog=_examples("pad ./model --tp 8 --backend trtllm -o padded"))
@_SOURCE
@options.output()
@_DEPLOYMENT
@options.revision
@options.workers
@options.allow
@options.strict
@options.align
@options.activation
@options.as_json
def pad(**arguments: Any) -> None:
    """Pad a checkpoint for an engine that has no plugin.

    SRC is a checkpoint's folder or Hub id, or a folder of shards; by default, the current folder.
    """
    _call("pad", arguments)


@app.command(epilog=_examples("merge shards -o model"))
@_SHARDS
@options.output("destination", required=True)
@options.workers
@options.as_json
def merge(**arguments: Any) -> None:
    """Rebuild the source checkpoint from its shards.

    OUT is a folder of shards, from `shard` or `pull`.
    """
    _call("merge", arguments)


@app.command(
    epilog=_examples(
        "push shards owner/model-shards", "push shards owner/model-shards --revision tp8"
    )
)
@_SHARDS
@_REPO
@option("--revision", help="The branch to push to; it is created if need be.")
@flag("--public", help="Make a new repository public, or accept one that is.")
@option("--base-model", help="The source's Hub id, if the manifest has none.")
@options.allow
@flag("--overwrite", help="Replace other shards on that branch, and a README that someone wrote.")
@options.workers
@options.as_json
def push(**arguments: Any) -> None:
    """Upload shards to the Hugging Face Hub, privately by default.

    OUT is a folder of shards, and REPO a repository, as owner/name.
    """
    _call("push", arguments)


@app.command(epilog=_examples("pull owner/model-shards -o shards --ranks 0,1"))
@_REPO
@options.output(required=True)
@options.ranks
@options.revision
@options.overwrite
@options.workers
@options.as_json
def pull(**arguments: Any) -> None:
    """Download shards, or only some ranks, and check them.

    REPO is a repository on the Hub, as owner/name.
    """
    _call("pull", arguments)


@app.command(epilog=_examples("demo", "demo -o moeconv-demo"))
@options.output(help="Keep the files in this folder.")
@options.as_json
def demo(**arguments: Any) -> None:
    """Shard and verify a small synthetic checkpoint."""
    _call("demo", arguments)


def main() -> None:
    run_app(app)
