"""A catalog's scores, pooled to one number for each block of consecutive items."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from morec_jax.ops import hopper
from morec_jax.ops.categorical import logsumexp, take

Pool = Callable[[jax.Array], jax.Array]

# By default accelerators round a matmul's inputs, and the draws would no longer be exact.
_PRECISION = "highest"


class Budget(NamedTuple):
    """How much is scored at once."""

    scores: int
    items: int  # A catalog up to this size is scored in one piece.
    chunk: int  # A larger one is read at most this many items at a time,
    queries: int  # and at most this many queries share each read.


# A CPU should stay in its last-level cache; an accelerator should launch few kernels.
_CPU = Budget(scores=1 << 21, items=1 << 16, chunk=1 << 14, queries=512)
_ACCELERATOR = Budget(scores=1 << 26, items=1 << 18, chunk=1 << 18, queries=4096)
_MAX_FUSED_SCORES = 1 << 32  # per tile; bounds the exclusion bitmask at 512 MB


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Static sizes: a batch is cut into tiles, the catalog into chunks, a chunk into blocks."""

    slates: int  # per tile
    chunks: int
    chunk_blocks: int
    block_items: int
    is_fused: bool = False  # pooled by the Hopper kernel

    @classmethod
    def plan(
        cls, shape: tuple[int, ...], items: int, k: int, largest_block: int, may_fuse: bool
    ) -> "Tiling":
        """For queries of `shape` [B, Q, D]."""
        batch, queries_per_slate, dim = shape
        budget = _CPU if jax.default_backend() == "cpu" else _ACCELERATOR
        if items <= budget.items:
            queries = max(budget.scores // items, 64)
            block_items = _power_of_two(math.sqrt(items), 16, 256)
        else:
            queries = budget.queries
            # Each of the k slots scores a block again: keep that a small part of the work.
            block_items = _power_of_two(math.sqrt(items / k), 16, 512)
        block_items = min(block_items, largest_block)
        slates = _even_share(batch, queries // queries_per_slate)
        may_fuse &= items > budget.items and largest_block >= hopper.BLOCK_ITEMS
        if may_fuse and hopper.is_suitable(slates * queries_per_slate, dim):
            slates = _even_share(
                batch, min(slates, _MAX_FUSED_SCORES // (items * queries_per_slate))
            )
            return cls(slates, -(-items // hopper.BLOCK_ITEMS), 1, hopper.BLOCK_ITEMS, True)
        blocks = -(-items // block_items)
        chunk_blocks = blocks
        if items > budget.items:
            chunk_items = min(budget.scores // (slates * queries_per_slate), budget.chunk)
            chunk_blocks = _even_share(blocks, chunk_items // block_items)
        return cls(slates, -(-blocks // chunk_blocks), chunk_blocks, block_items)


class BlockScores:
    """queries [B, Q, D] @ table.T, with the items in exclude [B, X] at -inf.

    A small catalog's scores are kept; a large one's are computed as they are asked for.
    """

    def __init__(
        self, queries: jax.Array, table: jax.Array, exclude: jax.Array, tiling: Tiling
    ) -> None:
        self._queries, self._table, self._exclude, self._tiling = queries, table, exclude, tiling
        self.block_items = tiling.block_items
        self._kept = self._chunk(0) if tiling.chunks == 1 else None

    def pooled(self, pool: Pool) -> jax.Array:
        """One pass over the table: [B, Q, blocks]."""
        batch, queries, _ = self._queries.shape
        if self._kept is not None:
            pooled = pool(self._kept)
        elif self._tiling.is_fused:
            is_max = pool is not logsumexp
            pooled = hopper.pool_blocks(self._queries, self._table, self._exclude, is_max)
        else:
            parts = jax.lax.map(lambda i: pool(self._chunk(i)), jnp.arange(self._tiling.chunks))
            pooled = jnp.moveaxis(parts, 0, 2).reshape(batch, queries, -1)
        full, rest = divmod(len(self._table), self.block_items)
        if not rest:
            return pooled[..., :full]
        last = pool(self.block(jnp.full(batch, full)))
        return jnp.concatenate([pooled[..., :full], last[..., None]], -1)

    def block(self, index: jax.Array) -> jax.Array:
        """The scores [B, Q, block_items] of block index [B]; -inf past the end of the table."""
        first = index[:, None] * self.block_items
        ids = first + jnp.arange(self.block_items)
        if self._kept is not None:
            scores = jax.vmap(take, (1, None), 1)(self._kept, index)
        else:
            scores = jnp.matmul(self._queries, self._rows(ids).mT, precision=_PRECISION)
            scores = mask(scores, self._exclude - first)
        return jnp.where(ids[:, None] < len(self._table), scores, -jnp.inf)

    def _chunk(self, index: jax.Array | int) -> jax.Array:
        """[B, Q, chunk_blocks, block_items]; past the end of the table, the last item repeats."""
        batch, queries, dim = self._queries.shape
        size = self._tiling.chunk_blocks * self.block_items
        rows = self._rows(index * size + jnp.arange(size))
        # In this form, unlike an einsum, a single query can read the table in place on CPU.
        scores = jnp.matmul(self._queries.reshape(-1, dim), rows.T, precision=_PRECISION)
        scores = mask(scores.reshape(batch, queries, size), self._exclude - index * size)
        return scores.reshape(batch, queries, -1, self.block_items)

    def _rows(self, ids: jax.Array) -> jax.Array:
        rows = self._table.at[ids].get(mode="clip", wrap_negative_indices=False)
        return rows.astype(self._queries.dtype)


def mask(scores: jax.Array, places: jax.Array) -> jax.Array:
    """scores [B, Q, C] with -inf at places [B, X]. Places outside [0, C) are ignored."""

    def mask_slate(scores: jax.Array, places: jax.Array) -> jax.Array:
        return scores.at[:, places].set(-jnp.inf, mode="drop", wrap_negative_indices=False)

    return jax.vmap(mask_slate)(scores, places)


def _power_of_two(near: float, low: int, high: int) -> int:
    return 1 << round(math.log2(min(max(near, low), high)))


def _even_share(total: int, limit: int) -> int:
    """The smallest size that covers `total` in as few parts as size `limit` does."""
    parts = -(-total // max(limit, 1))
    return -(-total // parts)
