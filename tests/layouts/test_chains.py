"""Every target's layouts, without a checkpoint. tests/targets compares them with FlashInfer's."""

import einops
import numpy as np
import pytest

from moeconv.layouts.layout import Chain, dense
from moeconv.layouts.rearrange import Rearrange
from moeconv.targets import TARGETS


@pytest.mark.parametrize("roles", [1, 2])
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_undoing_a_layout_and_reading_it_by_formula_both_give_the_input(target, roles):
    random = np.random.default_rng(0)
    for part, element in target.format.part_formats(biased=bool(target.bias)).items():
        stored, shape = target.stored(part), (roles, *element.shape(384, 768))
        batch = random.integers(0, 256, (3, *shape), np.uint8)
        if element.values is None:
            batch = np.exp2(batch % 64, dtype=np.float32)
        laid_out = dense(stored.layout.apply(batch, shape), stored.layout.shape(shape))
        assert np.array_equal(dense(stored.layout.undo(laid_out, shape), shape), batch)
        read = laid_out[1]
        for step in stored.index_formulas:
            read = step(read, shape)
        assert np.array_equal(read, batch[1])


@pytest.mark.parametrize(("first", "second", "is_view"), [(4, 2, True), (4, 4, False)])
def test_a_chain_equals_einops_and_copies_only_if_the_splits_do_not_nest(first, second, is_view):
    batch, pattern = np.arange(2 * 40 * 3).reshape(2, 40, 3), "(a b) k -> (b a) k"
    result = Chain(Rearrange(pattern, b=first), Rearrange(pattern, b=second)).apply(batch, (40, 3))
    expected = batch
    for b in (first, second):
        expected = einops.rearrange(expected, "e (a b) k -> e (b a) k", b=b)
    assert np.array_equal(dense(result, (40, 3)), expected)
    assert np.shares_memory(result, batch) == is_view
