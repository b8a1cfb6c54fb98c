"""Ranking and diversity metrics of policies on the logged test split."""

from functools import cached_property

import numpy as np

from morec_jax.data.log import PAD
from morec_jax.data.splits import EventRange
from morec_jax.evaluation.evaluation_set import EvaluationSet, sample_rows, sample_users
from morec_jax.evaluation.metrics import (
    Estimate,
    by_user,
    concordance,
    discounted_gain,
    summarise,
    within_range,
)
from morec_jax.features.observations import ObservationBuilder, Observations, seen_items
from morec_jax.inference.policy import Policy
from morec_jax.ops.diversity import HEAD_SHARE, category_coverage, intra_list_similarity
from morec_jax.types import CLICK

TOP_K = 10
SAMPLED_ROWS, SAMPLED_NEGATIVES = 4000, 99


class Ranking:
    """Ranks the whole catalog, without seen items, for up to `most` positives and as many users.

    Each metric is one value per user, as `by_user` gives. With `pool`, a larger catalog is cut to
    the wanted items and that many others.
    """

    def __init__(self, held_out: EvaluationSet, most: int, pool: int = 0) -> None:
        self._held_out, self._most = held_out, most
        rows = sample_rows(held_out.positive_rows, most)
        self._observations = held_out.observe_before(rows)
        self._user, self._item = held_out.user[rows], held_out.events.item[rows]
        self._reward = held_out.reward[rows] * len(held_out.positive_rows) / len(held_out.users)
        self._catalog, self._pool = len(held_out.dataset.items), None
        if 0 < pool < self._catalog:
            others = np.random.default_rng(0).choice(self._catalog, pool, replace=False)
            self._pool = np.union1d(self._item, others)

    def _top(self, policy: Policy, observations: Observations) -> np.ndarray:
        excluded = seen_items(observations, self._held_out.statistics.seen_window)
        states = policy.states(observations)
        return policy.slates(
            states, TOP_K, 0.0, by_score=True, excluded=excluded, candidates=self._pool
        ).items

    def next_item(self, policy: Policy) -> dict[str, np.ndarray]:
        """Each positive, in the state just before it."""
        matches = self._top(policy, self._observations) == self._item[:, None]
        rank = np.where(matches.any(1), matches.argmax(1), np.inf)
        values = {
            f"hr@{TOP_K}": rank < TOP_K,
            f"ndcg@{TOP_K}": discounted_gain(rank, TOP_K),
            f"mrr@{TOP_K}": 1 / (1 + rank),
            "cumulative_reward": (rank < TOP_K) * self._reward,
        }
        return {name: by_user(value, self._user) for name, value in values.items()}

    def whole_period(self, policy: Policy) -> dict[str, np.ndarray]:
        """One list for each user as the period opens, against all that user's positives in it."""
        held_out, catalog = self._held_out, np.int64(self._catalog)
        pairs = np.unique((held_out.user * catalog + held_out.events.item)[held_out.positive_rows])
        users, wanted = np.unique(pairs // catalog, return_counts=True)
        kept = slice(None, None, -(-len(users) // self._most))
        opening = held_out.observe_before(held_out.start[users[kept]])
        top = self._top(policy, opening)
        found = np.sum(np.isin(users[kept, None] * catalog + top, pairs) & (top >= 0), 1)
        return {f"precision@{TOP_K}": found / TOP_K, f"recall@{TOP_K}": found / wanted[kept]}

    def against_sampled(self, policy: Policy) -> dict[str, np.ndarray]:
        """Each positive among 99 random items: far easier, and only for comparing with papers."""
        random = np.random.default_rng(0)
        moment = np.sort(random.permutation(len(self._item))[:SAMPLED_ROWS])
        wanted = self._item[moment, None]
        shifts = random.integers(1, max(self._catalog, 2), (len(moment), SAMPLED_NEGATIVES))
        items = np.c_[wanted, (wanted + shifts) % self._catalog]
        states = policy.states(self._observations)
        scores = policy.scores(states, moment.repeat(items.shape[1]), items.ravel(), 0.0)
        scores = scores.reshape(items.shape)
        rank = np.sum(np.sign(scores[:, 1:] - scores[:, :1]) + 1, 1) / 2  # a tie counts half
        return {
            f"sampled_hr@{TOP_K}": by_user(rank < TOP_K, self._user[moment]),
            f"sampled_ndcg@{TOP_K}": by_user(discounted_gain(rank, TOP_K), self._user[moment]),
        }


MOST_EVENTS = 3_000_000
RANKING_WORK = 10**9  # states times items, which bounds the rows ranked against a large catalog
MOST_RANKED, FEWEST_RANKED = 50_000, 2000
SLATES = 2000  # behind the diversity figures


def score_rows(held_out: EvaluationSet, policy: Policy) -> np.ndarray:
    """Each held-out row's engagement score, from its user's state at the start of the range."""
    states, rows = policy.states(held_out.initial_observations), held_out.rows
    return policy.scores(states, held_out.user[rows], held_out.events.item[rows], 0.0)


class LoggedEvaluation:
    def __init__(self, test: EventRange, builder: ObservationBuilder) -> None:
        self._test = EvaluationSet(test, builder, sample_users(test, MOST_EVENTS))

    @property
    def is_empty(self) -> bool:
        return not len(self._test.rows)

    def metrics(self, policy: Policy, weight: float | None) -> dict[str, Estimate]:
        samples = self.samples(policy, weight)
        return {name: within_range(name, summarise(users)) for name, users in samples.items()}

    def samples(self, policy: Policy, weight: float | None) -> dict[str, np.ndarray]:
        """Each metric `by_user`, for the same users whatever the policy.

        Rankings are by engagement; the slates are what the policy serves at `weight`.
        """
        test, rows, scores = self._test, self._test.rows, score_rows(self._test, policy)
        samples = {
            "gauc": concordance(test.user[rows], scores, test.feedback[rows, CLICK]),
            "concordance": concordance(test.user[rows], scores, test.reward[rows]),
        }
        if len(test.positive_rows):
            samples |= self._ranking.next_item(policy) | self._ranking.whole_period(policy)
        if len(test.positive_rows) == len(rows):
            samples |= self._ranking.against_sampled(policy)
        samples |= self._diversity(policy, weight)
        return {name: users for name, users in samples.items() if len(users)}

    @cached_property
    def _ranking(self) -> Ranking:
        count = np.clip(RANKING_WORK // len(self._test.dataset.items), FEWEST_RANKED, MOST_RANKED)
        return Ranking(self._test, int(count))

    @cached_property
    def _impressions(self) -> tuple[np.ndarray, Observations]:
        rows = sample_rows(self._test.rows, SLATES)
        return self._test.user[rows], self._test.observe_before(rows)

    def _diversity(self, policy: Policy, weight: float | None) -> dict[str, np.ndarray]:
        users, observations = self._impressions
        excluded = seen_items(observations, self._test.statistics.seen_window)
        slates = policy.slates(
            policy.states(observations), TOP_K, weight, seed=0, excluded=excluded
        ).items
        items, filled = self._test.dataset.items, slates != PAD
        by_exposure = np.argsort(-self._test.statistics.items.impressions, kind="stable")
        in_tail = filled & ~np.isin(slates, by_exposure[: int(np.ceil(HEAD_SHARE * len(items)))])
        user = np.broadcast_to(users[:, None], slates.shape)
        metrics = {
            "coverage": np.array([len(np.unique(slates[filled])) / len(items)]),
            "long_tail_share": by_user(in_tail[filled], user[filled]),
        }
        if items.tag_names:
            tags = np.where(filled[..., None], items.tags[slates], PAD)
            coverage = category_coverage(tags, len(items.tag_names))
            metrics["ils"] = by_user(intra_list_similarity(tags), users)
            metrics["ecc"] = by_user(coverage, users)
        return metrics
