"""Writes a model of the load benchmark. Its arguments are a name, a folder and the gigabytes."""

import dataclasses
import sys
from multiprocessing import Pool
from pathlib import Path

from numpy.random import default_rng

from moeconv.testing.synthetic import Synthetic

# The experts of Qwen3-30B-A3B, gpt-oss-20b and Qwen3-235B-A22B, and the GB in a layer of each.
MODELS = {
    "block FP8": (Synthetic("fp8_block", 128, 2048, 768), 0.60),
    "per-tensor FP8": (Synthetic("fp8_tensor", 128, 2048, 768), 0.60),
    "gpt-oss": (Synthetic("mxfp4", 32, 2880, 2880, model_type="gpt_oss"), 0.42),
    "wide block FP8": (Synthetic("fp8_block", 128, 4096, 1536), 2.42),
}


def write(name: str, folder: Path, gigabytes: float) -> None:
    model, layer_gigabytes = MODELS[name]
    model = dataclasses.replace(model, layers=max(1, round(gigabytes / layer_gigabytes)))
    model.write(folder, sparse=True)
    with Pool() as pool:
        layers = [(folder, n, default_rng(n)) for n in range(model.layers)]
        written = pool.starmap_async(model.write_layer, layers, chunksize=1)
        from tests.engines.harness.models import complete_model  # it imports torch: after the fork

        # With 0.5 GB of embeddings, common/ has about the share that it has in Qwen3-30B-A3B.
        vocabulary = 2**27 // model.hidden // 256 * 256
        complete_model(folder, model.format, vocab_size=vocabulary, max_position_embeddings=256)
        written.get()


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
