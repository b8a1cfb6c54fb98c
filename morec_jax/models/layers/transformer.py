"""Short-term interest: self-attention over the recent history (Eq. 4-5)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from morec_jax.models.layers.common import MLP
from morec_jax.types import Array

MASKED = -1e9  # finite, so that an empty history gives no NaN


class SelfAttention(nn.Module):
    """The weights of one layer of MultiHeadAttention(H) + H, multiplied out head by head.

    Head h attends by softmax(x P_h x^T) and adds (attention x) C_h. On a short history this form
    is a few large matrix products, with no transposes between heads and positions.
    """

    heads: int

    @nn.compact
    def __call__(self, width: int) -> tuple[jax.Array, jax.Array]:
        """The probes P [D, heads * D] and the carriers C [heads * D, D]."""
        shape = (self.heads, width, width // self.heads)
        start = nn.initializers.normal(width**-0.5)
        query, key, value, output = (
            self.param(name, start, shape) for name in ("query", "key", "value", "output")
        )
        probes = jnp.einsum("hde,hfe->dhf", query, key) * shape[-1] ** -0.5
        carriers = jnp.einsum("hde,hfe->hdf", value, output)
        return probes.reshape(width, -1), carriers.reshape(-1, width)


def _attention(x: Array, bias: Array, probes: Array) -> jax.Array:
    """x [B, L, D], bias [B, L] -> each position's and head's weights [B, L * heads, L]."""
    probed = (x.reshape(-1, x.shape[-1]) @ probes).reshape(len(x), -1, x.shape[-1])
    return jax.nn.softmax(jnp.einsum("bqd,bld->bql", probed, x) + bias[:, None])


def last_position(x: Array, bias: Array, layers: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
    """Eq. 4's H_M[-1]: x [B, L, D], bias [B, L] -> [B, D].

    Only the last position is wanted, and the layer below it is linear in x once its attention is
    known. So the top layer reads through that one, whose L outputs are never formed.
    """
    batch, length, width = x.shape
    for probes, carriers in layers[:-2]:
        x = x + (_attention(x, bias, probes) @ x).reshape(batch, length, -1) @ carriers

    # The top layer's input j is the sum over routes r of (routes[j, r] @ x) @ carriers[r].
    routes = jnp.broadcast_to(jnp.eye(length), (batch, length, length))
    carriers = jnp.eye(width)
    if len(layers) > 1:
        attention = _attention(x, bias, layers[-2][0]).reshape(batch, length, -1)
        routes = jnp.concatenate([routes, attention], -1)
        carriers = jnp.concatenate([carriers, layers[-2][1]])

    def read(weights: Array) -> jax.Array:
        """Mixtures of routes [B, Q, routes * L] -> [B, Q, D]."""
        mixed = weights.reshape(batch, -1, length) @ x
        return mixed.reshape(batch, weights.shape[1], -1) @ carriers

    top_probes, top_carriers = layers[-1]
    last = read(routes[:, -1:])[:, 0]
    probed = (last @ top_probes).reshape(batch, -1, width) @ carriers.T
    along_routes = jnp.einsum("bqd,bld->bql", probed.reshape(batch, -1, width), x)
    scores = jnp.einsum("bqr,bjr->bqj", along_routes.reshape(*probed.shape[:2], -1), routes)
    attended = read(jax.nn.softmax(scores + bias[:, None]) @ routes)
    return last + attended.reshape(batch, -1) @ top_carriers


class SequenceEncoder(nn.Module):
    """h_seq. With no layers, the history's mean takes the place of the attention's output."""

    layers: int
    heads: int

    @nn.compact
    def __call__(self, items: Array, feedback: Array, mask: Array) -> jax.Array:
        """items [B, L, D], feedback [B, L, F], mask [B, L] -> [B, D]."""
        length, width = items.shape[1:]
        small = nn.initializers.normal(0.02)
        gain = self.param("feedback_gain", nn.initializers.ones, (feedback.shape[-1], width))
        shift = self.param("feedback_shift", small, (feedback.shape[-1], width))
        # With the events along its columns, the weights' gradient needs no large transpose.
        signals = feedback.reshape(-1, feedback.shape[-1]).T
        scale, offset = (
            jnp.einsum("fn,fd->nd", signals, w).reshape(items.shape) for w in (gain, shift)
        )
        x = items * (1 + scale) + offset
        if self.layers:
            layers = [SelfAttention(self.heads)(width) for _ in range(self.layers)]
            positions = self.param("positions", small, (length, width))
            summary = last_position(x + positions, jnp.where(mask, 0, MASKED), layers)
        else:
            summary = x.sum(1) / jnp.maximum(mask.sum(1, keepdims=True), 1)
        return nn.LayerNorm(epsilon=1e-3)(MLP((width, width))(summary))
