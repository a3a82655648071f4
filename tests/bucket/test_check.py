"""`check` of a checkpoint, and of shards, in a bucket."""

import pytest

import moeconv
from tests.bucket.objects import upload
from tests.checkpoint.folders import Source


def test_it_reads_little_of_a_checkpoint_unless_it_scans(bucket, relay, source):
    upload(source, bucket)
    size, launch = sum(f.stat().st_size for f in source.iterdir()), f"vllm serve {bucket} -tp "
    relay.requests.clear()
    assert moeconv.check(launch=f"{launch}2", gpu="B200").ok
    assert len(relay.requests) < 30 and sum(r.sent for r in relay.requests) < size / 10
    with pytest.raises(moeconv.CheckFailed, match="wrong scales"):
        moeconv.check(launch=f"{launch}8", gpu="B200")
    assert moeconv.check(launch=f"{launch}2", gpu="B200", scan=True).ok
    assert sum(r.sent for r in relay.requests) > size


def test_it_reads_no_ranks_file_of_shards(bucket, relay, source, out):
    moeconv.push(moeconv.shard(source, out, tp=8, verify=False).path, bucket)
    relay.requests.clear()
    assert moeconv.check(launch=f"vllm serve {bucket} -tp 8", gpu="B200").ok
    assert not any("/rank-" in request.path for request in relay.requests)


def test_remedies_stay_in_the_bucket_and_take_a_loader_that_reads_it(bucket, source):
    upload(source, model := f"{bucket}/model")
    with pytest.raises(moeconv.CheckFailed, match="cannot read a model in a bucket"):
        moeconv.check(launch=f"vllm serve {model} --load-format safetensors", gpu="B200")
    with pytest.raises(moeconv.CheckFailed) as failed:
        moeconv.check(launch=f"vllm serve {model} -tp 8", gpu="B200")
    _, pad, shard = failed.value.problems[0].remedies
    assert f"-o {model}-padded-" in pad.command and f"-o {model}-" in shard.command


def test_shards_with_unequal_scales_are_offered_other_sizes(bucket, tmp_path):
    source = Source.make(tmp_path / "source", hidden=256, intermediate=512, up_gain=1.5).path
    moeconv.shard(source, out := f"{bucket}/out", tp=4, gpu="B200", verify=False)
    with pytest.raises(moeconv.CheckFailed) as failed:
        moeconv.check(launch=f"vllm serve {out} -tp 2 --load-format moeconv", gpu="B200")
    (problem,) = failed.value.problems
    assert problem.code == "engine_mismatch" and problem.remedies[-1].kind == "shard"
    assert moeconv.shard(out, f"{bucket}/two", tp=2, gpu="B200").report.ok
