"""Portable shards in either engine. Each engine's folder has a subclass that names its harness."""

import copy
import dataclasses
import json
import re
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import moeconv
from moeconv.engines.serving import serve_command
from moeconv.serve import parameters
from moeconv.shards.partial import unchecked_ranks
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe, reconfigured
from tests.engines.harness.stock import stock_command

NVFP4 = Recipe("nvfp4", intermediate=256, quantized=())


def differing_parameters(ours, theirs):
    """By name."""
    names = []
    for one, other in zip(ours, theirs, strict=True):
        assert one.keys() == other.keys() and len(one) >= 4
        for name, tensor in one.items():
            if tensor.element_size() == 1:
                same = torch.equal(tensor.view(torch.uint8), other[name].view(torch.uint8))
            else:  # compressed-tensors' global scales have been inverted twice
                rounding = 2e-7 * ("global_scale" in name)
                same = torch.allclose(tensor, other[name], rtol=rounding, atol=0)
            names += [name] * (not same)
    return names


def differences_from_stock(harness, manifest, commands, rank):
    """The parameters that differ between two loads, when the layout step is about to run."""
    unused = re.compile("shape|g_idx|correction_bias" + "|input_" * (not manifest.input_scales))
    return differing_parameters(
        *(
            [{n: p for n, p in layer.items() if not unused.search(n)} for layer in loaded]
            for loaded in (harness.parameters(command, rank) for command in commands)
        )
    )


class PortableTests:
    engine: str
    rank: object  # the engine's module of the harness
    backend_flag: str

    def shards(self, sharded, recipe, **options):
        return sharded(recipe, engine=self.engine, **{"backend": "portable"} | options)

    def compare(self, model, out, flags="", rank=1):
        stock = stock_command(out.manifest, model.folder)
        commands = (f"{command} {flags}" for command in (out.serve_command, stock))
        return differences_from_stock(self.rank, out.manifest, commands, rank)

    def error(self, model, out, backend):
        command = f"{out.serve_command} {self.backend_flag} {backend}"
        ranks = range(out.manifest.parallel.ranks)
        return kernels.error(model, [self.rank.kernel_calls(command, rank) for rank in ranks])

    def test_gate_and_up_in_the_wrong_order_would_show(self, model, sharded, monkeypatch):
        out, find = self.shards(sharded, NVFP4, tp=2), parameters.find_arrangement

        def other_order(*arguments):
            found = find(*arguments)
            return replace(found, order=({"gate first", "up first"} - {found.order}).pop())

        monkeypatch.setattr("moeconv.serve.portable.find_arrangement", other_order)
        assert set(self.compare(model(NVFP4), out)) == {"w13_weight", "w13_weight_scale"}

    def test_a_size_that_the_engine_would_split_inside_a_block(self, model, sharded):
        recipe = Recipe("nvfp4")
        out = self.shards(sharded, recipe, tp=8)
        assert self.error(model(recipe), out, "flashinfer_trtllm") < 1e-5

    def test_modelopts_row_scales_load_under_another_name(self, model, sharded):
        recipe = Recipe("fp8_channel_modelopt", intermediate=256, quantized=("o_proj",))
        stored = load_file(model(recipe).folder / "model.safetensors")
        step = mock.patch.object(self.rank, "expert_layers", lambda model: list(model.modules()))
        with step:  # so that every module's parameters come back
            loaded = self.rank.parameters(self.shards(sharded, recipe).serve_command, rank=0)
        linear = next(each["weight_scale"] for each in loaded if "weight_scale" in each)
        experts = next(each["w2_weight_scale"] for each in loaded if "w2_weight_scale" in each)
        for found, name in (linear, "self_attn.o_proj"), (experts[3], "mlp.experts.3.down_proj"):
            assert torch.equal(found[:, 0].float(), stored[f"model.layers.0.{name}.weight_scale"])

    def test_an_unknown_activation_is_left_to_the_engine(self, model, tmp_path):
        source = reconfigured(model(NVFP4), tmp_path / "source", expert_activation_limit=3)
        out = moeconv.shard(source, tmp_path / "out", tp=2, engine=self.engine)
        assert (out.manifest.backend, len(out.report.bytes_only)) == ("portable", 2)
        assert unchecked_ranks(out.manifest) == []
        assert self.error(model(NVFP4), out, "flashinfer_trtllm") < 1e-5

    def test_damage_stops_the_start(self, sharded, tmp_path):
        out = self.shards(sharded, NVFP4, tp=2)
        folder = shutil.copytree(out.path, tmp_path / "copy")
        file = folder / "rank-1/layer-001.safetensors"
        file.write_bytes(file.read_bytes()[:-4] + b"\xff" * 4)  # a global scale
        with pytest.raises(moeconv.CheckFailed, match="does not match its checksum"):
            self.rank.parameters(serve_command(out.manifest, str(folder)), rank=1)

    def test_a_config_that_gives_other_groups_is_refused(self, model, tmp_path):
        source = model(Recipe("int4", intermediate=256, quantized=())).folder
        folder = shutil.copytree(source, tmp_path / "source")
        config = json.loads((file := folder / "config.json").read_text())
        groups = config["quantization_config"]["config_groups"]
        # One group still fits the tensors, but it is not the experts'.
        groups["group_1"] = copy.deepcopy(groups["group_0"]) | {"targets": ["another_module"]}
        groups["group_0"]["weights"]["group_size"] = 128
        file.write_text(json.dumps(config))
        out = moeconv.shard(folder, tmp_path / "out", engine=self.engine, backend="portable")
        assert "for int4_g128, but it is int4" in out.manifest.unservable
        command = serve_command(dataclasses.replace(out.manifest, unservable=None), str(out.path))
        with pytest.raises(moeconv.Refusal, match="holds the scales of gemm1 as"):
            self.rank.parameters(command, rank=0)
