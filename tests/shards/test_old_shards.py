"""Shards outlive the code that wrote them, and the code that reads them."""

import dataclasses
import json
import pickle
import shutil

import pytest
import torch

import moeconv
from moeconv import targets as kernels
from moeconv.checkpoint import families
from moeconv.checkpoint.families.family import Stacking
from moeconv.experts import Activation
from moeconv.targets import TARGETS
from moeconv.targets.cutlass import nvfp4 as cutlass_nvfp4
from moeconv.testing.synthetic import Synthetic
from tests.hub.standin import StandIn
from tests.outputs import digests, edit_json, edit_manifest, edit_tensors
from tests.producers import exported
from tests.promises import released

PREFIX = "model.layers.0.mlp.experts"

# Between them: every stacking, a padded shared expert, renamed configs, and both TP and EP.
CONVERSIONS = {
    "gpt_oss-mxfp4": {"tp": 2, "backend": "cutlass", "arch": "sm90"},
    "llama4-fp8": {"tp": 2, "ep": 2},
    "deepseek_v3-nvfp4": {"tp": 5},
    "qwen3_moe-fp8_block": {"tp": 4, "backend": "deepgemm", "arch": "sm90"},
}


def small(folder, model_type="qwen3_moe", format="nvfp4"):
    return Synthetic(format, 4, 256, 192, layers=1, model_type=model_type).write(folder)


@pytest.fixture(scope="module", params=released.RELEASES)
def release(request, tmp_path_factory):
    return released.unpack(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def old(release, tmp_path_factory):
    """A folder of outputs that the release wrote."""
    folder = tmp_path_factory.mktemp("old")
    source, unknown = small(folder / "source"), small(folder / "unknown-source", "newcomer")
    edit_json(unknown / "config.json", lambda config: config.update(hidden_act="silu"))
    released.call(
        release,
        *(
            ("shard", [exported(name).path, folder / name], {"verify": False, **options})
            for name, options in CONVERSIONS.items()
        ),
        ("shard", [source, folder / "half"], {"tp": 2, "ranks": "0", "verify": False}),
        ("shard", [unknown, folder / "unknown"], {"tp": 2, "verify": False}),
        ("pad", [source, folder / "padded"], {"tp": 4}),
    )
    return folder


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_release_s_shards_verify_merge_and_give_the_producers_answer(old, name, tmp_path, caplog):
    case = exported(name)
    report = moeconv.verify(old / name, case.path)
    assert (report.methods, caplog.text) == (["checksums", "bytes", "reference"], "")
    merged = digests(moeconv.merge(old / name, tmp_path / "merged").path)
    assert merged.items() <= digests(case.path).items() and "config.json" in merged
    inputs = [case.answer[key] for key in ("hidden_states", "topk_ids", "topk_weights")]
    got = sum(moeconv.load_rank(old / name, r)[case.prefix].run(*inputs) for r in report.ranks)
    torch.testing.assert_close(got, case.answer["output"], rtol=1e-4, atol=1e-5)


def test_a_release_s_shards_that_no_kernel_launches_still_verify_and_merge(tmp_path):
    release = released.unpack(released.RELEASES[0], tmp_path / "release")
    source, out = (
        Synthetic("fp8_block", 6, 256, 256, 1).write(tmp_path / "source"),
        tmp_path / "out",
    )
    released.call(release, ("shard", [source, out], {"tp": 2, "verify": False}))
    assert moeconv.load_rank(out, 1)[PREFIX].target.backend == "trtllm"
    assert moeconv.verify(out, source).methods == ["checksums", "bytes", "reference"]
    assert digests(moeconv.merge(out, tmp_path / "merged").path) == digests(source)
    with pytest.raises(moeconv.Refusal, match="that 4 divides"):
        moeconv.plan(source, tp=2, backend="trtllm")
    assert moeconv.shard(out, tmp_path / "again", backend="portable").manifest.backend == "portable"


def test_an_unknown_routing_has_no_constants_whoever_wrote_it(old, tmp_path):
    source = old / "unknown-source"
    out = moeconv.shard(source, tmp_path / "out", tp=2, backend="trtllm", verify=False).path
    for shards in (out, old / "unknown"):
        routing = moeconv.inspect(shards).to_json()["layers"][PREFIX]["routing"]
        assert {key for key, value in routing.items() if value is not None} == {"method", "top_k"}


def test_ranks_are_added_to_a_release_s_output(old, tmp_path):
    out = shutil.copytree(old / "half", tmp_path / "out")
    moeconv.shard(old / "source", out, tp=2, ranks="1")
    assert moeconv.verify(out, old / "source").ranks == [0, 1]


def test_a_release_s_ranks_that_were_copied_together_are_one_output(release, old, tmp_path):
    out = shutil.copytree(old / "half", tmp_path / "out")
    options = {"tp": 2, "ranks": "1", "verify": False}
    released.call(release, ("shard", [old / "source", tmp_path / "other"], options))
    shutil.copytree(tmp_path / "other/rank-1", out / "rank-1")
    if not (out / "rank-1/.moeconv-rank.json").exists():  # the first release wrote none
        assert moeconv.shard(old / "source", out, tp=2, verify=False).bytes_written == 0
    assert digests(moeconv.merge(out, tmp_path / "merged").path) == digests(old / "source")


def test_a_release_s_output_is_not_taken_for_a_fine_tune_s(old, tmp_path):
    out, tuned = (shutil.copytree(old / name, tmp_path / name) for name in ("half", "source"))
    name = f"{PREFIX}.3.down_proj.weight"
    edit_tensors(next(tuned.glob("*.safetensors")), lambda t: t[name][-1].bitwise_not_())
    with pytest.raises(moeconv.Refusal, match="another source"):
        moeconv.shard(tuned, out, tp=2, ranks="1")


def test_a_release_s_shards_are_pulled_whole(old, tmp_path, monkeypatch):
    with StandIn(tmp_path / "home") as hub:
        hub.point_client(monkeypatch)
        hub.add("team/shards", old / "deepseek_v3-nvfp4")
        pulled = moeconv.pull("team/shards", tmp_path / "out").path
    assert moeconv.verify(pulled, exported("deepseek_v3-nvfp4").path, methods=["bytes"]).ok
    assert digests(pulled).keys() == digests(old / "deepseek_v3-nvfp4").keys()


def test_a_release_s_padded_checkpoint_verifies_against_its_source(old):
    assert moeconv.verify(old / "padded", old / "source").methods[-1] == "bytes"
    if "files" not in json.loads((old / "padded/moeconv-pad.json").read_text()):
        with pytest.raises(moeconv.Refusal, match="no checksums.*--source"):
            moeconv.verify(old / "padded")


def test_a_release_reads_what_is_written_today(release, tmp_path):
    source = small(tmp_path / "source")
    out = moeconv.shard(source, tmp_path / "out", tp=2, verify=False).path
    released.call(release, ("verify", [out], {}), ("merge", [out, tmp_path / "merged"], {}))
    assert digests(tmp_path / "merged") == digests(source)


def test_an_edited_activation_fails_even_where_there_is_no_seal(old, tmp_path):
    out = shutil.copytree(old / "half", tmp_path / "out")
    edit_json(
        out / "moeconv.json", lambda m: m["layers"][PREFIX]["activation"].update(name="geglu")
    )
    with pytest.raises(moeconv.CheckFailed, match="activation is geglu|has been edited"):
        moeconv.verify(out)


@pytest.mark.parametrize(
    ("learned", "warning"),
    [
        ({}, ""),
        ({"stacking": Stacking(interleaved=True, transposed=True)}, ""),
        ({"activation": lambda config: Activation("geglu")}, "config.json gives geglu"),
    ],
)
def test_shards_outlive_the_learning_of_their_family(
    old, tmp_path, monkeypatch, caplog, learned, warning
):
    family = dataclasses.replace(families.QWEN3, model_types=("newcomer",), **learned)
    monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, family))
    source, out = old / "unknown-source", old / "unknown"
    assert moeconv.verify(out, source).ok
    assert warning in caplog.text and bool(warning) == bool(caplog.text)
    assert digests(moeconv.merge(out, tmp_path / "merged").path) == digests(source)
    if not warning:
        assert moeconv.shard(source, out, tp=2, verify=False).bytes_written == 0


