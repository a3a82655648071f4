"""A repaired output starts in vLLM where its source does not."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

import moeconv
from moeconv.engines.vllm.facts import CONFIGS
from tests.engines.harness import repairs, vllm_rank
from tests.engines.harness.models import name, reconfigured
from tests.engines.harness.repairs import small

SERVE = "vllm serve"
BARE = {
    "gpu": "B200",
    "backend": "portable",
    "verify": False,
    "allow": ["zero_run"],
}  # its embedding is zeros
CASES = repairs.IN_EITHER | {
    "router": (small("nvfp4_compressed"), repairs.without(".gate")),
    "no quant_method": (small("nvfp4"), repairs.lacking("quant_method")),
    "MXFP8 in its own file": (small("mxfp8"), repairs.separate()),
    "W4A16 in its own file": (small("nvfp4_w4a16"), repairs.separate()),
}


@pytest.mark.parametrize("case", CASES)
def test_a_spoilt_config_is_repaired(model, tmp_path, case):
    recipe, spoil = CASES[case]
    sound = model(recipe).folder
    source = repairs.spoilt(sound, tmp_path / "source", spoil)
    repairs.check_repair(vllm_rank, "vllm", SERVE, sound, source, tmp_path)


@pytest.mark.parametrize("recipe", repairs.PLAIN_LAYERS, ids=name)
def test_a_layer_of_bf16_experts_is_left_out(model, tmp_path, recipe):
    repairs.check_plain_layer(vllm_rank, "vllm", model(recipe).folder, tmp_path)


def test_it_knows_the_methods_that_moeconv_says_it_does():
    assert set(CONFIGS.methods) - {"auto-round"} <= set(QUANTIZATION_METHODS)


def test_deepseek_v4s_fp8_experts_are_marked(model, tmp_path):
    sound = model(small("fp8_block", "deepseek_v4"))
    source = reconfigured(sound, tmp_path / "source", expert_dtype=None)
    launch = f"{SERVE} {source} --kv-cache-dtype fp8"
    out = moeconv.shard(source, tmp_path / "out", launch=launch, **BARE)
    assert repairs.built(vllm_rank, launch) is None
    assert vllm_rank.parameters(out.serve_command, 0)[0]["w2_weight"].dtype == torch.float8_e4m3fn


def test_mxfp4_experts_are_marked_by_the_key_that_it_reads(model, tmp_path):
    source = model(small("mxfp4_ling")).folder
    out = moeconv.shard(source, tmp_path / "out", backend="portable", verify=False)
    assert repairs.built(vllm_rank, f"{SERVE} '{source}'") is None
    assert vllm_rank.parameters(out.serve_command, 0)[0]["w2_weight"].dtype == torch.uint8


def test_deepseek_v4s_shared_expert_is_dealt_out_in_whole_blocks(model, tmp_path):
    source = reconfigured(model(small("fp8_block", "deepseek_v4")), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    for tensor in [tensor for tensor in tensors if ".experts.0." in tensor]:
        tensors[tensor.replace("experts.0", "shared_experts")] = tensors[tensor].clone()
    save_file(tensors, source / "model.safetensors")
    launch = f"{SERVE} {source} -tp 4 --enable-expert-parallel --kv-cache-dtype fp8"
    out = moeconv.shard(source, tmp_path / "out", launch=launch, **BARE)
    built = repairs.built(vllm_rank, out.serve_command)
    assert built["model.layers.0.ffn.shared_experts.down_proj.weight"][1] == (256, 128)
