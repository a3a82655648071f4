"""The subprocess that runs producers: python -m tests.producers.make JOBS

A producer is a module `by_<name>` with two functions:

    export(source, out, scheme, **options)   quantizes the BF16 checkpoint in `source`
    dequantize(parts, shape)                 one matrix, from its tensors by suffix
"""

import functools
import importlib
import json
import re
import sys
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from . import models
from .answer import answer
from .recipes import DEFECTIVE, RECIPES
from .shrunken import shrunken
from .weights import draw, moe_blocks, stored_matrices


@torch.no_grad()
def make(name, sizes, folder):
    recipe = RECIPES[name]
    producer = importlib.import_module(f"{__package__}.by_{recipe.producer}")
    torch.manual_seed(zlib.crc32(name.encode()))
    model = _bf16_model(name.partition("-")[0], recipe, sizes)
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        producer.export(Path(source), folder / name, recipe.scheme, **recipe.options)

    tensors = {}
    for file in (folder / name).glob("*.safetensors"):
        tensors |= load_file(file)
    # Step's stacks lie directly under the block. The engines call their module `.moe.experts`.
    tensors = {re.sub(r"\.moe\.(?=\w+_proj)", ".moe.experts.", k): t for k, t in tensors.items()}
    in_last_layer = (key for key in tensors if re.search(r"(layers|blocks)\.1\..*experts\.", key))
    prefix = next(in_last_layer).partition(".experts.")[0] + ".experts"

    result = {}
    if name not in DEFECTIVE or recipe.zero_expert:
        if hasattr(model, "set_experts_implementation"):
            model.set_experts_implementation("eager")
        block = moe_blocks(model.float())[-1]
        _load_exported(block.experts, tensors, prefix, producer)
        result = answer(block, model.config.get_text_config().hidden_size)
    result = {key: tensor.contiguous() for key, tensor in result.items()}
    save_file(result, folder / "answer.safetensors", metadata={"prefix": prefix})


def _bf16_model(model_type, recipe, sizes):
    build = getattr(models, model_type, None) or functools.partial(shrunken, model_type)
    model = build(**recipe.model | sizes).eval()
    for block in moe_blocks(model):
        draw(block)
    if recipe.zero_expert:
        for name, matrix in stored_matrices(moe_blocks(model)[-1].experts).items():
            if name.startswith("0."):
                matrix.zero_()
    for parameter in model.parameters():  # not the buffers: routing biases are published in F32
        parameter.data = parameter.data.bfloat16()
    return model


def _load_exported(experts, tensors, prefix, producer):
    stored = [key[len(prefix) + 1 :] for key in tensors if key.startswith(prefix)]
    for name, matrix in stored_matrices(experts, stored).items():
        if not matrix.any():
            continue  # exported as NaN, and meant to be zero
        stem = f"{prefix}.{name}"
        parts = {key[len(stem) + 1 :]: t for key, t in tensors.items() if key.startswith(stem)}
        values = producer.dequantize(parts, matrix.shape)
        error = (values - matrix).norm() / matrix.norm()
        assert 0 < error < 0.2, f"{stem} differs from the unquantized weights by {error}"
        matrix.copy_(values)


if __name__ == "__main__":
    for name, sizes, destination in json.loads(sys.argv[1]):
        unfinished = Path(f"{destination}.unfinished")
        (unfinished / name).mkdir(parents=True)
        make(name, sizes, unfinished)
        unfinished.rename(destination)
