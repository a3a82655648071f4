"""`verify` fails an output that would serve another model, though every tensor is right."""

import json
import shutil

import pytest
import xxhash

import moeconv
from moeconv.checkpoint.experts import matrices, names, scalars
from moeconv.testing.synthetic import Synthetic
from tests.outputs import edit_json, edit_manifest, edit_tensors, flip_last_bit, run

PREFIX = "model.layers.0.mlp.experts"
INDEX = "origin/files/model.safetensors.index.json"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = Synthetic("nvfp4", 4, 256, 192, layers=1).write(tmp_path_factory.mktemp("source"))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture
def out(source, tmp_path):
    return moeconv.shard(source, tmp_path / "out", tp=2, verify=False).path


def records(out):
    return [(v.method, v.scope, v.ranks) for v in moeconv.inspect(out).manifest.verification]


EDITS = {
    "backend": lambda m: m.update(backend="cutlass"),
    "layers": lambda m: m["layers"][PREFIX]["routing"].update(top_k=3),
    "input_scales": lambda m: m["input_scales"][PREFIX].update(a1=1.0),
    "activation_override": lambda m: m.update(activation_override="geglu"),
    "stacking": lambda m: m["stacking"].update(interleaved=True),
    "unservable": lambda m: m.update(unservable="no"),
    "source": lambda m: m["source"].update(id="some/model"),
    "verification": lambda m: m["verification"].append(
        {"method": "kernel", "scope": "all", "ranks": "0-1"}
    ),
    "files": lambda m: m["files"].pop(INDEX),
}


@pytest.mark.parametrize("key", EDITS)
def test_an_edited_manifest_fails_and_is_never_sealed_again(out, source, key):
    edit_json(out / "moeconv.json", EDITS[key])
    for given in (None, source):
        with pytest.raises(moeconv.CheckFailed, match="has been edited") as raised:
            moeconv.verify(out, given, record=True)
        assert not raised.value.report.ok
    with pytest.raises(moeconv.CheckFailed, match="digest"):
        moeconv.shard(source, out, tp=2)
    (out / INDEX).unlink()  # with no record, it would be in the way
    moeconv.shard(source, out, tp=2, overwrite=True)
    assert moeconv.verify(out).ok


def test_shards_whose_meaning_was_edited_do_not_load(out):
    edit_json(out / "moeconv.json", EDITS["backend"])
    with pytest.raises(moeconv.CheckFailed, match="edited"):
        moeconv.load_rank(out, 0)


def test_taking_the_digest_off_hides_nothing(out):
    edit_json(out / "moeconv.json", lambda m: m.pop("digest"))
    with pytest.raises(moeconv.CheckFailed, match="digest"):
        moeconv.verify(out)


def test_a_source_whose_config_gives_other_maths_is_not_the_source(out, source, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    edit_json(other / "config.json", lambda config: config.update(hidden_act="gelu"))
    with pytest.raises(moeconv.Refusal, match="not the source.*activation"):
        moeconv.verify(out, other)


def test_a_manifest_that_a_tool_has_only_reformatted_passes(out):
    text = (out / "moeconv.json").read_text()
    document = json.loads(text, parse_float=lambda n: int(float(n)) if n[-2:] == ".0" else float(n))
    (out / "moeconv.json").write_text(json.dumps(document, sort_keys=True), encoding="utf-8-sig")
    assert moeconv.verify(out).ok


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config.json", {"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ("config.json", {"rope_theta": 5}, "rope_theta"),
        ("config.json", {"moe_intermediate_size": 192}, "intermediate size of 192, not 256"),
        ("config.json", {"quantization_config": {}}, "quantization_config.quant_algo"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "quant_algo"),
    ],
)
def test_a_config_that_is_not_the_source_s_fails_though_its_checksum_fits(out, file, change, named):
    edit_json(out / file, lambda config: config.update(change))
    data = (out / file).read_bytes()
    record = {"bytes": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}
    edit_manifest(out, lambda m: m["files"].update({file: record}))
    with pytest.raises(moeconv.CheckFailed, match=named):
        moeconv.verify(out)


def test_a_config_that_was_dropped_with_its_record_fails(out):
    (out / "hf_quant_config.json").unlink()
    edit_manifest(out, lambda m: m["files"].pop("hf_quant_config.json"))
    with pytest.raises(moeconv.CheckFailed, match="hf_quant_config.json is missing"):
        moeconv.verify(out)


