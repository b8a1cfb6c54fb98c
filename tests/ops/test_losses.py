import jax
import numpy as np
from scipy import special, stats

from morec_jax.ops import losses


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def test_equation_10_and_its_density():
    mean, log_variance, noise = normal(3, 4), normal(3, 4, seed=1), normal(3, 2, 4)
    sample, log_density = losses.gaussian_sample(mean, log_variance, noise)
    deviation = np.sqrt(np.exp(log_variance))[:, None]
    np.testing.assert_allclose(sample, mean[:, None] + deviation * noise, atol=1e-6)
    expected = stats.norm.logpdf(sample, mean[:, None], deviation).sum(-1)
    np.testing.assert_allclose(log_density, expected, rtol=1e-5)


def test_equation_11_is_hard_forward_and_tempered_backward():
    logits, gumbel, values = (normal(5, seed=seed) for seed in range(3))
    np.testing.assert_allclose(
        losses.gumbel_softmax(logits, gumbel, 0.5), np.eye(5)[np.argmax(logits + gumbel)]
    )
    gradient = jax.grad(lambda x: losses.gumbel_softmax(x, gumbel, 0.5) @ values)(logits)
    soft = special.softmax((logits + gumbel) / 0.5)
    np.testing.assert_allclose(gradient, soft * (values - soft @ values) / 0.5, atol=1e-5)


def test_item_targets_and_the_state_value_add_up_to_the_return():
    mask = np.array([[1, 1, 1], [1, 0, 0]], bool)
    rewards, future, value = normal(2, 3, 2) * mask[..., None], normal(2, 2), normal(2, 2, seed=1)
    targets = losses.item_targets(rewards, mask, future, value)
    np.testing.assert_allclose(targets.sum(1) + value, rewards.sum(1) + future, atol=1e-6)
    assert not targets[1, 1:].any()


def test_equation_19():
    logged, others = 50 * normal(2, 3), 50 * normal(2, 6)
    expected = [
        [special.logsumexp([value, *row]) - value for value in values]
        for values, row in zip(logged, others, strict=True)
    ]
    np.testing.assert_allclose(losses.conservative_gap(logged, others), expected, atol=1e-4)


def test_equation_15_raises_alpha_when_entropy_is_below_target():
    assert jax.grad(losses.temperature_loss)(0.0, np.float32([1, 2]), 2.5) == -1


def test_effective_sample_share():
    weights = np.float32([[3, 1, 0]])
    np.testing.assert_allclose(losses.effective_sample_share(weights, weights > 0), 16 / 10 / 2)
