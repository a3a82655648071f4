"""A server that was started for other shards stops, and is told what fixes it."""

import shutil
from functools import partial

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import qwen3_moe

import moeconv
from moeconv import CheckFailed, Refusal
from moeconv.engines.serving import serve_command
from moeconv.io.writer import checksum
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe, reconfigured
from tests.engines.harness.vllm_rank import kernel_calls
from tests.outputs import edit_json, edit_manifest

NVFP4 = Recipe("nvfp4")


@pytest.fixture
def copied(sharded, tmp_path):
    """Shards that a test may damage, and their serve command."""
    out = sharded(NVFP4, tp=2)
    folder = shutil.copytree(out.path, tmp_path / "copy")
    return folder, serve_command(out.manifest, str(folder))


@pytest.mark.parametrize(
    ("added", "message"),
    [
        (
            "--tensor-parallel-size 4",
            r"TP size is 2 .* but 4 .*size 2 .*moeconv shard --tp 4 ",
        ),
        ("--enable-expert-parallel", r"TP size is 2 .* but 1 here.*moeconv shard --tp 2 --ep 2 "),
        ("--data-parallel-size 2", "TP size is 2 .* but 4 here"),
        ("""--hf-overrides '{"moe_intermediate_size": 704}'""", "is 384 .* but 352 .*config.json"),
        ("""--hf-overrides '{"num_experts": 4}'""", "number of experts is 8 .* but 4"),
        ("""--hf-overrides '{"num_hidden_layers": 3}'""", "built model.layers.2.mlp.experts"),
        ("""--hf-overrides '{"num_hidden_layers": 1}'""", "no fused experts for model.layers.1"),
    ],
)
def test_other_flags(sharded, added, message):
    with pytest.raises(Refusal, match=message):
        kernel_calls(f"{sharded(NVFP4, tp=2).serve_command} {added}", rank=1)


def test_fault_tolerance(sharded, monkeypatch):
    """vLLM takes the flag only with libraries that need a GPU."""
    create = EngineArgs.create_engine_config

    def tolerant(arguments):
        config = create(arguments)
        config.parallel_config.enable_fault_tolerance = True
        return config

    monkeypatch.setattr(EngineArgs, "create_engine_config", tolerant)
    with pytest.raises(Refusal, match="Leave out --enable-fault-tolerance"):
        kernel_calls(sharded(NVFP4, tp=2).serve_command, rank=0)


def test_an_engine_that_computes_another_kind_of_activation(sharded, monkeypatch):
    """As Kimi-K3 builds its experts. vLLM then leaves the gate's scale out of a scalar."""
    situ = {"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    monkeypatch.setattr(qwen3_moe, "FusedMoEFactory", partial(qwen3_moe.FusedMoEFactory, **situ))
    command = sharded(NVFP4, tp=2).serve_command
    with pytest.raises(
        Refusal, match=r"activation is swiglu in .* but situ \(beta 4, linear_beta 25\) here"
    ):
        kernel_calls(command, rank=0)


@pytest.mark.parametrize(
    ("recipe", "computed"),
    [
        (Recipe("nvfp4", "deepseek_v3"), "swiglu here"),
        (Recipe("mxfp4", "gpt_oss", intermediate=256), r"swiglu_clamped \(.* limit 7\) here"),
    ],
    ids=["not at all", "at its own limit"],
)
def test_an_engine_that_clamps_otherwise(model, tmp_path, recipe, computed):
    source = reconfigured(model(recipe), tmp_path / "source", swiglu_limit=5.0)
    out = moeconv.shard(source, tmp_path / "out", verify=False)
    with pytest.raises(Refusal, match=rf"limit 5\) in .* but {computed}"):
        kernel_calls(out.serve_command, rank=0)


def test_another_ranks_files(copied):
    folder, command = copied
    shutil.copytree(folder / "rank-0", folder / "rank-1", dirs_exist_ok=True)
    with pytest.raises(CheckFailed, match=r"rank-1/.* does not match its checksum"):
        kernel_calls(command, rank=1)


def test_a_rank_that_was_not_made(sharded):
    with pytest.raises(Refusal, match=r"Rank 1 is absent.*--ranks 1"):
        kernel_calls(sharded(NVFP4, tp=2, ranks="0").serve_command, rank=1)


def test_common_must_be_as_written(copied):
    folder, command = copied
    file = next((folder / "common").iterdir())
    shutil.copy(file, folder / "common/stray.safetensors")
    with pytest.raises(CheckFailed, match=r"stray\.safetensors is no part of this output"):
        kernel_calls(command, rank=0)
    (folder / "common/stray.safetensors").unlink()
    file.unlink()
    with pytest.raises(CheckFailed, match=f"{file.name} is missing"):
        kernel_calls(command, rank=0)


def test_servability_is_decided_afresh(copied):
    folder, command = copied
    edit_manifest(folder, lambda manifest: manifest.update(unservable="An earlier release's."))
    assert kernel_calls(command, rank=0)
    edit_json(folder / "config.json", lambda config: config.update(moe_intermediate_size=192))
    record = checksum(folder / "config.json")
    written = {"config.json": {"bytes": record.bytes, "xxh3_128": record.xxh3_128}}
    edit_manifest(folder, lambda manifest: manifest["files"].update(written))
    with pytest.raises(Refusal, match="cannot be served.*size of 192, and they are padded to 768"):
        kernel_calls(command, rank=0)


def test_an_ordinary_checkpoint(model, sharded):
    command = serve_command(sharded(NVFP4, tp=2).manifest, str(model(NVFP4).folder))
    with pytest.raises(Refusal, match=r"has no moeconv\.json"):
        kernel_calls(command, rank=0)


def test_no_load_format_is_needed(model, sharded):
    command = sharded(NVFP4, tp=1).serve_command.replace("--load-format moeconv", "")
    assert kernels.error(model(NVFP4), [kernel_calls(command, rank=0)]) < 1e-5


def test_without_the_plugin(sharded, monkeypatch):
    from vllm.model_executor import model_loader

    command = sharded(NVFP4, tp=2).serve_command
    kernel_calls(command, rank=0)
    monkeypatch.delitem(model_loader._LOAD_FORMAT_TO_MODEL_LOADER, "moeconv")
    with pytest.raises(ValueError, match="`moeconv` is not supported"):
        kernel_calls(command, rank=0)
