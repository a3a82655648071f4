"""`push` and `pull` between any two stores, and shards read where they are kept."""

import shutil

import pytest
import torch

import moeconv
from moeconv import CheckFailed, Refusal
from tests.hub.faults import REPO, contents, downloaded, flipped

FILE = "rank-2/layer-001.safetensors"


def test_a_node_pulls_its_ranks_from_a_folder_and_later_the_rest(convert, tmp_path):
    out = tmp_path / "local"
    pulled = moeconv.pull(convert(), out, ranks="2-3")
    assert pulled.to_json()["absent_ranks"] == [0, 1] and pulled.commit is None
    assert contents(out) == contents(convert(ranks="2,3"))
    assert moeconv.verify(out, ranks="2-3").ranks == [2, 3]
    moeconv.pull(convert(), out)
    assert contents(out) == contents(convert())


def test_parts_pushed_to_a_folder_add_up_and_need_no_hub(hub, convert, tmp_path):
    assert moeconv.push(convert(ranks="0,1"), "./all").serve_command is None
    assert "all" in moeconv.push(convert(ranks="2,3"), "all").serve_command
    assert contents(tmp_path / "all") == contents(convert()) and not hub.requests


def test_other_shards_in_a_folder_are_replaced_only_on_request(convert, shards):
    with pytest.raises(Refusal, match="holds other shards"):
        moeconv.push(convert(tp=2), shards)
    moeconv.push(convert(tp=2), shards, overwrite=True)
    assert contents(shards) == contents(convert(tp=2))


@pytest.mark.parametrize("hard_links", [True, False])
def test_mending_one_rank_keeps_the_others(convert, shards, monkeypatch, hard_links):
    def no_link(*arguments):
        raise OSError("not on this file system")

    if not hard_links:
        monkeypatch.setattr("os.link", no_link)
    (shards / FILE).write_bytes(flipped((shards / FILE).read_bytes()))
    for overwrite in (False, True):
        with pytest.raises(CheckFailed, match=f"{FILE} does not .* Copy that rank again"):
            moeconv.pull(convert(), shards, ranks="0", overwrite=overwrite)
    with pytest.raises(CheckFailed, match="Add --overwrite"):
        moeconv.pull(convert(), shards, ranks="2")
    assert moeconv.pull(convert(), shards, ranks="2", overwrite=True).manifest.absent_ranks == []
    assert moeconv.verify(shards).ranks == [0, 1, 2, 3]
    assert contents(shards).keys() == contents(convert()).keys()


def test_a_share_that_another_tool_copied_is_added_to(convert, shards):
    for rank in (0, 1):
        shutil.rmtree(shards / f"rank-{rank}")
    assert moeconv.pull(convert(), shards, ranks="1").manifest.present_ranks == [1, 2, 3]
    moeconv.pull(convert(), shards, ranks="0")
    assert moeconv.verify(shards).ranks == [0, 1, 2, 3]


def test_a_stray_that_an_engine_would_read_fails_a_copy(convert, shards):
    (shards / "added_tokens.json").write_text("{}")
    with pytest.raises(CheckFailed, match="added_tokens.json is no part .* Move it away"):
        moeconv.pull(convert(), shards, overwrite=True)
    assert (shards / "added_tokens.json").exists()


def test_a_damaged_file_is_never_copied_and_the_copy_resumes(convert, shards, tmp_path):
    out, sound = tmp_path / "out", (shards / FILE).read_bytes()
    (shards / FILE).write_bytes(flipped(sound))
    with pytest.raises(CheckFailed, match=f"{FILE} does not match"):
        moeconv.pull(shards, out, workers=1)
    assert not (out / FILE).exists() and not (out / "moeconv.json").exists()
    (shards / FILE).write_bytes(sound)
    done = shards / "rank-0/layer-000.safetensors"
    done.write_bytes(flipped(done.read_bytes()))  # it would fail, if it were read again
    moeconv.pull(shards, out)
    assert contents(out) == contents(convert())


