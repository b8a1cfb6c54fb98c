"""Exact slates from a softmax over the whole catalog, without holding its scores.

One pass pools the scores of each block of items. Each slot then picks a block, picks an item in
it, and pools that block again without the item. Pooling by log-sum-exp and picking by a draw gives
the law of Gumbel top-K; pooling by max and picking by argmax gives the greedy slate.
"""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from morec_jax.ops import categorical, hopper
from morec_jax.ops.blocks import BlockScores, Tiling, mask
from morec_jax.ops.categorical import select_top_k, take

Slates = tuple[jax.Array, jax.Array]

_MAX_PARALLEL_SLOTS = 16  # the largest k of XLA's top-k kernel for GPUs


class Groups(NamedTuple):
    """Discourages several items of one group in a slate, at no cost to exactness.

    The table is laid out in equal runs of rows, a power of two long, each within one group. No
    block then straddles two groups, so the penalty only shifts the blocks' pooled scores.
    """

    of_run: jax.Array  # int32 [runs]; a negative group is never penalised
    penalty: jax.Array  # [B], taken off an item's score for each earlier slot of its group


@functools.partial(jax.jit, static_argnames="k")
def sample_slates(
    key: jax.Array,
    queries: jax.Array,
    table: jax.Array,
    exclude: jax.Array | None = None,
    *,
    k: int | None = None,
    groups: Groups | None = None,
) -> Slates:
    """Draws each slot from softmax(query @ table.T) over the items not yet chosen or excluded.

    Args:
      key: a random key.
      queries: [B, K, D], one per slot; or [B, 1, D], shared by `k` slots at the cost of one.
      table: [N, D] item vectors.
      exclude: [B, X] item ids, padded with -1. Repeats are fine.
      k: the static slate size, by default K.
      groups: a penalty on repeating a group of items.

    Returns:
      Items, int32 [B, K], and their conditional log-probabilities, float32 [B, K], which carry no
      gradient. Where no item is left they are -1 and 0.
    """
    return fill_slates(key, queries, table, exclude, k, groups)


@functools.partial(jax.jit, static_argnames="k")
def greedy_slates(
    queries: jax.Array,
    table: jax.Array,
    exclude: jax.Array | None = None,
    *,
    k: int | None = None,
    groups: Groups | None = None,
) -> jax.Array:
    """Gives each slot the best item left, or -1: int32 [B, K]. Arguments as in `sample_slates`."""
    return fill_slates(None, queries, table, exclude, k, groups)[0]


