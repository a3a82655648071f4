"""A damaged source is noticed by `shard`, `pad` and `verify`; a sound one is not accused."""

import hashlib
import json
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


def refusal(verb, source, **options):
    out = source.with_name("refused")
    options.setdefault("backend", "portable")  # which takes every format
    with pytest.raises(moeconv.Refusal) as caught:
        verb(source, out, **options)
    assert not out.exists()
    return caught.value


def add(source, tensors):
    (source / "model.safetensors.index.json").unlink(missing_ok=True)
    edit_tensors(source / FILE, lambda held: held.update(tensors))
    return source


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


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
    sound = verb(source, tmp_path / "sound", tp=3).path  # at which `pad` has something to write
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
    result = moeconv.shard(source, tmp_path / "b", verify=False, allow=["edited_file"])
    assert (result.manifest.source.commit, result.manifest.allowed) == (None, ["edited_file"])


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
    error = refusal(verb, source)
    assert error.code == "zero_run" and FILE in error.cause and "get it again" in error.remedy


@VERBS
@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4"])
def test_a_hole_inside_one_matrix_is_refused_or_recorded(tmp_path, verb, model_type):
    source = make(tmp_path / "model", model_type=model_type)
    zero(source / FILE, (source / FILE).stat().st_size - 50_000, 20_000)
    assert refusal(verb, source).code == "zero_run"
    out = verb(source, tmp_path / "out", tp=3, allow=["zero_run", "zero_scale"]).path
    (record,) = out.glob("moeconv*.json")
    assert json.loads(record.read_text())["allowed"] == ["zero_run"]
    assert moeconv.verify(out, source).ok


def test_what_is_made_of_shards_inherits_what_was_let_through(tmp_path):
    source = make(tmp_path / "model")
    zero(source / FILE, (source / FILE).stat().st_size - 50_000, 20_000)
    edit_tensors(source / FILE, every_expert("2.down_proj.weight_scale_2", lambda s: s.fill_(1)))
    codes = ["implausible_scales", "zero_run"]
    first = moeconv.shard(source, tmp_path / "first", allow=codes, verify=False).path
    second = moeconv.shard(first, tmp_path / "second", tp=2, verify=False)
    assert second.manifest.allowed == codes
    assert moeconv.pad(second.path, tmp_path / "padded").allowed == codes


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
    zeroed(table := normal(256, 512)).zero_()
    add(source, {"model.embed_tokens.weight": table})
    if damaged:
        assert "embed_tokens" in refusal(moeconv.shard, source).cause
    else:
        assert moeconv.shard(source, tmp_path / "out", verify=False).warnings == []


def test_a_zeroed_tensor_is_found_between_the_probes_of_a_large_file(tmp_path, monkeypatch):
    monkeypatch.setattr("moeconv.checkpoint.guards.zero_runs._PROBES", 1)
    source = add(make(tmp_path / "model"), {"lm_head.weight": torch.zeros(16, 512)})
    assert "lm_head.weight" in refusal(moeconv.shard, source).cause


NORMS = [
    "model.norm.weight",
    *(f"model.layers.{n}.input_layernorm.weight" for n in (0, 1)),
]


@VERBS
@pytest.mark.parametrize("name", [*NORMS[:2], "model.layers.1.mlp.gate.weight"])
def test_a_zeroed_norm_or_router_is_refused(tmp_path, verb, name):
    source = add(make(tmp_path / "model"), {norm: torch.ones(512) for norm in NORMS})
    edit_tensors(source / FILE, lambda tensors: tensors[name].zero_())
    error = refusal(verb, source)
    assert error.code == "zero_run" and name in error.cause


def test_tensors_that_start_at_zero_may_stay_so(tmp_path):
    tensors = {norm: torch.zeros(512) for norm in NORMS}  # as Gemma stores them, less 1
    tensors |= {f"visual.blocks.{n}.norm.weight": torch.ones(512) for n in range(4)}
    tensors["model.layers.0.attn.compressor.ape"] = torch.zeros(16, 512)
    source = add(make(tmp_path / "model"), tensors)
    assert moeconv.shard(source, tmp_path / "out", verify=False).warnings == []


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4", "gpt_oss"])
def test_padding_is_not_taken_for_damage(tmp_path, model_type):
    source = make(tmp_path / "model", "mxfp4" if model_type == "gpt_oss" else "nvfp4", model_type)
    padded = moeconv.pad(source, tmp_path / "p", align=1024)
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
        ("nvfp4", every_expert("down_proj.weight_scale_2", lambda scale: scale.mul_(1e-6))),
        ("fp8_tensor", every_expert("weight_scale", lambda scale: scale.fill_(1))),
        ("fp8_block", every_expert("weight_scale_inv", torch.Tensor.reciprocal_)),
        ("fp8_block", every_expert("2.up_proj.weight_scale_inv", lambda s: s[1, 3].reciprocal_())),
        ("mxfp4", every_expert("1.up_proj.weight_scale", lambda scales: scales.add_(40))),
        ("mxfp8", every_expert("weight_scale", lambda scales: scales.sub_(100))),
    ],
)
def test_weights_of_a_size_that_no_training_gives_are_named(tmp_path, verb, format, change):
    source = make(tmp_path / "model", format)
    edit_tensors(source / FILE, change)
    error = refusal(verb, source)
    assert error.code == "implausible_scales" and error.cause.startswith(f"{PREFIX}, expert ")


def zeros_at(where):
    return lambda scales: scales.view(torch.uint8)[where].zero_()


