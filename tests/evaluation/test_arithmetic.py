import numpy as np
import pytest

from morec_jax.evaluation.off_policy.estimators import (
    Support,
    Terms,
    UserBootstrap,
    estimates,
    interval,
    ratio,
)
from morec_jax.evaluation.off_policy.memory import Tally
from morec_jax.evaluation.off_policy.session_value import GAMMA, fitted_q, returns_to_go


def total(columns):
    return columns.sum(0)


def test_estimators_give_the_textbook_values():
    weight = np.array([4.0, 0.0, 1.0, 0.0])
    outcome, fitted = np.array([1.0, 1.0, 0.0, 0.0]), np.array([0.5, 0.5, 0.25, 0.25])
    terms = Terms(outcome, fitted, np.full(4, 0.4), np.ones(4), weight, np.minimum(weight, 2))
    expected = {"ips": 1.0, "snips": 0.8, "dm": 0.4, "dr": 0.4 + (2 * 0.5 - 0.25) / 4}
    assert estimates(terms, total) == pytest.approx(expected)
    assert Support.of(terms.weight, terms.clipped, terms.shown) == pytest.approx(
        (9 / 5, 0.4, 1, 0.75)
    )


@pytest.mark.parametrize("wrong", ["weights", "model"])
def test_doubly_robust_survives_either_fault(wrong):
    random = np.random.default_rng(0)
    rates, logger, policy = np.array([[0.1, 0.3, 0.8], [0.6, 0.3, 0.1], [0.1, 0.2, 0.7]])
    item = random.choice(3, 200_000, p=logger)
    outcome = 1.0 * (random.random(len(item)) < rates[item])
    model = np.full(3, 0.2) if wrong == "model" else rates
    weight, ones = policy[item] / (1 / 3 if wrong == "weights" else logger[item]), outcome * 0 + 1
    found = estimates(
        Terms(outcome, model[item], ones * (policy @ model), ones, weight, weight), total
    )
    assert found["dr"] == pytest.approx(policy @ rates, abs=0.01)
    assert abs(found["dm" if wrong == "model" else "ips"] - policy @ rates) > 0.2


def test_support_is_refused_with_a_reason():
    ones = np.ones(1000)
    assert not Support.of(ones, ones, ones).refusal()
    assert not Support.of(np.r_[1e30, ones[1:]], ones, ones).refusal()
    assert "equivalent of 0 " in Support.of(0 * ones, 0 * ones, ones).refusal()
    assert "can check 5%" in Support.of(ones / 16 * 0.9, ones / 16 * 0.9, ones).refusal()


def test_intervals_cover_the_mean_although_a_users_rows_are_alike():
    random, bootstrap, covered = np.random.default_rng(0), UserBootstrap(100), 0
    user = np.repeat(np.arange(100), 20)
    for _ in range(300):
        values = random.normal(size=100)[user] + random.normal(size=len(user))
        found = interval(ratio(*bootstrap.sums(np.c_[values, values * 0 + 1], user).T))
        covered += found.low < 0 < found.high
    assert 0.9 < covered / 300 < 0.99


def test_products_are_resampled_as_sums_are():
    random, bootstrap = np.random.default_rng(0), UserBootstrap(1500)
    left, right = random.normal(size=(2, 4000, 3))
    user = random.integers(1500, size=4000)
    products = bootstrap.products(left, right, user)
    np.testing.assert_allclose(products[0], left.T @ right)
    np.testing.assert_allclose(products[:, 1], bootstrap.sums(left[:, 1:2] * right, user), 1e-6)


def test_tally_equals_a_loop():
    random = np.random.default_rng(0)
    group, values = random.integers(4, size=50), random.random((50, 2))
    start, end = np.sort(random.integers(51, size=(2, 200)), 0)
    asked = random.integers(6, size=200)
    expected = [
        values[s:e][group[s:e] == g].sum(0) for g, s, e in zip(asked, start, end, strict=True)
    ]
    np.testing.assert_allclose(Tally(group, values).between(asked, start, end), expected, atol=1e-9)


def test_returns_stop_at_the_end_of_a_session():
    left = np.concatenate([np.arange(length)[::-1] for length in (1, 9, 2, 4, 17)])
    rewards = np.random.default_rng(0).random(len(left))
    expected = [rewards[i : i + n + 1] @ GAMMA ** np.arange(n + 1) for i, n in enumerate(left)]
    np.testing.assert_allclose(returns_to_go(rewards, left), expected)


def test_fitted_q_finds_the_value_of_a_policy_that_the_log_seldom_follows():
    """Action 0 pays 1 and goes on half the time; action 1 pays 2 and goes on 8 times in 10."""
    action = np.repeat([0, 1], [90, 10])
    goes_on = np.r_[np.arange(90) < 45, np.arange(10) < 8]
    logged, following = np.eye(2)[action], goes_on[:, None] * np.array([0.0, 1.0])
    own, rewards = (logged.T @ logged)[None], (logged.T @ (1.0 + action[:, None]))[None]
    best = 2 / (1 - 0.8 * GAMMA)
    line = fitted_q(own, (logged.T @ following)[None], rewards)[0]
    np.testing.assert_allclose(line, [1 + 0.5 * GAMMA * best, best], 1e-4)
    assert np.isnan(fitted_q(own, 2 * (logged.T @ following)[None], rewards)).all()
