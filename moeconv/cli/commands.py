"""The commands. Their docstrings and help are also docs/cli.md, which scripts/docs writes.

A parameter is named as the library function's. That is imported only when the command runs, so
that --help is instant.
"""

import gc
from importlib import import_module
from typing import Annotated

from typer import Context, Exit, Option, Typer

import moeconv
from moeconv.cli import options
from moeconv.cli.options import argument, output
from moeconv.cli.running import run, run_app

app = Typer(
    name="moeconv",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def main() -> None:
    gc.set_threshold(500_000)  # headers make millions of objects, and no cycle
    run_app(app)


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  moeconv {line}" for line in lines)


def _call(context: Context) -> None:
    """Passes only what was typed, so that --gpu, --launch or the source may choose the rest."""
    given = {
        name: value
        for name, value in context.params.items()
        if (origin := context.get_parameter_source(name)) and origin.name == "COMMANDLINE"
    }
    as_json = given.pop("as_json", False)
    if given.pop("expert_parallel", False):
        given.setdefault("ep", (given.get("tp") or 1) * (given.get("dp") or 1))
    name = str(context.command.name)
    show = getattr(import_module("moeconv.cli.show"), f"show_{name}")
    run(lambda: getattr(moeconv, name)(**given), show, as_json)


@app.callback(
    invoke_without_command=True,
    epilog=_examples(
        "demo",
        "plan ./model",
        'shard --gpu H200 --launch "vllm serve owner/model -tp 8"',
        "shard ./model --tp 4 --backend trtllm",
    ),
)
def _root(
    context: Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Convert quantized Mixture-of-Experts checkpoints into verified, kernel-ready shards.

    Results go to standard output; progress and warnings go to standard error. With --json, the
    result has `ok`, and on a failure `code`, `cause`, `remedy`, `error` and `exit_code`.

    Exit status: 0 done, 1 a check failed, 2 usage or input refused, 3 the environment (GPU, disk,
    network), 130 interrupted. After an interruption, run the same command again.
    """
    if version:
        print(f"moeconv {moeconv.__version__}")
        raise Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise Exit(2)


@app.command(
    epilog=_examples(
        'check --gpu H200 --launch "vllm serve owner/model -tp 8"',
        "check ./model --gpu B200 --launch @deployment.yaml --engine-version 0.31.0",
    )
)
def check(
    context: Context,
    source: Annotated[str, argument("SRC")] = ".",
    launch: options.Launch = None,
    gpu: options.Gpu = None,
    arch: options.Arch = None,
    engine_version: options.EngineVersion = None,
    revision: options.Revision = None,
    scan: Annotated[
        bool, Option("--scan", help="Read every byte, not only headers, configs and scalars.")
    ] = False,
    workers: options.Workers = None,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Check that a command will start, and compute the right model.

    SRC is a checkpoint or shards; by default, the model of --launch. It needs no GPU, and writes
    nothing. With any problem it exits 1, and gives each one's remedies, the cheapest first.
    """
    _call(context)


@app.command(
    epilog=_examples(
        'shard --gpu H200 --launch "vllm serve owner/model -tp 8"',
        "shard --gpu H200 --launch @deployment.yaml -o s3://bucket/shards",
        "shard ./model --tp 4 --backend trtllm",
        "shard owner/model --dp 4 --ep 4 --backend cutlass -o shards",
        "shard ./model --tp 16 --ranks 8-15 -o /local/shards",
        "shard shards-tp4 --tp 2 -o shards-tp2",
    )
)
def shard(
    context: Context,
    source: Annotated[str, argument("SRC")] = ".",
    out: Annotated[
        str | None, output("A folder or a bucket's URL. By default, `NAME-BACKEND-tpN`.")
    ] = None,
    launch: options.Launch = None,
    tp: options.Tp = None,
    dp: options.Dp = None,
    ep: options.Ep = None,
    expert_parallel: options.ExpertParallel = False,
    backend: options.Backend = "trtllm",
    arch: options.Arch = None,
    gpu: options.Gpu = None,
    engine: options.Engine = "vllm",
    engine_version: options.EngineVersion = None,
    align: options.Align = 1,
    align_hidden: options.AlignHidden = 1,
    activation: options.Activation = None,
    revision: options.Revision = None,
    ranks: options.Ranks = None,
    workers: options.Workers = None,
    verify: Annotated[bool, Option(help="End by verifying a few experts of each rank.")] = True,
    allow_lossy: Annotated[
        bool, Option("--allow-lossy", help="Allow transforms that change values.")
    ] = False,
    allow: options.Allow = None,
    strict: options.Strict = False,
    overwrite: options.Overwrite = False,
    push: Annotated[str | None, Option(metavar="TO", help="Then push the shards there.")] = None,
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Convert on a Ray cluster. Its nodes need the same moeconv, and must share the "
            "source, the output and HF_HOME.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Shard a checkpoint, or reshard, then verify a sample.

    SRC is a checkpoint or shards: a folder, a Hub id or a bucket's URL. By default it is the
    command's model, or the current folder. It is only read. Resharding keeps the old engine,
    activation and backend unless you choose others, but not the alignment. Running again with
    other --ranks adds them.
    """
    _call(context)


@app.command(
    epilog=_examples(
        "verify shards --source ./model",
        "verify shards --source ./model --kernel",
        "verify /local/shards --ranks 8-15",
    )
)
def verify(
    context: Context,
    out: Annotated[str, argument("OUT")],
    source: Annotated[
        str | None,
        Option(
            metavar="SRC",
            help="What OUT was made from. Every byte is then compared, and a sample of experts "
            "is run through a float32 reference.",
        ),
    ] = None,
    kernel: Annotated[bool, Option("--kernel", help="Also run the real kernel, on a GPU.")] = False,
    device: Annotated[
        str | None, Option(metavar="NAME", help="Where to compute: cpu, cuda or cuda:N.")
    ] = None,
    methods: Annotated[
        list[str] | None,
        Option(
            "--method",
            metavar="NAME",
            help="Run only checksums, bytes, reference or kernel, on every expert. It can be "
            "repeated.",
        ),
    ] = None,
    record: Annotated[bool, Option("--record", help="Record a pass in moeconv.json.")] = False,
    revision: options.Revision = None,
    ranks: options.Ranks = None,
    workers: options.Workers = None,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Check every layer, rank and expert.

    OUT holds shards, or what `pad` wrote. Without --source, it checks the files against the
    manifest, and no values. Ranks that were never added are skipped, unless --ranks names them.
    """
    _call(context)


@app.command(epilog=_examples("plan owner/model", "plan ./model --tp 8 --ep 2 --backend cutlass"))
def plan(
    context: Context,
    source: Annotated[str, argument("SRC")] = ".",
    out: Annotated[str | None, output("The folder that `shard` would write.")] = None,
    launch: options.Launch = None,
    tp: options.Tp = None,
    dp: options.Dp = None,
    ep: options.Ep = None,
    expert_parallel: options.ExpertParallel = False,
    backend: options.Backend = None,
    arch: options.Arch = None,
    gpu: options.Gpu = None,
    engine: options.Engine = "vllm",
    engine_version: options.EngineVersion = None,
    align: options.Align = 1,
    align_hidden: options.AlignHidden = 1,
    activation: options.Activation = None,
    revision: options.Revision = None,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Show what `shard` would do and cost, from headers alone.

    SRC is as for `shard`. With no --launch, --tp, --dp or --ep, it compares backends and sizes up
    to 16. It recommends one that loads and fits, and prefers no empty rank, a third of each GPU
    left free, and the fewest GPUs.
    """
    _call(context)


@app.command(epilog=_examples("inspect owner/model", "inspect shards --json"))
def inspect(
    context: Context,
    path: Annotated[str, argument("PATH")] = ".",
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Show what a checkpoint or its shards hold.

    PATH is a folder, a Hub id or a bucket's URL; by default, the current folder.
    """
    _call(context)


@app.command(epilog=_examples("pad ./model --tp 8 --backend trtllm -o padded"))
def pad(
    context: Context,
    source: Annotated[str, argument("SRC")] = ".",
    out: Annotated[
        str | None, output("A new or empty folder. By default, `NAME-padded-...`.")
    ] = None,
    launch: options.Launch = None,
    tp: options.Tp = None,
    dp: options.Dp = None,
    ep: options.Ep = None,
    expert_parallel: options.ExpertParallel = False,
    backend: options.Backend = "trtllm",
    arch: options.Arch = None,
    gpu: options.Gpu = None,
    engine: options.Engine = "vllm",
    engine_version: options.EngineVersion = None,
    align: options.Align = 1,
    activation: options.Activation = None,
    revision: options.Revision = None,
    workers: options.Workers = None,
    allow: options.Allow = None,
    strict: options.Strict = False,
    as_json: options.Json = False,
) -> None:
    """Pad a checkpoint for an engine that has no plugin.

    SRC is as for `shard`. It appends zeros to the intermediate size, fills missing input scales
    and repairs the config. With nothing to do, it writes nothing.
    """
    _call(context)


@app.command(epilog=_examples("merge shards -o model"))
def merge(
    context: Context,
    out: Annotated[str, argument("OUT")],
    destination: Annotated[str, output("A new or empty folder.")],
    workers: options.Workers = None,
    as_json: options.Json = False,
) -> None:
    """Rebuild the source checkpoint from its shards.

    OUT holds shards, with every rank. The files come back byte for byte, except for tensors
    that a lossy transform or a repair of scales changed, which --json lists.
    """
    _call(context)


@app.command(
    epilog=_examples("push shards owner/model-shards --revision tp8", "push shards /shared/shards")
)
def push(
    context: Context,
    out: Annotated[str, argument("OUT")],
    repo: Annotated[str, argument("TO")],
    revision: Annotated[
        str | None, Option(metavar="BRANCH", help="The Hub branch; it is created if need be.")
    ] = None,
    public: Annotated[
        bool, Option("--public", help="Make a new repository public, or accept one that is.")
    ] = False,
    base_model: Annotated[
        str | None,
        Option(metavar="ID", help="The source's Hub id for the card, if the manifest has none."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace other shards, and a README that someone wrote.")
    ] = False,
    workers: options.Workers = None,
    allow: options.Allow = None,
    launch: options.Relaunch = None,
    gpu: options.Gpu = None,
    engine_version: options.EngineVersion = None,
    as_json: options.Json = False,
) -> None:
    """Copy shards to where they are kept, privately by default.

    OUT and TO are each a folder, a bucket's URL, or a Hub repository as owner/name. Write a new
    folder as a path, such as ./name.
    """
    _call(context)


@app.command(
    epilog=_examples(
        "pull owner/model-shards -o shards", "pull /shared/shards --ranks 2-3 -o /local/shards"
    )
)
def pull(
    context: Context,
    repo: Annotated[str, argument("FROM")],
    out: Annotated[
        str, output("A folder or a bucket's URL. Other ranks there are kept.", metavar="OUT")
    ],
    revision: options.Revision = None,
    ranks: options.Ranks = None,
    workers: options.Workers = None,
    overwrite: options.Overwrite = False,
    launch: options.Relaunch = None,
    gpu: options.Gpu = None,
    engine_version: options.EngineVersion = None,
    as_json: options.Json = False,
) -> None:
    """Fetch shards, or only some ranks, and check them.

    FROM is a folder, a bucket's URL, or a Hub repository as owner/name. Without --ranks, it must
    have every rank.
    """
    _call(context)


@app.command(epilog=_examples("demo -o moeconv-demo"))
def demo(
    context: Context,
    out: Annotated[str | None, output("Keep the files there.")] = None,
    as_json: options.Json = False,
) -> None:
    """Shard and verify a small synthetic checkpoint."""
    _call(context)
