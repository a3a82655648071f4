"""What `pad` repairs, for either engine: a stock load of its output gives the source's answers."""

import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import moeconv
from tests.engines.harness import kernels, models, repairs
from tests.engines.harness.models import Recipe
from tests.outputs import edit_tensors

_SHARED = "model.layers.1.mlp.shared_expert"


def remedy_of(kind, launch):
    with pytest.raises(moeconv.CheckFailed) as failed:
        moeconv.check(launch=launch, gpu="B200")
    return next(r for r in failed.value.problems[0].remedies if r.kind == kind)


def check_filled_input_scales(engine, serve, model, tmp_path):
    """The kernel is given what it would be had the idle experts been calibrated below the rest."""
    sound = model(Recipe("nvfp4", intermediate=256, quantized=()))
    source = shutil.copytree(sound.folder, tmp_path / "source")

    def spoil(tensors):
        for layer, projections in enumerate([("gate_proj", "up_proj"), ("down_proj",)]):
            stem = f"model.layers.{layer}.mlp.experts.{{}}.{{}}.input_scale"
            idle, other, *_ = sorted(
                range(8), key=lambda e: tensors[stem.format(e, projections[0])]
            )
            for projection in projections:
                del tensors[stem.format(idle, projection)]
            tensors[stem.format(other, projections[0])].fill_(float("nan"))

    edit_tensors(source / "model.safetensors", spoil)
    launch = f"{serve} {source}"
    assert kernels.error(sound, [engine.kernel_calls(launch, 0)]) > 1
    assert remedy_of("pad", launch)
    padded = moeconv.pad(out=tmp_path / "padded", launch=launch, gpu="B200")
    calls = engine.kernel_calls(padded.serve_command, 0)
    assert kernels.error(sound, [calls]) < 1e-5
    wanted = engine.kernel_calls(f"{serve} '{sound.folder}'", 0)
    assert [*map(kernels.differences, calls, wanted)] == [[], []]


def _qwen3_next(family, hidden, intermediate, experts):
    return transformers.AutoConfig.for_model(
        "qwen3_next",
        vocab_size=256,
        hidden_size=hidden,
        max_position_embeddings=128,
        num_hidden_layers=2,
        layer_types=["full_attention"] * 2,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=64,
        moe_intermediate_size=intermediate,
        shared_expert_intermediate_size=256,
        num_experts=experts,
        num_experts_per_tok=2,
        full_attention_interval=1,
    )


def _decoded(tensors, module):
    codes, scales = (tensors[f"{module}.{part}"].float() for part in ("weight", "weight_scale_inv"))
    return codes * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


def _shared_answer(gate, up, down, tokens):
    return (torch.nn.functional.silu(tokens @ gate.T) * (tokens @ up.T)) @ down.T


def check_padded_shared_expert(engine, serve, tmp_path):
    """`serve` asks for TP 4, and the shared expert has two blocks."""
    recipe = Recipe("fp8_block", "qwen3_next", intermediate=512, quantized=("shared_expert.",))
    with mock.patch.object(models, "family_config", _qwen3_next):
        source = models.write_model(tmp_path / "source", recipe)
    stored, launch = load_file(source.folder / "model.safetensors"), serve.format(source.folder)
    matrices = (_decoded(stored, f"{_SHARED}.{role}_proj") for role in ("gate", "up", "down"))
    wanted = _shared_answer(*matrices, source.tokens)
    assert repairs.built(engine, launch) is None
    assert remedy_of("pad", launch)
    for convert in moeconv.pad, moeconv.shard:
        out = convert(out=tmp_path / convert.__name__, launch=launch, gpu="B200")
        total = 0
        for rank in range(4):
            with engine.only_experts_laid_out(), engine.started(out.serve_command, rank) as loaded:
                held = {n[n.find("model.layers") :]: p for n, p in loaded.named_parameters()}
            gate, up = _decoded(held, f"{_SHARED}.gate_up_proj").chunk(2)
            total += _shared_answer(gate, up, _decoded(held, f"{_SHARED}.down_proj"), source.tokens)
        assert ((total - wanted).norm() / wanted.norm()) < 1e-5
        calls = [engine.kernel_calls(out.serve_command, rank) for rank in range(4)]
        assert kernels.error(source, calls) < 1e-5
