import pytest

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.checkpoint.folders import Source


def test_a_plan_foretells_the_layers_and_the_bytes(source, out):
    preview = moeconv.plan(source, out, tp=8, ep=2, engine="sglang")
    assert not out.exists()
    result = moeconv.shard(source, out, tp=8, ep=2, engine="sglang", verify=False)
    for key in ("layers", "ranks", "warnings", "serve_command"):
        assert preview.to_json()[key] == result.to_json()[key]
    assert preview.rank_bytes[7] == sum(p.stat().st_size for p in (out / "rank-7").iterdir())
    assert preview.disk_bytes == sum(record.bytes for record in result.manifest.files.values())


def test_the_table_marks_the_sizes_that_an_engine_splits_inside_a_block(source):
    options = moeconv.plan(source).options
    assert {(o.backend, o.arch) for o in options} == {
        ("trtllm", "sm100"),
        ("cutlass", "sm100"),
        ("cutile", "sm90"),
        ("portable", "any"),
    }
    trtllm = {(o.tp, o.ep): o for o in options if o.backend == "trtllm"}
    assert [parallel for parallel, option in trtllm.items() if option.engine_cuts_block] == [
        (8, 1),
        (16, 1),
    ]
    assert (trtllm[4, 1].padding, trtllm[4, 4].padding, trtllm[8, 1].empty_ranks) == (
        768 / 704 - 1,
        0,
        2,
    )


def test_the_recommendation_fits_the_gpus_and_needs_no_values(tmp_path):
    large = Synthetic("fp8_block", 16, 7168, 30720, layers=40, model_type="mixtral")
    best = moeconv.plan(large.write(tmp_path, sparse=True)).recommended  # 423 GB
    assert (best.backend, best.tp, best.padding, best.may_be_lossy) == ("trtllm", 4, 0, False)


def test_a_plan_names_the_lossy_steps_that_the_target_has(tmp_path):
    source = Synthetic("fp8_block", intermediate=256).write(tmp_path, sparse=True)
    steps = {
        arch: moeconv.plan(source, tp=2, backend="deepgemm", arch=arch).lossy_steps
        for arch in ("sm90", "sm100")
    }
    assert (steps["sm90"], [step.step for step in steps["sm100"]]) == ([], ["requantize_ue8m0"])


def test_no_row_is_recommended_that_does_not_fit_or_load(tmp_path):
    large = Synthetic("fp8_block", 16, 7168, 30720, layers=40, model_type="mixtral")
    source = Source(large.write(tmp_path, sparse=True))  # 423 GB
    assert moeconv.plan(source.path, gpu="H100").recommended.tp == 8
    assert moeconv.plan(source.path, gpu="L4").recommended is None
    source.configure(num_attention_heads=12)
    compared = moeconv.plan(source.path, gpu="H100")
    assert compared.recommended is None
    assert all("12 attention heads" in row.problem for row in compared.options if row.fits)
    (warning,) = moeconv.plan(source.path, gpu="H100", launch="vllm serve m -tp 2").warnings
    assert "the H100 has 80 GB" in warning


def test_a_misspelt_backend_is_refused_and_a_nightlys_is_not(source):
    with pytest.raises(moeconv.Refusal, match="Did you mean flashinfer_trtllm"):
        moeconv.plan(source, gpu="B200", launch="vllm serve m --moe-backend flashinfer_trtlm")
    nightly = "vllm serve m --moe-backend deep_gemm_amxf4_mega_moe"
    assert moeconv.plan(source, gpu="B200", launch=nightly).launch.stock == "unknown"


def test_a_tight_fit_is_preferred_to_empty_ranks(tmp_path):
    large = Synthetic("fp8_block", 8, 16384, 3072, layers=126, model_type="mixtral")  # 152 GB
    assert moeconv.plan(large.write(tmp_path, sparse=True), gpu="L4").recommended.tp == 8


def test_a_plan_for_a_bucket_names_it_in_the_command(source):
    assert " s3://bucket/shards " in moeconv.plan(source, "s3://bucket/shards", tp=2).serve_command
