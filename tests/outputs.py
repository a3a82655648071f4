"""Looking at outputs, and tampering with them, through the safetensors library."""

import json
import subprocess
import sys

import xxhash
from safetensors.torch import load_file, save_file

from moeconv.shards.compat import seal
from moeconv.shards.document import digest

COMMAND = (sys.executable, "-m", "moeconv")


def run(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def digests(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(p.relative_to(folder)): xxhash.xxh3_128_hexdigest(p.read_bytes()) for p in files}


def modified_times(folder, pattern="**/*.safetensors"):
    return {str(p.relative_to(folder)): p.stat().st_mtime_ns for p in folder.glob(pattern)}


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def edit_manifest(out, change):
    """As if moeconv had written it so: with a seal that fits."""
    edit_json(
        out / "moeconv.json",
        lambda m: (change(m), m["seal"].update(seal(m)), m.update(digest=digest(m))),
    )


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def tamper(out, file, change):
    """Change a file's tensors, and make its checksum fit."""
    edit_tensors(out / file, change)
    data = (out / file).read_bytes()
    record = {"bytes": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}
    edit_manifest(out, lambda manifest: manifest["files"].update({file: record}))


def flip_last_bit(path, back=1):
    data = bytearray(path.read_bytes())
    data[-back] ^= 1
    path.write_bytes(data)
