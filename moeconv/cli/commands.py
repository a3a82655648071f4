"""The commands and their flags. Each imports its work when it runs, so that --help is instant."""

import atexit
import gc
from importlib import import_module
from typing import Annotated, Any

import typer
from typer import Argument, Option

import moeconv
from moeconv.cli.running import run, run_app

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

Source = Annotated[
    str, Argument(metavar="[SRC]", help="A checkpoint's folder or Hub id, or a folder of shards.")
]
Shards = Annotated[str, Argument(metavar="OUT", help="A folder of shards, from `shard` or `pull`.")]
Repo = Annotated[str, Argument(metavar="REPO", help="A repository on the Hub, as owner/name.")]
Out = Annotated[str | None, Option("--output", "-o", help="The folder to write.")]
NeededOut = Annotated[str, Option("--output", "-o", help="The folder to write.")]
Tp = Annotated[
    int | None,
    Option("--tp", "-tp", "--tensor-parallel-size", "--tp-size", help="Tensor-parallel size."),
]
Dp = Annotated[
    int | None,
    Option("--dp", "-dp", "--data-parallel-size", help="Data-parallel size. Ranks = tp x dp."),
]
Ep = Annotated[
    int | None,
    Option(
        "--ep",
        "--expert-parallel-size",
        "--ep-size",
        help="EP size: it divides tp x dp.",
    ),
]
ExpertParallel = Annotated[
    bool, Option("--enable-expert-parallel", help="As in vLLM: --ep is tp x dp.")
]
Launch = Annotated[
    str | None,
    Option(
        metavar="COMMAND",
        help="Your `vllm serve` or SGLang command; it is never run. With --gpu, it gives the "
        "model, the engine, the sizes and the backend.",
    ),
]
_BACKEND_FLAGS = "--backend", "--moe-backend", "--moe-runner-backend"
_BACKENDS = (
    "trtllm, cutlass, deepgemm, cutile, or portable for any kernel and GPU; "
    "or an engine's name for a kernel."
)
Backend = Annotated[
    str,
    Option(
        *_BACKEND_FLAGS,
        help=f"{_BACKENDS} By default the first that takes the model, on --gpu or --arch. "
        "Resharding keeps the old one.",
        show_default=False,
    ),
]
Arch = Annotated[str | None, Option(help="The GPU's architecture, such as sm100, sm90 or sm120.")]
Gpu = Annotated[str | None, Option(help="A GPU, such as H200 or B300. It sets --arch.")]
Engine = Annotated[str, Option(help="vllm or sglang. Resharding keeps the old one.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
Ranks = Annotated[str | None, Option(help="Only these ranks, as in 0,1 or 0-3.")]
Workers = Annotated[int | None, Option(help="Parallel workers. By default, one for each core.")]
Strict = Annotated[bool, Option("--strict", help="Fail on any warning.")]
Align = Annotated[
    int, Option(help="Pad each rank's intermediate size to a multiple of this.", show_default=False)
]
AlignHidden = Annotated[
    int, Option(help="Pad the hidden size to a multiple of this.", show_default=False)
]
ActivationName = Annotated[
    str | None, Option(help="swiglu, swiglu_clamped, geglu, geglu_tanh or relu2.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  moeconv {line}" for line in lines)


def _call(name: str, arguments: dict[str, Any]) -> None:
    """Run the library function of this name, whose arguments are named as the command's."""
    as_json, context = arguments.pop("as_json"), arguments.pop("context", None)
    for flag in ("backend", "engine") if context else ():
        if context.get_parameter_source(flag).name == "DEFAULT":
            del arguments[flag]  # so that the GPU, or the shards that are the source, may choose it
    if arguments.pop("expert_parallel", False) and arguments["ep"] is None:
        arguments["ep"] = (arguments["tp"] or 1) * (arguments["dp"] or 1)
    show = getattr(import_module("moeconv.cli.show"), f"show_{name}")
    run(lambda: getattr(moeconv, name)(**arguments), show, as_json)


@app.callback(
    invoke_without_command=True,
    epilog=_examples("demo", "plan ./model", "shard ./model --tp 4 --backend trtllm"),
)
def _root(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Convert quantized Mixture-of-Experts checkpoints into verified, kernel-ready shards.

    Exit status: 0 done, 1 a check failed, 2 usage or input refused, 3 the environment.
    """
    if version:
        print(f"moeconv {moeconv.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit(2)


@app.command(
    epilog=_examples(
        'shard --gpu H200 --launch "vllm serve owner/model -tp 8"',
        "shard ./model --tp 4 --backend trtllm",
        "shard owner/model --dp 4 --ep 4 --backend cutlass -o shards",
        "shard ./model --tp 16 --ranks 8-15 -o /local/shards",
        "shard shards-tp4 --tp 2 -o shards-tp2",
    )
)
def shard(
    context: typer.Context,
    source: Source = ".",
    out: Out = None,
    launch: Launch = None,
    tp: Tp = None,
    dp: Dp = None,
    ep: Ep = None,
    expert_parallel: ExpertParallel = False,
    backend: Backend = "trtllm",
    arch: Arch = None,
    gpu: Gpu = None,
    engine: Engine = "vllm",
    revision: Revision = None,
    ranks: Ranks = None,
    workers: Workers = None,
    verify: Annotated[bool, Option(help="End by verifying a few experts of each rank.")] = True,
    allow_lossy: Annotated[
        bool, Option("--allow-lossy", help="Allow transforms that change values.")
    ] = False,
    strict: Strict = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace other shards there.")] = False,
    align: Align = 1,
    align_hidden: AlignHidden = 1,
    activation: ActivationName = None,
    push: Annotated[str | None, Option(metavar="REPO", help="Then upload to the Hub.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Convert on a Ray cluster.")] = None,
    as_json: Json = False,
) -> None:
    """Shard a checkpoint, or reshard, then verify a few experts."""
    _call("shard", locals())


@app.command(
    epilog=_examples(
        "verify shards",
        "verify shards --source ./model --device cuda",
        "verify shards --source ./model --kernel",
    )
)
def verify(
    out: Annotated[str, Argument(metavar="OUT", help="A folder of shards, or what `pad` wrote.")],
    source: Annotated[
        str | None,
        Option(
            metavar="SRC",
            help="The checkpoint or shards that it was made of. Without it, only checksums.",
        ),
    ] = None,
    revision: Revision = None,
    kernel: Annotated[bool, Option("--kernel", help="Also run the real kernel, on a GPU.")] = False,
    device: Annotated[str | None, Option(help="Where to compute: cpu, cuda or cuda:N.")] = None,
    methods: Annotated[
        list[str] | None,
        Option("--method", help="Only these of checksums, bytes, reference and kernel."),
    ] = None,
    workers: Workers = None,
    record: Annotated[bool, Option("--record", help="Record the result in moeconv.json.")] = False,
    as_json: Json = False,
) -> None:
    """Check every layer, rank and expert."""
    _call("verify", locals())


@app.command(epilog=_examples("plan owner/model", "plan ./model --tp 8 --ep 2 --backend cutlass"))
def plan(
    context: typer.Context,
    source: Source = ".",
    out: Annotated[
        str | None, Option("--output", "-o", help="The folder that `shard` would write.")
    ] = None,
    launch: Launch = None,
    tp: Tp = None,
    dp: Dp = None,
    ep: Ep = None,
    expert_parallel: ExpertParallel = False,
    backend: Annotated[
        str | None, Option(*_BACKEND_FLAGS, help=f"{_BACKENDS} By default, as for `shard`.")
    ] = None,
    arch: Arch = None,
    gpu: Gpu = None,
    engine: Engine = "vllm",
    revision: Revision = None,
    align: Align = 1,
    align_hidden: AlignHidden = 1,
    activation: ActivationName = None,
    as_json: Json = False,
) -> None:
    """Show what `shard` would do and cost, from headers alone.

    With no --launch, --tp, --dp or --ep, compare the sizes and backends.
    """
    _call("plan", locals())


@app.command(epilog=_examples("inspect owner/model", "inspect shards --json"))
def inspect(
    path: Annotated[str, Argument(metavar="[PATH]", help="A folder or a Hub id.")] = ".",
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Show what a checkpoint or a folder of shards holds."""
    _call("inspect", locals())


@app.command(epilog=_examples("pad ./model --tp 8 --backend trtllm -o padded"))
def pad(
    context: typer.Context,
    source: Source = ".",
    out: Out = None,
    launch: Launch = None,
    tp: Tp = None,
    dp: Dp = None,
    ep: Ep = None,
    expert_parallel: ExpertParallel = False,
    backend: Backend = "trtllm",
    arch: Arch = None,
    gpu: Gpu = None,
    engine: Engine = "vllm",
    revision: Revision = None,
    workers: Workers = None,
    strict: Strict = False,
    align: Align = 1,
    activation: ActivationName = None,
    as_json: Json = False,
) -> None:
    """Pad a checkpoint so that an unmodified engine shards it correctly."""
    _call("pad", locals())


@app.command(epilog=_examples("merge shards -o model"))
def merge(
    out: Shards, destination: NeededOut, workers: Workers = None, as_json: Json = False
) -> None:
    """Rebuild the source checkpoint from its shards."""
    _call("merge", locals())


@app.command(
    epilog=_examples(
        "push shards owner/model-shards", "push shards owner/model-shards --revision tp8"
    )
)
def push(
    out: Shards,
    repo: Repo,
    revision: Annotated[
        str | None, Option(help="The branch to push to; it is created if need be.")
    ] = None,
    public: Annotated[bool, Option("--public", help="Make a new repository public.")] = False,
    base_model: Annotated[
        str | None, Option(help="The source's Hub id, if the manifest has none.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace other shards on that branch.")
    ] = False,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Upload shards to the Hugging Face Hub, privately by default."""
    _call("push", locals())


@app.command(epilog=_examples("pull owner/model-shards -o shards --ranks 0,1"))
def pull(
    repo: Repo,
    out: NeededOut,
    ranks: Ranks = None,
    revision: Revision = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace other shards there.")] = False,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Download shards, or only some ranks, and check them."""
    _call("pull", locals())


@app.command(epilog=_examples("demo", "demo -o moeconv-demo"))
def demo(
    out: Annotated[
        str | None, Option("--output", "-o", help="Keep the files in this folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Shard and verify a small synthetic checkpoint."""
    _call("demo", locals())


def main() -> None:
    # Imports and headers make few cycles, and the usual collections add a tenth to their time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # spares the last collection: half a second, once torch is imported
    run_app(app)
