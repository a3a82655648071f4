"""An engine's expert layer is matched with the checkpoint's by its tower as well as its number."""

from types import SimpleNamespace

import pytest

from moeconv.serve.matching import source_prefixes, stage_prefixes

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
        passed_through={experts(unquantized): "unquantized"} if unquantized else {},
    )
    layers = [SimpleNamespace(name=experts(stack), number=3) for stack in built]
    assert source_prefixes(manifest, layers) == [experts(stack) for stack in matched]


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
    manifest = SimpleNamespace(layers={experts(converted): None})
    assert stage_prefixes(manifest, [], matrices) == ([experts(converted)] if owned else [])
