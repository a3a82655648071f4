import json
import shutil
import threading

import pytest

import moeconv
from moeconv import CheckFailed, Refusal, Unavailable
from moeconv.shards.manifest import parse_manifest
from tests.hub.faults import (
    MODEL,
    REPO,
    assert_never_misleading,
    contents,
    corrupt,
    fail,
    flipped,
    once,
    run,
    start,
)
from tests.hub.standin import READ_TOKEN, error


@pytest.fixture(autouse=True)
def small_commits(monkeypatch):
    monkeypatch.setattr("moeconv.transfer.hub.upload._COMMIT_FILES", 6)


def held(hub, revision="main"):
    """The branch's files, but for the card and the Hub's own."""
    files = hub.repos[REPO].files(revision)
    return {name: files[name] for name in files.keys() - {"README.md", ".gitattributes"}}


def test_push_is_private_uploads_only_what_is_listed_and_the_manifest_last(hub, shards):
    listed = contents(shards)
    (shards / ".env").write_text("a secret")
    (shards / "rank-0/notes.safetensors").write_text("not listed")
    pushed = moeconv.push(shards, REPO)
    repo = hub.repos[REPO]
    assert repo.private and held(hub) == listed
    assert [c for c in repo.history() if "moeconv.json" in repo.files(c)] == [pushed.commit]
    assert len(repo.commits) > 4 and pushed.url == f"{hub.url}/{REPO}"
    assert REPO in pushed.serve_command


def test_public_is_asked_for_and_an_existing_private_repository_is_pointed_out(hub, shards, caplog):
    moeconv.push(shards, REPO, public=True)
    assert not hub.repos[REPO].private and "stays private" not in caplog.text
    hub.repos[REPO].private = True
    moeconv.push(shards, REPO, public=True)
    assert hub.repos[REPO].private and "stays private" in caplog.text


def test_pushing_again_sends_nothing(hub, shards):
    first = moeconv.push(shards, REPO)
    hub.requests.clear()
    assert moeconv.push(shards, REPO).commit == first.commit
    assert not hub.seen("put", "commit")


def test_damaged_shards_are_found_before_anything_is_written(hub, shards):
    path = shards / "rank-2/layer-001.safetensors"
    path.write_bytes(flipped(path.read_bytes()))
    with pytest.raises(CheckFailed, match=r"rank-2/layer-001\.safetensors does not match"):
        moeconv.push(shards, REPO)
    assert not hub.repos


def test_a_file_that_changes_after_its_check_never_gets_a_manifest(hub, shards):
    path = shards / "rank-2/layer-001.safetensors"
    once(hub, "create", 0, lambda: path.write_bytes(flipped(path.read_bytes())))
    with pytest.raises(CheckFailed, match=r"rank-2/layer-001.* was sent, but"):
        moeconv.push(shards, REPO)
    assert "moeconv.json" not in held(hub)


def test_a_killed_upload_is_not_whole_and_resumes_without_sending_stored_files(hub, shards):
    killed = threading.Event()

    def kill(request):
        if request.route == "put" and len(hub.seen("put")) > 5:
            process.kill()
            killed.set()
            return error(500, "Cut off")

    hub.before = kill
    process = start("push", shards, REPO, "--workers", 1)
    process.communicate()
    stored = set(hub.repos[REPO].stored)
    assert killed.is_set() and len(stored) == 5
    with pytest.raises(Refusal, match="unfinished"):
        moeconv.pull(REPO, "out")

    hub.before = lambda request: None
    hub.requests.clear()
    status, text = run("push", shards, REPO)
    sent = [request.path.rsplit("/", 1)[1] for request in hub.seen("put")]
    assert status == 0 and f"Pushed to {hub.url}/{REPO}" in text
    assert sorted(sent) == sorted(hub.repos[REPO].stored.keys() - stored)
    assert held(hub) == contents(shards)