def test_a_source_is_read_with_the_stacking_that_was_recorded(tmp_path, monkeypatch):
    source = small(tmp_path / "source", "gpt_oss")
    out = moeconv.shard(source, tmp_path / "out", tp=2, backend="trtllm", verify=False).path
    changed = dataclasses.replace(families.GPT_OSS, stacking=Stacking(transposed=True))
    monkeypatch.setattr(families, "FAMILIES", (changed,))
    assert moeconv.verify(out, source).ok
    assert digests(moeconv.merge(out, tmp_path / "merged").path) == digests(source)


def test_each_layout_version_is_read_by_its_own_target(tmp_path, monkeypatch):
    source, first = small(tmp_path / "source"), TARGETS[0]
    outs = [moeconv.shard(source, tmp_path / "v1", tp=2).path]
    second = dataclasses.replace(
        first,
        parts=cutlass_nvfp4.TARGET.parts,
        layout_version=2,
    )
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "TARGETS", (second, *TARGETS))
        outs.append(moeconv.shard(source, tmp_path / "v2", tp=2).path)
        layers = [moeconv.load_rank(out, 0)[PREFIX] for out in outs]
        assert [pickle.loads(pickle.dumps(layer.target)) for layer in layers] == [first, second]
        assert not torch.equal(*(layer.tensors["gemm1_weights"] for layer in layers))
        for out in outs:
            assert moeconv.verify(out, source).ok
            assert digests(moeconv.merge(out, f"{out}-merged").path) == digests(source)
    with pytest.raises(moeconv.Refusal, match="layout_version 2.*Upgrade"):
        moeconv.load_rank(outs[1], 0)


def test_keys_of_a_later_release_are_carried_through_every_rewrite(tmp_path):
    source = Synthetic("fp8_block", 2, 256, 256, layers=1).write(tmp_path / "source")
    options = {"tp": 2, "backend": "deepgemm", "allow_lossy": True, "verify": False}
    out = moeconv.shard(source, tmp_path / "out", ranks="1", **options).path

    def owners(m):
        layer, rank = m["layers"][PREFIX], m["ranks"]["1"]
        nested = layer["routing"], rank["layers"][PREFIX], m["files"]["config.json"]
        return m, m["seal"], m["source"], layer, rank, m["changes"][-1], *nested

    edit_manifest(out, lambda m: [owner.update(new=[1]) for owner in owners(m)])
    moeconv.verify(out, source, record=True)
    moeconv.shard(source, out, ranks="0", **options)
    written = json.loads((out / "moeconv.json").read_text())
    assert [owner.get("new") for owner in owners(written)] == [[1]] * 9
    assert "new" not in written["changes"][0]
    assert moeconv.verify(out, source).ranks == [0, 1]


def test_a_later_release_s_routing_is_only_advice(tmp_path):
    source = small(tmp_path / "source")
    out = moeconv.shard(source, tmp_path / "out", verify=False).path
    edit_manifest(out, lambda m: m["layers"][PREFIX]["routing"].update(method="hashed"))
    moeconv.verify(out, source, record=True)
    assert moeconv.load_rank(out, 0)[PREFIX].spec.routing.method == "hashed"
