"""An engine's expert layer is matched with the checkpoint's by its role, tower and number."""

from types import SimpleNamespace

import pytest

from moeconv.serve.matching import source_prefixes, stage_prefixes
from moeconv.shards.layer_files import file_numbers

THINKER, TALKER = "thinker.model", "talker.model"


def experts(stack):
    return f"{stack}.layers.3.mlp.experts" if stack else None


@pytest.mark.parametrize(
    ("converted", "unquantized", "built", "matched"),
    [
        ("model.language_model", None, ["language_model.model"], ["model.language_model"]),
        ("backbone", None, ["model"], ["backbone"]),
        ("unheard_of.model", None, ["model"], ["unheard_of.model"]),
        (THINKER, TALKER, ["language_model.model"], [THINKER]),
        (THINKER, TALKER, [TALKER, "model"], [TALKER, THINKER]),
        (THINKER, TALKER, [TALKER], [TALKER]),
        (TALKER, THINKER, ["language_model.model"], [THINKER]),
        (THINKER, None, [TALKER, "model"], [None, THINKER]),
    ],
)
def test_a_layer_is_matched_within_its_tower(converted, unquantized, built, matched):
    manifest = SimpleNamespace(
        layers={experts(converted): None},
        drafts=[],
        passed_through={experts(unquantized): "unquantized"} if unquantized else {},
    )
    layers = [SimpleNamespace(name=experts(stack), number=3) for stack in built]
    assert source_prefixes(manifest, layers) == [experts(stack) for stack in matched]


def test_a_drafts_layer_0_is_not_the_models():
    first, third, draft = (
        f"{x}.mlp.experts" for x in ("model.layers.0", "model.layers.2", "mtp.layers.0")
    )
    manifest = SimpleNamespace(
        layers=dict.fromkeys([draft, first, third]), passed_through={}, drafts=[]
    )
    built = [SimpleNamespace(name=name, number=0) for name in (first, f"model.{draft}")]
    assert source_prefixes(manifest, built) == [first, draft]
    assert stage_prefixes(manifest, [], ["model.layers.0.attention.w"]) == [first]
    assert file_numbers(manifest) == {first: 0, third: 2, draft: 3}


@pytest.mark.parametrize(
    ("converted", "matrices", "owned"),
    [
        ("model", ["model.layers.3.mlp.unheard_of.w"], True),
        ("model.language_model", ["language_model.model.layers.3.attention.w"], True),
        ("unheard_of.model", ["model.layers.3.attention.w"], True),
        ("model", ["model.layers.4.attention.w", "lm_head.weight"], False),
        ("model", ["model.layers.4.attention.w", "visual.blocks.3.mlp.w"], False),
        ("model", ["model.layers.4.attention.w", "model.mtp.layers.3.mlp.w"], False),
        (TALKER, [f"{TALKER}.layers.4.mlp.w", "model.layers.3.mlp.w"], False),
    ],
)
def test_a_stage_owns_the_layers_of_which_it_built_a_matrix(converted, matrices, owned):
    manifest = SimpleNamespace(layers={experts(converted): None}, drafts=[])
    assert stage_prefixes(manifest, [], matrices) == ([experts(converted)] if owned else [])
