"""What the Hub's tests share: faults to plant, and ways to look at the result."""

import json
import subprocess
import sys

import xxhash

from moeconv.serve.discovery import open_shards
from moeconv.serve.load import fetch_layers
from moeconv.serve.shared_check import fetch_shared
from tests.hub.standin import Reply, error

REPO = "team/shards"
MODEL = "team/model"


def contents(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != ".moeconv-rank.json")
    return {str(p.relative_to(folder)): p.read_bytes() for p in files}


def fetch_ranks(repo, ranks, revision=None):
    """As an engine does, for every layer."""
    output = open_shards(repo, revision)
    fetch_shared(output)
    fetch_layers(output, [(rank, prefix) for rank in ranks for prefix in output.manifest.layers])
    return output.path


def flipped(data, position=-1):
    changed = bytearray(data)
    changed[position] ^= 1
    return bytes(changed)


def fail(hub, route, status, times, skip=0, **headers):
    """Let `skip` requests of a route pass, then answer the next few with this status."""
    turns = [None] * skip + [status] * times

    def before(request):
        if request.route == route and turns and turns.pop(0):
            return Reply(status, b"<html>Try later</html>", headers)

    hub.before = before
    return turns  # those still to come


def once(hub, route, skip, action):
    """Do something just before a request, as another machine might."""

    def before(request):
        if request.route == route and len(hub.seen(route)) > skip:
            hub.before = lambda request: None
            action()

    hub.before = before


def corrupt(hub, file, times, ranges=False, position=-1):
    """Flip a bit in the next few downloads of a file: whole ones, or else ranges."""
    left = [None] * times

    def after(request, reply):
        chosen = request.sent and request.path.endswith(file)
        if chosen and ("Range" in request.headers) == ranges and left:
            left.pop()
            reply.body = flipped(reply.body, position)

    hub.after = after


def refuse(hub, file):
    hub.before = lambda r: error(403, "No") if r.route == "get" and file in r.path else None


def downloaded(hub):
    """The files of which a whole copy was sent."""
    whole = [r for r in hub.requests if r.sent and "Range" not in r.headers]
    return sorted(request.path.split("/", 5)[5] for request in whole)


def assert_never_misleading(repo):
    """In every commit, a manifest lists only files that are there as it says."""
    for files in repo.commits.values():
        for name, record in json.loads(files.get("moeconv.json", '{"files": {}}'))["files"].items():
            assert xxhash.xxh3_128_hexdigest(files[name]) == record["xxh3_128"], name


def start(*arguments):
    command = [sys.executable, "-m", "moeconv", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run(*arguments):
    process = start(*arguments)
    text = process.communicate()[0]
    return process.returncode, text
