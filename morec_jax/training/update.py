"""The pure functions of training: initialisation, one update, and a compiled loop of updates."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from morec_jax.models.base import Learner
from morec_jax.ops import embeddings
from morec_jax.runs.checkpoints import Checkpoints
from morec_jax.types import Array, Lookups, Metrics, Params, Rows, Tables, TrainState


def _create_optimizer(learning_rate: float) -> optax.GradientTransformation:
    # Flattened, Adam is a few large operations and not several for each layer.
    return optax.flatten(optax.adam(learning_rate))


@partial(jax.jit, static_argnums=0)
def _init_networks(model: Learner, seed: Array, tables: Tables, data: Any) -> tuple[Params, Any]:
    key = jax.random.key(seed, impl="unsafe_rbg")  # compiles several times faster than the default
    batch = model.gather_batch(data, jnp.zeros(1, jnp.int32), key, jnp.zeros((), jnp.int32))

    def trace_losses(bound: Learner) -> None:
        rows = embeddings.gather(tables, bound.get_lookups(batch))
        bound.compute_losses(batch, rows, bound.compute_targets(batch, tables))

    params = model.init(key, method=trace_losses)
    return params, _create_optimizer(model.config.learning_rate).init(params)


def init_train_state(model: Learner, seed: Any, data: Any) -> TrainState:
    """The state before the first update. It depends on the integer `seed` and on `data` alone."""

    def draw_tables(seed: Any, data: Any) -> Tables:
        return model.init_tables(np.random.default_rng(int(seed)), data)

    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((seed, data))):
        # Tables are drawn by NumPy, and a vmapped RBG key would ignore all seeds but the first.
        shapes = draw_tables(0, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), data))
        tables = jax.pure_callback(draw_tables, shapes, seed, data, vmap_method="sequential")
        init_networks = jax.custom_batching.sequential_vmap(partial(_init_networks, model))
        params, optimizer = init_networks(seed, tables, data)
    else:
        tables = draw_tables(seed, data)
        params, optimizer = jax.device_get(_init_networks(model, seed, tables, data))
    accumulators = {
        name: np.full(len(table), embeddings.ADAGRAD_START, np.float32)
        for name, table in tables.items()
    }
    return TrainState(np.zeros((), np.int32), params, params, optimizer, tables, accumulators)


def _all_gather_rows(lookups: Lookups, gradients: Rows, axis_name: str) -> tuple[Lookups, Rows]:
    """Each array gains a leading axis over devices. The many small id arrays go as one message."""
    ids, unravel = ravel_pytree(lookups)
    ids, gradients = jax.lax.all_gather((ids, gradients), axis_name)
    return jax.vmap(unravel)(ids), gradients


def _allocate_scratch(tables: Tables) -> Tables:
    return {name: jnp.zeros(len(table), jnp.int32) for name, table in tables.items()}


def update_train_state(
    model: Learner, state: TrainState, batch: Any, axis_name: str | None = None
) -> tuple[TrainState, Metrics]:
    """One update on `batch`, and its metrics. Under `axis_name`, devices share their gradients."""
    config, lookups = model.config, model.get_lookups(batch)
    targets = model.bind(state.target).compute_targets(batch, state.tables)

    def compute_total_loss(params: Params, rows: Rows) -> tuple[jax.Array, Metrics]:
        terms, metrics = model.bind(params).compute_losses(batch, rows, targets)
        return jnp.asarray(sum(terms.values())), metrics | {f"loss/{k}": terms[k] for k in terms}

    # Differentiating with respect to gathered rows keeps whole tables out of the gradient.
    (gradients, row_gradients), metrics = jax.grad(compute_total_loss, (0, 1), has_aux=True)(
        state.params, embeddings.gather(state.tables, lookups)
    )
    # Rows get the sum over examples, so a rare id's step does not depend on the batch size.
    batch_size = len(jax.tree.leaves(batch)[0])
    row_gradients = jax.tree.map(lambda rows: rows * batch_size, row_gradients)
    if axis_name is not None and jax.lax.axis_size(axis_name) > 1:
        gradients = jax.lax.pmean(gradients, axis_name)
        lookups, row_gradients = _all_gather_rows(lookups, row_gradients, axis_name)
    changes, optimizer = _create_optimizer(config.learning_rate).update(gradients, state.optimiser)
    params = optax.apply_updates(state.params, changes)
    decay = jnp.minimum(config.target_decay, (1 + state.step) / (10 + state.step))
    target = optax.incremental_update(params, state.target, 1 - decay)

    tables, sums = jax.tree.map(jnp.asarray, (state.tables, state.accumulators))
    scratch = dict(state.scratch or _allocate_scratch(tables))
    for name, touched in embeddings.gradients_by_table(lookups, row_gradients).items():
        tables[name], sums[name], scratch[name] = embeddings.adagrad_rows(
            tables[name], sums[name], scratch[name], touched, config.table_learning_rate
        )
    kept_scratch = None if state.scratch is None else scratch
    return TrainState(
        state.step + 1, params, target, optimizer, tables, sums, kept_scratch
    ), metrics


def scan_updates(
    model: Learner,
    state: TrainState,
    data: Any,
    indices: jax.Array,
    count: jax.Array,
    key: jax.Array,
    axis_name: str,
) -> tuple[TrainState, Metrics]:
    """One update for each of the first `count` rows of `indices`, and their mean metrics."""

    @jax.jit  # traced once, for its shapes and for the loop
    def update(state: TrainState, data: Any, index: jax.Array, key: jax.Array) -> Any:
        batch = model.gather_batch(data, index, jax.random.fold_in(key, state.step), state.step)
        return update_train_state(model, state, batch, axis_name)

    def run_step(number: jax.Array, carry: Any) -> Any:
        state, metrics = update(carry[0], data, indices[number], key)
        return state, jax.tree.map(jnp.add, carry[1], metrics)

    state = state._replace(scratch=_allocate_scratch(state.tables))
    # bfloat16 rounds the inputs of matrix products; all else stays float32.
    default_precision = jax.config.jax_default_matmul_precision
    with jax.default_matmul_precision(
        "BF16_BF16_F32" if model.config.bfloat16 else default_precision
    ):
        shapes = jax.eval_shape(update, state, data, indices[0], key)[1]
        totals = {name: jnp.zeros(()) for name in shapes}
        state, totals = jax.lax.fori_loop(0, count, run_step, (state, totals))
    means = jax.lax.pmean({name: total / count for name, total in totals.items()}, axis_name)
    return state._replace(scratch=None), means


def split_train_state(state: TrainState) -> dict[str, Any]:
    """A checkpoint's parts: what a policy needs, and what only training needs."""
    training = {key: getattr(state, key) for key in ("step", "params", "optimiser", "accumulators")}
    return {"policy": {"params": state.target, "tables": state.tables}, "training": training}


def restore_train_state(checkpoints: Checkpoints, step: int) -> TrainState:
    policy, training = (checkpoints.restore(step, name) for name in ("policy", "training"))
    structure = jax.tree.structure(jax.eval_shape(_create_optimizer(0.0).init, training["params"]))
    training["optimiser"] = jax.tree.unflatten(structure, jax.tree.leaves(training["optimiser"]))
    return TrainState(**training, target=policy["params"], tables=policy["tables"])
