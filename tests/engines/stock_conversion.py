"""The benchmark's baseline: vLLM's own load and layout step, rank by rank, saved to files.

`complete FOLDER` adds to a synthetic checkpoint what vLLM needs beside its experts.
`convert SOURCE OUT TP` prints, last, the seconds that it took after its imports.
"""

import json
import shlex
import sys
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.engines.harness import offline, vllm_rank
from tests.engines.harness.dialects import DIALECTS
from tests.engines.harness.models import family_config

INDEX = "model.safetensors.index.json"


def complete(folder):
    folder = Path(folder)
    index, old = (json.loads((folder / n).read_text()) for n in (INDEX, "config.json"))
    config = family_config(
        "qwen3_moe", old["hidden_size"], old["moe_intermediate_size"], old["num_experts"]
    )
    config.num_hidden_layers, config.num_attention_heads, config.num_key_value_heads = (
        old["num_hidden_layers"],
        4,
        4,
    )
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    others = {name: t for name, t in skeleton.state_dict().items() if ".experts." not in name}
    added = {
        n: torch.zeros(t.shape).bfloat16()
        for n, t in others.items()
        if n not in index["weight_map"]
    }
    save_file(added, folder / "rest.safetensors", {"format": "pt"})
    index["weight_map"] |= dict.fromkeys(added, "rest.safetensors")
    config.architectures, config.dtype = [type(skeleton).__name__], "bfloat16"
    kept = [name.removesuffix(".weight") for name, tensor in others.items() if tensor.ndim == 2]
    written = json.loads(config.to_json_string()) | {
        "quantization_config": DIALECTS["nvfp4"][1](kept)
    }
    (folder / "config.json").write_text(json.dumps(written))
    (folder / INDEX).write_text(json.dumps(index))


def convert(source, out, tp):
    offline.stay_on_loopback()
    vllm_rank.install()
    vllm_rank.parser()
    import vllm.model_executor.models.qwen3_moe  # noqa: F401 (before the clock starts)

    start = time.perf_counter()
    Path(out).mkdir()
    command = [
        "vllm",
        "serve",
        source,
        "--tensor-parallel-size",
        tp,
        "--moe-backend",
        "flashinfer_trtllm",
    ]
    for rank in range(int(tp)):
        with vllm_rank.started(shlex.join(command), rank) as model:
            tensors = {name: t.detach().contiguous() for name, t in model.named_parameters()}
            save_file(tensors, Path(out, f"rank-{rank}.safetensors"))
        del model, tensors
    print(time.perf_counter() - start)


if __name__ == "__main__":
    {"complete": complete, "convert": convert}[sys.argv[1]](*sys.argv[2:])
