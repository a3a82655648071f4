"""Real servers on a GPU: a stock command beside what `shard --launch` prints for it.

It runs in the active environment, which needs moeconv and the engine. Prints Markdown tables.
"""

import argparse
import os
import random
import re
import shlex
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from scripts.benchmarks import options
from scripts.benchmarks.compiling import compiling
from scripts.benchmarks.measure import heading, row
from tests.server import launch
from tests.server.servers import PROMPTS, Answers, Failed, Server

BATCHES = 1, 8, 32, 64
_STEPS = 64
_SIZES = " ".join(map(str, BATCHES))


@dataclass(frozen=True)
class Steady:
    """How one engine's steady state is measured.

    All servers share the GPU. Each profiles its memory as if it were alone there, and is then held
    to a small KV cache.
    """

    cases: dict[str, tuple[str, str, int]]  # by name: the model, its flags and its ranks
    variables: str
    flags: str
    patches: tuple[str, ...]
    memory: Callable[[Server], tuple[int, int]]  # bytes of weights, and tokens of KV cache
    timed: str
    step: Callable[[Server, int], float]


def _vllm_call(server: Server, method: str, *arguments: object) -> float:
    body = {"method": method, "args": list(map(str, arguments))}
    return server.post("/collective_rpc", body)["results"][0][0]


def _vllm_memory(server: Server) -> tuple[int, int]:
    blocks = min(map(int, re.findall(r"Overriding num_gpu_blocks=(\d+)", server.log)))
    return int(_vllm_call(server, "weight_bytes")), 16 * blocks


def _vllm_step(server: Server, batch: int) -> float:
    """Ranks that share a GPU wait for each other's time slices, so no whole step can be timed."""
    return _vllm_call(server, "experts_milliseconds", batch)


def _sglang_memory(server: Server) -> tuple[int, int]:
    weights, tokens = re.findall(r"(\d+) bytes held, room for (\d+) tokens", server.log)[0]
    return int(weights), int(tokens)


def _sglang_step(server: Server, batch: int) -> float:
    draw, before = random.Random(batch), len(server.log)
    server.generate([draw.choices(range(3, 10000), k=32) for _ in range(batch)], _STEPS)
    graphs = defaultdict(list)
    for graph, milliseconds in re.findall(r"graph (\d+) took ([\d.]+) ms", server.log[before:]):
        graphs[graph].append(float(milliseconds))
    # Smaller graphs run a few times, as the batch fills and drains.
    usual = [statistics.median(times) for times in graphs.values() if len(times) > _STEPS / 2]
    if not usual:
        raise Failed(f"No CUDA graph ran most steps of batch {batch}.")
    return sum(usual)


STEADY = {
    "vllm": Steady(
        {
            "192 columns a rank": ("qwen3_235b_2of8", "-tp 2", 2),
            "EP 2": ("qwen3_30b", "-tp 2 --enable-expert-parallel", 2),
        },
        "VLLM_SERVER_DEV_MODE=1 VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS=0",
        f"--cudagraph-capture-sizes {_SIZES} --block-size 16 --num-gpu-blocks-override 4096 "
        f"--worker-extension-cls server_patches.VllmMeasures {launch.UNTIMED_INDUCTOR}",
        ("own_gpu",),
        _vllm_memory,
        "Experts of a decode step",
        _vllm_step,
    ),
    "sglang": Steady(
        {"DeepSeek-V3, a TP 8 rank": ("deepseek_v3_1of8", "", 1)},
        "",
        f"--cuda-graph-bs-decode {_SIZES} --max-running-requests 64 --max-total-tokens 65536",
        ("own_gpu", "log_sglang_memory", "log_graph_times"),
        _sglang_memory,
        "Decode step",
        _sglang_step,
    ),
}


def _wait(server: Server, side: str) -> None:
    server.wait()
    assert ("moeconv: rank" in server.log) == (side == "shards"), server.log


def _compare(case: str, measure: str, stock: float, shards: float, form: str) -> None:
    row(case, measure, form.format(stock), form.format(shards), f"{shards / stock - 1:+.2%}")


