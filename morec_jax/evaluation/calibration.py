"""Sets a run's default `retention_weight` by its expected cost in engagement."""

import numpy as np

from morec_jax.data.log import PAD
from morec_jax.data.splits import EventRange
from morec_jax.evaluation.evaluation_set import EvaluationSet, sample_rows, sample_users
from morec_jax.features.observations import ObservationBuilder, seen_items
from morec_jax.inference.policy import BATCH_SIZES, Policy, Shape

MAX_EVENTS, MAX_MOMENTS, MIN_MOMENTS = 300_000, 1024, 128
MAX_WORK = 2**27  # moments times items
GRID = 9  # weights tried, from 0 to the highest allowed


def select_retention_weight(
    events: EventRange, builder: ObservationBuilder, policy: Policy
) -> float:
    """The highest weight up to `retention_weight` whose slates, by the policy's own critic, lose
    at most `engagement_budget` of the reward at weight 0. It reads `events` only."""
    config = builder.config
    if config.engagement_budget == 1:
        return config.retention_weight
    training = EvaluationSet(events, builder, sample_users(events, MAX_EVENTS))
    moments = np.clip(MAX_WORK // len(builder.catalog), MIN_MOMENTS, MAX_MOMENTS)
    observations = training.observe_before(sample_rows(training.rows, int(moments)))
    states, excluded = (
        policy.states(observations),
        seen_items(observations, builder.statistics.seen_window),
    )
    shape = Shape(batches=(min(int(moments), BATCH_SIZES[-1]),))  # padding would multiply the work

    def expected_reward(weight: float) -> float:
        items = policy.slates(
            states, config.slate_size, weight, seed=0, excluded=excluded, shape=shape
        ).items
        moment, slot = np.nonzero(items != PAD)
        return float(policy.scores(states, moment, items[moment, slot], 0.0).mean())

    weights = np.linspace(0, config.retention_weight, GRID)
    rewards = np.array([expected_reward(weight) for weight in weights])
    if rewards[0] <= 0:  # the critic has learned too little to say
        return 0.0
    losses = np.maximum.accumulate(1 - rewards / rewards[0]) + 1e-9 * np.arange(GRID)
    return round(float(np.interp(config.engagement_budget, losses, weights)), 2)