def test_a_copy_keeps_the_modes_of_files_and_is_as_private_as_their_folders(shards, tmp_path):
    (shards / FILE).chmod(0o440)
    (shards / "rank-1").chmod(0o700)
    out = moeconv.pull(shards, tmp_path / "out").path
    assert (out / FILE).stat().st_mode & 0o777 == 0o440
    assert (out / "rank-1/layer-000.safetensors").stat().st_mode & 0o777 == 0o600


def test_what_a_folder_cannot_take_is_refused(hub, shards, tmp_path):
    for destination, options, message in (
        (shards / "copy", {}, "is only read"),
        (shards, {"overwrite": True}, "is only read"),
        ("./new", {"public": True}, "for the Hub"),
        ("./new", {"revision": "tp4"}, "for the Hub"),
        ("new", {}, r"\./name"),
    ):
        with pytest.raises(Refusal, match=message):
            moeconv.push(shards, destination, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["shards"] and not hub.requests


def test_a_folder_that_is_named_like_its_repository_does_not_hide_it(hub, shards, tmp_path):
    shutil.copytree(shards, tmp_path / REPO)
    commit = moeconv.push(REPO, REPO).commit
    assert moeconv.pull(REPO, REPO).commit == commit == hub.repos[REPO].branches["main"]


def test_shard_can_push_to_a_folder(source, convert, shards, tmp_path):
    moeconv.shard(source, tmp_path / "out", tp=4, verify=False, push=str(tmp_path / "copy"))
    assert contents(tmp_path / "copy") == contents(convert())
    with pytest.raises(Refusal, match="holds other shards"):
        moeconv.shard(source, tmp_path / "other", tp=2, verify=False, push=str(shards))
    assert not (tmp_path / "other").exists()


def test_from_hub_to_hub(hub, shards):
    hub.add(REPO, shards)
    moeconv.push(REPO, "team/copy")
    assert contents(shards).items() <= hub.repos["team/copy"].files().items()
    assert b"license: apache-2.0" in hub.repos["team/copy"].files()["README.md"]


def test_a_rank_is_loaded_and_verified_from_the_hub_without_the_others(hub, shards):
    hub.add(REPO, shards)
    theirs, ours = moeconv.load_rank(REPO, 2).load(), moeconv.load_rank(shards, 2).load()
    for prefix, layer in ours.items():
        for name, tensor in layer.tensors.items():
            found, wanted = (
                t.flatten().view(torch.uint8) for t in (theirs[prefix].tensors[name], tensor)
            )
            assert torch.equal(found, wanted)
    assert moeconv.verify(REPO, ranks=[2]).ranks == [2]
    assert {name[:6] for name in downloaded(hub) if name.startswith("rank-")} == {"rank-2"}
    with pytest.raises(Refusal, match="--record is for a folder"):
        moeconv.verify(REPO, record=True)


def test_shards_on_the_hub_are_verified_and_merged(hub, source, shards, tmp_path):
    hub.add(REPO, shards)
    assert moeconv.verify(REPO, source, methods=["bytes"]).methods == ["bytes"]
    assert contents(moeconv.merge(REPO, "merged").path) == contents(source)
    hub.repos[REPO].commit("main", {FILE: flipped((shards / FILE).read_bytes())})
    with pytest.raises(CheckFailed, match=f"{FILE} .*does not match its checksum"):
        moeconv.verify(REPO)


@pytest.mark.parametrize("workers", [1, 2])
def test_shards_on_the_hub_are_a_source(hub, convert, workers):
    hub.add(REPO, convert())
    assert moeconv.plan(REPO, "out", tp=2).manifest.tp == 2
    assert not any(name.startswith("rank-") for name in downloaded(hub))
    again = moeconv.shard(REPO, "out", tp=2, workers=workers, verify=False)
    assert again.manifest.files == moeconv.inspect(convert(tp=2)).manifest.files
