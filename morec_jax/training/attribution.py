"""What each item shown adds to its user's retention, beyond habit."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from morec_jax.data.log import PAD, EventLog
from morec_jax.data.ranges import owners_of, range_sums
from morec_jax.data.rewards import is_positive
from morec_jax.data.steps import Steps
from morec_jax.features.observations import ObservationBuilder
from morec_jax.features.repetition import topic_repeats
from morec_jax.ops.regression import confirm, ridge, selective_ridge
from morec_jax.training.retention import (
    compute_habit_states,
    fit_retention_gru,
    predict_retention,
    session_sequences,
)

logger = logging.getLogger("morec_jax")

FULL_STRENGTH_EFFECT = 0.01  # spread of session effects, as a share of the mean label
ID_SOLVERS = tuple(partial(ridge, penalty=penalty) for penalty in (1000, 10_000))


def event_traits(builder: ObservationBuilder, events: EventLog) -> np.ndarray:
    """[events, F]: how each item was taken, what kind of item it is, and how repetitive.

    Traits pool the evidence of all items: one item alone is consumed too seldom to show its effect.
    """
    feedback = builder.statistics.feedback.features(events)
    liked = is_positive(feedback)
    length, click_rate, expected_depth, extra_depth = _item_traits(builder)[:, events.item]
    depth = builder.statistics.feedback.reward(feedback, click_weight=0)
    near, near_liked = topic_repeats(
        events, events.item, builder.catalog.items.tags, liked, range(1, 10)
    )
    far, far_liked = topic_repeats(
        events, events.item, builder.catalog.items.tags, liked, range(10, 31)
    )
    shown = [depth - liked * expected_depth, click_rate, extra_depth, near, far]
    repeats = [near_liked > 0, far_liked > 0, near_liked + far_liked > 0]
    consumed = [1, length, click_rate, extra_depth, *repeats]
    return np.stack([*shown, *(liked * trait for trait in consumed)], -1, dtype=np.float32)


def _item_traits(builder: ObservationBuilder) -> np.ndarray:
    """[4, items]: log duration, click rate, the depth that the duration predicts, and the rest of
    the depth. Short videos are watched through whatever their merit."""
    statistics = builder.statistics.items

    def centred(values: np.ndarray) -> np.ndarray:
        known = ~np.isnan(values)
        weights = statistics.impressions * known
        mean = np.sum(np.where(known, values, 0) * weights) / max(weights.sum(), 1)
        return np.where(known, values - mean, 0)

    length, depth = (
        centred(np.log1p(builder.catalog.duration_seconds)),
        centred(statistics.depth),
    )
    slope = np.sum(statistics.impressions * length * depth) / (
        np.sum(statistics.impressions * length**2) + 1e-9
    )
    extra = depth - slope * length
    return np.stack(
        [length, centred(statistics.click_rate), statistics.depth - extra, extra], dtype=np.float32
    )


def _identities(builder: ObservationBuilder, events: EventLog) -> list[sparse.csr_array]:
    """Which feature tokens [events, tokens] and which item [events, items] each event consumed."""
    items = builder.catalog.items
    liked = np.flatnonzero(is_positive(builder.statistics.feedback.features(events)))
    item = events.item[liked]
    matrices = []
    for ids, width in ((items.tokens[item], len(items.vocabulary)), (item[:, None], len(items))):
        row, place = np.nonzero(ids != PAD)
        entries = (np.ones(len(row)), (liked[row], ids[row, place]))
        matrices.append(sparse.csr_array(entries, shape=(len(events), max(width, 1))))
    return matrices


def _blocks(builder: ObservationBuilder, events: EventLog) -> list[Any]:
    """What each of `RetentionAttribution.coefficients` multiplies."""
    return [event_traits(builder, events), *_identities(builder, events)]


def _sum_effects(blocks: list[Any], coefficients: tuple[np.ndarray, ...]) -> np.ndarray:
    """[events], in the label's units. An item that was added later has no id coefficient."""
    pairs = zip(blocks, coefficients, strict=True)
    return np.sum([block @ np.pad(c, (0, block.shape[1] - len(c))) for block, c in pairs], 0)


@dataclass(frozen=True)
class RetentionAttribution:
    """retention = habit + the sum of the effects of a session's items."""

    coefficients: tuple[np.ndarray, ...]  # of traits, feature tokens and item ids
    mean: float  # of the training events' effects
    std: float
    z_score: float  # on held-out users
    strength: float  # 0 to 1: the share of the coefficient's range that the evidence supports

    def compute_rewards(self, builder: ObservationBuilder, events: EventLog) -> np.ndarray:
        """[events]: standardised effects, or zeros without evidence."""
        if not self.strength:
            return np.zeros(len(events), np.float32)
        return (_sum_effects(_blocks(builder, events), self.coefficients) - self.mean) / self.std


def fit_attribution(
    builder: ObservationBuilder, events: EventLog, steps: Steps, labels: np.ndarray
) -> RetentionAttribution:
    """Regresses what a habit-only GRU leaves of `labels` [sessions] on the sessions' items."""
    sequences = session_sequences(
        compute_habit_states(builder, events, steps), steps.session_offsets
    )
    gru = fit_retention_gru(sequences, labels, builder.config.seed)
    habit = np.column_stack([predict_retention(gru, sequences), sequences[0][:, 0]])
    known = ~np.isnan(labels)
    offsets = steps.session_events
    start, end = offsets[:-1][known], offsets[1:][known]
    user = steps.user[steps.session_offsets[:-1]][known]
    blocks = _blocks(builder, events)
    traits = blocks[0] - blocks[0].mean(0)

    # The user's earlier traits are held fixed, so that an effect is not mistaken for the sort
    # of user who tends to have it.
    first = events.user_offsets[user]
    earlier, during = range_sums(traits, np.stack([first, start]), np.stack([start, end]))
    size = end - start
    usual = earlier / (start - first + 20)[:, None]
    controls = np.column_stack([np.ones(len(size)), habit[known], size, np.log(size), usual])

    def beyond_controls(values: np.ndarray) -> np.ndarray:
        return values - controls @ np.linalg.lstsq(controls, values, rcond=1e-6)[0]

    residual, during = beyond_controls(labels[known]), beyond_controls(during)
    spread = during.std(0) + 1e-3
    fits = [confirm(during / spread, residual, user, [selective_ridge])]
    membership = (np.ones(len(events)), (owners_of(offsets), np.arange(len(events))))
    sessions = sparse.csr_array(membership)[known]
    for identity in blocks[1:]:
        residual = residual - fits[-1].held_out
        fits.append(confirm(sessions @ identity, residual, user, ID_SOLVERS))
    coefficients = (fits[0].coefficients / spread, *(fit.coefficients for fit in fits[1:]))
    strongest = max(fits, key=lambda fit: fit.z_score)

    effects = _sum_effects(blocks, coefficients)
    mean, std = float(effects.mean()), float(effects.std())
    relative_std = std * np.sqrt(len(events) / len(labels)) / np.nanmean(labels)
    strength = strongest.evidence * min(float(relative_std / FULL_STRENGTH_EFFECT), 1.0)
    logger.info(
        "Retention: the items shown %s return (held-out z = %.1f), so retention_weight has %.0f%% "
        "of its range.",
        "affect" if strength else "have no confirmed effect on",
        strongest.z_score,
        100 * strength,
    )
    return RetentionAttribution(coefficients, mean, std, strongest.z_score, strength)
