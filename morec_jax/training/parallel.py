"""Data parallelism with pmap. Each device holds the whole state and takes part of each batch."""

from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from morec_jax.config import TrainingConfig
from morec_jax.models.base import Learner
from morec_jax.ops.padding import pad_rows, rounded_up
from morec_jax.training.update import init_train_state, scan_updates
from morec_jax.types import Metrics, TrainState

DEVICE_AXIS = "devices"


def replicate(tree: Any) -> Any:
    """A copy of each array on every local device, along a new leading axis."""
    devices = jax.local_devices()
    sharding = NamedSharding(Mesh(np.array(devices), (DEVICE_AXIS,)), PartitionSpec(DEVICE_AXIS))

    def spread(array: Any) -> jax.Array:
        shards = [jax.device_put(array[None], device, may_alias=False) for device in devices]
        shape = (len(devices), *array.shape)
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    return jax.tree.map(lambda array: spread(np.asarray(array)), tree)


def to_host(tree: Any) -> Any:
    """One replica, as NumPy arrays of their own."""
    return jax.tree.map(
        lambda array: np.array(array.addressable_data(0)).reshape(array.shape[1:]), tree
    )


@cache
def _compiled(learner: Learner) -> Any:
    def run(state: TrainState, data: Any, indices: jax.Array, count_and_seed: jax.Array) -> Any:
        count, seed = count_and_seed
        return scan_updates(learner, state, data, indices, count, jax.random.key(seed), DEVICE_AXIS)

    return jax.pmap(run, DEVICE_AXIS, donate_argnums=0)


def _arguments(state: TrainState, data: Any, indices: np.ndarray, count: int, seed: int) -> Any:
    devices = jax.local_device_count()
    per_device = indices.reshape(len(indices), -1, devices).transpose(2, 0, 1)  # dealt in turn
    return state, data, per_device, np.tile(np.array([count, seed], np.int32), (devices, 1))


def run_updates(
    learner: Learner, state: TrainState, data: Any, indices: np.ndarray, count: int
) -> tuple[TrainState, Metrics]:
    """Runs `count` updates on replicated `state` (donated) and `data`.

    `indices` [updates, batch] holds this process's examples. The call returns before they finish.
    """
    return _compiled(learner)(*_arguments(state, data, indices, count, learner.config.seed))


def trace_updates(learner: Learner, state: TrainState, data: Any, indices: np.ndarray) -> Any:
    """`run_updates` traced and not run, to lower it for any platform or to inspect it."""
    return jax.jit(_compiled(learner)).trace(*_arguments(state, data, indices, len(indices), 0))


def local_batch_size(batch_size: int) -> int:
    """This process's share of a batch, which is rounded up to a multiple of all devices."""
    return -(-batch_size // jax.device_count()) * jax.local_device_count()


def fit_learner(learner_class: Any, examples: Any, **settings: Any) -> TrainState:
    """Trains a small supervised learner on random batches of `examples` (arrays of one length).

    `learner_class` is called with a `TrainingConfig` of `settings`.
    """
    config = TrainingConfig(target_decay=0.98, **settings)
    learner, count = learner_class(config), len(jax.tree.leaves(examples)[0])
    padded = jax.tree.map(lambda column: pad_rows(column, rounded_up(count)), examples)
    shape = (jax.process_count(), config.steps, local_batch_size(config.batch_size))
    indices = np.random.default_rng(config.seed).integers(count, size=shape, dtype=np.int32)
    state, data = replicate((init_train_state(learner, config.seed, padded), padded))
    return to_host(run_updates(learner, state, data, indices[jax.process_index()], config.steps)[0])
