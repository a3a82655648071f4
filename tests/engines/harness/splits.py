"""Sizes that an engine pads or refines for itself: a rank must be as a stock load leaves it."""

import json

import torch

import moeconv
from moeconv.targets.gpus import find_gpu
from tests.engines.harness import device, kernels
from tests.engines.harness.launches import command_for
from tests.engines.harness.models import Recipe

GPT_OSS = Recipe("mxfp4", "gpt_oss", intermediate=320, hidden=320, quantized=())


def recipe(dialect, intermediate, family="qwen3_moe"):
    return Recipe(dialect, family, intermediate, quantized=())


def _bytes(layers):
    return [
        {
            name: (p.shape, p.data.flatten().view(torch.uint8).numpy().tobytes())
            for name, p in layer.items()
            if "correction_bias" not in name
        }
        for layer in layers
    ]


def assert_ranks_are_a_stock_loads(engine, harness, source, gpu, flags, backend, out):
    stock = command_for(engine, source, flags)
    made = moeconv.shard(out=out, launch=stock, gpu=gpu, verify=False, workers=1)
    assert made.manifest.backend == backend
    assert json.loads((out / "config.json").read_text()) == json.loads(
        (source / "config.json").read_text()
    )
    commands = made.standalone_command, stock
    with device.on(find_gpu(gpu).arch):
        for rank in range(made.manifest.parallel.ranks)[-2:]:  # the last may be all padding
            if made.manifest.kernel_ready:
                with harness.only_experts_laid_out():
                    calls = [harness.kernel_calls(each, rank) for each in commands]
                assert [kernels.differences(*pair) for pair in zip(*calls, strict=True)] == [[], []]
            else:
                ours, theirs = (_bytes(harness.parameters(each, rank)) for each in commands)
                for one, other in zip(ours, theirs, strict=True):
                    assert [name for name in one | other if one.get(name) != other.get(name)] == []
