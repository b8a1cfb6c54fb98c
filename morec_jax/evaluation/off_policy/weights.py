"""Importance weights: the logging policy's and the evaluated policy's probabilities."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from morec_jax.evaluation.off_policy.memory import Memory
from morec_jax.evaluation.off_policy.timeline import Timeline
from morec_jax.features.observations import seen_items
from morec_jax.inference.policy import SCORE_BATCH, Policy, Slates
from morec_jax.ops.padding import in_batches
from morec_jax.ops.slot_probs import ScoredItems, compute_slot_log_probs


def inverse_exposure(timeline: Timeline, memory: Memory) -> np.ndarray:
    """[rows]: for any item, the expected sum of these over its rows in one slate is 1.

    A slate's first slots may be certain, and each then answers for its own item alone. Each of the
    n other slots answers for 1/n of any other item. A request holds an item only once, so the slot
    that shows it also answers for all later ones.
    """
    rows, slate = timeline.rows, timeline.slate_of_row
    logged = timeline.events.propensity[rows].astype(np.float64)
    is_missing = np.isnan(logged)
    propensity = logged
    if is_missing.any():
        propensity = np.where(is_missing, estimate_propensities(timeline, memory), logged)
    size = timeline.steps.size[timeline.step[rows]]
    if not timeline.has_slates:
        return 1 / (size * propensity)
    rank = timeline.rank[rows]
    certain = timeline.steps.size[timeline.slates]
    np.minimum.at(certain, slate[logged != 1], rank[logged != 1])
    later, others = (size - 1 - rank) * ~is_missing, np.maximum(size - certain[slate], 1)
    return np.where(rank < certain[slate], 1, (1 / propensity + later) / others)


def estimate_propensities(timeline: Timeline, memory: Memory) -> np.ndarray:
    """[rows]: P(topic | the user's history) * P(item | topic), fitted to the test period itself.

    A newer log may have another logging policy, and weights fitted to the rows that they weigh
    balance those rows better than the true ones do.
    """
    item = timeline.events.item[timeline.rows]
    topic, slate = timeline.topic_of_item[item], timeline.slate_of_row
    topics, topic = np.unique(topic, return_inverse=True)
    features = memory.of_topic(timeline.slates[:, None], topics[None, :])  # [slates, topics, F]
    counts = np.zeros(features.shape[:2], np.float32)
    np.add.at(counts, (slate, topic), 1)
    size, share = counts.sum(1, keepdims=True), counts.sum(0) / len(item)

    def log_chances(parameters: np.ndarray) -> np.ndarray:
        shift, slopes = np.split(parameters.astype(np.float32), [len(topics)])
        return log_softmax(np.log(share) + shift + features @ slopes, axis=1)

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_chances(parameters)
        error = size * np.exp(logs) - counts
        gradient = np.r_[error.sum(0), np.tensordot(error, features, 2)] + parameters
        value = parameters @ parameters / 2 - np.sum(counts * logs, dtype=np.float64)
        return value / len(item), gradient / len(item)

    start = np.zeros(len(topics) + features.shape[-1])
    best = minimize(loss, start, jac=True, method="L-BFGS-B", options={"gtol": 3e-4}).x
    within_topic = np.bincount(item)[item] / np.bincount(topic)[topic]
    return np.exp(log_chances(best))[slate, topic] * within_topic


class Choices(NamedTuple):
    slates: np.ndarray  # [draws, slates, K] whole slates
    items: np.ndarray  # [draws, rows] what takes the place of each logged item
    chances: np.ndarray  # [rows, K] that each slot of the row's slate holds its logged item


class Contender:
    """A policy in the states of a timeline's test period, where it skips items as a run does."""

    def __init__(self, policy: Policy, timeline: Timeline, memory: Memory) -> None:
        seen_window = timeline.statistics.seen_window
        self._policy, self._timeline = policy, timeline
        self._states = policy.states(timeline.observations)
        self._excluded = seen_items(timeline.observations, seen_window)
        self._item = timeline.events.item[timeline.rows]
        self._is_allowed = ~memory.was_shown(timeline.step[timeline.rows], self._item, seen_window)

    def scores(self) -> np.ndarray:
        """[rows]: the policy's own engagement score of each logged item."""
        return self._policy.scores(self._states, self._timeline.slate_of_row, self._item, 0.0)

    def choose(self, weight: float | None, draws: int, sample: bool = True) -> Choices:
        """Draws slates with the sampler that serves them. A greedy policy needs one draw."""
        timeline = self._timeline
        slate, slot = timeline.slate_of_row, timeline.slot[timeline.rows]
        size = timeline.slate_size
        is_drawn = sample and self._policy.model.is_stochastic
        drawn = [
            self._policy.slates(self._states, size, weight, seed=seed, excluded=self._excluded)
            for seed in (range(draws) if is_drawn else [None])
        ]
        if is_drawn:
            chances = sum(self._chances(one, weight) for one in drawn) / np.float32(draws)
        else:
            chances = drawn[0].items[slate] == self._item[:, None]
        is_logged = np.zeros((len(timeline.slates), size), bool)
        is_logged[slate, slot] = True
        slates = np.stack([one.items for one in drawn])
        return Choices(slates, slates[:, slate, slot], chances * is_logged[slate])

    def _chances(self, drawn: Slates, weight: float | None) -> np.ndarray:
        """[rows, K]: the logged item's chance in each slot, given the draw's earlier slots.

        Its mean over draws is the item's marginal probability in that slot.
        """
        slate, topics = self._timeline.slate_of_row, self._policy.main_topic
        distribution = self._policy.compute_distribution(self._states, weight)
        queries, log_probs = distribution.queries, np.log(np.maximum(drawn.propensities, 1e-300))
        drawn_logits = self._logits(queries, np.arange(len(queries)), drawn.items)
        slates = ScoredItems(drawn.items, drawn_logits, topics[drawn.items])
        logits = self._logits(queries, slate, self._item[:, None])[:, 0]
        logged = ScoredItems(self._item, logits, topics[self._item])
        found = compute_slot_log_probs(slates, log_probs, distribution.get_penalty(), logged, slate)
        return np.exp(found) * self._is_allowed[:, None]

    def _logits(self, queries: np.ndarray, slate: np.ndarray, items: np.ndarray) -> np.ndarray:
        """`items` [R, S], each row in the state of its `slate` [R] -> [R, S]."""

        def logits(rows: np.ndarray) -> np.ndarray:
            return (self._vectors[items[rows]] @ queries[slate[rows], :, None])[..., 0]

        return in_batches(logits, len(items), (SCORE_BATCH,))

    @cached_property
    def _vectors(self) -> np.ndarray:
        count = len(self._timeline.topic_of_item)
        return in_batches(self._policy.item_vectors, count, (SCORE_BATCH,))
