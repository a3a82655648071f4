"""With no backend named, the output is one that the engine serves, or there is none."""

import pytest

import moeconv
from tests.checkpoint.folders import Source
from tests.outputs import run
from tests.producers import exported

SIZES = {"experts": 4, "hidden": 256, "intermediate": 384}
VERBS = pytest.mark.parametrize("verb", [moeconv.shard, moeconv.pad])


@VERBS
@pytest.mark.parametrize(
    ("model", "gpu", "backend"),
    [
        ({"format": "mxfp4", "dialect": "quark"}, None, "portable"),
        ({"format": "mxfp4", "dialect": "quark"}, "B200", "portable"),
        ({"format": "fp8_tensor", "model_type": "nemotron_h"}, "H200", "portable"),  # 192 columns
    ],
)
def test_a_backend_or_an_alignment_that_serves_is_chosen(tmp_path, out, verb, model, gpu, backend):
    source = Source.make(tmp_path / "source", **SIZES, **model).path
    preview = moeconv.plan(source, out, tp=2, gpu=gpu)
    assert preview.manifest.backend == backend
    result = verb(source, out, tp=2, gpu=gpu, workers=1)
    assert result.serve_command
    if verb is moeconv.shard:
        assert result.manifest.layers == preview.manifest.layers
        assert result.serve_command == preview.serve_command


def test_a_named_backend_keeps_its_own_alignment(tmp_path):
    source = Source.make(tmp_path / "source", "fp8_tensor", **SIZES, model_type="nemotron_h").path
    preview = moeconv.plan(source, tp=2, gpu="H200", backend="cutlass")
    assert preview.serve_command is None and "--align 128" in preview.manifest.unservable


@VERBS
@pytest.mark.parametrize("options", [{"tp": 4, "ep": 2}, {"tp": 1, "activation": "geglu"}], ids=str)
def test_what_the_engine_cannot_serve_is_written_only_for_a_named_backend(
    source, out, verb, options
):
    preview = moeconv.plan(source, **options)
    reason = preview.manifest.unservable
    assert reason and preview.serve_command is None and "--backend" in preview.warnings[-1]
    with pytest.raises(moeconv.Refusal, match="give --backend trtllm") as refused:
        verb(source, out, **options)
    assert refused.value.code == "unservable" and reason in refused.value.cause
    with pytest.raises(moeconv.Refusal, match="--strict"):
        verb(source, out, backend="trtllm", strict=True, **options)
    assert not out.exists()
    assert verb(source, out, backend="trtllm", **options).to_json()["unservable"] == reason


def test_pad_is_refused_where_only_shards_get_a_name_that_the_engine_knows(out):
    source = exported("qwen3_moe-fp8_block").path
    with pytest.raises(moeconv.Refusal, match="moeconv shard") as refused:
        moeconv.pad(source, out)
    assert refused.value.code == "unservable"
    assert moeconv.shard(source, out, verify=False).serve_command


def test_resharding_keeps_the_backend_but_does_not_count_as_naming_it(source, tmp_path):
    served = moeconv.shard(source, tmp_path / "served", backend="cutlass", verify=False).path
    with pytest.raises(moeconv.Refusal, match="give --backend cutlass"):
        moeconv.shard(served, tmp_path / "mixed", tp=4, ep=2)
    bare = moeconv.shard(served, tmp_path / "bare", backend="cutile", arch="sm90", verify=False)
    assert moeconv.shard(bare.path, tmp_path / "again", tp=2, verify=False).manifest.unservable


def test_what_was_let_through_is_shown(tmp_path, out):
    source = Source.make(tmp_path / "source", **SIZES)
    source.configure(tie_word_embeddings=False)
    moeconv.shard(source.path, out, allow=["incomplete_checkpoint"], verify=False)
    assert "--allow: incomplete_checkpoint" in run("inspect", out).stdout
