"""A damaged source is noticed by `shard`, `pad` and `verify`; a sound one is not accused."""

import hashlib
import os
import shutil
import threading
import time

import pytest
import torch

import moeconv
from moeconv.checkpoint.guards.zero_runs import find_zero_runs
from moeconv.formats import FORMATS
from moeconv.runtime.progress import ignore
from moeconv.testing.synthetic import Synthetic
from tests.outputs import edit_json, edit_tensors, flip_last_bit
from tests.producers import NAMES, exported

FILE = "model-00002-of-00002.safetensors"
PREFIX = "model.layers.1.mlp.experts"
COMMIT = "a" * 40

VERBS = pytest.mark.parametrize("verb", [moeconv.shard, moeconv.pad])


def make(folder, format="nvfp4", model_type="qwen3_moe"):
    return Synthetic(format, 4, 512, 256, model_type=model_type).write(folder)


def digest_of(path):
    data = path.read_bytes()
    if path.suffix == ".safetensors":
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def in_cache(source):
    repository = source.parent / "models--team--model"
    snapshot = repository / "snapshots" / COMMIT
    for folder in (snapshot, repository / "blobs"):
        folder.mkdir(parents=True)
    for file in source.iterdir():
        shutil.copy(file, repository / "blobs" / digest_of(file))
        (snapshot / file.name).symlink_to(f"../../blobs/{digest_of(file)}")
    return snapshot


def in_local_dir(source):
    notes = source / ".cache/huggingface/download"
    files = list(source.iterdir())
    notes.mkdir(parents=True)
    for file in files:
        (notes / f"{file.name}.metadata").write_text(
            f"{COMMIT}\n{digest_of(file)}\n{time.time()}\n"
        )
    return source


def rot(path):
    """As a disk does it: the time stays."""
    status = path.stat()
    flip_last_bit(path, back=999)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@VERBS
@pytest.mark.parametrize("download", [in_cache, in_local_dir])
def test_a_file_that_fails_its_digest_is_refused_by_name(tmp_path, verb, download):
    source = download(make(tmp_path / "model"))
    sound = verb(source, tmp_path / "sound", tp=2, strict=True).path
    rot(source / FILE)
    for attempt in (lambda: verb(source, tmp_path / "out"), lambda: moeconv.verify(sound, source)):
        with pytest.raises(moeconv.Refusal, match=f"{FILE}.*does not match the digest"):
            attempt()
    assert not (tmp_path / "out").exists()


def test_a_file_that_was_replaced_after_its_download_is_the_user_s(tmp_path):
    source = in_local_dir(make(tmp_path / "model"))
    flip_last_bit(source / FILE)
    os.utime(source / FILE, (time.time() + 60,) * 2)
    assert moeconv.shard(source, tmp_path / "out", verify=False).warnings == []


def test_a_cache_with_an_edited_config_is_not_recorded_as_its_commit(tmp_path):
    source = in_cache(make(tmp_path / "model"))
    assert moeconv.shard(source, tmp_path / "a", verify=False).manifest.source.commit == COMMIT
    edit_json(source / "config.json", lambda config: config.update(rope_theta=5))
    result = moeconv.shard(source, tmp_path / "b", verify=False)
    assert (result.manifest.source.commit, "config.json" in result.warnings[0]) == (None, True)


def zero(path, start, size):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(size))


