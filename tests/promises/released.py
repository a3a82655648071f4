"""The code of a released commit, run in a process of its own."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

RELEASES = ["978e55f", "e5a1c97"]

_CALLS = """
import json, sys, moeconv
assert moeconv.__file__.startswith(sys.argv[1])
for verb, arguments, options in json.loads(sys.argv[2]):
    getattr(moeconv, verb)(*arguments, **options)
"""


def unpack(commit, folder):
    command = ["git", "-C", Path(__file__).parents[2], "archive", commit, "moeconv"]
    archive = subprocess.run(command, capture_output=True, check=False)
    if archive.returncode:
        pytest.fail(
            f"The tests of old shards need commit {commit}. Fetch the whole history: "
            f"`git fetch --unshallow`, in a clone. Git says: {archive.stderr.decode().strip()}",
            pytrace=False,
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def run_python(release, script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(release)}
    return subprocess.check_output(command, cwd=release, env=environment, text=True)


def call(release, *calls):
    """Each call is the name of a public function, its arguments, and its keyword arguments."""
    run_python(release, _CALLS, release, json.dumps(calls, default=str))