@VERBS
@pytest.mark.parametrize(
    ("format", "suffix", "change"),
    [
        ("nvfp4", "2.down_proj.weight_scale_2", torch.Tensor.zero_),
        ("fp8_tensor", "2.up_proj.weight_scale", torch.Tensor.zero_),
        ("nvfp4", "2.up_proj.weight_scale", zeros_at(slice(None))),
        ("nvfp4", "3.down_proj.weight_scale", zeros_at(slice(100, 140))),
        ("mxfp4", "1.gate_proj.weight_scale", zeros_at(slice(9, 12))),
        ("fp8_block", "1.down_proj.weight_scale_inv", lambda scales: scales[3, 1].zero_()),
        ("int4", "0.down_proj.weight_scale", zeros_at(slice(500, None))),
    ],
)
def test_a_zero_scale_over_sound_codes_is_refused(tmp_path, verb, format, suffix, change):
    source = make(tmp_path / "model", format)
    edit_tensors(source / FILE, every_expert(suffix, change))
    error = refusal(verb, source)
    assert error.code == "zero_scale" and f"{PREFIX}.{suffix} " in error.cause


@pytest.mark.parametrize("code", [0x00, 0xF7], ids=["zeros", "largest"])
def test_rows_whose_scales_underflowed_are_no_damage(tmp_path, code):
    def underflow(tensors):
        tensors[f"{PREFIX}.2.up_proj.weight_scale"].view(torch.uint8)[:20] = 0
        tensors[f"{PREFIX}.2.up_proj.weight"][:20] = code

    edit_tensors((source := make(tmp_path / "model")) / FILE, underflow)
    assert moeconv.shard(source, tmp_path / "out", verify=False).warnings == []


@pytest.mark.parametrize("byte", [0x00, 0x7F], ids=["zeros", "nans"])
def test_one_idle_expert_is_repaired_but_not_a_layer_of_them(tmp_path, byte):
    def idle(*experts):
        def change(tensors):
            for module in (f"{PREFIX}.{expert}.down_proj" for expert in experts):
                tensors[f"{module}.weight_scale"].view(torch.uint8).fill_(byte)
                tensors[f"{module}.weight_scale_2"].zero_()

        return change

    edit_tensors((source := make(tmp_path / "model")) / FILE, idle(2))
    manifest = moeconv.shard(source, tmp_path / "out", verify=False).manifest
    assert ([change.step for change in manifest.changes], manifest.allowed) == (["zero_matrix"], [])
    edit_tensors(source / FILE, idle(0, 1))
    assert refusal(moeconv.shard, source).code == "zero_scale"


def test_shards_that_erased_a_matrix_before_that_was_refused_still_verify_and_merge(
    tmp_path, monkeypatch
):
    source = make(tmp_path / "model")
    edit_tensors(source / FILE, every_expert("2.down_proj.weight_scale_2", torch.Tensor.zero_))
    with monkeypatch.context() as before:
        before.setattr("moeconv.convert.prescan.zeroed_global_scale", lambda *_: None)
        out = moeconv.shard(source, tmp_path / "out", verify=False).path
    assert moeconv.verify(out, source).ok
    assert set(moeconv.merge(out, tmp_path / "merged").differing.values()) == {"zero_matrix"}


@VERBS
@pytest.mark.parametrize(
    ("name", "suffix", "change", "code"),
    [
        ("fp8_native", "weight_scale_inv", torch.Tensor.reciprocal_, "implausible_scales"),
        ("fp8_native", "weight_scale_inv", lambda scales: scales[1, -1].zero_(), "zero_scale"),
        ("nvfp4_legacy", "weight_scale_2", torch.Tensor.reciprocal_, "implausible_scales"),
        ("nvfp4_legacy", "weight_scale_2", torch.Tensor.zero_, "zero_scale"),
        ("nvfp4_legacy", "weight_scale", zeros_at(slice(None)), "zero_scale"),
        ("nvfp4_ct", "weight_global_scale", torch.Tensor.reciprocal_, "implausible_scales"),
    ],
)
def test_a_damaged_scale_of_the_attention_is_refused(tmp_path, verb, name, suffix, change, code):
    source = shutil.copytree(exported(f"qwen3_moe-{name}").path, tmp_path / "model")
    damaged = f"model.layers.1.self_attn.o_proj.{suffix}"
    edit_tensors(source / "model.safetensors", lambda tensors: change(tensors[damaged]))
    error = refusal(verb, source)
    assert error.code == code and damaged in error.cause


@VERBS
@pytest.mark.parametrize("backend", ["trtllm", "portable"])
@pytest.mark.parametrize(
    "change",
    [
        every_expert("2.down_proj.input_scale", lambda scale: scale.mul_(1e6)),
        every_expert("input_scale", torch.Tensor.reciprocal_),
    ],
    ids=["one", "inverted"],
)
def test_an_input_scale_that_would_round_every_token_away_is_refused(
    tmp_path, verb, backend, change
):
    edit_tensors((source := make(tmp_path / "model")) / FILE, change)
    error = refusal(verb, source, backend=backend)
    assert error.code == "outlier_input_scale" and PREFIX in error.cause
    result = verb(source, tmp_path / "out", backend=backend, allow=[error.code])
    assert result.to_json()["allowed"] == [error.code]


@pytest.mark.parametrize("expert", [0, 2])
def test_one_expert_that_decayed_is_no_damage(tmp_path, expert):
    source, scale = make(tmp_path / "model"), f"{expert}.down_proj.weight_scale_2"
    edit_tensors(source / FILE, every_expert(scale, lambda s: s.mul_(1e-9)))
    assert moeconv.shard(source, tmp_path / "out", verify=False).warnings == []


@pytest.mark.parametrize("name", [*NAMES, "deepseek_v4-fp8_native", "qwen3_next-fp8_native"])
def test_no_real_export_is_accused(tmp_path, name):
    backend = "portable"  # which takes every format
    assert moeconv.pad(exported(name).path, tmp_path / "out", backend=backend).allowed == []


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
