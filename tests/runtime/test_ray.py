import json
import os
import subprocess
import sys
import tempfile

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests


def test_two_nodes_and_a_killed_worker_give_the_bytes_of_a_local_run(tmp_path):
    source = Synthetic("nvfp4", experts=16, hidden=1024, intermediate=704, layers=16).write(
        tmp_path / "source"
    )
    with tempfile.TemporaryDirectory() as short:  # Ray puts sockets there, whose paths are limited
        result = subprocess.run(
            [sys.executable, "-m", "tests.runtime.ray_cluster", source, tmp_path / "ray"],
            env={**os.environ, "RAY_TMPDIR": short},
            capture_output=True,
            text=True,
            check=False,
        )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "status": 0,
        "killed": True,
        "nodes": 2,
    }, result.stderr
    assert digests(tmp_path / "ray") == digests(
        moeconv.shard(source, tmp_path / "local", tp=4, verify=False).path
    )
