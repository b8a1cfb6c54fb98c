"""Time-bounded neighbour sampling on the user-item graph, in bulk, in NumPy."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from morec_jax.data.log import PAD
from morec_jax.data.ranges import offsets_of, search_ranges


@dataclass(frozen=True)
class Adjacency:
    """Edges in compressed rows, each node's in time order."""

    offsets: np.ndarray  # [nodes + 1]
    target: np.ndarray  # [edges]
    time_ms: np.ndarray  # [edges]

    @classmethod
    def from_edges(
        cls, source: np.ndarray, target: np.ndarray, time_ms: np.ndarray, num_nodes: int
    ) -> Self:
        order = np.lexsort((time_ms, source))
        offsets = offsets_of(np.bincount(source, minlength=num_nodes))
        return cls(offsets, target[order], time_ms[order])

    def sample(
        self, nodes: np.ndarray, before_ms: np.ndarray, window_ms: int, count: int, seed: int
    ) -> np.ndarray:
        """Up to `count` edges of each node [R] from the window before its time -> [R, count].

        Systematic sampling: no edge twice, and each with the same chance. The draw is a hash of
        the seed, the time and the degree, so it does not depend on what else is sampled with it.
        """
        if not len(self.target):
            return np.full((len(nodes), count), PAD, np.int32)
        starts, ends = self.offsets.take([nodes, nodes + 1], mode="clip")  # added nodes: no edges
        last = search_ranges(self.time_ms, starts, ends, before_ms)
        first = search_ranges(self.time_ms, starts, last, before_ms - window_ms)
        degree = last - first
        stride = np.maximum(degree, count)[:, None]
        shift = _hash(_hash(before_ms + seed) + degree)[:, None] % stride
        picks = (np.arange(count) * stride + shift) // count
        sampled = self.target.take(first[:, None] + picks, mode="clip")
        return np.where(picks < degree[:, None], sampled, PAD).astype(np.int32)


def _hash(values: np.ndarray) -> np.ndarray:
    """Scrambles int64 values into 31 bits."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return (mixed >> np.uint64(33)).astype(np.int64)
