"""What a push must not upload, publish or replace."""

import json
import shutil

import pytest

import moeconv
from moeconv import Refusal
from moeconv.shards.manifest import Source
from moeconv.transfer.hub.known_files import unknown_files
from tests.hub.faults import MODEL, REPO, contents, once, run
from tests.hub.repository import Repository
from tests.outputs import edit_json

SECRET = b"not for others\n"
A_FOLDER = Source(None, None, "", None)


@pytest.fixture
def model(source, tmp_path):
    return shutil.copytree(source, tmp_path / "model")


def refusal(function, *arguments, **options):
    with pytest.raises(Refusal) as raised:
        function(*arguments, **options)
    return raised.value


def shard(source, **options):
    return moeconv.shard(source, "out", verify=False, **options)


def readme(hub):
    return hub.repos[REPO].files()["README.md"]


def test_the_files_of_published_models_are_known():
    names = """
        config.json generation_config.json hf_quant_config.json params.json configuration.json
        tokenizer.json tokenizer_config.json tiktoken.model tekken.json vocab.json merges.txt
        chat_template.jinja chat_template.json preprocessor_config.json SYSTEM_PROMPT.txt
        LICENSE LICENSE.txt LICENSE-MODEL LICENSE.DeepSeek LICENSE-2.0.txt MODEL_LICENSE.md Notice
        THIRD_PARTY_NOTICES.md USAGE_POLICY USE_POLICY.md 许可证.txt README_WEIGHTS.md README.zh.md
        bias.md explainability.md privacy.md safety.md accuracy_chart.png Tech_Report.pdf
        recipe.yaml quant_log.csv modeling_deepseek.py configuration_deepseek.py __init__.py
        tokenization_kimi.py kimi_k25_processor.py kimi_k25_vision_processing.py
        nano_v3_reasoning_parser.py qwen3coder_tool_parser.py
        origin/files/README.md origin/files/model.safetensors.index.json
        additional_chat_templates/tool_use.jinja audio_tokenizer/config.json
        audio_tokenizer/model.safetensors rank-0/layer-000.safetensors
    """
    assert unknown_files(names.split(), lambda name: b"", A_FOLDER) == []


@pytest.mark.parametrize("folder", ["", "origin/files/", "additional_chat_templates/"])
def test_other_files_are_not(folder):
    bare = """
        secrets.env id_ed25519 id_rsa.pub server.pem token hf_token.txt credentials.json serve.yaml
        serve.sh calibration.jsonl calibration.json notes.md upload.py license.key license_key.txt
        license_server.env LICENSE.pem README.md.bak config.json.orig recipe.yaml.env prompts.txt
        tokenizer_data.jsonl deploy_config.json calibration.pt training_args.bin tool/config.json
    """
    names = sorted(folder + name for name in bare.split())
    assert unknown_files(names, lambda name: b"", A_FOLDER) == names


def test_a_branch_with_an_earlier_template_is_told_from_other_shards(hub, model):
    (model / "chat_template.jinja").write_text("old")
    shard(model, push=REPO)
    (model / "chat_template.jinja").write_text("new")
    assert (
        "other shards, with another chat_template.jinja." in refusal(shard, model, push=REPO).cause
    )
    moeconv.push(shard(model).path, REPO, overwrite=True)
    assert hub.repos[REPO].files()["chat_template.jinja"] == b"new"


def test_code_is_the_models_own_if_its_config_leads_to_it(hub, model):
    edit_json(model / "config.json", lambda c: c.update(auto_map={"AutoModel": "net.Net"}))
    (model / "net.py").write_text("import secrets\nfrom .media_utils import load\n")
    (model / "media_utils.py").write_text("from . import (\n    resize,\n)\n")
    for name in ("resize.py", "secrets.py"):
        (model / name).write_text("VALUE = 1\n")
    assert "have: secrets.py." in refusal(shard, model, push=REPO).cause
    pushed = moeconv.push(shard(model).path, REPO, allow=["unknown_file"])
    assert pushed.unknown_files == ["secrets.py"]


def test_unknown_files_stop_a_push_before_anything_is_converted_or_made(hub, model, tmp_path):
    strays = ["a.env", "b.env", "calibration.jsonl", "id_ed25519", "serve.yaml"]
    for name in strays:
        (model / name).write_bytes(SECRET)
    early = refusal(shard, model, push=REPO)
    assert not (tmp_path / "out").exists()
    for error in (early, refusal(moeconv.push, shard(model).path, REPO)):
        assert error.code == "unknown_file" and ", ".join(strays) in error.cause
    assert not hub.repos


def test_the_advice_for_an_unknown_file_works(hub, model):
    (model / "secrets.env").write_bytes(SECRET)
    assert refusal(moeconv.push, shard(model).path, REPO).code == "unknown_file"
    (model / "secrets.env").unlink()
    assert shard(model, push=REPO).bytes_written == 0
    assert SECRET not in hub.repos[REPO].files().values()


