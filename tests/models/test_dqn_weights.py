import jax
import numpy as np
import pytest
from planted import SMALL, review_log
from training_setup import TrainingSetup

import morec_jax as morec
from morec_jax.models.rl_rec import TD_PARTS
from morec_jax.ops.embeddings import gather
from morec_jax.training.update import init_train_state
from morec_jax.types import ENGAGEMENT


def test_eq_22_weighs_the_value_loss_of_q_learning():
    settings = SMALL | {"split": "leave_one_out", "history_length": 4, "inputs": "ids"}
    setup = TrainingSetup(morec.prepare(review_log()), "dqn_rec", **settings)
    shard, order = setup.create_pipeline().build_shard(0)
    np.testing.assert_array_equal(shard.outcomes.weight, 1)
    weight = np.random.default_rng(0).random(len(shard.outcomes.weight), np.float32)
    shard = shard._replace(outcomes=shard.outcomes._replace(weight=weight))
    model = setup.model
    shapes = jax.eval_shape(lambda seed: init_train_state(model, seed, shard), 0)
    params, tables = jax.tree.map(
        lambda a: np.zeros(a.shape, a.dtype), (shapes.params, shapes.tables)
    )

    @jax.jit
    def critic(shard):
        batch = model.gather_batch(shard, order[0], jax.random.key(0), 0)
        rows, net = gather(tables, model.get_lookups(batch)), model.bind(params)
        return net.compute_losses(batch, rows, net.compute_targets(batch, tables))[0]["critic"]

    # Every Q is zero, so each error is the step's reward.
    rows = shard.outcomes.start[order[0][: len(order[0]) // TD_PARTS]]
    errors = np.abs(shard.outcomes.rewards[rows, ENGAGEMENT])
    huber = np.where(errors < 1, errors**2 / 2, errors - 0.5)
    assert 0 < critic(shard) == pytest.approx(np.mean(weight[rows] * huber), rel=1e-5)
