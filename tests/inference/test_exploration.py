import numpy as np
import pytest

from morec_jax.inference.exploration import POOL, TEMPERATURE, Explorer
from morec_jax.inference.policy import SlotDistribution

ITEMS, K, DRAWS, EPSILON, PENALTY = 16, 10, 12_000, 0.4, 0.7
RANDOM = np.random.default_rng(0)
VECTORS, QUERY = RANDOM.normal(size=(ITEMS, 8)), 0.3 * RANDOM.normal(size=8)
TOPIC = np.arange(ITEMS) % 4 - 1
ALLOWED, EXCLUDED = np.arange(1, ITEMS), np.array([5, 5, -1, 0])


def slot_chances(earlier, is_stochastic):
    """The policy's probabilities [draws, items] after the items `earlier` [draws, slots]."""
    repeats = (TOPIC[earlier][..., None] == TOPIC).sum(1) * (TOPIC >= 0)
    odds = np.exp(VECTORS @ QUERY - PENALTY * repeats)
    odds[:, [0, 5]] = 0
    np.put_along_axis(odds, earlier, 0, 1)
    odds = odds if is_stochastic else odds == odds.max(1, keepdims=True)
    return odds / odds.sum(1, keepdims=True)


@pytest.fixture(scope="module", params=[True, False])
def drawn(request):
    random, items = np.random.default_rng(1), np.zeros((DRAWS, 0), int)
    propensities = np.zeros((DRAWS, K))
    for slot in range(K):
        chances = slot_chances(items, request.param)
        pick = np.argmax(chances / random.exponential(size=chances.shape), 1)
        items, propensities[:, slot] = np.c_[items, pick], chances[np.arange(DRAWS), pick]
    distribution = SlotDistribution(np.tile(QUERY, (DRAWS, 1)), np.full(DRAWS, PENALTY))
    explorer = Explorer(EPSILON, VECTORS.__getitem__, TOPIC, request.param)
    mixed = explorer.mix(
        random, items, propensities, distribution, ALLOWED, np.tile(EXCLUDED, (DRAWS, 1))
    )
    return request.param, items, mixed


def test_only_the_last_fifth_changes_and_stays_a_slate(drawn):
    _, items, mixed = drawn
    np.testing.assert_array_equal(mixed.items[~mixed.explored], items[~mixed.explored])
    np.testing.assert_allclose(mixed.explored.mean(0), [0] * 8 + [EPSILON] * 2, atol=0.02)
    assert np.diff(np.sort(mixed.items)).all()
    assert not np.isin(mixed.items, [0, 5]).any()


def test_explored_items_follow_eq_21(drawn):
    _, items, mixed = drawn
    random, rows = np.random.default_rng(2), np.flatnonzero(mixed.explored[:, 8])
    cosine = VECTORS @ QUERY / np.linalg.norm(VECTORS, axis=1) / np.linalg.norm(QUERY)
    expected = np.zeros(ITEMS)
    for row in rows:
        pool = random.choice(np.setdiff1d(ALLOWED, [5, *items[row, :8]]), POOL)
        odds = np.exp(-cosine[pool] / TEMPERATURE)
        expected += np.bincount(pool, odds / odds.sum(), ITEMS)
    counts = np.bincount(mixed.items[rows, 8], minlength=ITEMS)
    np.testing.assert_allclose(counts / len(rows), expected / len(rows), atol=0.02)


@pytest.mark.parametrize("slot", [8, 9])
def test_the_weights_of_eq_22_recover_the_policy(drawn, slot):
    is_stochastic, items, mixed = drawn
    chances, shown = slot_chances(items[:, :slot], is_stochastic), mixed.items[:, slot]
    weights, propensities = mixed.weights[:, slot], mixed.propensities[:, slot]
    np.testing.assert_allclose(weights * propensities, chances[np.arange(DRAWS), shown])
    np.testing.assert_allclose(
        np.bincount(shown, weights, ITEMS) / DRAWS, chances.mean(0), atol=0.015
    )
    assert weights.mean() == pytest.approx(1, abs=0.02)
