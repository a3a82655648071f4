"""How an engine is started for the server tests and the benchmarks. It imports no engine."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
from importlib.util import find_spec

# By default both engines look up their own address by connecting to a public DNS server, and
# vLLM sends usage statistics.
LOOPBACK = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

# Little memory, so that many servers share a GPU; and no choice of kernels by timing.
SMALL = {
    "vllm": shlex.split(
        "--max-model-len 256 --max-num-seqs 4 --max-num-batched-tokens 256 "
        "--kv-cache-memory-bytes 200000000 --gpu-memory-utilization 0.02 "
        "--no-enable-prefix-caching --no-enable-flashinfer-autotune"
    ),
    "sglang": shlex.split(
        "--context-length 256 --max-total-tokens 4096 --max-running-requests 4 "
        "--mem-fraction-static 0.95 --disable-radix-cache --disable-flashinfer-autotune "
        "--attention-backend triton --sampling-backend pytorch --skip-server-warmup "
        "--disable-prefill-cuda-graph --enforce-disable-flashinfer-allreduce-fusion"
    ),
}

KEY = "loopback-test"  # SGLang has its routes for weights only behind a key
SERVE = {"vllm": "vllm serve", "sglang": "sglang serve --model-path"}
# By default Inductor picks kernels by timing them, and two stock servers differ.
UNTIMED_INDUCTOR = "-cc.inductor_compile_config " + shlex.quote(
    json.dumps({"deterministic": True, "combo_kernels": False, "benchmark_combo_kernel": False})
)

_reserved = []


def installed_engine():
    return next((name for name in ("vllm", "sglang") if find_spec(name)), None)


def gpus():
    """Each visible GPU's name and compute capability, without starting CUDA in this process."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        query.append(f"--id={visible}")
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    return [tuple(line.rsplit(", ", 1)) for line in lines.splitlines()]


def arch():
    return f"sm{gpus()[0][1].partition('.')[0]}0"


def free_ports():
    """The first of 19 free ports. The 20th stays bound, so no other caller is given them."""
    for first in range(10000, 32000, 20):  # below the ephemeral ones
        with contextlib.ExitStack() as stack:
            probes = [stack.enter_context(socket.socket()) for _ in range(20)]
            with contextlib.suppress(OSError):
                for n, probe in enumerate(probes):
                    probe.bind(("127.0.0.1", first + 19 - n))
                _reserved.append(probes[0].dup())
                return first
    raise RuntimeError("No 20 ports in a row are free.")


def write_whole_model(name, folder, layers):
    """In another process, as the caller's threads might not survive its forks."""
    write = sys.executable, "-m", "tests.server.whole_models"
    subprocess.run([*write, name, folder, str(layers)], check=True)
    return folder


def convert(*arguments):
    """Runs `moeconv shard` or `pad`, and returns the command that it prints."""
    command = [sys.executable, "-m", "moeconv", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return json.loads(done.stdout)["serve_command"]


def shard_for(command, out):
    """What `shard --launch` prints for a stock command."""
    return convert("shard", "--launch", command, "--gpu", gpus()[0][0], "-o", out, "--no-verify")


def with_shards(command, out):
    return f"MOECONV_SHARDS={shlex.quote(str(out))} {command}"


def model_of(command):
    return next(word for word in split_command(command)[1][2:] if not word.startswith("-"))


def split_command(command):
    """The variables that a printed command sets, and its words."""
    words = shlex.split(command)
    program = words.index("serve") - 1
    return dict(word.split("=", 1) for word in words[:program]), words[program:]


def stock_command(command, out, source):
    """The printed command, for the source checkpoint and without the plugin."""
    command = command.replace(" --load-format moeconv", "")
    return command.replace(shlex.quote(str(out)), shlex.quote(str(source)))


def as_node(engine, node, nodes, port):
    """The variables and flags with which ranks share one GPU, each as a node of its own.

    NCCL allows one rank for each GPU of a host, so each claims another host.
    """
    variables = {"NCCL_HOSTID": f"node{node}", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
    flags = f"--nnodes {nodes} --node-rank {node} --disable-custom-all-reduce "
    if engine == "vllm":
        flags += f"--master-addr 127.0.0.1 --master-port {port}"
    else:
        flags += f"--dist-init-addr 127.0.0.1:{port}"
    return variables, flags.split()
