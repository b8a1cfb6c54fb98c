"""Categorical draws by inverse CDF: two random numbers a draw, where Gumbel takes one a class."""

import math

import chex
import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

_MAX_FLAT = 64


def logsumexp(logits: jax.Array) -> jax.Array:
    """Over the last axis; -inf for a row of -inf. Unlike JAX's, it fuses with a matmul on CPU."""
    peak = _finite_max(logits)
    return jnp.log(jnp.exp(logits - peak).sum(-1)) + peak[..., 0]


def draw(logits: jax.Array, uniforms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Draws from softmax(logits [B, C]) with uniforms [B, 2]: classes [B], log-probabilities [B].

    A long row is drawn in two steps, a group and then a member, so that float32 never has to
    resolve more than about sqrt(C) intervals. A row of -inf gives class 0 at -inf.
    """
    chex.assert_rank(logits, 2)
    batch, classes = logits.shape
    chex.assert_shape(uniforms, (batch, 2))
    shifted = logits - _finite_max(logits)
    weights = jnp.exp(shifted)
    if classes <= _MAX_FLAT:
        choice, total = _invert_cdf(weights, uniforms[:, 0])
    else:
        width = 1 << math.ceil(math.log2(classes) / 2)
        groups = jnp.pad(weights, ((0, 0), (0, -classes % width))).reshape(batch, -1, width)
        group, total = _invert_cdf(groups.sum(-1), uniforms[:, 0])
        member, _ = _invert_cdf(take(groups, group), uniforms[:, 1])
        choice = group * width + member
    # The peak weighs 1, so only an empty row's total is raised.
    return choice, take(shifted, choice) - jnp.log(jnp.maximum(total, 1))


def take(rows: jax.Array, index: jax.Array) -> jax.Array:
    """rows[b, index[b]] for every b."""
    return jax.vmap(lambda row, i: row.at[i].get(mode="clip", wrap_negative_indices=False))(
        rows, index
    )


def select_top_k(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """`jax.lax.top_k` on a row-major operand.

    XLA's GPU kernel for k <= 16 reads its operand as row-major, but layout assignment does not
    enforce that. A transposed kernel output reaches it column-major, and the result is wrong.
    """
    return jax.lax.top_k(with_layout_constraint(scores, Layout(tuple(range(scores.ndim)))), k)


def _finite_max(logits: jax.Array) -> jax.Array:
    return jnp.maximum(logits.max(-1, keepdims=True), jnp.finfo(logits.dtype).min)


def _invert_cdf(weights: jax.Array, uniform: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The class whose interval holds `uniform`, and the total weight."""
    index = jnp.arange(weights.shape[-1], dtype=weights.dtype)
    # A triangular matmul is faster than cumsum on short rows.
    below = jnp.matmul(weights, (index[:, None] < index).astype(index.dtype), precision="highest")
    total = below[:, -1] + weights[:, -1]
    # However the sums round, a class without weight is never reached.
    reached = (below <= (uniform * total)[:, None]) & (weights > 0)
    return jnp.where(reached, index, 0).max(-1).astype(jnp.int32), total