def fill_slates(
    key: jax.Array | None,
    queries: jax.Array,
    table: jax.Array,
    exclude: jax.Array | None,
    k: int | None,
    groups: Groups | None,
    axis: str | None = None,
) -> Slates:
    """`sample_slates`, greedy without a key. Under mesh `axis`, `table` is this device's shard."""
    chex.assert_rank([queries, table], [3, 2])
    batch, slots, dim = queries.shape
    chex.assert_shape(table, (None, dim))
    exclude = jnp.zeros((batch, 0), jnp.int32) if exclude is None else exclude
    chex.assert_shape(exclude, (batch, None))
    chex.assert_type(exclude, int)
    k = slots if k is None else k
    if k < 0 or slots not in (1, k):
        raise ValueError(f"Cannot fill k={k} slots from {slots} queries a slate: give 1 or k.")
    if 0 in (batch, k, len(table)):
        return jnp.full((batch, k), -1, jnp.int32), jnp.zeros((batch, k), jnp.float32)

    queries, table = jax.lax.stop_gradient((queries.astype(jnp.float32), table))
    exclude = exclude.astype(jnp.int32)
    if axis is not None:
        exclude -= jax.lax.axis_index(axis) * len(table)
    # Two uniforms for each of a slot's picks: the block, the item and, if any, the shard.
    picks = 2 if axis is None else 3
    uniforms = None if key is None else jax.random.uniform(key, (batch, k, picks, 2), jnp.float32)
    may_fuse = axis is None and (hopper.FUSES_EXCLUSIONS or not exclude.size)
    plan = functools.partial(Tiling.plan, queries.shape, len(table), k, may_fuse=may_fuse)
    if groups is None:
        tiling, penalty, block_group = plan(largest_block=512), None, None
    else:
        runs = groups.of_run
        if axis is not None:
            runs = runs.reshape(jax.lax.axis_size(axis), -1)[jax.lax.axis_index(axis)]
        run = len(table) // len(runs)
        if run * len(runs) != len(table) or run & (run - 1):
            raise ValueError(f"{len(table)} rows are not {len(runs)} runs of a power of two.")
        tiling = plan(largest_block=min(run, 512))
        penalty = groups.penalty.astype(jnp.float32)
        block_group = jnp.repeat(runs, run // tiling.block_items)

    def cut(array: jax.Array) -> jax.Array:
        padding = [(0, -batch % tiling.slates)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(tiles, tiling.slates, *array.shape[1:])

    def fill(tile: tuple[jax.Array, ...]) -> Slates:
        index, queries, exclude, uniforms, penalty = tile
        scores = BlockScores(queries, table, exclude, tiling)
        if slots == 1 and axis is None and groups is None:
            if key is None:
                return _select_best(scores, k)
            # On a GPU, the loop over slots is bound by kernel launches.
            if _is_gpu() and tiling.chunks > 1 and k <= _MAX_PARALLEL_SLOTS:
                return _sample_gumbel_top_k(scores, jax.random.fold_in(key, index), k)
        by_block = None if block_group is None else Groups(block_group, penalty)
        return _slot_by_slot(scores, uniforms, by_block, k, axis, len(table))

    tiles = -(-batch // tiling.slates)
    arguments = jax.tree.map(cut, (queries, exclude, uniforms, penalty))
    items, values = jax.lax.map(fill, (jnp.arange(tiles), *arguments))
    items, values = items.reshape(-1, k)[:batch], values.reshape(-1, k)[:batch]
    empty = values == -jnp.inf
    return jnp.where(empty, -1, items).astype(jnp.int32), jnp.where(empty, 0, values)


def _slot_by_slot(
    scores: BlockScores,
    uniforms: jax.Array | None,
    groups: Groups | None,
    k: int,
    axis: str | None,
    shard_items: int,
) -> Slates:
    """Items and their log-probabilities (scores, if greedy); -inf where no item is left."""
    pool = _max if uniforms is None else categorical.logsumexp
    pooled = scores.pooled(pool)
    batch, queries, _ = pooled.shape

    def fill_slot(slot: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        pooled, penalties, chosen, values = state

        def pick(logits: jax.Array, level: int) -> tuple[jax.Array, jax.Array]:
            if uniforms is None:
                return logits.argmax(-1).astype(jnp.int32), logits.max(-1)
            return categorical.draw(logits, uniforms[:, slot, level])

        query = slot % queries
        block, block_value = pick(pooled[:, query] - penalties, 0)
        first = block * scores.block_items
        members = mask(scores.block(block), chosen - first[:, None])
        place, value = pick(members[:, query], 1)
        if uniforms is not None:
            value += block_value
        else:
            value = block_value
        group = None if groups is None else groups.of_run[block]
        if axis is not None:
            # Every shard has proposed an item. All pick the same shard, and the rest withdraw.
            totals = jax.lax.all_gather(pool(pooled[:, query] - penalties), axis, axis=1)
            shard, shard_value = pick(totals, 2)
            won = shard == jax.lax.axis_index(axis)
            place = jnp.where(won, place, -1 - first)
            value = jnp.where(won, value if uniforms is None else value + shard_value, 0)
            group = None if group is None else jax.lax.psum(jnp.where(won, group, 0), axis)
        if groups is not None and group is not None:
            is_same = (groups.of_run == group[:, None]) & (groups.of_run >= 0)
            penalties += groups.penalty[:, None] * is_same
        rest = jnp.where(jnp.arange(scores.block_items) == place[:, None, None], -jnp.inf, members)
        pooled = pooled.at[jnp.arange(batch), :, block].set(pool(rest))
        chosen, values = chosen.at[:, slot].set(first + place), values.at[:, slot].set(value)
        return pooled, penalties, chosen, values

    penalties = jnp.zeros(() if groups is None else (batch, pooled.shape[-1]), jnp.float32)
    slate = jnp.full((batch, k), -1, jnp.int32), jnp.zeros((batch, k), jnp.float32)
    *_, items, values = jax.lax.fori_loop(0, k, fill_slot, (pooled, penalties, *slate))
    if axis is None:
        return items, values
    items = jnp.where(items < 0, 0, items + jax.lax.axis_index(axis) * shard_items)
    return jax.lax.psum((items, values), axis)


def _select_best(scores: BlockScores, k: int) -> Slates:
    """A shared query's k best items and scores, at once: they lie in its k best blocks."""
    pooled = scores.pooled(_max)[:, 0]
    # In catalog order, so that ties go to the lower id, as they do slot by slot.
    blocks = jnp.sort(select_top_k(pooled, min(k, pooled.shape[-1]))[1])
    members = _score_blocks(scores, blocks).reshape(len(pooled), -1)
    missing = max(k - members.shape[-1], 0)
    members = jnp.pad(members, ((0, 0), (0, missing)), constant_values=-jnp.inf)
    values, indices = select_top_k(members, k)
    return _get_item_ids(scores, blocks, indices), values


def _sample_gumbel_top_k(scores: BlockScores, key: jax.Array, k: int) -> Slates:
    """A shared query's k draws and log-probabilities, without a loop over slots.

    A block's largest perturbed score is its log-sum-exp plus Gumbel noise, so only the k best
    blocks need noise for each item, conditioned on that maximum.
    """
    block_key, item_key = jax.random.split(key)
    draw_noise = functools.partial(jax.random.gumbel, dtype=jnp.float32, mode="high")
    pooled = scores.pooled(categorical.logsumexp)[:, 0]
    maxima, blocks = select_top_k(pooled + draw_noise(block_key, pooled.shape), k)
    members = _score_blocks(scores, blocks)
    perturbed = members + draw_noise(item_key, members.shape)
    log_delays = jnp.log(-jnp.expm1(perturbed - perturbed.max(-1, keepdims=True))) - perturbed
    perturbed = jnp.where(
        members > -jnp.inf, -jnp.logaddexp(-maxima[..., None], log_delays), members
    )
    members = members.reshape(len(pooled), -1)
    indices = select_top_k(perturbed.reshape(members.shape), k)[1]
    chosen = take(members, indices)
    unchosen = jnp.concatenate([mask(pooled[:, None], blocks), mask(members[:, None], indices)], -1)
    totals = jnp.logaddexp(categorical.logsumexp(unchosen), jax.lax.cumlogsumexp(chosen, 1, True))
    log_probs = jnp.where(chosen > -jnp.inf, chosen - totals, chosen)
    return _get_item_ids(scores, blocks, indices), log_probs


def _score_blocks(scores: BlockScores, blocks: jax.Array) -> jax.Array:
    """A shared query's scores [B, K, block_items] in blocks [B, K]."""
    batch_size = _MAX_PARALLEL_SLOTS if _is_gpu() else None
    return jax.lax.map(scores.block, blocks.T, batch_size=batch_size)[:, :, 0].swapaxes(0, 1)


def _get_item_ids(scores: BlockScores, blocks: jax.Array, indices: jax.Array) -> jax.Array:
    block, offset = jnp.divmod(indices, scores.block_items)
    return take(blocks, block) * scores.block_items + offset


def _is_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _max(scores: jax.Array) -> jax.Array:
    return scores.max(-1)
