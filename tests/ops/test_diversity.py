from itertools import combinations

import numpy as np

from morec_jax.ops.diversity import category_coverage, intra_list_similarity


def test_literal_values():
    tags = np.array(
        [
            [[0, -1], [0, -1], [0, -1]],
            [[0, -1], [1, -1], [2, 3]],
            [[0, 1], [1, -1], [2, 1]],
        ]
    )
    np.testing.assert_allclose(intra_list_similarity(tags), [1, 0, (1 / 2 + 1 / 3 + 1 / 2) / 3])
    np.testing.assert_allclose(category_coverage(tags, 4), [0.25, 1, 0.75])


def test_agrees_with_sets_despite_repeated_tags_and_untagged_items():
    tags = np.random.default_rng(0).integers(-3, 5, (200, 4, 3)).clip(-1)
    before = tags.copy()
    similarity, coverage = intra_list_similarity(tags), category_coverage(tags, 5)
    for slate, ils, ecc in zip(tags, similarity, coverage, strict=True):
        sets = [set(item) - {-1} for item in slate if item.max() >= 0]
        pairs = [len(a & b) / len(a | b) for a, b in combinations(sets, 2)]
        assert np.isclose(ils, np.mean(pairs or [0]))
        assert ecc == len(set().union(*sets)) / 5
    np.testing.assert_array_equal(tags, before)


def test_long_inputs_are_scored_to_the_end():
    assert (intra_list_similarity(np.zeros((20_000, 2, 1), int)) == 1).all()


def test_degenerate_shapes():
    assert intra_list_similarity(np.zeros((2, 1, 1), int)).tolist() == [0, 0]
    for shape in [(0, 3, 2), (2, 3, 0)]:
        assert intra_list_similarity(np.zeros(shape, int)).tolist() == [0] * shape[0]
        assert category_coverage(np.zeros(shape, int), 0).tolist() == [0] * shape[0]
