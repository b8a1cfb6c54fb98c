"""Fits the reward and weight models on the training range, and labels events with them."""

import logging
from dataclasses import dataclass

import numpy as np

from morec_jax.data.log import EventLog
from morec_jax.data.splits import EventRange
from morec_jax.data.steps import Steps, cut_steps
from morec_jax.errors import InputError
from morec_jax.features.observations import ObservationBuilder
from morec_jax.features.transitions import Outcomes, make_outcomes
from morec_jax.training.attribution import RetentionAttribution, fit_attribution
from morec_jax.training.propensity import InversePropensity, fit_inverse_propensity
from morec_jax.training.retention import (
    compute_retention_labels,
    compute_session_rewards,
    fit_session_model,
)
from morec_jax.types import Params

logger = logging.getLogger("morec_jax")

FITTING_SHARDS = 2  # a larger log is represented by a sample of its users
MAX_COEFFICIENT = 0.9  # the retention coefficient at retention_weight=1, given full evidence


@dataclass(frozen=True)
class LabelModels:
    reward_scale: float  # the root mean square reward, so that defaults suit any click rate
    attribution: RetentionAttribution | None = None
    session_model: Params | None = None
    inverse_propensity: InversePropensity | None = None


@dataclass(frozen=True)
class Labeler:
    builder: ObservationBuilder
    models: LabelModels

    @property
    def max_coefficient(self) -> float:
        if self.models.attribution:
            return MAX_COEFFICIENT * self.models.attribution.strength
        return MAX_COEFFICIENT if self.models.session_model else 0.0

    def __call__(self, events: EventLog, steps: Steps) -> Outcomes:
        builder, models = self.builder, self.models
        rewards, weight = np.zeros((len(events), 2), np.float32), np.ones(len(events))
        rewards[:, 0] = builder.statistics.feedback.training_reward(events, builder.config)
        if models.session_model:
            rewards[:, 1] = compute_session_rewards(models.session_model, builder, events, steps)
        rewards /= models.reward_scale
        if models.attribution:
            rewards[:, 1] = models.attribution.compute_rewards(builder, events)
        if models.inverse_propensity:
            weight = models.inverse_propensity.compute_weights(builder, events)
        return make_outcomes(steps, rewards, weight, builder.config)


def fit_labeler(training: EventRange, builder: ObservationBuilder) -> Labeler:
    config = builder.config
    _, events = training.load_shard(0, -(-training.shard_count // FITTING_SHARDS))
    rewards = builder.statistics.feedback.training_reward(events, config)
    if not rewards.any():
        raise InputError(
            "Every reward in the training period is zero, so there is nothing to learn. A "
            "reward needs a click, a rating, or watch_seconds together with duration_seconds."
        )
    steps, attribution, session_model = cut_steps(events, config.slate_size), None, None
    if (labels := compute_retention_labels(builder, events, steps)) is not None:
        if config.retention_credit == "items":
            attribution = fit_attribution(builder, events, steps, labels)
        else:
            session_model = fit_session_model(builder, events, steps, labels)
    weights = fit_inverse_propensity(training, builder, events) if config.ips else None
    reward_scale = float(np.sqrt(np.mean(rewards**2, dtype=np.float64)))
    return Labeler(builder, LabelModels(reward_scale, attribution, session_model, weights))