def test_variants_live_on_branches_and_share_nothing_by_accident(hub, convert, tmp_path):
    moeconv.push(convert(), REPO)
    pushed = moeconv.push(convert(tp=2), REPO, revision="trtllm/tp2")
    assert held(hub) == contents(convert())
    assert held(hub, "trtllm/tp2") == contents(convert(tp=2))
    assert pushed.url.endswith("/tree/trtllm%2Ftp2")
    repo = hub.repos[REPO]
    assert sum("moeconv.json" in repo.files(c) for c in repo.history("trtllm/tp2")) == 1
    assert moeconv.pull(REPO, "out", revision="trtllm/tp2").commit == pushed.commit
    assert contents(tmp_path / "out") == contents(convert(tp=2))


def test_other_shards_are_replaced_only_on_request_and_never_mixed(hub, convert, waits):
    moeconv.push(convert(), REPO)
    hub.repos[REPO].commit("main", {"NOTES.md": b"a person's"})
    with pytest.raises(Refusal, match=r"other shards \(--tp 4.*--overwrite"):
        moeconv.push(convert(tp=2), REPO)

    fail(hub, "commit", 503, times=99, skip=2)
    with pytest.raises(Unavailable):
        moeconv.push(convert(tp=2), REPO, overwrite=True)
    assert "moeconv.json" not in held(hub)
    hub.before = lambda request: None
    with pytest.raises(Refusal, match="an unfinished upload of other shards"):
        moeconv.push(convert(), REPO)

    moeconv.push(convert(tp=2), REPO)
    assert held(hub) == {**contents(convert(tp=2)), "NOTES.md": b"a person's"}
    assert_never_misleading(hub.repos[REPO])


@pytest.mark.parametrize("name", ["moeconv.json", ".moeconv-upload.json"])
def test_an_unreadable_record_is_replaced_on_request(hub, source, convert, shards, caplog, name):
    (shards / "moeconv.json").unlink()
    (shards / name).write_text("{")
    (shards / "chat_template.jinja").write_text("Of the old shards, or a person's.")
    hub.add(REPO, shards)
    with pytest.raises(Refusal, match=r"cannot be read .*--overwrite"):
        moeconv.push(convert(tp=2), REPO)
    with pytest.raises(Refusal, match="cannot be read"):
        moeconv.shard(source, "out", tp=2, verify=False, push=REPO)
    moeconv.push(convert(tp=2), REPO, overwrite=True)
    assert held(hub).keys() - contents(convert(tp=2)).keys() == {"chat_template.jinja"}
    assert "keeps chat_template.jinja, which may belong" in caplog.text


def test_a_manifest_that_fails_its_own_check_is_replaced_on_request(hub, shards, monkeypatch):
    def parse(data):
        if data == b"edited":
            raise CheckFailed("moeconv.json is damaged.")
        return parse_manifest(data)

    monkeypatch.setattr("moeconv.transfer.hub.branch.parse_manifest", parse)
    hub.add(REPO, shards)
    hub.repos[REPO].commit("main", {"moeconv.json": b"edited"})
    with pytest.raises(Refusal, match=r"moeconv\.json is damaged.*--overwrite"):
        moeconv.push(shards, REPO)
    moeconv.push(shards, REPO, overwrite=True)
    assert held(hub) == contents(shards)


@pytest.mark.parametrize("route", ["info", "tree", "resolve"])
@pytest.mark.parametrize(("status", "kind"), [(403, Refusal), (503, Unavailable)])
def test_a_branch_that_cannot_be_fetched_is_left_alone(hub, convert, waits, route, status, kind):
    commit = hub.add(REPO, convert(ranks="0,1"))
    fail(hub, route, status, times=1000)
    with pytest.raises(kind, match=str(status)):
        moeconv.push(convert(ranks="2,3"), REPO, overwrite=True)
    assert hub.repos[REPO].branches["main"] == commit


