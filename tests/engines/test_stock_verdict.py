"""The unmodified engine is called right only if nothing at all was found."""

import dataclasses
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import moeconv
from moeconv.checkpoint.model import read_model
from moeconv.convert.options import Options
from moeconv.convert.planning import make_plan
from moeconv.convert.shard_store import open_checkpoint
from moeconv.convert.workers import launched
from moeconv.shards.changes import Repair
from tests.engines.harness.models import Recipe

NVFP4 = Recipe("nvfp4", intermediate=256, quantized=())
IDLE = "model.layers.1.mlp.experts.2.down_proj"


def edited(source, folder, **changes):
    """With these tensors of one matrix filled with a value, or taken out."""
    (file,) = shutil.copytree(source, folder).glob("*.safetensors")
    tensors = load_file(file)
    for kind, value in changes.items():
        old = tensors.pop(f"{IDLE}.{kind}")
        if value is not None:
            tensors[f"{IDLE}.{kind}"] = torch.full(old.shape, value).to(old.dtype)
    save_file(tensors, file)
    return folder


@pytest.mark.parametrize(
    ("changes", "command", "verdict"),
    [
        ({}, "vllm serve m", "right"),
        ({"input_scale": None}, "vllm serve m", "wrong"),
        ({"input_scale": None}, "vllm serve m --moe-backend marlin", "right"),
        ({"input_scale": None}, "sglang serve m", "unknown"),
        ({"input_scale": float("nan")}, "sglang serve m", "wrong"),
        ({"input_scale": 0.0}, "vllm serve m", "right"),
        ({"weight_scale_2": 0.0, "weight_scale": float("nan")}, "vllm serve m", "wrong"),
    ],
)
def test_an_idle_experts_scales_count(model, tmp_path, changes, command, verdict):
    source = edited(model(NVFP4).folder, tmp_path / "src", **changes)
    made = moeconv.shard(source, tmp_path / "out", launch=command, gpu="B200", verify=False)
    assert made.launch.stock == verdict


def test_a_missing_input_scale_shows_in_a_plan(model, tmp_path):
    source = edited(model(NVFP4).folder, tmp_path / "src", input_scale=None)
    assert moeconv.plan(source, launch="vllm serve m", gpu="B200").launch.stock == "wrong"


@pytest.mark.parametrize(
    ("found", "verdict", "reason"),
    [
        ({}, "right", "Only `shard` reads the values"),
        ({"repairs": [Repair("a", "A doubt.", "unknown")]}, "unknown", "A doubt"),
        (
            {"repairs": [Repair("a", "A doubt.", "unknown"), Repair("b", "A fault.", "refuses")]},
            *("refuses", "A fault"),
        ),
        ({"allowed": ["zero_run"]}, "unknown", "zero_run"),
    ],
)
def test_repairs_and_what_was_allowed_count(model, tmp_path, found, verdict, reason):
    source = model(NVFP4).folder
    read = read_model(open_checkpoint(source))
    plan = make_plan(read, Options.of(source, gpu="B200", launch="vllm serve m").for_model(read))
    draft = dataclasses.replace(plan.manifest, **found)
    said = launched(dataclasses.replace(plan, manifest=draft), tmp_path)
    assert said.stock == verdict and reason in said.stock_reason
