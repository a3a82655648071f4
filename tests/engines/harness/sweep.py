"""Whenever `plan` prints a command, the engine loads it. A seeded sample runs, unless
MOECONV_TEST_SWEEP is a number of cases, or `all`."""

import itertools
import os
import random
import shutil
from dataclasses import dataclass

import moeconv
from tests.engines.harness import device
from tests.engines.harness.models import Recipe

_MODELOPT = ("nvfp4", "nvfp4_w4a16", "mxfp4_modelopt", "mxfp8", "fp8_tensor")
_MODELOPT += ("fp8_block_modelopt", "fp8_channel_modelopt")
_COMPRESSED = ("nvfp4_compressed", "mxfp4_compressed", "fp8_block_compressed")
_COMPRESSED += ("fp8_tensor_compressed", "fp8_channel", "int4", "int4_g128")
_EVERY = (*_MODELOPT, *_COMPRESSED, "fp8_block_ue8m0", "mxfp4_quark")
DIALECTS = {
    **dict.fromkeys(("qwen3_moe", "deepseek_v3", "gemma4_text", "nemotron_h"), _EVERY),
    **dict.fromkeys(("mixtral", "minimax_m2"), _EVERY),
    "gpt_oss": ("mxfp4",),
    "kimi_k3": ("nvfp4", "mxfp4_compressed"),
    "deepseek_v4": ("mxfp4_deepseek", "fp8_block_ue8m0"),
}
BACKENDS = ("trtllm", "cutlass", "deepgemm", "portable")
SIZES = ({"tp": 1}, {"tp": 2}, {"tp": 4, "ep": 4}, {"dp": 2, "ep": 2}, {"tp": 4, "ep": 2})
SIZES += ({"tp": 2, "dp": 2, "ep": 4}, {"tp": 2, "dp": 2})


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    backend: str
    arch: str
    sizes: dict

    def __str__(self):
        sizes = "".join(f"{name}{size}" for name, size in self.sizes.items())
        recipe = self.recipe
        model = f"{recipe.family}-{recipe.dialect}-{recipe.experts}x{recipe.hidden}"
        return f"{model}-{self.backend}-{self.arch}-{sizes}"


def cases(archs, sample):
    chance, found = random.Random(0), []
    for family, dialects in DIALECTS.items():
        for dialect, backend, arch in itertools.product(dialects, BACKENDS, archs):
            odd = chance.random() < 0.2 and family in ("qwen3_moe", "mixtral")
            shape = {"hidden": 384, "experts": 6} if odd else {}
            size = 512 if family == "deepseek_v4" else 384  # its shared expert is split too
            recipe = Recipe(dialect, family, intermediate=size, quantized=(), **shape)
            found.append(Case(recipe, backend, arch, chance.choice(SIZES)))
    asked = os.environ.get("MOECONV_TEST_SWEEP", str(sample))
    return found if asked == "all" else chance.sample(found, min(int(asked), len(found)))


def run(engine, rank, case, source, out):
    """Whether a command was printed. If one was, the last rank has loaded it."""
    if (engine, case.recipe.family) == ("sglang", "mixtral") and case.recipe.dialect in _COMPRESSED:
        return False  # it does not find these models' BF16 attention in their `ignore` list
    options = {"engine": engine, "backend": case.backend, "arch": case.arch, **case.sizes}
    try:
        if not moeconv.plan(source, out, **options).serve_command:
            return False
    except moeconv.Refusal:
        return False
    shards = moeconv.shard(source, out, verify=False, allow_lossy=True, workers=1, **options)
    # The steps of the kernels that portable shards are for mostly need a GPU.
    load = rank.kernel_calls if shards.manifest.kernel_ready else rank.parameters
    with device.on(case.arch):
        loaded = load(shards.serve_command, shards.manifest.parallel.ranks - 1)
    assert len(loaded) == len(shards.manifest.layers)
    return True


def assert_all_load(engine, rank, archs, sample, model, folder):
    printed, failures = 0, []
    for case in cases(archs, sample):
        out = folder / str(case)  # the engines remember configs by their path
        try:
            printed += run(engine, rank, case, model(case.recipe).folder, out)
        except Exception as error:
            failures.append(f"{case}: {error!r}")
        shutil.rmtree(out, ignore_errors=True)
    assert not failures, "\n".join(failures)
    assert printed
