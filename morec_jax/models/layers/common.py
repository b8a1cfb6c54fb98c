"""Small building blocks."""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from morec_jax.types import Array


class MLP(nn.Module):
    """Dense layers with ReLU between them. `output_scale` sets the last layer's initial size."""

    widths: Sequence[int]
    output_scale: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> jax.Array:
        for width in self.widths[:-1]:
            x = nn.relu(nn.Dense(width)(x))
        start = nn.initializers.variance_scaling(self.output_scale**2, "fan_in", "uniform")
        return nn.Dense(self.widths[-1], kernel_init=start)(x)


class ColumnDense(nn.Module):
    """[features, N] -> [N, width], from zero. In this layout its gradient needs no transpose."""

    width: int

    @nn.compact
    def __call__(self, x: Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.zeros, (len(x), self.width))
        return jnp.einsum("fn,fd->nd", x, kernel)


def twin(module: type[nn.Module]) -> Any:
    """Two networks with their own parameters, run as one: outputs gain a leading axis of 2."""
    return nn.vmap(
        module, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=None, axis_size=2
    )


def dropout(x: Array, rate: float, keys: Array | None, axis: int = 0) -> jax.Array:
    """With one key for each example along `axis`, so that devices do not matter; no keys: none."""
    if keys is None:
        return jnp.asarray(x)
    shape = x.shape[:axis] + x.shape[axis + 1 :]

    def draw(key: Array) -> jax.Array:
        """A byte for each value takes a quarter of the random numbers."""
        words = jax.random.bits(key, (-(-math.prod(shape) // 4),), jnp.uint32)
        return words.view(jnp.uint8)[: math.prod(shape)].reshape(shape)

    return x * (jax.vmap(draw, out_axes=axis)(keys) >= 256 * rate) / (1 - rate)
