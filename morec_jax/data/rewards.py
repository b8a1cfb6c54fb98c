"""The one mapping from a log's columns to feedback. No other module derives a reward."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from morec_jax.config import RunConfig, parse_reward_weights
from morec_jax.data.log import FEEDBACK, Dataset, EventLog
from morec_jax.data.options import plain_name
from morec_jax.data.splits import EventRange
from morec_jax.errors import InputError

logger = logging.getLogger("morec_jax")

IMPLIED_CLICK_RATIO = 0.5  # in a log without clicks, this watch ratio counts as one
IMPLICIT_SHARE = 0.5  # of the hybrid reward; the signals that an event has split it evenly
LONG_REVIEW_WORDS = 500


def watch_ratio(watch_seconds: np.ndarray, duration_seconds: np.ndarray) -> np.ndarray:
    """min(watch, duration) / duration, and 0 where either is unknown."""
    known = (duration_seconds > 0) & (watch_seconds >= 0)
    ratio = np.divide(
        watch_seconds, duration_seconds, out=np.zeros(known.shape, np.float32), where=known
    )
    return np.minimum(ratio, 1)


def immediate_reward(click: np.ndarray, ratio: np.ndarray, click_weight: float) -> np.ndarray:
    """Eq. 16, one item's term: lambda * click + (1 - lambda) * watch ratio."""
    return click_weight * click + (1 - click_weight) * ratio


class Feedback(NamedTuple):
    """Arrays are [events]."""

    features: np.ndarray  # [events, 3] model inputs: liked (0 or 1), watch ratio, scaled rating
    click: np.ndarray  # bool: logged or implied, whether or not the user liked the item
    has_response: np.ndarray  # bool: false for an impression that the user ignored
    is_positive: np.ndarray  # bool: a response that the reward values
    depth: np.ndarray  # in [0, 1]: the watch ratio or, without one, the scaled rating
    reward: np.ndarray  # the objective of validation, evaluation and the fine-tuning check


@dataclass(frozen=True)
class RewardConfig:
    """Fitted once on a log and stored in the run, so a row's meaning depends on that row alone."""

    columns: tuple[str, ...]  # those of click, watch_seconds and rating that the log can use
    rating_range: tuple[float, float] = (0.0, 1.0)
    min_positive_rating: float = -math.inf  # a lower rating is negative feedback
    click_weight: float = 0.3
    shaping: str = "engagement"  # what training maximises in place of `Feedback.reward`
    # The weights of `--reward`, which replace Eq. 16. All three are empty without them.
    feedback_weights: tuple[float, ...] = ()  # of FEEDBACK
    event_type_weights: tuple[float, ...] = ()  # of `Dataset.event_types`
    value_weights: tuple[float, ...] = ()  # of `Dataset.value_names`
    weighted_scale: float = 1.0  # the root mean square of the nonzero weighted rewards

    @property
    def has_weights(self) -> bool:
        return bool(self.feedback_weights)

    def compute_feedback(self, events: EventLog) -> Feedback:
        ratio = watch_ratio(events.watch_seconds, events.duration_seconds)
        rating = self._scale_ratings(events)
        if "click" in self.columns:
            click = events.click > 0
        elif "watch_seconds" in self.columns:
            click = (events.click > 0) | (ratio >= IMPLIED_CLICK_RATIO)
        else:  # the log lists what users chose
            click = events.click != 0
        is_disliked = events.rating < (threshold := self.min_positive_rating)
        depth = ratio if "watch_seconds" in self.columns else rating
        if self.has_weights:
            reward = self.compute_weighted_reward(events)
            is_liked = is_positive = reward > 0
            has_response = reward != 0
            click = click if "click" in self.columns else has_response
            if "rating" not in self.columns:  # this input then carries the reward's sign and size
                rating = np.tanh(reward / self.weighted_scale)
        else:
            # A good rating is a positive even if the row reports no click.
            is_approved = (events.rating >= threshold) & math.isfinite(threshold)
            is_liked = (click | is_approved) & ~is_disliked
            has_response = click | is_approved | (ratio >= 1)
            is_positive = has_response & ~is_disliked
            reward = immediate_reward(is_liked.astype(np.float32), depth, self.click_weight)
        features = np.stack([is_liked, ratio, rating], -1, dtype=np.float32)
        return Feedback(features, click, has_response, is_positive, depth, reward)

    def compute_weighted_reward(self, events: EventLog) -> np.ndarray:
        """The weighted sum of `--reward`. A missing value counts as 0."""
        reward = np.array([*self.event_type_weights, 0], np.float32)[events.event_type]
        columns = *(getattr(events, name) for name in FEEDBACK), *events.values.T
        for weight, column in zip(self.feedback_weights + self.value_weights, columns, strict=True):
            if weight:
                reward += np.float32(weight) * np.nan_to_num(column)
        return reward

    def compute_training_reward(self, events: EventLog) -> np.ndarray:
        feedback = self.compute_feedback(events)
        if self.has_weights or self.shaping == "engagement":
            return feedback.reward
        liked, ratio, rating = feedback.features.T
        explicit = rating if "rating" in self.columns and self.shaping != "click" else liked
        if self.shaping != "hybrid":
            return explicit
        implicit = [
            liked,
            ratio if "watch_seconds" in self.columns else np.nan * liked,
            np.minimum(events.tips, 1),
            np.minimum(np.log1p(events.text_length) / np.log1p(LONG_REVIEW_WORDS), 1),
        ]
        implicit_mean = np.nanmean(np.stack(implicit), 0) * (
            feedback.is_positive | ~feedback.has_response
        )
        return (1 - IMPLICIT_SHARE) * explicit + IMPLICIT_SHARE * implicit_mean

    def get_required_columns(self, dataset: Dataset) -> tuple[str, ...]:
        """New events need at least one of these columns. Empty if a bare row is an interaction."""
        if self.has_weights:
            names = zip(
                (*FEEDBACK, *dataset.value_names),
                self.feedback_weights + self.value_weights,
                strict=True,
            )
            weighted = tuple(name for name, weight in names if weight)
            return ("event_type",) * bool(self.event_type_weights) + weighted
        return self.columns if {"click", "watch_seconds"} & set(self.columns) else ()

    def _scale_ratings(self, events: EventLog) -> np.ndarray:
        """In [0, 1], and 0 where missing."""
        if "rating" not in self.columns:
            return np.zeros(len(events), np.float32)
        low, high = self.rating_range
        scaled = (events.rating - low) / (high - low) if high > low else events.rating * 0 + 1
        return np.clip(np.nan_to_num(scaled), 0, 1)


