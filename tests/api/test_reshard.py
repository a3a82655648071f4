"""Shards as the source: they give the tensor files that their own source gives."""

import json
import pickle

import numpy as np
import pytest

import moeconv
from moeconv.convert.shard_store import open_checkpoint
from moeconv.stores.store import read
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests, flip_last_bit, run
from tests.producers import exported

SM90 = {"backend": "cutlass", "arch": "sm90"}


def tensor_files(folder):
    return {n: d for n, d in digests(folder).items() if n.startswith(("rank-", "common/"))}


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("gemma4-nvfp4", {"tp": 4}, {"tp": 2, "backend": "cutlass"}),
        (
            "deepseek_v3-nvfp4",
            {"tp": 6, "ep": 2, "backend": "trtllm"},
            {"tp": 5, "backend": "cutile"},
        ),
        ("gpt_oss-mxfp4", {"tp": 3, **SM90}, {"ep": 2, "backend": "trtllm"}),
        ("gpt_oss-nvfp4", {"ep": 3, "backend": "trtllm"}, {"tp": 2, "backend": "trtllm"}),
        ("llama4-fp8", {"tp": 3}, {"tp": 2, **SM90}),
        ("nemotron_h-nvfp4", {"tp": 5}, {"tp": 1, "backend": "trtllm"}),
        ("qwen3_moe-fp8_block", {"tp": 5}, {"tp": 2, "backend": "deepgemm", "arch": "sm90"}),
        ("qwen3_moe-fp8_channel", {"tp": 2}, {"ep": 2}),
        ("deepseek_v3-int4", {"tp": 3}, {"tp": 2, "backend": "portable"}),
        ("qwen3_moe-nvfp4_ct", {"tp": 2, "backend": "cutlass"}, {"tp": 3, "backend": "trtllm"}),
        ("qwen3_moe-nvfp4_dead_expert", {"tp": 2}, {"tp": 3, "backend": "trtllm"}),
    ],
)
def test_resharding_gives_the_files_that_the_source_gives(tmp_path, name, first, second):
    source = exported(name).path
    old = moeconv.shard(source, tmp_path / "old", verify=False, **first)
    new = moeconv.shard(old.path, tmp_path / "new", **second)
    direct = moeconv.shard(source, tmp_path / "direct", verify=False, **second)
    assert tensor_files(new.path) == tensor_files(direct.path)
    assert sorted(new.manifest.warnings) == sorted(direct.manifest.warnings)
    moeconv.verify(new.path, old.path)
    if "dead" not in name:  # its NaN bytes are gone
        assert new.manifest.source == direct.manifest.source
        moeconv.verify(new.path, source)


def test_the_command_keeps_the_old_choices_and_writes_nothing_else(tmp_path):
    source = Synthetic("fp8_block", experts=2, hidden=256, intermediate=384).write(tmp_path / "m")
    assert not run(
        "shard", "m", "--tp", 3, "--engine", "sglang", "--gpu", "h200", cwd=tmp_path
    ).returncode
    (old,) = tmp_path.glob("m-*")
    before, manifest = digests(old), moeconv.inspect(old).to_json()
    planned = json.loads(run("plan", old.name, "--tp", 2, "--json", cwd=tmp_path).stdout)
    made = json.loads(run("shard", old.name, "--tp", 2, "--json", cwd=tmp_path).stdout)
    for key in ("backend", "arch", "engine"):
        assert made[key] == planned[key] == manifest[key]
    assert sorted(tmp_path.iterdir()) == [source, tmp_path / f"m-{made['backend']}-tp2", old]
    assert digests(old) == before
    again = run("shard", old.name, "--tp", 2, "--json", cwd=tmp_path)
    assert json.loads(again.stdout)["bytes_written"] == 0
    onto_itself = run("shard", old.name, "--tp", 3, "--overwrite", cwd=tmp_path)
    assert onto_itself.returncode == 2 and "another -o" in onto_itself.stderr


