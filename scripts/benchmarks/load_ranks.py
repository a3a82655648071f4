"""One rank of an engine in a fresh process: it starts up, waits for its turn, loads and exits.

Nothing here imports moeconv, so the plugin's own imports count as part of its load.
"""

import multiprocessing
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from scripts.benchmarks.measure import CORES
from tests.server import launch

PROCESSES = multiprocessing.get_context("forkserver")

_START_SECONDS = 600


@dataclass(frozen=True)
class Loaded:
    seconds: float
    gpu_bytes: int  # torch's peak, less what the model keeps
    kept_bytes: int  # of the GPU's
    host_bytes: int  # the growth of the peak resident size, mapped files included


class Ranks:
    """The ranks of one command, from their start to their one load."""

    def __init__(self, command: str, ranks: int, log: Path) -> None:
        self.log, self._pipes, self._processes = log, [], []
        port, shared = launch.free_ports(), len(launch.gpus()) < ranks
        for rank in range(ranks):
            ours, theirs = PROCESSES.Pipe()
            arguments = command, rank, ranks, shared, port, log, theirs
            self._processes.append(PROCESSES.Process(target=_run_rank, args=arguments))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def wait_until_ready(self) -> None:
        self._receive(_START_SECONDS)

    def load(self, limit: float) -> Loaded:
        """The slowest rank's time, and the most memory of any."""
        for pipe in self._pipes:
            pipe.send("go")
        return Loaded(*map(max, zip(*self._receive(limit), strict=True)))

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()

    def _receive(self, limit: float) -> list[tuple]:
        """Raises `EOFError` if a rank has died."""
        deadline, waiting, received = time.monotonic() + limit, list(self._pipes), []
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                raise TimeoutError
            for pipe in ready:
                received.append(pipe.recv())
                waiting.remove(pipe)
        return received


def _run_rank(
    command: str, rank: int, ranks: int, shared: bool, port: int, log: Path, pipe: Connection
) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    variables, (engine, _, *words) = launch.split_command(command)
    words += [*launch.SMALL[engine], "--skip-tokenizer-init"]
    if shared:
        more, flags = launch.as_node(engine, rank, ranks, port)
        # Each takes itself for the node's only rank, and would use all of its cores.
        variables |= more | {"MOECONV_LOAD_THREADS": str(max(1, min(16, CORES // ranks)))}
        words += flags
    os.environ.update(variables)
    import torch

    torch.set_num_threads(max(1, CORES // ranks))
    start = {"vllm": _start_vllm, "sglang": _start_sglang}[engine]
    start(words, rank, 0 if shared else rank, port, lambda load: _measure(load, pipe))


Measure = Callable[[Callable[[], None]], NoReturn]


def _start_vllm(words: Sequence[str], rank: int, gpu: int, port: int, measure: Measure) -> None:
    """As vLLM's executors start a worker."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    options = parser.parse_args(["--model", *words, "--enforce-eager"])
    settings = {
        "vllm_config": EngineArgs.from_cli_args(options).create_engine_config(),
        "local_rank": gpu,
        "rank": rank,
        "distributed_init_method": f"tcp://127.0.0.1:{port}",
        "is_driver_worker": rank == 0,
    }
    worker = WorkerWrapperBase(rpc_rank=0, global_rank=rank)
    worker.init_worker([settings])
    worker.init_device()
    measure(worker.load_model)


def _start_sglang(words: Sequence[str], rank: int, gpu: int, port: int, measure: Measure) -> None:
    """As SGLang's own benchmark starts a model runner."""
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.benchmark import model_batch
    from sglang.srt.server_args import PortArgs, prepare_server_args

    arguments = prepare_server_args([*words, "--nccl-port", str(port + 1)])
    arguments.resolve_once()
    load = model_batch.ModelRunner.load_model
    model_batch.ModelRunner.load_model = lambda runner: measure(lambda: load(runner))
    model_batch._load_rank_model(arguments, PortArgs.init_new(arguments), gpu, rank, False)


def _measure(load: Callable[[], None], pipe: Connection) -> NoReturn:
    import torch

    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_peak_memory_stats = lambda *_: None  # vLLM resets it as its load ends
    pipe.send(())
    pipe.recv()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size
    resident, start = _peak_resident(), time.perf_counter()
    load()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    peak, kept = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    pipe.send((seconds, peak - kept, kept, _peak_resident() - resident))
    while True:  # a rank that left could fail the others' collectives
        time.sleep(60)


def _peak_resident() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
