"""A repaired output starts in SGLang where its source does not."""

import pytest
from sglang.srt.layers.quantization import QUANTIZATION_METHODS

import moeconv
from moeconv.engines.sglang.facts import CONFIGS
from tests.engines.harness import repairs, sglang_rank
from tests.engines.harness.models import name
from tests.engines.harness.repairs import small

SERVE = "sglang serve --disable-shared-experts-fusion --model-path"
CASES = repairs.IN_EITHER | {
    "globs under MXFP8": (small("mxfp8"), lambda section: section.update(ignore=["*attn*"])),
}


@pytest.mark.parametrize("case", CASES)
def test_a_spoilt_config_is_repaired(model, tmp_path, case):
    recipe, spoil = CASES[case]
    sound = model(recipe).folder
    source = repairs.spoilt(sound, tmp_path / "source", spoil)
    repairs.check_repair(sglang_rank, "sglang", SERVE, sound, source, tmp_path)


@pytest.mark.parametrize("recipe", repairs.PLAIN_LAYERS, ids=name)
def test_a_layer_of_bf16_experts_is_left_out(model, tmp_path, recipe):
    repairs.check_plain_layer(sglang_rank, "sglang", model(recipe).folder, tmp_path)


def test_it_knows_the_methods_that_moeconv_says_it_does():
    assert set(CONFIGS.methods) <= set(QUANTIZATION_METHODS)


def test_an_unlisted_router_needs_no_repair(model, tmp_path):
    sound = model(small("nvfp4")).folder
    source = repairs.spoilt(sound, tmp_path / "source", repairs.without(".gate"))
    out = moeconv.shard(source, tmp_path / "out", engine="sglang", backend="portable", verify=False)
    assert out.manifest.repairs == [] and repairs.built(sglang_rank, out.serve_command)


def test_a_mix_with_no_nvfp4_is_named(model, tmp_path):
    def mixed(method):
        layers = {f"model.layers.{n}.mlp.experts": {"quant_algo": "FP8"} for n in range(2)}
        return repairs.replaced(
            quant_method=method, quant_algo="MIXED_PRECISION", quantized_layers=layers, ignore=[]
        )

    plain = model(small("fp8_tensor")).folder
    sound = repairs.spoilt(plain, tmp_path / "sound", mixed("modelopt_mixed"))
    source = repairs.spoilt(plain, tmp_path / "source", mixed("modelopt"))
    repairs.check_repair(sglang_rank, "sglang", SERVE, sound, source, tmp_path)
