"""The folders that are served, and the commands that moeconv prints for them."""

import functools
import json
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from tests.engines.harness.models import write_model
from tests.server.launch import stock_command


class Checkpoints:
    def __init__(self, root):
        self._root, self._lock = root, threading.Lock()  # models are drawn from torch's one seed
        self._source = functools.cache(self._write_source)

    def command(self, case):
        with self._lock:
            source = self._source(case.recipe, case.weights == "swapped")
        out = Path(tempfile.mkdtemp(dir=self._root), "out")
        command = _printed_command(case, source, out)
        if case.weights == "damaged":
            _flip_a_bit(max(out.glob("rank-0/*")))
        if case.weights == "damaged_common":
            _flip_a_bit(max(out.glob("common/*"), key=lambda path: path.stat().st_size))
        return stock_command(command, out, source) if case.weights == "source" else command

    def _write_source(self, recipe, swapped):
        folder = write_model(Path(tempfile.mkdtemp(dir=self._root), "source"), recipe).folder
        tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
        for name, tensor in tensors.items():
            if name.endswith("norm.weight"):  # or the experts would hardly move the logits
                tensor.fill_(1)
            elif name.endswith(("lm_head.weight", "embed_tokens.weight")):
                tensor.mul_(8)
            elif name.endswith("weight_scale_inv"):  # DeepGEMM on sm100 would round them
                tensor.log2_().round_().exp2_()
        if swapped:
            _swap_two_experts(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 256}))
        _write_tokenizer(folder, recipe.vocabulary)
        return folder


def _printed_command(case, source, out):
    verb = ["pad"] if case.weights == "padded" else ["shard", "--no-verify"]
    tp, ep = case.made_for_ep or case.tp, case.made_for_ep or case.ep
    flags = f"--tp={tp} --ep={ep} --backend={case.backend} --arch={case.arch}"
    command = [*verb, source, "-o", out, *flags.split(), f"--engine={case.engine}"]
    done = subprocess.run(
        [sys.executable, "-m", "moeconv", *command], capture_output=True, text=True
    )
    printed = [line for line in done.stdout.splitlines() if f"{case.engine} serve " in line]
    assert done.returncode == 0 and len(printed) == 1, done.stdout + done.stderr
    return printed[0].strip()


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


def _write_tokenizer(folder, size):
    words = {f"w{n}": n for n in range(size)}
    Tokenizer(models.WordLevel(words, unk_token="w2")).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "w0", "eos_token": "w1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
