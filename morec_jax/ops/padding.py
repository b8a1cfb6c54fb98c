"""Pads arrays to a few sizes, because every new shape costs a compilation."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def rounded_up(count: int, steps: int = 4) -> int:
    """The next of `steps` sizes per doubling."""
    unit = max((1 << int(count).bit_length()) // (2 * steps), 1)
    return -(-count // unit) * unit


def pad_rows(array: np.ndarray, rows: int) -> np.ndarray:
    """Repeats the last row up to `rows`."""
    return np.concatenate([array, np.repeat(array[-1:], rows - len(array), 0)])


def in_batches(function: Callable[[np.ndarray], Any], count: int, sizes: tuple[int, ...]) -> Any:
    """Calls `function` on row numbers 0..count, in batches of one of `sizes`; joins the results."""
    size = next((size for size in sizes if count <= 2 * size), sizes[-1])
    results = [
        function(np.minimum(np.arange(start, start + size), count - 1))
        for start in range(0, count, size)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
