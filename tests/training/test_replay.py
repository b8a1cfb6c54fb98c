import numpy as np
from planted import SMALL, review_log
from training_setup import TrainingSetup

import morec_jax as morec
from morec_jax.inference.policy import create_baseline_policy
from morec_jax.registry import create_config
from morec_jax.training import parallel
from morec_jax.training.interactive import InteractivePipeline, ReplayEnvironment


def test_an_episode_pays_each_hidden_event_once_and_no_known_one():
    events, random = morec.prepare(review_log(users=20)).events, np.random.default_rng(0)
    environment = ReplayEnvironment(events, random)
    start, paid = environment.next_row.copy(), []
    for item in np.tile(random.permutation(events.item.max() + 1), 2):
        rows = environment.step(np.full(20, item))
        paid += rows[rows >= 0].tolist()
        assert np.all(environment.events.item[rows[rows >= 0]] == item)
    assert not environment.is_running.any()
    assert sorted(paid) == np.flatnonzero(np.arange(160) >= start.repeat(8)).tolist()
    played = environment.events
    assert np.array_equal(played.time_ms, events.time_ms)
    for column in ("rating", "text_length"):
        assert sorted(zip(played.item, getattr(played, column), strict=True)) == sorted(
            zip(events.item, getattr(events, column), strict=True)
        )


def test_the_buffer_pays_training_events_only_and_a_hit_joins_the_next_state():
    dataset = morec.prepare(review_log(users=20))
    setup = TrainingSetup(dataset, "rl_rec", split="leave_one_out", **SMALL)
    pipeline = setup.create_pipeline(pipeline_class=InteractivePipeline)
    policy = create_baseline_policy(create_config("popular"), dataset, setup.builder)
    assert pipeline.play(policy) > 0
    shard, rows, _ = list(pipeline.iterate_chunks(0, 50))[1]
    observations, outcomes, *_ = parallel.to_host(shard)
    steps = np.unique(rows)
    item, is_paid = observations.item[steps], outcomes.rewards[steps, 0] > 0
    now, then = observations.gather(steps, 8), observations.gather(outcomes.next_step[steps], 8)
    training = dataset.events.item.reshape(20, 8)[now.user, :6]
    is_hidden = (training == item[:, None]).any(1) & ~(now.history == item[:, None]).any(1)
    assert np.array_equal(is_paid, is_hidden) and 0 < is_paid.mean() < 0.5
    goes_on = outcomes.discount[steps] > 0
    assert np.array_equal(then.history[goes_on & is_paid, -1], item[goes_on & is_paid])
    assert np.array_equal(then.history[goes_on & ~is_paid], now.history[goes_on & ~is_paid])
