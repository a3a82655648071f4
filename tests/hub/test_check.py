"""`check` of a checkpoint, and of shards, on the Hub."""

import pytest

import moeconv
from tests.hub.faults import MODEL, downloaded


@pytest.mark.parametrize("scan", [False, True])
def test_it_downloads_no_weights(hub, source, scan):
    hub.add(MODEL, source)
    assert moeconv.check(launch=f"vllm serve {MODEL} -tp 2", gpu="B200", scan=scan).ok
    assert not downloaded(hub)


def test_shards_on_a_branch_stand_in_for_their_model(hub, source, tmp_path):
    hub.add(MODEL, source)
    launch = f"vllm serve {MODEL}"
    made = moeconv.shard(out=tmp_path / "made", launch=launch, gpu="B200", verify=False)
    moeconv.push(made.path, "owner/shards", revision="tp1")
    launch = f"MOECONV_SHARDS=owner/shards@tp1 {launch}"
    hub.requests.clear()
    assert moeconv.check(launch=launch, gpu="B200").ok
    assert not any(name.endswith(".safetensors") for name in downloaded(hub))
    with pytest.raises(moeconv.CheckFailed, match="TP size is 1"):
        moeconv.check(launch=f"{launch} -tp 2", gpu="B200")
