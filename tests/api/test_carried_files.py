"""An output has every file that an engine reads, as the source now has it, and is as private."""

import hashlib
import os
import shutil
import stat

import pytest
import torch
from safetensors.torch import load_file, save_file

import moeconv
from moeconv.stores import store
from tests.hub.standin import StandIn
from tests.outputs import digests, edit_json, modified_times

INDEX = "model.safetensors.index.json"
OPTIONS = {"tp": 2, "verify": False}
BYTES = {"methods": ["checksums", "bytes"]}
PARTS = {
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    "audio_tokenizer/config.json": b"{}",
    "audio_tokenizer/model.safetensors": os.urandom(5000),
    "dspark/config.json": b'{"model_type": "qwen3_moe", "num_hidden_layers": 1}',
    "dspark/weights/mask_embedding.pt": os.urandom(3000),
}


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def common(out):
    return {n: t for file in (out / "common").iterdir() for n, t in load_file(file).items()}


def test_subfolders_pass_through_every_command(source, out, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_PIECE_BYTES", 1024)
    put(source, PARTS)
    moeconv.shard(source, out, strict=True, **OPTIONS)
    with StandIn(tmp_path / "home") as hub:
        hub.point_client(monkeypatch)
        hub.add("owner/model", source)
        from_the_hub = moeconv.shard("owner/model", tmp_path / "hub", **OPTIONS).path
        moeconv.push(out, "team/shards")
        pulled = moeconv.pull("team/shards", tmp_path / "pulled").path
    resharded = moeconv.shard(out, tmp_path / "again", tp=4, verify=False).path
    padded = moeconv.pad(out, tmp_path / "padded", tp=2).path
    for folder in (out, from_the_hub, pulled, resharded, padded):
        assert {name: (folder / name).read_bytes() for name in PARTS} == PARTS
        assert moeconv.verify(folder, source, **BYTES).ok
    assert digests(moeconv.merge(resharded, tmp_path / "merged").path) == digests(source)


@pytest.mark.parametrize("folder", ["original", "checkpoint-500", ".cache", "figures"])
def test_other_subfolders_are_no_part_of_the_model(source, out, tmp_path, folder):
    before = digests(moeconv.shard(source, tmp_path / "plain", **OPTIONS).path)
    if folder == "figures":
        put(source, {"figures/loss.png": b"png"})
    else:
        shutil.copytree(source, tmp_path / "copy").rename(source / folder)
    assert digests(moeconv.shard(source, out, strict=True, **OPTIONS).path) == before


@pytest.mark.parametrize("indexed", [True, False])
def test_a_draft_that_the_index_omits_is_part_of_the_weights(source, out, tmp_path, indexed):
    draft = {"model.layers.3.enorm.weight": torch.rand(256)}
    save_file(draft, source / "mtp.safetensors")
    if not indexed:
        (source / INDEX).unlink()
    moeconv.shard(source, out, strict=True, **OPTIONS)
    assert all(torch.equal(common(out)[name], tensor) for name, tensor in draft.items())
    assert not list(out.glob("*.safetensors")), "an engine with no plugin would start on it"
    assert digests(moeconv.merge(out, tmp_path / "merged").path) == digests(source)


@pytest.mark.parametrize("overlay", ["a-overlay.safetensors", "overlay.safetensors"])
def test_the_index_chooses_between_two_copies_of_a_tensor(source, out, tmp_path, overlay):
    old = load_file(source / "model-00001-of-00003.safetensors")
    router, expert = "model.layers.0.mlp.gate.weight", "model.layers.0.mlp.experts.2.up_proj.weight"
    new = {name: old[name].flip(0) for name in (router, expert)}
    save_file(new, source / overlay)
    edit_json(source / INDEX, lambda index: index["weight_map"].update(dict.fromkeys(new, overlay)))
    plain = shutil.copytree(
        source, tmp_path / "plain", ignore=shutil.ignore_patterns(overlay, INDEX)
    )
    save_file(old | new, plain / "model-00001-of-00003.safetensors")

    moeconv.shard(source, out, strict=True, **OPTIONS)
    assert torch.equal(common(out)[router], new[router])
    resharded = moeconv.shard(out, tmp_path / "again", tp=4, verify=False).path
    wanted = digests(moeconv.shard(plain, tmp_path / "wanted", tp=4, verify=False).path)
    assert {n: d for n, d in wanted.items() if n.startswith("rank-")}.items() < digests(
        resharded
    ).items()
    assert moeconv.verify(moeconv.pad(source, tmp_path / "padded", tp=2).path, source).ok
    assert digests(moeconv.merge(resharded, tmp_path / "merged").path) == digests(source)


@pytest.mark.parametrize("verb", [moeconv.shard, moeconv.pad, moeconv.plan])
@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/rag.jinja"])
@pytest.mark.parametrize("dangling", [False, True])
def test_a_file_that_cannot_be_carried_is_refused(source, out, tmp_path, verb, name, dangling):
    (source / name).parent.mkdir(exist_ok=True)
    (source / name).symlink_to(tmp_path / "elsewhere")
    if not dangling:
        (tmp_path / "elsewhere").write_text("private")
    with pytest.raises(moeconv.Refusal, match=name) as refused:
        verb(source, out, tp=2)
    assert refused.value.code == "file_not_carried" and not out.exists()


def test_a_subfolder_with_a_name_of_the_output_s_is_refused(source, out):
    put(source, {"common/config.json": b"{}"})
    with pytest.raises(moeconv.Refusal, match="common/config.json.*Rename"):
        moeconv.shard(source, out)


@pytest.mark.parametrize("verb", [moeconv.shard, moeconv.pad])
def test_a_template_that_fails_its_digest_is_refused_unless_allowed(source, out, tmp_path, verb):
    repo, template = tmp_path / "models--owner--model", b"{{ messages }}"
    snapshot = shutil.copytree(source, repo / "snapshots" / ("ab" * 20))
    blob = f"blobs/{hashlib.sha256(template).hexdigest()}"
    put(repo, {blob: bytes(len(template))})
    (snapshot / "chat_template.jinja").symlink_to(f"../../{blob}")
    with pytest.raises(moeconv.Refusal, match="chat_template.jinja.*--allow edited_file"):
        verb(snapshot, out, tp=2)
    assert verb(snapshot, out, tp=2, allow=["edited_file"]).to_json()["source"]["commit"] is None
    assert moeconv.verify(out, snapshot, **BYTES).ok


CHANGES = {
    "tokenizer.json": lambda source: (source / "tokenizer.json").write_text("[]"),
    "chat_template.jinja": lambda source: (source / "chat_template.jinja").write_text("{{ new }}"),
    "dspark/config.json": lambda source: shutil.rmtree(source / "dspark"),
    "config.json": lambda s: edit_json(s / "config.json", lambda c: c.update(rope_theta=1)),
}


@pytest.mark.parametrize("ranks", [None, "1"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_file_is_refreshed_without_converting_again(source, out, tmp_path, change, ranks):
    put(source, PARTS)
    moeconv.shard(source, out, ranks=ranks, **OPTIONS)
    before = modified_times(out, "[cro]*/*.safetensors")
    CHANGES[change](source)
    with pytest.raises(moeconv.CheckFailed, match=f"{change}.*run `shard` again"):
        moeconv.verify(out, source, **BYTES)
    result = moeconv.shard(source, out, ranks=ranks, **OPTIONS)
    assert change in result.refreshed and result.bytes_written == 0
    assert modified_times(out, "[cro]*/*.safetensors") == before
    fresh = moeconv.shard(source, tmp_path / "fresh", ranks=ranks, **OPTIONS).path
    assert digests(out) == digests(fresh)


def test_a_refresh_that_was_cut_short_is_finished(source, out):
    moeconv.shard(source, out, **OPTIONS)
    for folder in (source, out):
        (folder / "tokenizer.json").write_text("[]")
    moeconv.shard(source, out, **OPTIONS)
    assert moeconv.verify(out, source, **BYTES).ok


def test_a_refresh_never_replaces_an_edit_and_its_advice_works(source, out):
    moeconv.shard(source, out, **OPTIONS)
    (out / "tokenizer.json").write_text("mine")
    with pytest.raises(moeconv.CheckFailed, match="tokenizer.json has been edited.*Delete it"):
        moeconv.shard(source, out, **OPTIONS)
    assert (out / "tokenizer.json").read_text() == "mine"
    (out / "tokenizer.json").unlink()
    assert moeconv.verify(moeconv.shard(source, out, **OPTIONS).path).ok


def test_a_file_that_an_engine_would_read_beside_the_shards_fails_the_run(source, out):
    moeconv.shard(source, out, **OPTIONS)
    (out / "chat_template.jinja").write_text("{{ another model's }}")
    with pytest.raises(moeconv.CheckFailed, match="chat_template.jinja is no part"):
        moeconv.shard(source, out, overwrite=True, **OPTIONS)


@pytest.fixture
def usual_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@pytest.mark.parametrize(
    ("private", "mode", "wanted"),
    [(".", 0o755, 0o644), (".", 0o700, 0o600), ("model-00002-of-00003.safetensors", 0o640, 0o640)],
)
def test_outputs_are_as_private_as_the_source(
    usual_umask, source, out, tmp_path, private, mode, wanted
):
    (source / "tokenizer.json").chmod(0o600)
    (source / private).chmod(mode)
    moeconv.shard(source, out, **OPTIONS)
    for folder in (
        out,
        moeconv.shard(out, tmp_path / "again", verify=False).path,
        moeconv.pad(source, tmp_path / "padded", tp=2).path,
        moeconv.merge(out, tmp_path / "merged").path,
    ):
        assert {stat.S_IMODE(f.stat().st_mode) for f in folder.rglob("*.safetensors")} == {wanted}
        assert stat.S_IMODE((folder / "tokenizer.json").stat().st_mode) == 0o600


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
VOCABULARY = b'{"vocab": [' + b'"token", ' * 200_000 + b'"end"]}'


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("tokenizer.json", b"", "is empty"),
        ("tokenizer.model", POINTER, "is a Git LFS pointer"),
        ("tokenizer.model", bytes(100), "has zeros"),
        ("chat_template.jinja", b"{{ a }}" + bytes(100), "has zeros"),
        ("tokenizer.json", VOCABULARY[:-9], "is cut short"),
        ("tokenizer_config.json", b'{"a": {"b": 1}', "is cut short"),
        ("generation_config.json", b"<html>Not found</html>", "is cut short, or is not valid"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_damaged_tokenizer_or_template_is_refused(source, out, name, data, cause):
    put(source, {name: data})
    for command in (moeconv.plan, moeconv.pad, moeconv.shard):
        with pytest.raises(moeconv.Refusal, match=f"^{name} {cause}") as raised:
            command(source, out=out, tp=2)
    allowed = [raised.value.code]
    assert moeconv.shard(source, out, allow=allowed, **OPTIONS).manifest.allowed == allowed


def test_sound_ones_are_not(source, out):
    sound = {
        "tokenizer.json": VOCABULARY + b"\r\n",
        "tokenizer_config.json": b'\xef\xbb\xbf{"a": NaN}',
        "tokenizer.model": b"\n\x0e" + bytes(20),
        "modeling_nothing.py": b"",
    }
    put(source, sound)
    moeconv.shard(source, out, **OPTIONS)
    assert {name: (out / name).read_bytes() for name in sound} == sound


def test_a_tokenizer_that_the_source_has_lost_stays_in_the_output(source, out):
    put(source, {"tokenizer.json": b"{}"})
    moeconv.shard(source, out, **OPTIONS)
    (source / "tokenizer.json").unlink()
    with pytest.raises(moeconv.Refusal, match="has lost its tokenizer.* add --overwrite"):
        moeconv.shard(source, out, **OPTIONS)
    assert (out / "tokenizer.json").exists()
    moeconv.shard(source, out, overwrite=True, **OPTIONS)
    assert not (out / "tokenizer.json").exists()


def test_code_that_the_model_imports_from_a_plain_folder_is_carried(source, out):
    edit_json(source / "config.json", lambda c: c.update(auto_map={"AutoModel": "net.Net"}))
    code = {"net.py": b"from .layers.norm import Norm\n", "layers/norm.py": b"Norm = 1\n"}
    put(source, code | {"layers/notes.txt": b"a", "inference/run.py": b"b"})
    moeconv.shard(source, out, **OPTIONS)
    assert {name: (out / name).read_bytes() for name in code} == code
    assert not (out / "inference").exists() and not (out / "layers/notes.txt").exists()
