import numpy as np
import pytest

from morec_jax.evaluation.metrics import (
    by_user,
    concordance,
    discounted_gain,
    summarise,
    within_range,
)


@pytest.mark.parametrize("levels", [2, 5, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_concordance_equals_counting_pairs(levels, seed):
    random = np.random.default_rng(seed)
    user, score, outcome = (
        3 * random.geometric(0.1, 300),
        *random.integers([[8], [levels]], size=(2, 300)),
    )
    shares, weights = [], []
    for one in np.unique(user):
        s, y = score[user == one], outcome[user == one]
        better = y[:, None] > y
        if better.any():
            shares.append(np.mean((np.sign(s[:, None] - s)[better] + 1) / 2))
            weights.append(len(s))
    assert concordance(user, score, outcome).mean() == pytest.approx(
        np.average(shares, weights=weights)
    )


def test_concordance_is_unknown_without_a_pair():
    assert not len(concordance(np.array([0, 0, 1]), np.arange(3), np.array([1, 1, 0])))


def test_discounted_gain():
    assert discounted_gain(np.array([0, 2, 3, np.inf]), 3).tolist() == [1, 0.5, 0, 0]


def test_repeating_a_users_rows_does_not_narrow_the_interval():
    values, user = np.random.default_rng(0).normal(size=50), np.arange(50)
    once = summarise(by_user(values, user))
    assert once.high - once.value == pytest.approx(1.96 * values.std(ddof=1) / np.sqrt(50))
    assert summarise(by_user(values.repeat(9), user.repeat(9))) == pytest.approx(once)


def test_an_interval_stays_within_what_its_metric_can_be():
    assert within_range("hr@10", (0.5, -0.1, 1.2)) == (0.5, 0, 1)
    assert within_range("view_seconds", (2, -1, 5)) == (2, 0, 5)
    assert np.isnan(within_range("coverage", (0.5, np.nan, np.nan)).high)
