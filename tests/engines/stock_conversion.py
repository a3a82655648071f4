"""The benchmark's baseline: vLLM's own load and layout step, rank by rank, saved to files.

`complete FOLDER` adds to a synthetic checkpoint what vLLM needs beside its experts.
`convert SOURCE OUT TP` prints, last, the seconds that it took after its imports.
"""

import shlex
import sys
import time
from pathlib import Path

from safetensors.torch import save_file

from tests.engines.harness import offline, vllm_rank
from tests.engines.harness.models import complete_model


def complete(folder):
    complete_model(Path(folder), "nvfp4", num_attention_heads=4, num_key_value_heads=4)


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
