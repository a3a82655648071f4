"""The flags that several commands share. Each is named as the library function's argument."""

import re
from collections.abc import Callable
from typing import Any

from click import BadParameter, option

Decorator = Callable[[Any], Any]

_BACKEND_FLAGS = "--backend", "--moe-backend", "--moe-runner-backend"
_BACKENDS = (
    "trtllm, cutlass, deepgemm, cutile, or portable for any kernel and GPU; "
    "or an engine's name for a kernel."
)


def integer(given: object) -> int:
    """Also one that a script has printed as a float."""
    try:
        return int(re.sub(r"\.0+$", "", str(given)))
    except ValueError:
        raise BadParameter(f"{given!r} is not a whole number") from None


def together(*options: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for each in reversed(options):
            command = each(command)
        return command

    return apply


def flag(*names: str, help: str) -> Decorator:
    return option(*names, is_flag=True, default=False, help=help)


def output(name: str = "out", help: str = "The folder to write.", **more: Any) -> Decorator:
    return option("--output", "-o", name, metavar="FOLDER", help=help, **more)


def deployment(default_backend: str | None, without_backend: str) -> Decorator:
    """What the shards are for: a launch command, or its parts."""
    return together(
        option(
            "--launch",
            metavar="COMMAND",
            help="Your `vllm serve` or SGLang command; it is never run. With --gpu, it gives the "
            "model, the engine, the sizes and the backend.",
        ),
        _size("tp", "-tp", "--tensor-parallel-size", "--tp-size", help="Tensor-parallel size."),
        _size("dp", "-dp", "--data-parallel-size", help="Data-parallel size. Ranks = tp x dp."),
        _size("ep", "--expert-parallel-size", "--ep-size", help="EP size: it divides tp x dp."),
        flag(
            "--enable-expert-parallel",
            "-ep",
            "expert_parallel",
            help="As in vLLM: --ep is tp x dp.",
        ),
        option(
            *_BACKEND_FLAGS,
            "backend",
            default=default_backend,
            help=f"{_BACKENDS} {without_backend}",
        ),
        option("--arch", help="The GPU's architecture, such as sm100, sm90 or sm120."),
        option("--gpu", help="A GPU, such as H200 or B300. It sets --arch."),
        option(
            "--engine",
            default="vllm",
            show_default=True,
            help="vllm or sglang. Resharding keeps the old one.",
        ),
    )


def _size(name: str, *flags: str, help: str) -> Decorator:
    return option(f"--{name}", *flags, name, type=integer, help=help)


def _alignment(name: str, size: str) -> Decorator:
    return option(name, type=integer, default=1, help=f"Pad {size} to a multiple of this.")


revision = option("--revision", help="A branch, tag or commit on the Hub.")
ranks = option("--ranks", help="Only these ranks, as in 0,1 or 0-3.")
workers = option(
    "--workers", type=integer, help="Parallel workers. By default, one for each core, up to 16."
)
strict = flag("--strict", help="Fail on any warning.")
allow = option(
    "--allow",
    metavar="CODE",
    multiple=True,
    help="Let through a refusal that rests on a heuristic. It can be repeated.",
)
overwrite = flag("--overwrite", help="Replace other shards there.")
align = _alignment("--align", "each rank's intermediate size")
align_hidden = _alignment("--align-hidden", "the hidden size")
activation = option("--activation", help="swiglu, swiglu_clamped, geglu, geglu_tanh or relu2.")
as_json = flag("--json", "as_json", help="Print one JSON document.")
