"""Changing later events changes nothing earlier."""

import jax
import numpy as np
import pytest
from planted import DAY, SMALL, START
from training_setup import TrainingSetup

from morec_jax import prepare
from morec_jax.data.steps import cut_steps
from morec_jax.features.observations import moments_of_steps
from morec_jax.training.retention import Visits


def scrambled_from(log, seconds):
    """The log with other users, items and feedback from a time on."""
    events, items = log
    events, later = events.copy(), events.timestamp >= seconds
    random = np.random.default_rng(1)
    for column in ("user_id", "item_id", "click", "watch_seconds"):
        events.loc[later, column] = random.permutation(events.loc[later, column].to_numpy())
    return prepare(events, items)


def test_held_out_events_reach_no_shard_statistic_or_label(log, dataset):
    setup = TrainingSetup(dataset, **SMALL)
    changed = TrainingSetup(scrambled_from(log, setup.statistics.end_ms // 1000 + 1), **SMALL)
    assert changed.dataset.fingerprint != dataset.fingerprint

    def training_inputs(setup):
        _, events = setup.split.training.load_shard(0)
        labels = Visits(setup.builder, events, cut_steps(events, 4)).labels()
        items = setup.statistics.items
        return (
            setup.create_pipeline(setup.labeler.max_coefficient).build_shard(0),
            (items.impressions, items.click_rate, items.depth),
            labels,
        )

    jax.tree.map(np.testing.assert_array_equal, training_inputs(setup), training_inputs(changed))


@pytest.mark.parametrize("day", [1.5, 5.3])
def test_a_state_and_its_neighbours_depend_on_earlier_events_only(log, dataset, day):
    cut = START + int(day * DAY)

    def observed(dataset):
        setup = TrainingSetup(dataset, **SMALL)
        users, events = setup.split.training.load_shard(0)
        moments = moments_of_steps(events, cut_steps(events, 4), False)
        observations = setup.builder.build(events, moments, users, dataset.users.tokens[users])
        return observations.gather(np.flatnonzero(moments.time_ms < 1000 * cut), 8)

    before = observed(dataset)
    assert (before.co_users >= 0).any()
    jax.tree.map(np.testing.assert_array_equal, before, observed(scrambled_from(log, cut)))


def test_a_slate_is_not_in_its_own_state(dataset):
    setup = TrainingSetup(dataset, **SMALL)
    users, events = setup.split.training.load_shard(0)
    steps = cut_steps(events, 4)
    moments = moments_of_steps(events, steps, False)
    observations = setup.builder.build(events, moments, users, dataset.users.tokens[users])
    obs = observations.gather(np.arange(len(steps)), 8)
    for step, (user, start) in enumerate(zip(steps.user, steps.start, strict=True)):
        earlier = events.item[events.user_offsets[user] : start][-8:].tolist()
        assert obs.history[step].tolist() == [-1] * (8 - len(earlier)) + earlier
        assert users[user] not in obs.co_users[step]
