"""Greedy slates from FAISS's exact inner-product search."""

import faiss
import numpy as np


class FaissSearch:
    """Gives the slates of `greedy_slates`. Building the index is not part of a call."""

    def __init__(self, table: np.ndarray) -> None:
        self._index = faiss.IndexFlatIP(table.shape[1])
        self._index.add(table)

    def __call__(self, queries: np.ndarray, k: int) -> np.ndarray:
        """queries [B, K, D] or [B, 1, D] -> items [B, K]."""
        batch, slots, dim = queries.shape
        best = self._index.search(queries.reshape(-1, dim), k)[1].reshape(batch, slots, k)
        if slots == 1:
            return best[:, 0]
        # Fewer than k items are taken before any slot, so its k best hold one that is free.
        items = np.empty((batch, k), np.int64)
        for slot in range(k):
            taken = (best[:, slot, :, None] == items[:, None, :slot]).any(-1)
            items[:, slot] = best[np.arange(batch), slot, taken.argmin(-1)]
        return items
