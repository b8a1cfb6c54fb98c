"""A Mosaic GPU kernel for Hopper chips that pools a catalog's scores without ever storing them."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from morec_jax.types import Array

BLOCK_ITEMS = 128
# Policies pass exclusions. They use the XLA path until `benchmarks.gpu` has passed on a GPU.
FUSES_EXCLUSIONS = False
_TILE = 64  # queries in one matrix instruction
_WARPGROUPS = 2  # they share a block, so that one multiplies while the others exponentiate
_ALIGNMENT = 32  # columns in one swizzled shared-memory tile
_WORD_BITS = 32
_MAX_DIM = 192  # a block and the warpgroups' query tiles must fit in 227 KB of shared memory
_MIN_QUERIES = 192  # below this, splitting the table costs more than the kernel saves


def is_available() -> bool:
    return getattr(jax.local_devices()[0], "compute_capability", "") == "9.0"


def is_suitable(query_count: int, dim: int) -> bool:
    return is_available() and query_count >= _MIN_QUERIES and dim <= _MAX_DIM


def _split_bfloat16(values: Array) -> tuple[jax.Array, jax.Array]:
    """High and low bfloat16 parts of values [R, D], with D zero-padded to `_ALIGNMENT`."""
    values = jnp.pad(values.astype(jnp.float32), ((0, 0), (0, -values.shape[1] % _ALIGNMENT)))
    high = jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    return high.astype(jnp.bfloat16), (values - high).astype(jnp.bfloat16)


def pack_exclusions(exclude: Array, word_count: int) -> jax.Array:
    """A bitmask, int32 [word_count, B], of the ids in exclude [B, X]. Other ids are ignored."""
    ids = jnp.sort(exclude)
    # Adding bits equals OR only if each id is added once.
    is_first = jnp.diff(ids, prepend=-1) != 0
    bits = is_first.astype(jnp.int32) << (ids % _WORD_BITS)
    words = jnp.zeros((word_count, len(ids)), jnp.int32)
    index = ids // _WORD_BITS, jnp.arange(len(ids))[:, None]
    return words.at[index].add(bits, mode="drop", wrap_negative_indices=False)


def pool_blocks(queries: Array, table: Array, exclude: Array, is_max: bool) -> jax.Array:
    """The max or the log-sum-exp of queries [B, Q, D] @ table.T over each whole block, without the
    items in exclude [B, X]: [B, Q, blocks].

    high . high + high . low + low . high gives a product to about 16 bits. Exclusions are a bitmask
    applied to the scores in registers, so the kernel's time does not depend on X.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as gpu

    (batch, slots, dim), block_count = queries.shape, len(table) // BLOCK_ITEMS
    block_words, has_exclusions = BLOCK_ITEMS // _WORD_BITS, exclude.size > 0
    padding = (0, -batch % _TILE)
    row_count = batch + padding[1]
    tile_count = slots * row_count // _TILE
    warpgroups = min(_WARPGROUPS, tile_count)
    # In base 2 an exponential is one instruction.
    scale = 1 if is_max else math.log2(math.e)
    # Slot-major, so that a tile's rows are consecutive columns of the bitmask.
    queries = jnp.pad(scale * queries, (padding, (0, 0), (0, 0))).swapaxes(0, 1).reshape(-1, dim)
    operands = [_split_bfloat16(queries), _split_bfloat16(table[: block_count * BLOCK_ITEMS])]
    exclude = jnp.pad(exclude, (padding, (0, 0)))
    bitmask = [pack_exclusions(exclude, block_count * block_words)] if has_exclusions else []

    def run_kernel(*refs: Any) -> None:
        query_refs, table_refs = refs[:2], refs[2:4]
        *bitmask_refs, out_ref, block_ref, tiles_ref, block_barrier, tile_barriers = refs[4:]
        block, group = jax.lax.axis_index("block"), jax.lax.axis_index("warpgroup")
        tile_ref, tile_barrier = tiles_ref.at[group], tile_barriers.at[group]

        def copy_parts(sources: Any, rows: Any, destination: Any, barrier: Any) -> None:
            for part, source in enumerate(sources):
                gpu.copy_gmem_to_smem(source.at[rows], destination.at[part], barrier)

        def fetch_tile(tile: jax.Array) -> None:
            copy_parts(query_refs, pl.ds(tile * _TILE, _TILE), tile_ref, tile_barrier)

        def multiply_parts(total_ref: Any) -> jax.Array:
            for left, right in ((1, 0), (0, 1), (0, 0)):
                gpu.wgmma(total_ref, tile_ref.at[left], block_ref.at[right].transpose((1, 0)))
            return total_ref[...]

        def broadcast_rows(values: jax.Array) -> jax.Array:
            return jax.lax.broadcast_in_dim(values, (_TILE, _WORD_BITS), [0])

        items = pl.ds(block * BLOCK_ITEMS, BLOCK_ITEMS)
        pl.when(group == 0)(lambda: copy_parts(table_refs, items, block_ref, block_barrier))
        fetch_tile(group)
        gpu.barrier_wait(block_barrier)

        @pl.loop(group, jnp.int32(tile_count), step=warpgroups)
        def pool_tile(tile: jax.Array) -> None:
            slates = pl.ds(jax.lax.rem(tile, jnp.int32(row_count // _TILE)) * _TILE, _TILE)
            words = [
                gpu.load(
                    ref.at[block * block_words + word, slates],
                    layout=gpu.Layout.WGMMA.reduce(1),
                    optimized=False,
                )
                for ref in bitmask_refs
                for word in range(block_words)
            ]
            gpu.barrier_wait(tile_barrier)
            scores = pl.run_scoped(multiply_parts, gpu.ACC((_TILE, BLOCK_ITEMS), jnp.float32))
            pl.when(tile + warpgroups < tile_count)(lambda: fetch_tile(tile + warpgroups))
            parts = [scores[:, i : i + _WORD_BITS] for i in range(0, BLOCK_ITEMS, _WORD_BITS)]
            if has_exclusions:
                columns = gpu.broadcasted_iota(
                    jnp.int32, (_TILE, _WORD_BITS), 1, layout=gpu.Layout.WGMMA
                )
                parts = [
                    jnp.where(broadcast_rows(word) & (1 << columns) == 0, part, -jnp.inf)
                    for word, part in zip(words, parts, strict=True)
                ]
            pooled = functools.reduce(jnp.maximum, parts).max(1)
            if not is_max:
                # A finite peak makes a fully excluded block -inf, not NaN.
                peak = jnp.maximum(pooled, jnp.finfo(jnp.float32).min)
                weights = [jnp.exp2(part - broadcast_rows(peak)) for part in parts]
                pooled = (peak + jnp.log2(functools.reduce(jnp.add, weights).sum(1))) * math.log(2)
            out_ref[block, pl.ds(tile * _TILE, _TILE)] = pooled

    width = dim + -dim % _ALIGNMENT
    layout = (gpu.TilingTransform((8, _ALIGNMENT)), gpu.SwizzleTransform(2 * _ALIGNMENT))  # type: ignore[abstract]
    pooled = gpu.kernel(
        run_kernel,
        out_type=jax.ShapeDtypeStruct((block_count, len(queries)), jnp.float32),
        scratch_types=(
            gpu.SMEM((2, BLOCK_ITEMS, width), jnp.bfloat16, transforms=layout),
            gpu.SMEM((warpgroups, 2, _TILE, width), jnp.bfloat16, transforms=layout),
            gpu.Barrier(num_arrivals=2),
            gpu.Barrier(num_arrivals=2, num_barriers=warpgroups),
        ),
        grid=(block_count,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=gpu.CompilerParams(approx_math=True),
    )(*operands[0], *operands[1], *bitmask)
    return pooled.reshape(block_count, slots, row_count).T[:batch]
