import numpy as np
import pytest

from morec_jax.data.rewards import immediate_reward, watch_ratio
from morec_jax.features.repetition import share_a_tag
from morec_jax.features.transitions import n_step_future
from morec_jax.training.propensity import inverse_propensity
from morec_jax.training.retention import session_shares


def test_equation_16_caps_watch_time_and_ignores_unknown_durations():
    watch = np.float32([5, 50, 5, 5, np.nan])
    ratio = watch_ratio(watch, np.float32([10, 10, 0, np.nan, 10]))
    reward = immediate_reward(np.float32([1, 0, 1, 1, 1]), ratio, 0.3)
    np.testing.assert_allclose(reward, [0.65, 0.7, 0.3, 0.3, 0.3], rtol=1e-6)


@pytest.mark.parametrize("gamma", [0.0, 0.5, 0.95])
@pytest.mark.parametrize("length", [1, 2, 7])
def test_equation_17_shares_grow_toward_the_end_and_add_to_one(gamma, length):
    steps_left = np.arange(length)[::-1]
    shares = session_shares(steps_left, np.full(length, length), gamma)
    np.testing.assert_allclose(shares, gamma**steps_left / np.sum(gamma**steps_left))


@pytest.mark.parametrize("n", [1, 2, 5, 40])
def test_equation_18_never_reads_across_sessions(n):
    random = np.random.default_rng(n)
    lengths = random.integers(1, 9, 6)
    steps_left = np.concatenate([np.arange(length)[::-1] for length in lengths])
    reward = random.random((len(steps_left), 2))
    future, discount, next_step = n_step_future(reward, steps_left, 0.9, n)
    for t, left in enumerate(steps_left):
        expected = sum(0.9**i * reward[t + i] for i in range(1, min(n - 1, left) + 1))
        np.testing.assert_allclose(future[t], expected)
        assert (discount[t], next_step[t]) == ((0.9**n, t + n) if left >= n else (0, t))


def test_equation_20_weights_are_clipped():
    weights = inverse_propensity(np.array([0.5, 0.01, 0.0]), ceiling=500)
    np.testing.assert_allclose(weights, [1 / 0.500001, 1 / 0.010001, 500])


def test_padding_is_not_a_shared_tag():
    left, right = np.array([[1, 2], [1, -1], [-1, -1]]), np.array([[2, 5], [3, -1], [-1, -1]])
    assert share_a_tag(left, right).tolist() == [True, False, False]
