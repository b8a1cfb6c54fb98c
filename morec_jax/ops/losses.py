"""Losses and distributions of sections 3.3 and 3.5, on arrays that know no network."""

import math

import chex
import jax
import jax.numpy as jnp

from morec_jax.types import Array


def gaussian_sample(mean: Array, log_variance: Array, noise: Array) -> tuple[Array, Array]:
    """Eq. 10 and its log-density. Moments [B, D], noise [B, K, D] -> [B, K, D], [B, K]."""
    chex.assert_equal_shape([mean, log_variance])
    sample = mean[:, None] + jnp.exp(0.5 * log_variance)[:, None] * noise
    return sample, -0.5 * jnp.sum(noise**2 + log_variance[:, None] + jnp.log(2 * jnp.pi), -1)


def gumbel_softmax(logits: Array, gumbel: Array, temperature: float) -> jax.Array:
    """Eq. 11, straight-through: a one-hot draw [..., M] with the tempered softmax's gradient."""
    chex.assert_equal_shape([logits, gumbel])
    soft = jax.nn.softmax((logits + gumbel) / temperature)
    hard = jax.nn.one_hot(jnp.argmax(logits + gumbel, -1), logits.shape[-1])
    return hard + (soft - jax.lax.stop_gradient(soft))


def item_targets(rewards: Array, mask: Array, future: Array, state_value: Array) -> jax.Array:
    """Splits Eq. 18 over a slate: each item's reward, plus an equal share of the surprise in the
    future. The targets and the state value add up to the slate's n-step return.

    rewards [B, K, R], mask [B, K], future and state_value [B, R] -> [B, K, R].
    """
    chex.assert_equal_shape([future, state_value])
    share = (future - state_value) / jnp.maximum(mask.sum(-1, keepdims=True), 1)
    return jnp.asarray(rewards + share[:, None]) * mask[..., None]


def conservative_gap(logged: Array, others: Array) -> jax.Array:
    """Eq. 19's bracket: log-sum-exp over the logged action and sampled ones, less the logged value.

    logged [..., K], others [..., M] -> [..., K].
    """
    chex.assert_equal_shape_prefix([logged, others], logged.ndim - 1)
    return jax.nn.softplus(jax.nn.logsumexp(others, -1, keepdims=True) - logged)


def weigh_cross_entropy(cross_entropy: Array, weights: Array, class_count: int) -> jax.Array:
    """weights * cross_entropy, so that an item's optimal probability follows its total weight.

    A negative weight stops lowering an item at e^-3 times the uniform probability, which bounds
    the loss.
    """
    chex.assert_equal_shape([cross_entropy, weights])
    limit = jnp.where(weights < 0, math.log(class_count) + 3, jnp.inf)
    return jnp.minimum(cross_entropy, limit) * weights


def double_q(online: Array, target: Array) -> jax.Array:
    """The target network's value of the action that the online one prefers: [B, M] -> [B]."""
    chex.assert_equal_shape([online, target])
    return jnp.take_along_axis(target, online.argmax(-1, keepdims=True), -1)[:, 0]


def temperature_loss(log_alpha: Array, entropy: Array, target_entropy: float) -> jax.Array:
    """Eq. 15 in log alpha, so that the step does not vanish with alpha."""
    return jnp.mean(log_alpha * jax.lax.stop_gradient(entropy - target_entropy))


def effective_sample_share(weights: Array, mask: Array) -> jax.Array:
    """Kish's effective sample size of the weights, over their count."""
    return jnp.sum(weights) ** 2 / (jnp.sum(weights**2) * jnp.sum(mask))
