"""Converts on a real Ray cluster of two nodes on loopback, and kills a worker half-way.

Then it tries again from a copy of moeconv that differs from the workers' by a line, and converts
from one prefix of a bucket to another.

Run as `python -m tests.runtime.ray_cluster SOURCE OUT BUCKET`; prints what it saw as JSON.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

# Left to itself, Ray looks up the machine's address and reports usage.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

import psutil
from ray._private.node import Node
from ray.cluster_utils import Cluster

import moeconv

# Even with the dashboard and statistics off, its API server asks cloud metadata addresses.
Node.start_api_server = lambda *arguments, **options: None


def writing_workers(out):
    """Each Ray worker that has a file of the output open, and the node that it belongs to."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            if process.name().startswith("ray::") and any(
                path.suffix == ".part" and path.is_relative_to(out)
                for path in map(Path.readlink, Path(f"/proc/{process.pid}/fd").iterdir())
            ):
                yield process, process.ppid()


def from_another_moeconv(source, folder, flags):
    """The JSON of a run from that copy, and the weights that it wrote."""
    copy = shutil.copytree(Path(moeconv.__file__).parent, folder / "code/moeconv")
    with open(copy / "layouts/tiles.py", "a") as file:
        file.write("VECTOR_OF_ANOTHER_COMMIT = 8\n")
    # Ray puts the script's folder and the current one on its workers' paths, so neither has it.
    (folder / "run.py").write_text("from moeconv.cli import main\nmain()\n")
    run = subprocess.run(
        [sys.executable, "run.py", "shard", source, "-o", "out", "--json", *flags],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(copy.parent)},
        stdout=subprocess.PIPE,
        check=False,
    )
    return json.loads(run.stdout) | {"written": len([*folder.glob("out/*/*.safetensors")])}


def main(source, out, bucket):
    node = {
        "num_cpus": 1,
        "node_ip_address": "127.0.0.1",
        "include_dashboard": False,
        "no_monitor": True,
    }
    cluster = Cluster(initialize_head=True, head_node_args=node)
    try:
        cluster.add_node(**node)
        flags = ["--tp=4", "--no-verify", f"--ray={cluster.address}"]
        run = subprocess.Popen(
            [sys.executable, "-m", "moeconv", "shard", source, "-o", out, *flags], stdout=sys.stderr
        )
        nodes, killed = set(), False
        while run.poll() is None:
            for worker, parent in writing_workers(out):
                nodes.add(parent)
                if not killed and len(list(out.glob("rank-0/*"))) >= 2:
                    worker.send_signal(signal.SIGKILL)
                    killed = True
            time.sleep(0.005)
        other = from_another_moeconv(source, out.with_name("other"), flags)
        command = [
            sys.executable,
            "-m",
            "moeconv",
            "shard",
            f"{bucket}/model",
            "-o",
            f"{bucket}/out",
        ]
        subprocess.run([*command, *flags], stdout=sys.stderr, check=False)
    finally:
        cluster.shutdown()
    same = {"status": run.returncode, "killed": killed, "nodes": len(nodes)}
    print(json.dumps({"same": same, "other": other}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), sys.argv[3])