def test_a_manifest_corrupted_on_its_way_is_not_taken_for_a_damaged_one(hub, convert):
    commit = hub.add(REPO, convert(ranks="0,1"))
    corrupt(hub, "moeconv.json", times=1000, ranges=True)
    with pytest.raises(CheckFailed, match="does not match its checksum, twice"):
        moeconv.push(convert(ranks="2,3"), REPO, overwrite=True)
    assert hub.repos[REPO].branches["main"] == commit


def test_a_checkpoint_is_never_overwritten_but_can_get_a_branch(hub, source, shards):
    commit = hub.add(REPO, source)
    with pytest.raises(Refusal, match="not even --overwrite"):
        moeconv.push(shards, REPO, overwrite=True)
    moeconv.push(shards, REPO, revision="tp4")
    assert hub.repos[REPO].branches["main"] == commit and held(hub, "tp4") == contents(shards)


def test_parts_add_up_to_the_whole_even_when_pushed_at_once(hub, convert):
    whole, part = convert(verify=True), lambda ranks: convert(verify=True, ranks=ranks)
    once(hub, "commit", 2, lambda: moeconv.push(part("3"), REPO))
    assert moeconv.push(part("0,1"), REPO).manifest.present_ranks == [0, 1, 3]
    with pytest.raises(Refusal, match="holds ranks 0-1,3 of 4, and not 2"):
        moeconv.pull(REPO, "out", ranks="1,2")
    moeconv.push(part("2"), REPO, overwrite=True)
    assert held(hub) == contents(whole)
    assert_never_misleading(hub.repos[REPO])


def test_a_push_that_is_overtaken_by_other_shards_stops(hub, convert):
    once(hub, "commit", 2, lambda: moeconv.push(convert(tp=2), REPO, overwrite=True))
    with pytest.raises(Refusal, match="holds other shards"):
        moeconv.push(convert(), REPO, overwrite=True)
    assert held(hub) == contents(convert(tp=2))
    assert_never_misleading(hub.repos[REPO])


def test_ranks_of_another_source_are_not_added(hub, source, convert, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    (other / "LICENSE").write_text("Another licence.")
    moeconv.push(convert(ranks="0,1"), REPO)
    moeconv.shard(other, "rest", tp=4, ranks="2,3", verify=False)
    with pytest.raises(Refusal, match="holds other shards"):
        moeconv.push("rest", REPO)


def test_a_commit_whose_answer_is_lost_is_not_made_twice(hub, shards, waits):
    hub.after = lambda request, reply: (
        error(504, "Late") if "commitOid" in str(reply.body) else None
    )
    moeconv.push(shards, REPO)
    commits = [json.dumps(sorted(files)) for files in hub.repos[REPO].commits.values()]
    assert held(hub) == contents(shards) and len(set(commits)) == len(commits)


def test_shard_can_go_from_hub_to_hub(hub, source):
    commit = hub.add(MODEL, source)
    result = moeconv.shard(MODEL, "out", tp=4, verify=False, push=REPO)
    assert result.pushed.commit == hub.repos[REPO].branches["main"]
    assert held(hub) == contents(result.path)
    card = hub.repos[REPO].files()["README.md"].decode()
    assert f"base_model: {MODEL}\n" in card and commit in card


@pytest.mark.parametrize(
    ("repo", "token", "message"),
    [
        (REPO, "", "needs a token"),
        (REPO, "hf_revoked", "does not accept the token"),
        (REPO, READ_TOKEN, "cannot write"),
        ("team/new", READ_TOKEN, "cannot write"),
        ("shards", None, "owner/name"),
        ("team/a b", None, "owner/name"),
        (REPO, None, "holds other shards"),
    ],
)
def test_shard_finds_what_would_stop_its_push_before_it_converts(
    hub, source, convert, monkeypatch, tmp_path, repo, token, message
):
    hub.add(REPO, convert(tp=2))
    if token is not None:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(Refusal, match=message):
        moeconv.shard(source, "out", tp=4, verify=False, push=repo)
    assert not (tmp_path / "out").exists()
