import dataclasses
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import moeconv
from moeconv.engines.serving import serve_command
from moeconv.shards.changes import LossyStep, Repair
from moeconv.shards.manifest import Verification
from moeconv.shards.reading import Shards
from moeconv.transfer.hub.card import Card
from tests.hub.faults import MODEL, REPO


@pytest.fixture
def card_of(hub, source, tmp_path):
    """The card that is pushed for a source whose own card is this."""

    def card_of(text):
        folder = shutil.copytree(source, tmp_path / "model")
        (folder / "README.md").write_bytes(text.encode())
        moeconv.shard(folder, "out", tp=1, verify=False)
        moeconv.push("out", REPO, base_model=MODEL, public=True)
        return ModelCard(hub.repos[REPO].files()["README.md"].decode())

    return card_of


def test_the_card_says_what_the_shards_are(hub, convert):
    manifest = moeconv.push(convert(verify=True), REPO, revision="tp4", base_model=MODEL).manifest
    files = hub.repos[REPO].files("tp4")
    card = ModelCard(files["README.md"].decode())
    assert card.data.to_dict() == {
        "base_model": MODEL,
        "base_model_relation": "quantized",
        "license": "apache-2.0",
        "tags": ["moeconv"],
    }
    facts = ["`trtllm` on `sm100`", "--tp 4", "`reference`: a sample", "No run of the real kernel"]
    for text in (*facts, serve_command(manifest, REPO, "tp4"), "LICENSE", "NOTICE é #1.txt"):
        assert text in card.text
    assert {"LICENSE", "NOTICE é #1.txt"} <= files.keys()


def test_the_card_lists_what_was_let_through_and_what_was_repaired(convert):
    output, repair = Shards.open(convert()), Repair("exclude", "The gate is unquantized.", "wrong")
    manifest = dataclasses.replace(output.manifest, allowed=["zero_run"], repairs=[repair])
    card = Card.of(output, None).to_bytes(manifest, REPO, "main").decode()
    assert "--allow\n\n- `zero_run`\n" in card
    assert "Repairs\n\n- `exclude`: `The gate is unquantized.`\n" in card


def test_a_custom_licence_is_carried_over_and_a_gate_is_pointed_out(card_of, caplog):
    lines = ["\ufeff---", "license: other", "license_name: own-1.0", "license_link: LICENSE"]
    data = card_of("\r\n".join([*lines, "extra_gated_prompt: Agree", "---", ""])).data
    assert (data.license, data.license_name, data.license_link) == ("other", "own-1.0", "LICENSE")
    assert "The source is gated, and these shards are public" in caplog.text


def test_a_licence_that_the_hub_rejects_does_not_stop_the_push(card_of, caplog):
    card = card_of("---\nlicense: Home-Made\n---\n")
    assert card.data.license is None and "`home-made`" in card.text
    assert "rejects the model card's metadata" in caplog.text


@pytest.mark.parametrize(
    "front",
    [
        'license: "mit\\n---\\nextra_gated_prompt: x"',
        "license_link: javascript:alert(1)",
        "license: [",
        "license:\n" + "- " * 3000,
        "license: !!python/object/apply:str [mit]",
        "- a list",
    ],
    ids=lambda front: front[:24],
)
def test_a_source_card_cannot_add_metadata(card_of, front):
    assert {*card_of(f"---\n{front}\n---\n").data.to_dict()} == {
        "tags",
        "base_model",
        "base_model_relation",
    }


@pytest.mark.parametrize("opening", ["", "`", "``` ", "\n\n", "\n```\n", "\n---\n", "\u2028"])
def test_names_stay_text(convert, opening):
    text = f"{opening}<script>PLANTED</script> ![PLANTED](x)\n# PLANTED `"
    output = Shards.open(convert())
    output.manifest = manifest = dataclasses.replace(
        output.manifest,
        source=dataclasses.replace(output.manifest.source, id=text, commit=text),
        warnings=[text],
        allowed=[text],
        repairs=[Repair(text, text, text)],
        lossy=[LossyStep(text, text, 0.1)],
        verification=[Verification(text, text, text, text)],
    )
    for shown in (manifest, dataclasses.replace(manifest, unservable=text)):
        card = ModelCard(Card.of(output, None, [text]).to_bytes(shown, REPO, text).decode())
        tokens = [t for block in MarkdownIt().parse(card.text) for t in block.children or [block]]
        kinds = {token.type for token in tokens if "PLANTED" in token.content}
        assert "code_inline" in kinds and kinds <= {"code_inline", "fence"}
        assert "PLANTED" not in card.data.to_yaml()
