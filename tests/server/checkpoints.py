"""The folders that are served, and the commands that moeconv prints for them."""

import functools
import json
import os
import shlex
import tempfile
import threading
from pathlib import Path

from safetensors.torch import load_file, save_file

from moeconv.engines.serving import ENGINES
from moeconv.parallel import ParallelConfig
from tests.bucket import servers
from tests.bucket.objects import upload
from tests.engines.harness.models import write_model
from tests.server import launch
from tests.server.whole_models import write_tokenizer

_drawing = threading.Lock()  # models are drawn from torch's one seed


def _once(method):
    """For each set of arguments, whichever threads ask."""
    cached, locks = functools.cache(method), {}

    def locked(*arguments):
        with locks.setdefault(arguments, threading.Lock()):
            return cached(*arguments)

    return locked


class Checkpoints:
    def __init__(self, root, stack):
        """`stack` ends the S3 server, if a case starts one."""
        self._root, self._stack = root, stack

    def command(self, case):
        source = self._source(case.recipe, "swapped" if case.weights == "swapped" else None)
        if case.backend == "auto":
            sizes = ENGINES[case.engine].parallel_arguments(ParallelConfig(case.tp, 1, case.ep))
            stock = f"{launch.SERVE[case.engine]} {shlex.join([str(source), *sizes])}"
            return stock if case.weights == "source" else launch.shard_for(stock, self._new("out"))
        out, printed = self._converted(case, source, case.backend)
        if case.in_bucket:
            return self._from_bucket(case, printed, out, source)
        if case.standalone or case.weights == "padded":
            return printed
        stock = launch.stock_command(printed, out, source)
        if case.weights == "stale":
            out, _ = self._converted(case, self._source(case.recipe, "tuned"), case.backend)
        if case.made_for:
            out, _ = self._converted(case, source, case.made_for)
        return stock if case.weights == "source" else launch.with_shards(stock, out)

    def _from_bucket(self, case, printed, out, source):
        url = upload(out, self._s3().new_prefix())
        if case.standalone:
            command = printed.replace(shlex.quote(str(out)), url)
        else:
            command = launch.with_shards(launch.stock_command(printed, out, source), url)
        return f"MOECONV_CACHE={shlex.quote(str(self._root))} {command}"

    @_once
    def _s3(self):
        server = self._stack.enter_context(servers.minio())
        os.environ.update(server.environment())  # which the engines inherit
        return server

    def _new(self, name):
        return Path(tempfile.mkdtemp(dir=self._root), name)

    def _converted(self, case, source, backend):
        tp, ep = case.made_for_ep or case.tp, case.made_for_ep or case.ep
        flags = f"--tp={tp} --ep={ep} --backend={backend} --arch={case.arch} --engine={case.engine}"
        own = case.weights in ("padded", "damaged", "damaged_common")
        return self._convert(source, flags, case.weights if own else "shards")

    @_once
    def _convert(self, source, flags, weights):
        verb, out = ["pad"] if weights == "padded" else ["shard", "--no-verify"], self._new("out")
        printed = launch.convert(*verb, source, "-o", out, *flags.split())
        if weights == "damaged":
            _flip_a_bit(max(out.glob("rank-0/*")))
        if weights == "damaged_common":
            _flip_a_bit(max(out.glob("common/*"), key=lambda path: path.stat().st_size))
        return out, printed

    @_once
    def _source(self, recipe, change):
        if isinstance(recipe, str):
            return launch.write_whole_model(recipe, self._new("source"), layers=2)
        with _drawing:
            folder = write_model(self._new("source"), recipe).folder
        tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
        for name, tensor in tensors.items():
            if name.endswith("norm.weight"):  # or the experts would hardly move the logits
                tensor.fill_(1)
            elif name.endswith(("lm_head.weight", "embed_tokens.weight")):
                tensor.mul_(8)
            elif name.endswith("weight_scale_inv"):  # DeepGEMM on sm100 would round them
                tensor.log2_().round_().exp2_()
            elif name.endswith("o_proj.weight") and change == "tuned":
                tensor.mul_(1.05)
        if change == "swapped":
            _swap_two_experts(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 256}))
        write_tokenizer(folder, recipe.vocabulary)
        return folder


def _swap_two_experts(tensors):
    """The down matrices of experts 0 and 1, in layer 1."""
    for name in [name for name in tensors if ".layers.1.mlp.experts." in name]:
        if ".experts.down_proj" in name:
            tensors[name] = tensors[name][[1, 0, *range(2, len(tensors[name]))]]
        elif ".experts.0.down_proj" in name:
            other = name.replace(".experts.0.", ".experts.1.")
            tensors[name], tensors[other] = tensors[other], tensors[name]


def _flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
