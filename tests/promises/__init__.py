"""What released versions promise: the bytes of format version 1, and the public interface.

`python -m tests.promises` adds what is new to the two JSON files here. It changes no entry: one
that no longer holds is a broken promise.
"""

import dataclasses
import hashlib
import inspect
import json
from pathlib import Path
from unittest import mock

import numpy as np
from typer.main import get_group

import moeconv
from moeconv.cli import app
from moeconv.kernels.rank_layer import RankLayer
from moeconv.targets import TARGETS
from moeconv.targets.limits import Limits
from moeconv.testing.synthetic import Synthetic

FORMAT = Path(__file__).with_name("format_v1.json")
INTERFACE = Path(__file__).with_name("interface.json")

_WITH_BIASES = ("nvfp4", "mxfp4", "mxfp8", "fp8_tensor")
# Between them: a gate and none, biases with the clamp, and padding of both sizes.
CASES = {
    f"{target.name} {model_type}": (target, model_type)
    for target in TARGETS
    for model_type, suits in (
        ("qwen3_moe", True),
        ("nemotron_h", "relu2" in target.activations),
        ("gpt_oss", target.bias and target.format.name in _WITH_BIASES),
    )
    if suits and target.format.name not in ("int4_g128", "int4_g256", "int4_g64")
}
WHOLE_MANIFEST = "cutlass-nvfp4-sm100 qwen3_moe"


def write_source(folder, format, model_type):
    """Filled from a hash, so that no release of NumPy can change it."""
    Synthetic(format, 3, 320, 352, layers=1, model_type=model_type).write(folder, sparse=True)
    (path,) = folder.glob("*.safetensors")
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    for name, fields in json.loads(data[8:start]).items():
        if name != "__metadata__":
            begin, end = fields["data_offsets"]
            noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(end - begin), np.uint8)
            data[start + begin : start + end] = _plausible(noise, name, fields["dtype"]).tobytes()
    path.write_bytes(data)
    return folder


def _plausible(noise, name, dtype):
    if dtype == "F32":
        return noise.view("<u4") & 0x00FFFFFF | 0x3A000000  # near 1e-3
    if dtype == "BF16":
        return noise.view("<u2") & 0x80FF | 0x3E00
    if "scale" in name:
        return noise & 3 | 120 if dtype == "U8" else noise & 0x3F
    return noise if dtype in ("U8", "I32") else noise & 0xF7


def convert(case, folder):
    target, model_type = CASES[case]
    source = write_source(folder / "source", target.format.name, model_type)
    flags = {
        "backend": target.backend,
        "arch": target.archs[0],
        "engine": (target.engines or ("vllm",))[0],
    }
    # The pins are of three experts, which some kernels cannot launch. Releases wrote such shards.
    with mock.patch.object(Limits, "problem", return_value=None):
        return source, moeconv.shard(
            source, folder / "out", tp=4, ep=2, allow_lossy=True, verify=False, **flags
        ).path


def format_digests(out):
    """Of the tensor files, and of the manifest without what is worded for people or engines."""
    manifest = json.loads((out / "moeconv.json").read_text())
    del manifest["warnings"], manifest["unservable"], manifest["files"]["config.json"]
    manifest = _version_1(manifest, {_last(key) for key in _keys(_pinned_manifest())})
    contents = {
        "tensors": b"".join(path.read_bytes() for path in sorted(out.rglob("*.safetensors"))),
        "manifest": json.dumps(manifest, sort_keys=True).encode(),
    }
    return {name: hashlib.sha256(data).hexdigest()[:32] for name, data in contents.items()}


def _pinned_manifest():
    """With the keys of the lists that it leaves empty."""
    step = dict.fromkeys(["layer", "step", "relative_error"])
    change = dict.fromkeys(["rank", "parts", "gate", "up", "down", "squared_error", "squared_norm"])
    return json.loads(FORMAT.read_text())["manifest"] | {"lossy": [step], "changes": [change]}


def _last(key):
    return key.rpartition(".")[2]


def _version_1(value, keys):
    """Without the keys that were added since. A key that is no identifier is a name or a rank."""
    if isinstance(value, dict):
        known = (key for key in value if key in keys or not key.isidentifier())
        return {key: _version_1(value[key], keys) for key in known}
    return [_version_1(item, keys) for item in value] if isinstance(value, list) else value


def interface(folder):
    """Every public name, argument, flag and JSON key, as a list of lines for each owner."""
    lines = {"moeconv": list(moeconv.__all__)}
    callables = {name: getattr(moeconv, name) for name in moeconv.__all__ if name.islower()}
    for name, function in {**callables, "RankLayer.run": RankLayer.run}.items():
        lines[f"{name}()"] = [
            f"{'*' if p.kind is p.KEYWORD_ONLY else position} {p.name}"
            + ("" if p.default is p.empty else f"={p.default!r}")
            for position, p in enumerate(inspect.signature(function).parameters.values())
        ]
    for name, command in get_group(app).commands.items():
        lines[f"moeconv {name}"] = [
            f"{flag}={p.default!r}" for p in command.params for flag in (*p.opts, *p.secondary_opts)
        ]
    for name, result in _results(folder).items():
        lines[f"{name} attributes"] = _attributes(result)
        if hasattr(result, "to_json"):
            lines[f"{name} --json"] = sorted(set(_keys(result.to_json())))
    return lines


def _results(folder):
    from moeconv.api.pull import Pulled
    from moeconv.api.push import Pushed

    source, out = convert(WHOLE_MANIFEST, folder)
    sharded = moeconv.shard(source, out, tp=4, ep=2, backend="cutlass", allow_lossy=True)
    rank = moeconv.load_rank(out, 0)
    results = {
        "shard": sharded,
        "verify": moeconv.verify(out, source),
        "plan": moeconv.plan(source, tp=2, backend="cutlass"),
        "plan with no degree": moeconv.plan(source),
        "inspect": moeconv.inspect(source),
        "inspect of an output": moeconv.inspect(out),
        "pad": moeconv.pad(source, folder / "padded", tp=2, engine="sglang"),
        "merge": moeconv.merge(out, folder / "merged"),
        "check": _checked(source),
        "demo": moeconv.demo(),
        "load_rank": rank,
        "load_rank's layer": next(iter(rank.values())),
    }
    for name, kind in (("push", Pushed), ("pull", Pulled)):
        fields = {field.name: "x" for field in dataclasses.fields(kind)}
        results[name] = kind(**fields | {"manifest": sharded.manifest, "launch": None})
    return results


def _checked(source):
    try:
        return moeconv.check(source, launch="vllm serve m -tp 3", gpu="B200")
    except moeconv.CheckFailed as failure:  # so that it has a problem's keys
        return failure.report


def _attributes(result):
    return [name for name in dir(result) if not name.startswith("_")]


def _keys(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            member = f"{path}.{key if key.isidentifier() else '*'}"  # else it is a name or a rank
            yield member
            yield from _keys(item, member)
    elif isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")