@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen3_moe-fp8_block", {"backend": "deepgemm"}), ("mixtral-fp8_legacy", SM90)],
)
def test_a_lossy_record_is_inherited_directly_and_through_merge(tmp_path, name, options):
    source = exported(name).path
    old = moeconv.shard(source, tmp_path / "old", tp=2, allow_lossy=True, **options)
    lost = [(step.layer, step.step, step.relative_error) for step in old.manifest.lossy]
    direct = moeconv.shard(source, tmp_path / "direct", tp=3, allow_lossy=True, **options)
    merged = moeconv.merge(old.path, tmp_path / "merged").path
    padded = moeconv.pad(merged, tmp_path / "padded", tp=3, **options).path
    for number, origin in enumerate((old.path, merged, padded, tmp_path / "new-0")):
        new = moeconv.shard(origin, tmp_path / f"new-{number}", tp=3, **options)
        assert [(s.layer, s.step, s.relative_error) for s in new.manifest.lossy] == lost != []
        assert all(step.inherited for step in new.manifest.lossy)
        assert tensor_files(new.path) == tensor_files(direct.path)
        moeconv.verify(new.path, old.path if number == 3 else origin, record=True)  # not a twin
        assert moeconv.shard(origin, new.path, tp=3, **options).manifest.lossy == new.manifest.lossy
    assert "(inherited)" in run("plan", old.path, "--tp", 1).stdout
    assert moeconv.merge(new.path, tmp_path / "again").to_json()["exact"] is False
    assert "not the original's" in moeconv.pad(old.path, tmp_path / "p", **options).warnings[-1]


def test_verify_tells_an_inherited_loss_from_a_fault(tmp_path):
    source = exported("qwen3_moe-fp8_block").path
    old = moeconv.shard(source, tmp_path / "old", tp=2, backend="deepgemm", allow_lossy=True).path
    moeconv.verify(moeconv.shard(old, tmp_path / "same", tp=1).path, source)
    for other in (
        moeconv.shard(old, tmp_path / "other", backend="trtllm").path,
        moeconv.pad(old, tmp_path / "padded", tp=5, backend="deepgemm").path,
    ):
        with pytest.raises(moeconv.Refusal, match="differ by an earlier requantize_ue8m0"):
            moeconv.verify(other, source)
        moeconv.verify(other, old)


def test_the_architecture_is_kept_wherever_the_backend_runs_on_it(tmp_path, out):
    source = Synthetic("fp8_block", experts=4, hidden=256, intermediate=256).write(tmp_path / "m")
    moeconv.shard(source, out, gpu="H200", backend="deepgemm", verify=False)
    for backend, arch in {"deepgemm": "sm90", "cutlass": "sm90", "trtllm": "sm100"}.items():
        assert moeconv.plan(out, tp=2, backend=backend).manifest.arch == arch
    assert moeconv.plan(out).recommended.arch == "sm90"


def test_a_file_that_was_added_to_the_shards_is_named(source, out, tmp_path):
    moeconv.shard(source, out, verify=False)
    (out / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(moeconv.Refusal, match=r"chat_template\.jinja in .* is no part"):
        moeconv.shard(out, tmp_path / "new")


def test_what_was_allowed_of_the_source_is_inherited(source, out, tmp_path):
    file = source / "model-00002-of-00003.safetensors"
    data = bytearray(file.read_bytes())
    data[-300_000:] = bytes(300_000)
    file.write_bytes(data)
    moeconv.shard(source, out, verify=False, allow=["zero_run"])
    assert moeconv.shard(out, tmp_path / "new", verify=False).manifest.allowed == ["zero_run"]


@pytest.mark.parametrize(
    "file",
    ["rank-1/layer-002.safetensors", "common/model-00001.safetensors", "origin/files/config.json"],
)
def test_damaged_shards_are_not_resharded(source, out, tmp_path, file):
    moeconv.shard(source, out, tp=2, verify=False)
    flip_last_bit(out / file, back=9)
    with pytest.raises(moeconv.CheckFailed, match=f"{file} does not match"):
        moeconv.shard(out, tmp_path / "new", tp=4, verify=False)
    assert not (tmp_path / "new").exists()


def test_resharding_needs_every_rank(source, out, tmp_path):
    moeconv.shard(source, out, tp=2, ranks=0, verify=False)
    with pytest.raises(moeconv.Refusal, match="lacks rank 1"):
        moeconv.shard(out, tmp_path / "new", tp=4)


@pytest.mark.parametrize("name", ["deepseek_v3-nvfp4", "gpt_oss-mxfp4", "llama4-fp8"])
def test_any_span_of_a_file_reads_as_the_sources_does_in_a_worker_too(out, name):
    source, random = exported(name).path, np.random.default_rng(0)
    moeconv.shard(source, out, tp=5, verify=False)
    store = pickle.loads(pickle.dumps(open_checkpoint(out)))
    for file in source.glob("*.safetensors"):
        data = file.read_bytes()
        assert store.size(file.name) == len(data)
        for start in random.integers(len(data), size=100).tolist():
            size = min(int(2 ** random.uniform(0, 20)), len(data) - start)
            assert read(store, file.name, start, size) == data[start : start + size]
