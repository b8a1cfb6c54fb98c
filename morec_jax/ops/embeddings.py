"""Embedding tables read and updated by row, at a cost that does not depend on their size."""

import jax
import jax.numpy as jnp

from morec_jax.types import Array, Lookups, Rows, Tables

ADAGRAD_START = 1.0  # damps a row's first steps, which shrinks rare ids toward their features

# Ids [R, bag] and the gradient [R, width] that every id of a bag receives.
RowGradients = list[tuple[jax.Array, jax.Array]]


def take_rows(table: Array, ids: Array, fill: float = 0) -> jax.Array:
    """table[ids], with `fill` for padding."""
    return jnp.asarray(table).at[ids].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def _add_rows(table: jax.Array, ids: Array, values: Array) -> jax.Array:
    return table.at[ids].add(values, mode="drop", wrap_negative_indices=False)


def gather(tables: Tables, lookups: Lookups) -> Rows:
    """Each vector as the sum of its rows. Going column by column lets XLA fuse the sum."""
    return {
        name: sum(  # type: ignore[misc]
            take_rows(tables[table], ids[..., column])
            for table, ids in bags.items()
            for column in range(ids.shape[-1])
        )
        for name, bags in lookups.items()
    }


def gradients_by_table(lookups: Lookups, gradients: Rows) -> dict[str, RowGradients]:
    """Regroups the gradients of gathered vectors by the table that they came from."""
    grouped: dict[str, RowGradients] = {}
    for name, bags in lookups.items():
        flat = gradients[name].reshape(-1, gradients[name].shape[-1])
        for table, ids in bags.items():
            grouped.setdefault(table, []).append((jnp.reshape(ids, (len(flat), -1)), flat))
    return grouped


def adagrad_rows(
    table: jax.Array,
    accumulator: jax.Array,
    slots: jax.Array,
    gradients: RowGradients,
    learning_rate: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Row-wise Adagrad, with the gradients of repeated ids summed first.

    `slots` is int32 scratch space [rows] whose content does not matter. Every occurrence of an id
    writes its position there and reads back the same winner, which finds repeats without a sort.
    """
    columns = [(ids[:, j], values) for ids, values in gradients for j in range(ids.shape[1])]
    ids = jnp.concatenate([column for column, _ in columns])
    is_small = len(table) <= len(ids)
    if not is_small:
        positions = jnp.arange(len(ids), dtype=slots.dtype)
        slots = slots.at[ids].set(positions, mode="drop", wrap_negative_indices=False)
        ids = jnp.where(take_rows(slots, ids, -1) == positions, ids, -1)

    summed = jnp.zeros((min(len(table), len(ids)), table.shape[1]), table.dtype)
    for column, values in columns:
        summed = _add_rows(summed, column if is_small else take_rows(slots, column, -1), values)
    squares = jnp.mean(summed**2, -1)

    if is_small:
        accumulator += squares
        return (
            table - learning_rate * summed * jax.lax.rsqrt(accumulator)[:, None],
            accumulator,
            slots,
        )
    accumulator = _add_rows(accumulator, ids, squares)
    for column, values in columns:  # these are still in cache, unlike `summed`
        step = -learning_rate * jax.lax.rsqrt(take_rows(accumulator, column, 1))
        table = _add_rows(table, column, step[:, None] * values)
    return table, accumulator, slots