def fit_reward(
    events: EventRange, config: RunConfig, has_negative_ratings: bool = True
) -> RewardConfig:
    """`has_negative_ratings` is false for a format 1 run, where no rating is negative feedback."""
    dataset, columns, rating_range = events.dataset, events.dataset.feedback, (0.0, 1.0)
    if "rating" in columns:
        low, high, has_durations = np.nan, np.nan, False
        for _, shard in events.iterate_shards():
            low = np.fmin(low, np.fmin.reduce(shard.rating))
            high = np.fmax(high, np.fmax.reduce(shard.rating))
            has_durations |= bool(np.isfinite(shard.duration_seconds).any())
        columns = tuple(name for name in columns if has_durations or name != "watch_seconds")
        rating_range = float(low), float(high)
    # The middle of a scale that starts at 0, so that 4 stays positive in a log filtered to 4 and 5.
    low, high = rating_range
    has_threshold = has_negative_ratings and "rating" in columns
    min_positive_rating = (min(low, 0) + high) / 2 if has_threshold else -math.inf
    reward = RewardConfig(columns, rating_range, min_positive_rating, config.click_weight)
    if not (weights := parse_reward_weights(config.reward)):
        if low < min_positive_rating:
            logger.info("Ratings under %g are negative feedback.", min_positive_rating)
        if low == 0 and high > 1:
            logger.warning("Some ratings are 0. If 0 means unrated, leave those cells empty.")
        return replace(reward, shaping=config.reward)
    reward = replace(reward, **_align_weights(weights, dataset))
    rewards = reward.compute_weighted_reward(events.load_shard(0)[1]).astype(np.float64)
    mean_square = float(rewards @ rewards) / max(int(np.count_nonzero(rewards)), 1)
    return replace(reward, weighted_scale=math.sqrt(mean_square) or 1.0)


def check_reward(dataset: Dataset, config: RunConfig) -> None:
    """Refuses a `--reward` that does not fit the log, or its absence where it is needed."""
    if weights := parse_reward_weights(config.reward):
        _align_weights(weights, dataset)
    elif len(dataset.event_types) > 1:
        flag = "--reward=" + ",".join(f"{name}=1" for name in dataset.event_types[:20])
        if not dataset.feedback:
            raise InputError(
                f"The log has {len(dataset.event_types)} values of event_type. Give each a weight, "
                f"0 for an impression and negative for a dislike: {flag}"
            )
        logger.warning("event_type is not used. To weigh its values, pass %s", flag)


def _align_weights(weights: dict[str, float], dataset: Dataset) -> dict[str, Any]:
    """The weight fields of `RewardConfig`. Names match as column names do, in any case."""
    by_name = {plain_name(name): weight for name, weight in weights.items()}
    types, columns = (
        [plain_name(name) for name in dataset.event_types],
        (*dataset.feedback, *dataset.value_names),
    )
    if len(by_name) < len(weights):
        raise InputError(f"--reward names an event type or column twice: {', '.join(weights)}.")
    if unknown := [name for name in weights if plain_name(name) not in (*types, *columns)]:
        known = ", ".join((*dataset.event_types, *columns)) or "none"
        raise InputError(
            f"--reward names {unknown[0]!r}, which is neither a value of event_type nor a numeric "
            f"column of the log. The log has: {known[:300]}."
        )
    if ambiguous := sorted(by_name.keys() & set(types) & set(columns)):
        raise InputError(
            f"--reward: {ambiguous[0]!r} is both an event type and a column. Rename one."
        )
    if missing := [name for name in dataset.event_types if plain_name(name) not in by_name]:
        raise InputError(
            f"--reward has no weight for the event type {', '.join(missing)[:300]}. "
            f"To ignore one, add {missing[0]}=0."
        )
    return {
        "feedback_weights": tuple(by_name.get(name, 0.0) * (name in columns) for name in FEEDBACK),
        "event_type_weights": tuple(by_name[name] for name in types),
        "value_weights": tuple(by_name.get(name, 0.0) for name in dataset.value_names),
    }