def _difference(stock: Answers, shards: Answers) -> str:
    gap, tokens = shards.difference(stock)
    return (
        f"logprobs move by {gap:.3g}, and {tokens} tokens change" if gap or tokens else "identical"
    )


def steady(given: argparse.Namespace) -> None:
    """Memory, answers and decode steps, on a few layers at real widths."""
    how, pairs = STEADY[given.engine], {}
    cases = {name: case for name, case in how.cases.items() if given.only in name}
    heading("Case", "Measure", "Stock", "Shards", "Change")

    def start(name: str) -> None:
        model, flags, ranks = cases[name]
        source = options.whole_model(given.models, model, given.layers or 4)
        stock = f"{options.stock_command(given.launch, source)} {flags}"
        servers = {}
        _, printed = stack.enter_context(options.sharded(stock, given.models))
        for side, command in ("shards", printed), ("stock", stock):
            # The sides compile at once, and their keys are the same.
            cache = Path(os.environ.get("VLLM_CACHE_ROOT", ".cache/vllm"), side).resolve()
            command = f"VLLM_CACHE_ROOT={shlex.quote(str(cache))} {how.variables} {command}"
            log = given.logs / f"{given.engine}-steady-{model}-{side}.log"
            server = Server(f"{command} {how.flags}", log, ranks, how.patches)
            servers[side] = stack.enter_context(server)
        with _noting(name):
            for side, server in servers.items():
                _wait(server, side)
            pair = servers["stock"], servers["shards"]
            weights, tokens = zip(*map(how.memory, pair), strict=True)
            _compare(name, "Weights of a rank", *(each / 1e9 for each in weights), "{:.3f} GB")
            _compare(name, "KV cache tokens", *tokens, "{:,}")
            change = _difference(*(server.answers() for server in pair))
            row(name, "Logprobs and greedy tokens", "", "", change)
            for server in pair:
                for batch in BATCHES:  # compiles the kernels
                    how.step(server, batch)
            pairs[name] = pair

    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            list(pool.map(start, cases))
        if given.pause:
            input("Press Enter once the GPU is idle.\n")
        for name, pair in pairs.items():
            with _noting(name):
                for batch in BATCHES:
                    rounds = [[how.step(each, batch) for each in pair] for _ in range(given.runs)]
                    medians = map(statistics.median, zip(*rounds, strict=True))
                    _compare(name, f"{how.timed}, batch {batch}", *medians, "{:.4f} ms")


@contextmanager
def _noting(case: str) -> Iterator[None]:
    try:
        yield
    except Failed as failure:
        row(case, f"failed: {failure}", "", "", "")


def first_token(given: argparse.Namespace) -> None:
    """From the command to its first token, for all of Qwen3-30B-A3B, alone on the GPU."""
    # The first two starts fill compile caches: vLLM's restarts keep Triton's in another folder.
    source, answers = options.whole_model(given.models, "qwen3_30b", given.layers or 48), {}
    heading("Side", "First token", "Loading", "KV cache tokens")
    stock = options.stock_command(given.launch, source)
    with options.sharded(stock, given.models) as (_, printed):
        for side, command in [("shards", printed), ("stock", stock)] * given.runs:
            start = time.perf_counter()
            with Server(command, given.logs / f"{given.engine}-first-token-{side}.log") as server:
                _wait(server, side)
                server.generate(PROMPTS[1], 1)
                seconds, answers[side] = time.perf_counter() - start, server.answers()
            loading = re.findall(r"(?:GiB memory and |weight end. elapsed=)([\d.]+)", server.log)
            tokens = re.findall(r"(?:KV cache size: |max_total_num_tokens=)([\d,]*\d)", server.log)
            row(side, f"{seconds:.1f} s", f"{float(loading[0]):.1f} s", tokens[-1])
            time.sleep(3)  # the driver frees its memory
    print("\nLogprobs and greedy tokens:", _difference(answers["stock"], answers["shards"]))


def main() -> None:
    parts = {"steady": steady, "first-token": first_token, "compiling": compiling}
    parser = options.parser("serve", __doc__, parts)
    parser.add_argument("--pause", action="store_true", help="in `steady`, before the timing")
    with options.parse(parser, parts) as given:
        for name in given.parts:
            parts[name](given)


if __name__ == "__main__":
    main()
