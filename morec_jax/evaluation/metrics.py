"""Ranking metrics on plain arrays, and their intervals over users."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# The metrics that cannot exceed 1, without any "@k".
SHARES = {
    *("hr", "ndcg", "mrr", "precision", "recall", "sampled_hr", "sampled_ndcg"),
    *("gauc", "concordance", "coverage", "long_tail_share", "ils", "ecc"),
    *("ctr", "reward", "d7_retention", "last_day_active", "active"),
}


class Estimate(NamedTuple):
    value: float
    low: float = np.nan
    high: float = np.nan


def within_range(metric: str, estimate: Iterable[float]) -> Estimate:
    """Cut to what the metric can be: none is negative. It is not for differences."""
    most = 1 if metric.partition("@")[0] in SHARES else np.inf
    return Estimate(*(float(np.clip(bound, 0, most)) for bound in estimate))


def by_user(values: np.ndarray, user: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """One number for each user with any weight. Their mean is the weighted mean of `values`, and
    their standard error is that mean's when users, not rows, are independent."""
    weights = np.ones(len(values)) if weights is None else weights
    if not weights.sum():
        return np.zeros(0)
    mean, totals = np.average(values, weights=weights), np.bincount(user, weights)
    deviations = np.bincount(user, weights * (values - mean))[totals > 0]
    return mean + deviations / totals[totals > 0].mean()


def summarise(users: np.ndarray) -> Estimate:
    """The mean of one number per user, with a 95% interval."""
    if len(users) < 2:
        return Estimate(float(users[0]) if len(users) else np.nan)
    mean, margin = float(users.mean()), 1.96 * float(users.std(ddof=1)) / len(users) ** 0.5
    return Estimate(mean, mean - margin, mean + margin)


def concordance(user: np.ndarray, score: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Within each user, the share of pairs with different outcomes that the scores order alike
    (a tie counts half); `by_user`, weighted by their rows. For clicks it is the AUC."""
    if not len(user):
        return np.zeros(0)
    order = np.lexsort((outcome, user))
    user, score, outcome = (
        np.unique(user[order], return_inverse=True)[1],
        score[order],
        outcome[order],
    )
    level = np.cumsum(np.r_[False, (np.diff(user) != 0) | (np.diff(outcome) != 0)])
    level -= level[np.searchsorted(user, user)]
    score_rank = np.unique(score, return_inverse=True)[1]
    span = score_rank.max() + 1

    # A pair is counted at the highest bit in which its outcome levels differ: O(n log^2 n).
    agreeing, pairs = np.zeros((2, user.max() + 1))
    for bit in range(int(level.max()).bit_length()):
        block = level >> (bit + 1)
        group = np.cumsum(np.r_[False, (np.diff(user) != 0) | (np.diff(block) != 0)]) * span
        is_upper = (level >> bit) & 1 == 1
        lower = np.sort((group + score_rank)[~is_upper])
        base, keys = group[is_upper], (group + score_rank)[is_upper]
        first, below, through, last = (
            np.searchsorted(lower, edge) for edge in (base, keys, keys + 1, base + span)
        )
        agreeing += np.bincount(user[is_upper], (below + through) / 2 - first, len(pairs))
        pairs += np.bincount(user[is_upper], last - first, len(pairs))
    rows = np.bincount(user) * (pairs > 0)
    return by_user(agreeing / np.maximum(pairs, 1), np.arange(len(pairs)), rows)


def discounted_gain(rank: np.ndarray, k: int) -> np.ndarray:
    """NDCG@k of a single wanted item at `rank`, counted from 0."""
    return (rank < k) / np.log2(2 + rank)