def test_an_unknown_file_is_uploaded_on_request_and_that_is_shown(hub, model):
    (model / "serve.yaml").write_bytes(SECRET)
    pushed = shard(model, push=REPO, allow=["unknown_file"]).to_json()["pushed"]
    assert (pushed["allowed"], pushed["unknown_files"]) == (["unknown_file"], ["serve.yaml"])
    assert hub.repos[REPO].files()["serve.yaml"] == SECRET
    assert b"`unknown_file`: `serve.yaml`" in readme(hub)
    assert refusal(moeconv.push, "out", "team/other").code == "unknown_file"
    assert refusal(moeconv.push, "out", REPO, allow=["unknown"]).code == "bad_option"


def test_a_file_that_its_owner_has_published_is_no_secret(hub, model):
    (model / "eval_results.csv").write_text("1")
    hub.add(MODEL, model, private=False)
    assert shard(MODEL, push=REPO).pushed.unknown_files == []
    hub.repos[MODEL].private = True
    assert refusal(moeconv.push, "out", "team/other").code == "unknown_file"


def test_a_file_that_was_put_into_the_hub_cache_is_not_published(hub, model, tmp_path):
    (model / "serve.yaml").write_text("port: 1")
    commit = hub.add(MODEL, model, private=False)
    snapshot = shutil.copytree(model, tmp_path / f"models--team--model/snapshots/{commit}")
    for name in ("secrets.env", "serve.yaml"):
        (snapshot / name).write_bytes(SECRET)
    assert shard(snapshot).manifest.source.id == MODEL
    assert "secrets.env, serve.yaml" in refusal(moeconv.push, "out", REPO).cause


def test_a_public_repository_takes_weights_only_on_request(hub, source, shards, tmp_path):
    repo = hub.repos[REPO] = Repository(private=False)
    for error in (
        refusal(moeconv.push, shards, REPO),
        refusal(moeconv.push, shards, REPO, revision="tp4", overwrite=True),
        refusal(shard, source, push=REPO),
    ):
        assert error.code == "public_repository" and f"push OUT {REPO} --public" in error.remedy
    assert (len(repo.commits), [*repo.branches], repo.stored) == (1, ["main"], {})
    assert not (tmp_path / "out").exists()
    moeconv.push(shards, REPO, public=True)
    assert contents(shards).items() <= repo.files().items()


@pytest.mark.parametrize(("route", "skip"), [("history", 0), ("put", 0), ("put", 9)])
def test_a_repository_that_turns_public_gets_nothing_more(hub, shards, route, skip):
    repo = hub.repos[REPO] = Repository()
    once(hub, route, skip, lambda: setattr(repo, "private", False))
    error = refusal(moeconv.push, shards, REPO, revision="tp4", workers=1)
    assert error.code == "public_repository" and len(repo.stored) <= skip + 1
    assert not any(name.endswith(".safetensors") for name in repo.files("tp4"))


def test_a_written_readme_is_replaced_only_on_request(hub, source, caplog):
    hub.repos[REPO] = Repository()
    hub.repos[REPO].commit("main", {"README.md": b"# Ours\n"})
    shard(source, push=REPO)
    assert readme(hub) == b"# Ours\n" and "keeps its README.md" in caplog.text
    assert contents(moeconv.pull(REPO, "pulled").path) == contents(shard(source).path)
    moeconv.push("out", REPO, overwrite=True)
    assert b"moeconv merge" in readme(hub)


def test_a_card_is_written_anew_until_someone_edits_it(hub, convert):
    moeconv.push(convert(ranks="0"), REPO)
    moeconv.push(convert(ranks="1"), REPO)
    assert b"Ranks here: 0-1," in readme(hub)
    edited = readme(hub).replace(b"## Target", b"Ask us first.\n\n## Target")
    hub.repos[REPO].commit("main", {"README.md": edited})
    assert moeconv.push(convert(ranks="2"), REPO).manifest.present_ranks == [0, 1, 2]
    assert readme(hub) == edited


def test_there_is_no_serve_command_until_the_branch_has_every_rank(hub, convert):
    status, text = run("push", convert(ranks="0,1"), REPO, "--json")
    assert status == 0 and json.loads(text[text.index("{") :])["serve_command"] is None
    assert "until ranks 2-3 are pushed" in run("push", convert(ranks="0,1"), REPO)[1]
    assert b"vllm serve" not in readme(hub) and b"ranks 2-3 are still to come" in readme(hub)
    assert REPO in moeconv.push(convert(ranks="2,3"), REPO).serve_command
    assert b"vllm serve" in readme(hub)
