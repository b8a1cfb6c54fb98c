"""`morec_jax.functional` in a caller's own loop."""

from functools import partial

import jax
import numpy as np
import pytest
from planted import SMALL
from training_setup import TrainingSetup

import morec_jax as morec
from morec_jax import functional
from morec_jax.inference.policy import load_policy
from morec_jax.training import parallel
from morec_jax.training.input_pipeline import CHUNK_UPDATES

SEEDS = np.array([3, 4], np.int32)


def assert_trees_close(actual, expected, rtol=1e-4, atol=1e-5):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=rtol, atol=atol), actual, expected)


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@pytest.fixture(scope="module")
def inputs(dataset):
    """A model that compiles quickly, a shard, a batch, and the initial state for each seed."""
    setup = TrainingSetup(dataset, "mf", **SMALL)
    model, (shard, indices) = setup.model, setup.create_pipeline().build_shard(0)
    batch = jax.jit(model.gather_batch)(shard, indices[0], jax.random.key(0), 0)
    return model, shard, batch, [functional.init_train_state(model, seed, shard) for seed in SEEDS]


def test_init_under_jit_and_vmap_equals_the_plain_call(inputs):
    model, shard, _, states = inputs
    init = partial(functional.init_train_state, model)
    assert_trees_close(jax.jit(init)(SEEDS[0], shard), states[0])
    assert_trees_close(jax.vmap(init, (0, None))(SEEDS, shard), stack_trees(states))
    assert not np.allclose(*(state.tables["item"] for state in states))
    assert not np.allclose(*(state.params["params"]["everyone"] for state in states))


def test_apply_under_jit_and_vmap_equals_the_plain_call(inputs):
    model, _, batch, states = inputs

    def encode(state):
        return functional.apply_model(model, state.params, state.tables, batch.obs, batch.catalog)

    expected = [encode(state) for state in states]
    assert not np.allclose(expected[0].user, expected[1].user)
    assert_trees_close(jax.jit(encode)(states[0]), expected[0])
    assert_trees_close(jax.jit(jax.vmap(encode))(stack_trees(states)), stack_trees(expected))


def test_update_under_jit_and_vmap_equals_the_plain_call(inputs):
    model, _, batch, states = inputs
    update = partial(functional.update_train_state, model)
    expected = [update(state, batch) for state in states]
    assert expected[0][0].step == 1 and np.any(expected[0][0].tables["user"])
    assert_trees_close(jax.jit(update)(states[0], batch), expected[0])
    actual = jax.jit(jax.vmap(update, (0, None)))(stack_trees(states), batch)
    assert_trees_close(actual, stack_trees(expected))


def test_a_loop_of_updates_equals_the_trainer(run):
    model, shard, indices = functional.load_training_inputs(run)
    state = functional.init_train_state(model, run.config.seed, shard)
    replicated = parallel.replicate((state, shard))
    expected, _ = parallel.run_updates(model, *replicated, indices[:CHUNK_UPDATES], 3)

    @jax.jit
    def update(state, shard, index):
        key = jax.random.fold_in(jax.random.key(run.config.seed), state.step)
        batch = model.gather_batch(shard, index, key, state.step)
        return functional.update_train_state(model, state, batch)[0]

    for index in indices[:3]:
        state = update(state, shard, index)
    assert state.step == 3
    assert_trees_close(state, parallel.to_host(expected), rtol=1e-3, atol=1e-4)


def test_a_restored_checkpoint_has_the_served_weights_and_can_be_trained(run):
    best = functional.restore_checkpoint(run)
    assert best.step == run.find_step("best")
    served = load_policy(run)._weights
    assert_trees_close((best.target, best.tables), (served.params, served.tables), 0, 0)

    model, shard, indices = functional.load_training_inputs(run)
    replicated = parallel.replicate((functional.restore_checkpoint(run, "latest"), shard))
    state, _ = parallel.run_updates(model, *replicated, indices[:CHUNK_UPDATES], 1)
    assert parallel.to_host(state).step == 301
    with pytest.raises(morec.InputError, match=r"step must be one of .* not 7"):
        functional.restore_checkpoint(run, 7)