@pytest.mark.parametrize(
    "name",
    [
        "chat_template.jinja",
        "generation_config.json",
        "added_tokens.json",
        "preprocessor_config.json",
        "additional_chat_templates/tools.jinja",
        "common/extra.safetensors",
        "pytorch_model.bin",
    ],
)
def test_an_added_file_that_an_engine_would_read_fails(out, name):
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("{}")
    with pytest.raises(moeconv.CheckFailed, match=f"{name} is no part of this output"):
        moeconv.verify(out)


def test_added_notes_do_not_fail(out):
    for name in ("README.md", "serve.sh", "verify.log", "results.json", "._model.safetensors"):
        (out / name).write_text("mine")
    assert moeconv.verify(out).ok


def shifted_rows(monkeypatch):
    fill = matrices.MatrixReader._fill

    def wrong(self, stretch, element):
        fill(self, stretch, element)
        stretch.view[...] = stretch.view[..., ::-1].copy()

    monkeypatch.setattr(matrices.MatrixReader, "_fill", wrong)


def swapped_roles(monkeypatch):
    monkeypatch.setattr(
        names, "_ROLES", names._ROLES | {"gate_proj": ("up",), "up_proj": ("gate",)}
    )


def shifted_scalars(monkeypatch):
    gather = scalars._gather
    monkeypatch.setattr(scalars, "_gather", lambda *a, **k: gather(*a, **k)[::-1].copy())


@pytest.mark.parametrize("plant", [shifted_rows, swapped_roles, shifted_scalars])
def test_a_fault_in_the_reader_that_every_other_check_shares_fails_the_sample(
    source, tmp_path, monkeypatch, plant
):
    plant(monkeypatch)
    with pytest.raises(moeconv.CheckFailed) as raised:
        moeconv.shard(source, tmp_path / "out", tp=2)
    assert all("safetensors library" in f.message for f in raised.value.report.failures)


def test_a_record_of_checksums_never_stands_for_a_check_of_values(out, source):
    moeconv.verify(out, record=True)
    assert "Not verified" in run("shard", source, "-o", out, "--tp=2", "--no-verify").stdout
    assert moeconv.shard(source, out, tp=2).report.methods == ["bytes", "reference"]
    assert moeconv.shard(source, out, tp=2).report is None


def test_records_are_merged_as_ranks_are_added(source, tmp_path):
    out = moeconv.shard(source, tmp_path / "out", tp=3, ranks="0").path
    moeconv.verify(out, source, methods=["bytes", "reference"], record=True)
    moeconv.shard(source, out, tp=3, ranks="1", verify=False)
    assert moeconv.shard(source, out, tp=3).report.ranks == [1, 2]
    methods = ("bytes", "reference")
    scopes = (("all", "0"), ("sample", "1-2"))
    assert sorted(records(out)) == [(method, *scope) for method in methods for scope in scopes]


@pytest.fixture
def padded(source, tmp_path):
    return moeconv.pad(source, tmp_path / "padded", tp=4).path


def test_a_padded_checkpoint_verifies(padded, source):
    assert moeconv.verify(padded).methods == ["checksums"]
    assert moeconv.verify(padded, source).methods == ["checksums", "bytes"]
    with pytest.raises(moeconv.Refusal, match="padded checkpoint"):
        moeconv.verify(padded, source, methods=["reference"])


WEIGHTS = "model-00001-of-00001.safetensors"
PAD_FAULTS = {
    "a weight": lambda t: t[f"{PREFIX}.1.up_proj.weight"][0, 0].add_(1),
    "the padding": lambda t: t[f"{PREFIX}.1.down_proj.weight"][0, -1].add_(1),
    "a scalar": lambda t: t[f"{PREFIX}.1.up_proj.input_scale"].mul_(2),
    "the router": lambda t: t["model.layers.0.mlp.gate.weight"][0, 0].add_(1),
}


@pytest.mark.parametrize("fault", PAD_FAULTS)
def test_a_wrong_value_in_a_padded_checkpoint_fails_without_its_checksum(padded, source, fault):
    edit_tensors(padded / WEIGHTS, PAD_FAULTS[fault])
    with pytest.raises(moeconv.CheckFailed, match="bytes: .*differ"):
        moeconv.verify(padded, source, methods=["bytes"])


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "tokenizer.json"])
def test_a_damaged_padded_checkpoint_fails_by_either_method(padded, source, name):
    flip_last_bit(padded / name, back=2)
    for method in ("checksums", "bytes"):
        with pytest.raises(moeconv.CheckFailed, match=f"{method}: "):
            moeconv.verify(padded, source, methods=[method])
