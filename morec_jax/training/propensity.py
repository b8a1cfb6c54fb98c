"""The logistic model of the logging policy, and the weights of Eq. 20."""

import logging
from dataclasses import dataclass

import flax.linen as nn
import numpy as np
import optax

from morec_jax.data.log import EventLog
from morec_jax.data.rewards import is_positive
from morec_jax.data.splits import EventRange
from morec_jax.features.observations import ObservationBuilder
from morec_jax.features.repetition import topic_repeats
from morec_jax.models.base import Learner
from morec_jax.ops.returns import inverse_propensity
from morec_jax.training.parallel import fit_learner
from morec_jax.types import Array, Metrics, Rows

logger = logging.getLogger("morec_jax")

MAX_EXAMPLES = 200_000


class LogisticRegression(Learner):
    @nn.compact
    def compute_losses(
        self, batch: list[Array], rows: Rows, targets: None
    ) -> tuple[Metrics, Metrics]:
        features, labels = batch
        logits = nn.Dense(1, kernel_init=nn.initializers.zeros, name="linear")(features)[:, 0]
        return {"propensity": optax.sigmoid_binary_cross_entropy(logits, labels).mean()}, {}


def _compute_features(
    builder: ObservationBuilder, events: EventLog, items: np.ndarray
) -> np.ndarray:
    """The item's exposure and click rate, and how well it matches the user's recent topics."""
    statistics = builder.statistics.items
    exposure = np.log((statistics.impressions + 0.5) / (statistics.impressions.mean() + 0.5))
    positive = is_positive(builder.statistics.feedback.features(events))
    repeats = topic_repeats(events, items, builder.catalog.items.tags, positive, range(1, 21))
    click_rate = statistics.click_rate - statistics.click_rate.mean()
    return np.stack([exposure[items], 4 * click_rate[items], *repeats], -1, dtype=np.float32)


def fit_propensity_model(builder: ObservationBuilder, events: EventLog) -> np.ndarray:
    """Coefficients, the intercept last, of a classifier of logged against uniform items.

    Its odds are p(item | state) times the item count.
    """
    rng = np.random.default_rng(seed := builder.config.seed)
    uniform = rng.integers(len(builder.catalog), size=len(events))
    rows = rng.permutation(len(events))[: MAX_EXAMPLES // 2]
    features = [_compute_features(builder, events, items)[rows] for items in (events.item, uniform)]
    examples = [np.concatenate(features), np.repeat(np.array([1, 0], np.float32), len(rows))]
    state = fit_learner(LogisticRegression, examples, steps=500, learning_rate=0.05, seed=seed)
    linear = state.target["params"]["linear"]
    return np.r_[linear["kernel"][:, 0], linear["bias"]]


def predict_propensities(
    coefficients: np.ndarray | None, builder: ObservationBuilder, events: EventLog
) -> np.ndarray:
    """Logged propensities where present, and otherwise the model's."""
    if coefficients is None:
        return events.propensity
    logits = _compute_features(builder, events, events.item) @ coefficients[:-1] + coefficients[-1]
    predicted = np.exp(np.minimum(logits - np.log(len(builder.catalog)), 0))
    return np.where(np.isnan(events.propensity), predicted, events.propensity)


@dataclass(frozen=True)
class InversePropensity:
    """Clipped, self-normalised weights."""

    max_weight: float
    mean_weight: float
    coefficients: np.ndarray | None = None  # None if every propensity was logged

    def compute_weights(self, builder: ObservationBuilder, events: EventLog) -> np.ndarray:
        propensities = predict_propensities(self.coefficients, builder, events)
        return inverse_propensity(propensities, self.max_weight) / self.mean_weight


def fit_inverse_propensity(
    training: EventRange, builder: ObservationBuilder, sample: EventLog
) -> InversePropensity:
    is_estimated = any(np.isnan(shard.propensity).any() for _, shard in training.iterate_shards())
    logger.info("Propensities: %s.", "estimated" if is_estimated else "as logged")
    coefficients = fit_propensity_model(builder, sample) if is_estimated else None
    propensities = predict_propensities(coefficients, builder, sample)
    max_weight = builder.config.ips_clip / float(np.median(propensities) + 1e-6)
    mean_weight = float(inverse_propensity(propensities, max_weight).mean())
    return InversePropensity(max_weight, mean_weight, coefficients)
