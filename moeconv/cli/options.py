"""The arguments and options that several commands share."""

import re
from typing import Annotated, Any

from typer import Argument, BadParameter, Option


def _integer(given: object) -> int:
    """Also one that a script has printed as a float."""
    try:
        return int(re.sub(r"\.0+$", "", str(given)))
    except ValueError:
        raise BadParameter(f"{given!r} is not a whole number") from None


def _number(*flags: str, help: str) -> Any:
    return Option(*flags, parser=_integer, metavar="N", help=help, show_default=False)


def output(help: str, metavar: str = "FOLDER") -> Any:
    return Option("--output", "-o", metavar=metavar, help=help)


def argument(metavar: str) -> Any:
    """Its command's docstring describes it."""
    return Argument(metavar=metavar, hidden=True)


Launch = Annotated[
    str | None,
    Option(
        metavar="COMMAND",
        help="Your vLLM, SGLang or Dynamo command, in quotes; or @FILE or - to read it, or a "
        "Kubernetes manifest. It is never run. With --gpu, it gives the model, engine, sizes and "
        "backend. @FILE#NAME picks one of several workers.",
    ),
]
Relaunch = Annotated[
    str | None,
    Option(
        metavar="COMMAND",
        help="Your command or manifest, as for `shard`. It is printed again, for the copy.",
    ),
]
Tp = Annotated[
    int | None,
    _number("--tp", "-tp", "--tensor-parallel-size", "--tp-size", help="Tensor-parallel size."),
]
Dp = Annotated[
    int | None,
    _number("--dp", "-dp", "--data-parallel-size", help="Data-parallel size. Ranks = tp x dp."),
]
Ep = Annotated[
    int | None,
    _number(
        "--ep",
        "--expert-parallel-size",
        "--ep-size",
        help="Expert-parallel size. It divides tp x dp; alone, it gives N ranks whole experts.",
    ),
]
ExpertParallel = Annotated[
    bool, Option("--enable-expert-parallel", "-ep", help="As in vLLM: --ep is tp x dp.")
]
Backend = Annotated[
    str | None,
    Option(
        "--backend",
        "--moe-backend",
        "--moe-runner-backend",
        metavar="NAME",
        show_default=False,
        help="trtllm, cutlass, deepgemm, cutile, portable (any kernel and GPU), or an engine's "
        "name for a kernel. By default, the first that serves the model.",
    ),
]
Arch = Annotated[
    str | None, Option(metavar="NAME", help="The GPU's architecture, such as sm90 or sm100.")
]
Gpu = Annotated[
    str | None, Option(metavar="NAME", help="A GPU, such as H200 or B300. It sets --arch.")
]
Engine = Annotated[
    str, Option(metavar="NAME", help="vllm (the default) or sglang.", show_default=False)
]
EngineVersion = Annotated[
    str | None,
    Option(
        metavar="RELEASE",
        help="The engine's release, such as 0.31.0. By default, the image's tag in --launch, the "
        "installed release, or the newest.",
    ),
]
Align = Annotated[
    int,
    _number(
        help="Pad each rank's intermediate size to a multiple of N. For portable shards, this "
        "can also lower the padding."
    ),
]
AlignHidden = Annotated[int, _number(help="Pad the hidden size to a multiple of N.")]
Activation = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="swiglu, swiglu_clamped, geglu, geglu_tanh or relu2, if the config does not say. "
        "It does not change what an engine computes.",
    ),
]
Revision = Annotated[str | None, Option(metavar="REV", help="A branch, tag or commit on the Hub.")]
Ranks = Annotated[str | None, Option(metavar="LIST", help="Only these ranks, as in 0,1 or 0-3.")]
Workers = Annotated[
    int | None, _number(help="Parallel workers. By default, one for each core, up to 16.")
]
Strict = Annotated[bool, Option("--strict", help="Fail on any warning, with status 2.")]
Allow = Annotated[
    list[str] | None,
    Option(
        metavar="CODE",
        help="Let through, and record, a problem that rests on a heuristic. It can be repeated.",
    ),
]
Overwrite = Annotated[
    bool,
    Option(
        "--overwrite",
        help="Replace other shards, or an unfinished run. It needs room for both, deletes only "
        "what moeconv wrote, and keeps an edited file as `NAME.edited`.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
