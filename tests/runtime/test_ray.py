import json
import os
import subprocess
import sys
import tempfile

import pytest

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.bucket import servers
from tests.bucket.objects import download, upload
from tests.outputs import digests


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ray")


@pytest.fixture(scope="module")
def bucket():
    with servers.minio() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment().items():
            patch.setenv(name, value)
        yield server.new_prefix()


@pytest.fixture(scope="module")
def seen(folder, bucket):
    source = Synthetic("nvfp4", experts=16, hidden=1024, intermediate=704, layers=16).write(
        folder / "source"
    )
    upload(source, f"{bucket}/model")
    with tempfile.TemporaryDirectory() as short:  # Ray puts sockets there, whose paths are limited
        result = subprocess.run(
            [sys.executable, "-m", "tests.runtime.ray_cluster", source, folder / "ray", bucket],
            env={**os.environ, "RAY_TMPDIR": short},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
    return json.loads(result.stdout.splitlines()[-1])


def test_two_nodes_and_a_killed_worker_give_the_bytes_of_a_local_run(folder, seen):
    assert seen["same"] == {"status": 0, "killed": True, "nodes": 2}
    assert digests(folder / "ray") == digests(
        moeconv.shard(folder / "source", folder / "local", tp=4, verify=False).path
    )


def test_workers_with_another_moeconv_write_nothing(seen):
    other = seen["other"]
    assert (other["exit_code"], other["code"], other["written"]) == (3, "worker_failed", 0)
    assert "has another moeconv" in other["cause"]


def test_workers_fetch_from_a_bucket_and_send_to_it(folder, bucket, seen):
    found = digests(download(f"{bucket}/out", folder / "sent"))
    assert {name: each for name, each in found.items() if name[0] != "."} == digests(folder / "ray")
