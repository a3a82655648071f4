"""Checkpoints as people really have them give the same shards as a clean one, and merge back."""

import hashlib
import json
import shutil

import pytest

import moeconv
from tests.checkpoint.folders import FIRST, INDEX, SECOND, Source, serialize, shards, snapshot

FORMS = []


def form(function):
    FORMS.append(function)
    return function


@form
def in_the_hub_cache(source):
    repository = source.path.parent / "models--owner--name"
    folder = repository / "snapshots" / ("a" * 40)
    folder.mkdir(parents=True)
    (repository / "blobs").mkdir()
    for file in sorted(source.path.iterdir()):
        blob = file.rename(repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        (folder / file.name).symlink_to(f"../../blobs/{blob.name}")
    source.path = folder


@form
def as_links_to_another_folder(source):
    farm = source.path.with_name("links")
    farm.mkdir()
    for file in source.path.iterdir():
        (farm / file.name).symlink_to(file)
    source.path = farm


@form
def read_only(source):
    for path in (*source.path.iterdir(), source.path):
        path.chmod(0o555)


@form
def with_spaces_and_accents(source):
    source.store({"modèle 一 [1].safetensors": source.tensors()})
    source.path = source.path.rename(source.path.with_name("mes modèles *'$x"))


def _rewrite_json(source, encode):
    for name in ("config.json", INDEX):
        (source / name).write_bytes(encode((source / name).read_text()))


@form
def with_a_byte_order_mark_and_crlf(source):
    _rewrite_json(source, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"))


@form
def saved_by_powershell_as_utf16(source):
    _rewrite_json(source, lambda text: text.encode("utf-16"))


@form
def with_values_in_another_case(source):
    section = {"quant_method": "ModelOpt", "quant_algo": "nvfp4"}
    source.configure(model_type="Qwen3_MoE", hidden_act="SiLU", quantization_config=section)


@form
def with_file_names_in_another_case(source):
    (source / "config.json").rename(source / "Config.JSON")
    (source / INDEX).rename(source / INDEX.upper())


@form
def with_whole_numbers_as_floats(source):
    source.configure(hidden_size=64.0, num_experts=2.0)


def _add_nested_quant_config(source):
    nested = {
        "quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["gate"]}
    }
    (source / "hf_quant_config.json").write_text(json.dumps(nested))


@form
def with_both_quantization_configs(source):
    _add_nested_quant_config(source)


@form
def with_only_hf_quant_config(source):
    _add_nested_quant_config(source)
    source.configure(quantization_config=None)


@form
def with_the_original_models_quantization_config_left_in(source):
    _add_nested_quant_config(source)
    source.configure(quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})


@form
def with_each_matrix_spread_over_files(source):
    tensors = list(source.tensors().items())
    source.store({f"model-{n + 1}-of-3.safetensors": dict(tensors[n::3]) for n in range(3)})


@form
def in_one_file(source):
    source.change({})


@form
def with_no_index(source):
    (source / INDEX).unlink()


@form
def with_no_index_and_files_counted_from_zero(source):
    (source / INDEX).unlink()
    (source / FIRST).rename(source / "model-00000-of-00001.safetensors")
    (source / SECOND).rename(source / "model-00001-of-00001.safetensors")


@form
def with_no_index_and_other_file_names(source):
    (source / INDEX).unlink()
    (source / FIRST).rename(source / "layers-0.safetensors")
    (source / SECOND).rename(source / "layers-1.safetensors")


@form
def with_weights_in_a_subfolder(source):
    source.store({"llm/weights.safetensors": source.tensors()})


@form
def with_dots_before_the_names_in_the_index(source):
    source.reindex({name: f"./{file}" for name, file in source.json(INDEX)["weight_map"].items()})


@form
def with_scalars_of_one_element(source):
    source.change(
        {n: (d, [1], raw) for n, (d, shape, raw) in source.tensors().items() if not shape}
    )


@form
def with_unaligned_offsets(source):
    """One of these starts is odd, and the other is no multiple of four."""
    tensors = list(source.tensors().items())
    files = {FIRST: dict(tensors[::2]), SECOND: dict(tensors[1::2])}
    source.store(files)
    for remainder, (name, held) in enumerate(files.items(), 1):
        length = int.from_bytes(serialize(held)[:8], "little")
        (source / name).write_bytes(serialize(held, b" " * ((remainder - length) % 8)))


def _weights(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.mark.parametrize("make", FORMS, ids=lambda make: make.__name__)
def test_a_checkpoint_gives_the_clean_shards(make, source, clean, tmp_path):
    make(source)
    before = snapshot(source.path)
    sharded = source.shard()
    assert shards(sharded) == clean
    assert snapshot(source.path) == before
    assert _weights(moeconv.merge(sharded.path, tmp_path / "merged").path) == _weights(source.path)


@pytest.mark.parametrize("indexed", [True, False])
def test_stray_files_are_left_out_and_named(source, clean, tmp_path, indexed):
    other = Source.make(tmp_path / "other", seed=1)
    shutil.copytree(other.path, source / "original")
    named = ["consolidated.safetensors", "mtp.safetensors", f"{FIRST[:-12]} (1).safetensors"]
    silent = [f"._{FIRST}", f"{FIRST}.bak", "pytorch_model.bin", "model.gguf", ".gitattributes"]
    for name in named + silent:
        shutil.copy(other / FIRST, source / name)
    (source / "tokenizer.json").write_text("{}")
    if not indexed:
        (source / INDEX).unlink()
    sharded = source.shard()
    assert shards(sharded) == clean
    assert all(name in " ".join(sharded.warnings) for name in named)
    assert {n for n in sharded.manifest.files if "/" not in n} == {"config.json", "tokenizer.json"}


def test_the_index_decides_between_two_copies_of_the_model(source, clean, tmp_path):
    other = Source.make(tmp_path / "other", seed=1)
    (source / "model.safetensors").write_bytes(serialize(other.tensors()))
    sharded = source.shard()
    assert shards(sharded) == clean
    assert "model.safetensors" in " ".join(sharded.warnings)


def test_other_weights_give_other_shards(clean, tmp_path):
    assert shards(Source.make(tmp_path / "other", seed=1).shard()) != clean


def test_the_hub_cache_tells_the_repository_and_commit(source):
    in_the_hub_cache(source)
    recorded = source.shard().manifest.source
    assert (recorded.id, recorded.commit) == ("owner/name", "a" * 40)