@VERBS
@pytest.mark.parametrize("format", FORMATS)
def test_a_download_that_stopped_half_way_is_named(tmp_path, verb, format):
    source = make(tmp_path / "model", format)
    size = (source / FILE).stat().st_size
    os.truncate(source / FILE, size // 2)
    os.truncate(source / FILE, size)
    with pytest.raises(moeconv.Refusal, match=f"--strict.*{FILE} has [0-9,]+ zero bytes in a row"):
        verb(source, tmp_path / "out", strict=True)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4"])
def test_a_hole_inside_one_matrix_is_named_by_shard_its_rerun_and_verify(
    tmp_path, caplog, model_type
):
    source = make(tmp_path / "model", model_type=model_type)
    zero(source / FILE, (source / FILE).stat().st_size - 50_000, 20_000)
    out = moeconv.shard(source, tmp_path / "out").path
    moeconv.verify(out, source)
    assert caplog.text.count("zero bytes in a row") == 2
    with pytest.raises(moeconv.Refusal, match="zero bytes"):
        moeconv.shard(source, out, strict=True)


@pytest.mark.parametrize(
    ("zeroed", "damaged"),
    [
        (lambda table: table[200:], False),  # a vocabulary that was rounded up
        (lambda table: table[100:150], False),  # tokens that were never trained
        (lambda table: table, True),
        (lambda table: table.view(-1)[50_100:], True),
    ],
)
def test_zeros_in_an_embedding_are_damage_unless_they_are_some_of_its_rows(
    tmp_path, zeroed, damaged
):
    source = make(tmp_path / "model")
    (source / "model.safetensors.index.json").unlink()
    zeroed(table := torch.randn(256, 512, generator=torch.Generator().manual_seed(0))).zero_()
    edit_tensors(
        source / FILE, lambda tensors: tensors.update({"model.embed_tokens.weight": table})
    )
    warnings = moeconv.shard(source, tmp_path / "out", verify=False).warnings
    assert ["embed_tokens" in warning for warning in warnings] == [True] * damaged


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4", "gpt_oss"])
def test_padding_is_not_taken_for_damage(tmp_path, model_type):
    padded = moeconv.pad(
        make(tmp_path / "model", model_type=model_type), tmp_path / "p", align=1024
    )
    assert moeconv.shard(padded.path, tmp_path / "out", verify=False).warnings == []


def every_expert(suffix, change):
    return lambda tensors: [change(t) for name, t in tensors.items() if name.endswith(suffix)]


@VERBS
@pytest.mark.parametrize(
    ("format", "change"),
    [
        ("nvfp4", every_expert("weight_scale_2", torch.Tensor.reciprocal_)),
        ("nvfp4", every_expert("weight_scale_2", torch.Tensor.square_)),
        ("nvfp4", every_expert("2.down_proj.weight_scale_2", lambda scale: scale.fill_(1))),
        ("nvfp4", every_expert("up_proj.weight_scale_2", lambda scale: scale.mul_(1e-6))),
        ("fp8_tensor", every_expert("weight_scale", lambda scale: scale.fill_(1))),
        ("fp8_block", every_expert("weight_scale_inv", torch.Tensor.reciprocal_)),
        ("mxfp4", every_expert("1.up_proj.weight_scale", lambda scales: scales.add_(40))),
        ("mxfp8", every_expert("weight_scale", lambda scales: scales.sub_(100))),
    ],
)
def test_weights_of_a_size_that_no_training_gives_are_named(tmp_path, verb, format, change):
    source = make(tmp_path / "model", format)
    edit_tensors(source / FILE, change)
    with pytest.raises(moeconv.Refusal, match=f"--strict.*{PREFIX}, expert "):
        verb(source, tmp_path / "out", strict=True)
    warnings = verb(source, tmp_path / "out").warnings
    assert [w for w in warnings if w.startswith(f"{PREFIX}, expert ") and "typical size" in w]


@pytest.mark.parametrize("expert", [0, 2])
def test_one_expert_that_decayed_is_no_damage(tmp_path, expert):
    source, scale = make(tmp_path / "model"), f"{expert}.down_proj.weight_scale_2"
    edit_tensors(source / FILE, every_expert(scale, lambda s: s.mul_(1e-9)))
    assert moeconv.shard(source, tmp_path / "out", verify=False).warnings == []


@pytest.mark.parametrize("name", NAMES)
def test_no_real_export_is_accused(tmp_path, name):
    backend = "portable"  # which takes every format
    warnings = moeconv.pad(exported(name).path, tmp_path / "out", backend=backend).warnings
    assert [w for w in warnings if "zero bytes" in w or "typical size" in w] == []


def test_the_scan_announces_its_reads(tmp_path, monkeypatch):
    announced, unannounced, read = set(), [], os.pread

    def noting(descriptor, size, offset):
        unannounced.append(offset not in announced)
        return read(descriptor, size, offset)

    monkeypatch.setattr(os, "posix_fadvise", lambda _, offset, *rest: announced.add(offset))
    monkeypatch.setattr(os, "pread", noting)
    find_zero_runs(make(tmp_path) / FILE, 0, ignore)
    assert len(unannounced) > 10 and sum(unannounced) <= 1  # the first hole is found by seeking


def test_a_slow_scan_does_not_hold_up_the_others(tmp_path, monkeypatch):
    source, both, read = make(tmp_path / "source"), threading.Barrier(2, timeout=60), os.pread
    waited = set()

    def slow(descriptor, size, offset):
        if threading.current_thread() not in waited:
            waited.add(threading.current_thread())
            both.wait()
        return read(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", slow)
    assert moeconv.shard(source, tmp_path / "out", workers=2, verify=False).warnings == []
    assert len(waited) == 2
