"""Retention labels, and the model of section 3.4: a two-layer GRU over a session's states."""

import logging
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from morec_jax.data.log import EventLog
from morec_jax.data.ranges import owners_of, range_sums
from morec_jax.data.splits import compute_label_horizon
from morec_jax.data.steps import Steps
from morec_jax.features.observations import ObservationBuilder, moments_of_steps
from morec_jax.models.base import Learner
from morec_jax.ops.padding import in_batches
from morec_jax.ops.returns import session_shares
from morec_jax.training.parallel import fit_learner
from morec_jax.types import Array, Metrics, Params, Rows

logger = logging.getLogger("morec_jax")

MIN_LABELS = 200
HABIT_WINDOWS = (1, 2, 3, 7, 14, 28, 10_000)  # days
SESSION_STEPS = 6  # the GRU reads a session's last steps
WIDTH = 16
PREDICTION_BATCH = 4096


class RetentionGRU(Learner):
    @nn.compact
    def __call__(self, states: Any, lengths: Array) -> jax.Array:
        """states [B, T, F], left-aligned, and lengths [B] -> the logit of retention [B]."""
        for _ in range(2):
            states = nn.RNN(nn.GRUCell(WIDTH))(states)
        return nn.Dense(1)(states[jnp.arange(len(states)), lengths - 1])[:, 0]

    def compute_losses(
        self, batch: tuple[Array, ...], rows: Rows, targets: None
    ) -> tuple[Metrics, Metrics]:
        states, lengths, labels = batch
        errors = optax.sigmoid_binary_cross_entropy(self(states, lengths), labels)
        return {"retention": errors.mean()}, {}


def session_sequences(states: np.ndarray, session_offsets: np.ndarray) -> tuple[np.ndarray, ...]:
    """Step states [steps, F] -> each session's last ones [sessions, T, F], and how many."""
    lengths = np.minimum(np.diff(session_offsets), SESSION_STEPS).astype(np.int32)
    rows = (session_offsets[1:] - lengths)[:, None] + np.arange(SESSION_STEPS)
    return states[np.minimum(rows, session_offsets[1:, None] - 1)], lengths


def fit_retention_gru(sequences: tuple[np.ndarray, ...], labels: np.ndarray, seed: int) -> Params:
    known = ~np.isnan(labels)
    examples = tuple(column[known] for column in (*sequences, labels.astype(np.float32)))
    return fit_learner(RetentionGRU, examples, steps=400, learning_rate=0.01, seed=seed).target


@jax.jit
def _probability(params: Params, states: Array, lengths: Array) -> jax.Array:
    return nn.sigmoid(RetentionGRU(None).bind(params)(states, lengths))


def predict_retention(params: Params, sequences: tuple[np.ndarray, ...]) -> np.ndarray:
    """p_ret of each session."""

    def predict(rows: np.ndarray) -> jax.Array:
        return _probability(params, *(column[rows] for column in sequences))

    return in_batches(predict, len(sequences[0]), (PREDICTION_BATCH,))


class Visits:
    """The days on which each user was active. Arrays are [sessions]."""

    def __init__(self, builder: ObservationBuilder, events: EventLog, steps: Steps) -> None:
        statistics, self._config = builder.statistics, builder.config
        first = statistics.get_local_day(statistics.start_ms)
        self._last_day = statistics.get_local_day(statistics.end_ms) - first  # usually incomplete
        self.horizon = compute_label_horizon(self._last_day + 1, self._config.retention_days)
        days = statistics.get_local_day(events.time_ms) - first
        days = np.clip(days, 0, self._last_day)  # a misdated served event must stay with its user
        keys = owners_of(events.user_offsets) * np.int64(self._last_day + 1) + days
        self._active = keys[np.diff(keys, prepend=-1) > 0]  # sorted (user, day) pairs
        start = steps.session_events[:-1]
        self.day, self._key = days[start], keys[start]

    def _active_days(self, first: np.ndarray | int, last: np.ndarray | int) -> np.ndarray:
        """How many of the days from `first` to `last` days after each session had a visit."""
        ends = np.searchsorted(self._active, self._key + last, side="right")
        return ends - np.searchsorted(self._active, self._key + first)

    def labels(self) -> np.ndarray:
        """The retention label, or NaN where its window is not wholly in the training period."""
        horizon = self.horizon
        active = self._active_days(1, horizon)
        is_share = self._config.retention_label == "active_share"
        labels = active / max(horizon, 1) if is_share else active > 0
        return np.where((self.day + horizon < self._last_day) & (horizon > 0), labels, np.nan)

    def habit(self) -> np.ndarray:
        """[sessions, features]: smoothed activity in windows before the session's day."""
        features = []
        for window in HABIT_WINDOWS:
            seen = np.minimum(self.day, window)
            features.append((self._active_days(-seen, -1) + 0.3) / (seen + 1))
        return np.stack([*features, 1 / np.sqrt(1 + self.day)], -1, dtype=np.float32)


def compute_habit_states(builder: ObservationBuilder, events: EventLog, steps: Steps) -> np.ndarray:
    """[steps, F]: earlier activity and the step's context, without this session's feedback."""
    moments = moments_of_steps(events, steps, builder.statistics.has_requests)
    context = builder.context(events, moments, builder.statistics.feedback.features(events))
    return np.column_stack([Visits(builder, events, steps).habit()[steps.session], context[:, :-1]])


def compute_retention_labels(
    builder: ObservationBuilder, events: EventLog, steps: Steps
) -> np.ndarray | None:
    """[sessions], NaN where unknown. None if retention is off or the log cannot support it."""
    config = builder.config
    if config.retention_credit == "none":
        return None
    visits = Visits(builder, events, steps)
    labels = visits.labels()
    is_known = ~np.isnan(labels)
    if is_known.sum() < MIN_LABELS or not labels[is_known].std():
        logger.info(
            "Retention: too few days or sessions to learn it; training on engagement alone."
        )
        return None
    if visits.horizon < config.retention_days:
        message = "Retention: the training period is short, so labels look %d days ahead, not %d."
        logger.info(message, visits.horizon, config.retention_days)
    if config.shuffle_retention_labels:
        labels[is_known] = np.random.default_rng(config.seed).permutation(labels[is_known])
    return labels


def _build_sequences(builder: ObservationBuilder, events: EventLog, steps: Steps) -> Any:
    feedback = builder.statistics.feedback.features(events)
    means = range_sums(feedback, steps.start, steps.offsets[1:]) / steps.size[:, None]
    states = np.column_stack([compute_habit_states(builder, events, steps), means])
    return session_sequences(states.astype(np.float32), steps.session_offsets)


def fit_session_model(
    builder: ObservationBuilder, events: EventLog, steps: Steps, labels: np.ndarray
) -> Params:
    """The GRU of Eq. 17, which reads the session's feedback too."""
    return fit_retention_gru(_build_sequences(builder, events, steps), labels, builder.config.seed)


def compute_session_rewards(
    params: Params, builder: ObservationBuilder, events: EventLog, steps: Steps
) -> np.ndarray:
    """Eq. 17 [events]: a session's steps share its predicted retention."""
    retention = predict_retention(params, _build_sequences(builder, events, steps))[steps.session]
    length = np.diff(steps.session_offsets)[steps.session]
    shares = session_shares(steps.steps_left, length, builder.config.gamma)
    return np.repeat(shares * retention / steps.size, steps.size)
