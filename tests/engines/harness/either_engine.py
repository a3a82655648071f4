"""Tests that both engines must pass. Each engine's folder has a subclass that names its harness."""

import dataclasses
import json
import logging
import re
import shutil
from importlib.metadata import requires
from unittest import mock

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from safetensors.torch import load_file, save_file

import moeconv
import moeconv.targets
from moeconv.checkpoint import families
from moeconv.engines.serving import serve_command
from moeconv.experts import Routing
from moeconv.serve import read_ahead
from moeconv.shards import shared_files
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe, reconfigured
from tests.engines.harness.stock import stock_command
from tests.outputs import edit_json, flip_last_bit

NVFP4 = Recipe("nvfp4")
WITH_DRAFT = Recipe("fp8_block", "deepseek_v3", intermediate=384, draft=True)


class LoaderTests:
    engine: str
    rank: object  # the engine's module of the harness
    experts_class: str  # where the loader has it
    two_stages: str
    with_draft: str
    override: str  # the flag that changes the config

    def test_moeconv_admits_every_version_that_the_engine_pins(self):
        def needs(package):
            found = (Requirement(line) for line in requires(package) if "extra ==" not in line)
            return {canonicalize_name(each.name): each.specifier for each in found}

        ours, theirs = needs("moeconv"), needs(self.engine)
        pins = {n: s.version for n in ours for s in theirs.get(n, ()) if s.operator == "=="}
        assert {"torch", "numba"} <= set(pins)
        assert all(version in ours[name] for name, version in pins.items())

    def test_a_rank_needs_only_common_and_its_own_folder(self, model, sharded, tmp_path):
        out, calls = sharded(NVFP4, engine=self.engine, tp=2), []
        for rank in range(2):
            others = shutil.ignore_patterns("origin", f"rank-{1 - rank}")
            folder = shutil.copytree(out.path, tmp_path / str(rank), ignore=others)
            calls.append(self.rank.kernel_calls(serve_command(out.manifest, str(folder)), rank))
        assert kernels.error(model(NVFP4), calls) < 1e-5

    @pytest.mark.parametrize("layer", [0, 1], ids=["proved", "not proved"])
    @pytest.mark.parametrize("offset", [4096, -12], ids=["first expert", "scalar"])
    def test_damage_stops_the_start_and_is_called_damage(self, sharded, tmp_path, layer, offset):
        out = sharded(NVFP4, engine=self.engine, tp=2)
        folder = shutil.copytree(out.path, tmp_path / "copy")
        file = folder / f"rank-1/layer-00{layer}.safetensors"
        data = bytearray(file.read_bytes())
        data[offset : offset + 4] = b"\xff" * 4  # as a float, NaN
        file.write_bytes(data)
        with pytest.raises(moeconv.CheckFailed, match=f"{file.name} does not match its checksum"):
            self.rank.kernel_calls(serve_command(out.manifest, str(folder)), rank=1)

    @pytest.mark.parametrize("owner", [0, 1])
    def test_damage_in_a_large_file_of_common_stops_the_rank_whose_share_it_is(
        self, sharded, tmp_path, monkeypatch, owner
    ):
        monkeypatch.setattr(shared_files, "SMALL_BYTES", 10**5)
        out = sharded(NVFP4, engine=self.engine, tp=2)
        folder = shutil.copytree(out.path, tmp_path / "copy")
        (file,) = (folder / "common").iterdir()
        flip_last_bit(file, 1 if owner else file.stat().st_size - 10**5)
        command = serve_command(out.manifest, str(folder))
        assert self.rank.kernel_calls(command, rank=1 - owner)
        with pytest.raises(moeconv.CheckFailed, match=f"{file.name} does not match its checksum"):
            self.rank.kernel_calls(command, rank=owner)

    def test_a_draft_checks_all_that_its_process_has_not(self, sharded, tmp_path, monkeypatch):
        monkeypatch.setattr(shared_files, "SMALL_BYTES", 10**5)
        out = sharded(WITH_DRAFT, engine=self.engine, tp=2)
        folder = shutil.copytree(out.path, tmp_path / "copy")
        flip_last_bit(max((folder / "common").iterdir()))
        command = f"{serve_command(out.manifest, str(folder))} {self.with_draft}"
        with pytest.raises(moeconv.CheckFailed, match="does not match its checksum"):
            self.rank.kernel_calls(command, rank=0, draft=True)

    def test_an_edited_config_stops_the_start_and_the_advice_works(self, sharded, tmp_path):
        out = sharded(NVFP4, engine=self.engine, tp=2)
        folder = shutil.copytree(out.path, tmp_path / "copy")
        edit_json(folder / "config.json", lambda config: config.update(num_experts_per_tok=3))
        with pytest.raises(moeconv.CheckFailed, match=f"config.json has .* use {self.override}"):
            self.rank.kernel_calls(serve_command(out.manifest, str(folder)), rank=1)
        command = f"""{out.serve_command} {self.override} '{{"num_experts_per_tok": 3}}'"""
        with self.rank.started(command, rank=1) as loaded:
            assert self.rank.expert_layers(loaded)[0].top_k == 3

    @pytest.mark.parametrize("parallel", [{"tp": 2}, {"dp": 2, "ep": 2}], ids=["tp", "dp"])
    def test_a_rank_reads_its_own_files_ahead(self, sharded, monkeypatch, parallel):
        ahead = mock.Mock(**{"start.return_value": None})
        monkeypatch.setattr(read_ahead.ReadAhead, "__init__", ahead.start)
        monkeypatch.setattr(read_ahead.ReadAhead, "stop", ahead.stop)
        self.rank.kernel_calls(sharded(NVFP4, engine=self.engine, **parallel).serve_command, rank=1)
        # It is stopped once common/ is loaded, and again as the load ends.
        assert ahead.mock_calls == [mock.call.start(mock.ANY, 1), *[mock.call.stop()] * 2]

    def test_each_rank_logs_its_load_once(self, sharded):
        with mock.patch.object(logging.getLogger(f"{self.engine}.moeconv"), "info") as info:
            self.rank.kernel_calls(sharded(NVFP4, engine=self.engine, tp=2).serve_command, rank=1)
        ((message, *values),) = (call.args for call in info.call_args_list)
        assert re.match(
            r"moeconv: rank 1 read and checked .* GB .* s .* GB/s", message % (*values,)
        )

    def test_the_debug_log_has_the_seconds_of_each_stage(self, sharded):
        log = logging.getLogger(f"{self.engine}.moeconv")
        with mock.patch.multiple(log, debug=(debug := mock.Mock()), isEnabledFor=lambda _: True):
            self.rank.kernel_calls(sharded(NVFP4, engine=self.engine, tp=2).serve_command, rank=1)
        _, total, text = debug.call_args.args
        seconds = {stage.strip(", "): float(s) for stage, s in re.findall(r"(\D+) ([\d.]+)", text)}
        assert {"building the model", "reading, copying and hashing"} < seconds.keys()
        assert sum(seconds.values()) == pytest.approx(total, abs=0.001 * len(seconds))

    def test_the_rest_of_the_model_is_as_a_stock_load_has_it(self, model, sharded):
        # Its embeddings are large enough for the loader's threads to copy.
        recipe = Recipe("nvfp4", "deepseek_v3", intermediate=256, vocabulary=20480, quantized=())
        out = sharded(recipe, engine=self.engine, tp=2)

        def rest(command):
            with self.rank.started(command, rank=1) as loaded:
                return {n: p.float() for n, p in loaded.named_parameters() if ".experts." not in n}

        ours = rest(out.serve_command)
        assert len(ours) > 30
        stock = rest(stock_command(out.manifest, model(recipe).folder))
        torch.testing.assert_close(ours, stock, rtol=0, atol=0)

    def test_pipeline_stages_share_a_ranks_folder(self, model, sharded):
        command = f"{sharded(NVFP4, engine=self.engine, tp=2).serve_command} {self.two_stages}"
        stages = [self.rank.kernel_calls(command, rank) for rank in range(4)]
        assert [len(calls) for calls in stages] == [1, 1, 1, 1]
        assert kernels.error(model(NVFP4), [stages[0] + stages[2], stages[1] + stages[3]]) < 1e-5

    @pytest.mark.parametrize("stage", [0, 1])
    def test_a_stage_stops_at_experts_of_an_unknown_class(self, sharded, stage):
        command = f"{sharded(NVFP4, engine=self.engine, tp=1).serve_command} {self.two_stages}"
        with (
            mock.patch(self.experts_class, type("Known", (), {})),
            pytest.raises(
                moeconv.Refusal, match=rf"no fused experts for model.layers.{stage}\S*\. "
            ),
        ):
            self.rank.kernel_calls(command, rank=stage)

    @pytest.mark.parametrize("branch", [None, "tp2"])
    def test_a_draft_is_of_the_models_own_commit(self, model, sharded, hub, tmp_path, branch):
        repo = f"owner/draft-{self.engine}-{branch}"
        out = sharded(WITH_DRAFT, engine=self.engine, tp=2)
        command = moeconv.push(out.path, repo, revision=branch).serve_command
        newer = shutil.copytree(model(WITH_DRAFT).folder, tmp_path / "newer")
        tensors = load_file(newer / "model.safetensors")
        tensors["model.layers.2.eh_proj.weight"] *= 7
        save_file(tensors, newer / "model.safetensors")
        moeconv.shard(newer, tmp_path / "out", engine=self.engine, tp=2, verify=False)
        moeconv.push(tmp_path / "out", repo, revision=branch, overwrite=True)

        with self.rank.started(f"{command} {self.with_draft}", rank=0, draft=True) as draft:
            (weight,) = (p for name, p in draft.named_parameters() if "eh_proj" in name)
            assert (weight == 1).all()

    @pytest.mark.parametrize("producer", [{"producer": {"name": "modelopt"}}, {}], ids=len)
    def test_a_branch_that_only_hf_quant_config_describes(self, model, hub, tmp_path, producer):
        original = model(Recipe("nvfp4", quantized=()))
        section = json.loads((original.folder / "config.json").read_text())["quantization_config"]
        source = reconfigured(original, tmp_path / "source", quantization_config=None)
        described = {"quant_algo": "NVFP4"}
        if producer:
            described |= {"group_size": 16, "kv_cache_quant_algo": None}
            described["exclude_modules"] = section["ignore"]
        (source / "hf_quant_config.json").write_text(
            json.dumps(producer | {"quantization": described})
        )
        out = moeconv.shard(source, tmp_path / "out", engine=self.engine, verify=False)
        assert moeconv.verify(out.path).ok
        repo = f"owner/old-{self.engine}-{len(producer)}"
        command = moeconv.push(out.path, repo, revision="tp1").serve_command
        assert kernels.error(original, [self.rank.kernel_calls(command, rank=0)]) < 1e-5

    def test_shards_of_an_older_layout_version_still_load(self, model, sharded, monkeypatch):
        command, targets = (
            sharded(NVFP4, engine=self.engine, tp=1).serve_command,
            moeconv.targets.TARGETS,
        )
        newer = (dataclasses.replace(target, layout_version=2) for target in targets)
        monkeypatch.setattr(moeconv.targets, "TARGETS", (*newer, *targets))
        assert (
            moeconv.targets.find_target("trtllm", "sm100", self.engine, "nvfp4").layout_version == 2
        )
        assert kernels.error(model(NVFP4), [self.rank.kernel_calls(command, rank=0)]) < 1e-5

    def test_the_manifests_routing_is_only_advice(self, model, tmp_path, monkeypatch):
        other = dataclasses.replace(families.QWEN3, routing=lambda *_: Routing("sigmoid_topk", 5))
        with monkeypatch.context() as earlier_release:
            earlier_release.setattr(families, "FAMILIES", (other,))
            out = moeconv.shard(
                model(NVFP4).folder, tmp_path / "out", engine=self.engine, verify=False
            )
        assert {spec.routing.top_k for spec in out.manifest.layers.values()} == {5}
        assert kernels.error(model(NVFP4), [self.rank.kernel_calls(out.serve_command, 0)]) < 1e-5

    def test_unquantized_experts_load_from_common(self, model, tmp_path):
        source = shutil.copytree(model(NVFP4).folder, tmp_path / "source")
        prefix = "model.layers.0.mlp.experts"
        tensors = load_file(source / "model.safetensors")
        for name in [name for name in tensors if name.startswith(prefix)]:
            rows, *columns = tensors.pop(name).shape or (0,)
            if name.endswith(".weight"):
                tensors[name] = torch.ones(rows, 2 * columns[0]).bfloat16()
        save_file(tensors, source / "model.safetensors")
        config = json.loads((source / "config.json").read_text())
        config["quantization_config"]["ignore"].append(prefix)
        (source / "config.json").write_text(json.dumps(config))

        out = moeconv.shard(source, tmp_path / "out", engine=self.engine, tp=2, verify=False)
        with self.rank.started(out.serve_command, rank=1) as loaded:
            plain, converted = self.rank.expert_layers(loaded)
            assert converted.w2_weight.dtype == torch.uint8
            # Rank 1 holds columns 384 to 704 of each expert, and 64 of padding.
            assert plain.w2_weight.float().sum() == NVFP4.experts * NVFP4.hidden * 320

    def test_from_the_hub_a_rank_downloads_no_other_ranks_files(self, model, sharded, hub):
        out = sharded(NVFP4, engine=self.engine, tp=2)
        command = moeconv.push(out.path, f"owner/for-{self.engine}", revision="tp2").serve_command
        assert "--revision" in command

        first = self.rank.kernel_calls(command, rank=1)
        weights = (hub.home / "hub").glob("*/snapshots/*/**/*.safetensors")
        assert {path.parent.name for path in weights} == {"common", "rank-1"}
        assert kernels.error(model(NVFP4), [first, self.rank.kernel_calls(command, rank=0)]) < 1e-5

    def test_from_the_hub_a_stage_downloads_only_its_layers(self, model, sharded, hub):
        out = sharded(NVFP4, engine=self.engine, tp=1)
        command = moeconv.push(out.path, f"owner/stages-{self.engine}").serve_command
        last = self.rank.kernel_calls(f"{command} {self.two_stages}", rank=1)
        weights = (hub.home / "hub").glob("*/snapshots/*/rank-*/*")
        assert [path.name for path in weights] == ["layer-001.safetensors"]
        first = self.rank.kernel_calls(f"{command} {self.two_stages}", rank=0)
        assert kernels.error(model(NVFP4), [first + last]) < 1e-5

    def test_another_model_from_the_hub_loads_as_ever(self, model, sharded, hub):
        hub.add("owner/ordinary", model(NVFP4).folder)
        manifest = sharded(NVFP4, engine=self.engine, tp=1).manifest
        calls = self.rank.kernel_calls(stock_command(manifest, "owner/ordinary"), rank=0)
        assert kernels.error(model(NVFP4), [calls]) < 1e-5
