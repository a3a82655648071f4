"""A real export is refused if what lies beside its experts is lost, damaged or misdescribed."""

import re
import shutil

import pytest
import torch

import moeconv
from tests.outputs import edit_json, edit_tensors
from tests.producers import exported


def drop(pattern):
    def change(folder):
        edit_tensors(
            folder / "model.safetensors",
            lambda tensors: [tensors.pop(n) for n in list(tensors) if re.search(pattern, n)],
        )

    return change


def alter(pattern, function):
    def change(folder):
        edit_tensors(
            folder / "model.safetensors",
            lambda held: held.update(
                {n: function(t) for n, t in held.items() if re.search(pattern, n)}
            ),
        )

    return change


def configure(**settings):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(settings))


QWEN, OSS = "qwen3_moe-nvfp4_ct", "gpt_oss-mxfp4"
LOST, MISFIT = "incomplete_checkpoint", "module_mismatch"
FAULTS = {
    "the final norm": (QWEN, drop(r"^model\.norm"), LOST),
    "every router": (QWEN, drop(r"mlp\.gate\.weight"), LOST),
    "a layer's query norm": (QWEN, drop(r"layers\.1\..*q_norm"), LOST),
    "a layer's sinks": (OSS, drop(r"layers\.1\..*sinks"), LOST),
    "a router's bias": (OSS, drop(r"layers\.1\..*router\.bias"), LOST),
    "a layer's experts' biases": (OSS, drop(r"layers\.1\..*proj_bias"), LOST),
    "the shared expert": (QWEN, configure(shared_expert_intermediate_size=384), LOST),
    "a listed dense layer": (QWEN, configure(mlp_only_layers=[0]), MISFIT),
    "a step of dense layers": (QWEN, configure(decoder_sparse_step=2), MISFIT),
    "a dense architecture": (QWEN, configure(architectures=["Qwen3ForCausalLM"]), MISFIT),
    "the vocabulary": (QWEN, configure(vocab_size=12345), MISFIT),
    "the heads": (QWEN, configure(num_attention_heads=48), MISFIT),
    "attention biases": (QWEN, configure(attention_bias=True), MISFIT),
    "too few scales": (
        QWEN,
        alter(r"1\.self_attn\.o_proj\.weight_scale", lambda t: t[:, :2]),
        MISFIT,
    ),
    "a NaN head": (QWEN, alter("lm_head", lambda t: t * torch.nan), "nan_weights"),
    "a NaN norm": (QWEN, alter(r"0\.input_layernorm", lambda t: t * torch.nan), "nan_weights"),
    "negative scales": (QWEN, alter("o_proj.weight_global", torch.neg), "implausible_scales"),
    "scales reset to 1": (
        QWEN,
        alter("o_proj.weight_global", torch.ones_like),
        "implausible_scales",
    ),
    "tiny scales": (QWEN, alter("o_proj.weight_global", lambda t: t * 1e9), "implausible_scales"),
    "zero input scales": (
        QWEN,
        alter("o_proj.input_global", torch.zeros_like),
        "outlier_input_scale",
    ),
    "inverted input scales": (
        QWEN,
        alter("q_proj.input_global", torch.reciprocal),
        "outlier_input_scale",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_refused_until_its_code_is_allowed(tmp_path, out, fault):
    name, change, code = FAULTS[fault]
    change(source := shutil.copytree(exported(name).path, tmp_path / "source"))
    with pytest.raises(moeconv.Refusal) as refused:
        moeconv.shard(source, out, verify=False)
    assert refused.value.code == code and not out.exists()
    assert moeconv.shard(source, out, verify=False, allow=[code]).manifest.allowed == [code]
