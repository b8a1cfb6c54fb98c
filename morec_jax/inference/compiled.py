"""What a `Policy` runs on the device."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from morec_jax.data.log import PAD
from morec_jax.models.base import Model, State, apply_model, get_item_lookup
from morec_jax.ops import sampler, sharded_sampler
from morec_jax.ops.embeddings import gather, take_rows
from morec_jax.ops.sharded_sampler import ShardedTable
from morec_jax.types import Array, CatalogArrays, Obs, Params, Tables

PADDING_LOGIT = -1e9
CACHED_SHAPES = 8  # of tables whose compiled code outlives its last policy


class Weights(NamedTuple):
    params: Params
    tables: Tables
    catalog: CatalogArrays


class ItemIndex(NamedTuple):
    """Item vectors in sampler order. Their last column adds -1e9 to padding rows' logits."""

    vectors: jax.Array | ShardedTable
    item_of_row: jax.Array
    topic_of_run: jax.Array


def _keys(entropy: Array) -> jax.Array:
    """One for the draws and one for an actor's noise."""
    return jax.random.split(jax.random.fold_in(jax.random.key(entropy[0]), entropy[1]))


def _item_vectors(model: Model, tables: Tables, catalog: CatalogArrays, items: Array) -> jax.Array:
    rows = gather(tables, {"items": get_item_lookup(items, catalog)})
    return model.embed_items(items, rows["items"], catalog)


def _index_vectors(model: Model, tables: Tables, catalog: CatalogArrays, items: Array) -> jax.Array:
    padding = jnp.where(items == PAD, PADDING_LOGIT, 0)
    return jnp.column_stack([_item_vectors(model, tables, catalog, items), padding])


def _read(model: Model, method: str, weights: Weights, obs: Obs) -> Any:
    return apply_model(model, weights.params, weights.tables, obs, weights.catalog, method)


def _score(model: Model, weights: Weights, state: State, items: Array, coefficients: Array) -> Any:
    vectors = _item_vectors(model, weights.tables, weights.catalog, items)
    return model.apply(weights.params, state, coefficients, vectors, method="score_items")


def _distribution(
    model: Model, params: Params, state: State, coefficients: Array, entropy: Array | None
) -> Any:
    bound = model.bind(params)
    noise_keys = None if entropy is None else jax.random.split(_keys(entropy)[1], len(coefficients))
    return bound.compute_queries(state, coefficients, noise_keys)[
        :, 0
    ], bound.compute_repeat_penalty(state, coefficients)


def _fill(
    k: int,
    index: ItemIndex,
    queries: Array,
    penalty: jax.Array | None,
    exclude: Array | None,
    entropy: Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Items and log-probabilities [B, k]."""
    queries = jnp.pad(queries[:, None], ((0, 0), (0, 0), (0, 1)), constant_values=1)
    groups = None if penalty is None else sampler.Groups(index.topic_of_run, penalty)
    is_sharded = isinstance(index.vectors, ShardedTable)
    if entropy is None:
        greedy = sharded_sampler.greedy_sharded_slates if is_sharded else sampler.greedy_slates
        rows = greedy(queries, index.vectors, exclude, k=k, groups=groups)
        log_probabilities = jnp.zeros(rows.shape)
    else:
        sample = sharded_sampler.sample_sharded_slates if is_sharded else sampler.sample_slates
        key = _keys(entropy)[0]
        rows, log_probabilities = sample(key, queries, index.vectors, exclude, k=k, groups=groups)
    return take_rows(index.item_of_row, rows, PAD), log_probabilities


class CompiledFunctions:
    """The functions above, compiled. JAX frees their code when this object goes."""

    def __init__(self) -> None:
        def jit(function: Callable[..., Any], static: int = 1) -> Callable[..., Any]:
            return jax.jit(partial(function), static_argnums=range(static))

        self.item_vectors, self.index_vectors = jit(_item_vectors), jit(_index_vectors)
        self.read, self.score = jit(_read, 2), jit(_score)
        self.distribution, self.fill = jit(_distribution), jit(_fill)


@lru_cache(CACHED_SHAPES)
def get_compiled_functions(table_shapes: tuple[tuple[int, ...], ...]) -> CompiledFunctions:
    """Shared by policies of one size, so that a server whose tables grow drops its old code."""
    return CompiledFunctions()
