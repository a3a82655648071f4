"""Whether the known answer compiles any kernel that a server's own warm-up does not.

A first start takes minutes, which would hide a second. So a server without the check fills the
caches, and the check is then timed on those: what it still compiles is its own cost.
"""

import argparse
import itertools
import shlex
import tempfile
from pathlib import Path

from scripts.benchmarks import options
from scripts.benchmarks.measure import heading, remove, row
from tests.server.servers import Failed, Server

_CACHES = (
    "DG_JIT_CACHE_DIR",
    "SGLANG_CACHE_DIR",
    "SGLANG_DG_CACHE_DIR",
    "SGLANG_JIT_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TRTLLM_DG_CACHE_DIR",
    "VLLM_CACHE_ROOT",
)
# SGLang asks DeepGEMM's masked layout for the first, and its compact one for the second.
_MODELS = "qwen3_30b", "deepseek_v3_1of8"
_BACKENDS = {
    "vllm": ("triton", "deep_gemm", "flashinfer_cutlass"),
    "sglang": ("triton", "deep_gemm"),
}


def compiling(given: argparse.Namespace) -> None:
    """The known answer on the caches that a warm-up has filled, and on empty ones."""
    heading("Case", "Caches", "Kernel", "Known answer", "Compiled", "Which")
    for model, backend in itertools.product(_MODELS, _BACKENDS[given.engine]):
        if given.only not in (case := f"{model}-{backend}"):
            continue
        source = options.whole_model(given.models, model, given.layers or 1)
        stock = options.stock_command(given.launch, source)
        stock += f" {options.on_backend(given.engine, backend)}"
        with options.sharded(stock, given.models) as (_, command):
            _measure(case, command, given.logs / f"{given.engine}-compiling-{case}.log")


def _measure(case: str, command: str, log: Path) -> None:
    # Not beside the models: the caches hold libraries, and /dev/shm may be mounted noexec.
    with tempfile.TemporaryDirectory(prefix=options.PREFIX) as folder:
        caches = Path(folder)
        variables = (f"{name}={shlex.quote(str(caches / name))}" for name in _CACHES)
        command = " ".join((*variables, command))
        with Server(f"MOECONV_KNOWN_ANSWER=0 {command}", log) as server:
            server.wait()
        row(case, "a warm-up's", *_ask(command, caches, log))
        for cache in caches.iterdir():
            remove(cache)
        row(case, "empty", *_ask(command, caches, log))


def _ask(command: str, caches: Path, log: Path) -> tuple[str, str, int, str]:
    """The kernel, the check's time, and what the start has compiled by the check's end."""
    before = _binaries(caches)
    with Server(command, log) as server:
        server.wait_for(lambda: "the known answer" in server.log)
        new = _binaries(caches) - before
    if not (logged := options.KNOWN_ANSWER.search(server.log)):
        raise Failed(f"The known answer was not run: see {log}")
    # DeepGEMM names the folder, and not the file.
    names = sorted(file.parent.name if file.stem == "kernel" else file.stem for file in new)
    return logged[1], f"{logged[2]} s", len(names), ", ".join(names)


def _binaries(caches: Path) -> set[Path]:
    return {file for file in caches.rglob("*") if file.suffix in (".cubin", ".so")}
