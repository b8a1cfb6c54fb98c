"""Safe exploration (Eq. 21), and the probabilities that Eq. 22 needs.

With probability epsilon a slate's last fifth is replaced. Each replaced slot draws a pool
uniformly, and picks from it with weights exp(-similarity / temperature). A pool is drawn whether
or not it is used. Given the pool's other items, the chance of showing item i in the slot is

    (1 - epsilon) * policy(i) + epsilon * POOL / allowed * weight(i) / (weight(i) + others' weights)

exactly, so inverse-propensity estimates with it are unbiased.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from morec_jax.data.log import PAD
from morec_jax.inference.policy import SlotDistribution
from morec_jax.ops.slot_probs import ScoredItems, compute_slot_log_probs

POOL = 20
TEMPERATURE = 0.2
SLOTS_PER_EXPLORED = 5


class Mixed(NamedTuple):
    """Slates of the mixed policy: [requests, k]."""

    items: np.ndarray
    explored: np.ndarray
    propensities: np.ndarray
    weights: np.ndarray  # Eq. 22: the policy's probability over the mixture's

    @classmethod
    def unexplored(cls, items: np.ndarray, propensities: np.ndarray) -> "Mixed":
        shape = items.shape
        return cls(items.copy(), np.zeros(shape, bool), propensities.copy(), np.ones(shape))


class Explorer(NamedTuple):
    epsilon: float
    vectors_of: Callable[[np.ndarray], np.ndarray]  # items [...] -> [..., E]
    main_topic: np.ndarray  # [items]
    is_stochastic: bool  # whether the policy draws from its distribution, or takes the best item

    def mix(
        self,
        random: np.random.Generator,
        items: np.ndarray,
        propensities: np.ndarray,
        distribution: SlotDistribution,
        allowed: np.ndarray,
        excluded: np.ndarray,
    ) -> Mixed:
        """The policy's `items` [B, k], drawn from the sorted `allowed` less `excluded` [B, X].

        A slate that ran out of items is left alone: it already shows all that there is.
        """
        mixed, k = Mixed.unexplored(items, propensities), items.shape[1]
        rows = np.flatnonzero(items[:, -1] != PAD)
        if not self.epsilon or not len(rows):
            return mixed
        explores, each = random.random(len(rows)) < self.epsilon, np.arange(len(rows))
        drawn, query = items[rows], distribution.queries[rows]
        penalty, log_probs = distribution.get_penalty()[rows], np.log(propensities[rows])
        picked = drawn.copy()  # the slate as it is if it explores
        for slot in range(k - k // SLOTS_PER_EXPLORED, k):
            barred = np.column_stack([excluded[rows], picked[:, :slot]])
            pools, left = zip(*(_draw_pool(random, allowed, own) for own in barred), strict=True)
            options = np.column_stack([np.stack(pools), drawn[:, slot]])  # the policy's is last
            vectors = self.vectors_of(options)
            logits = np.einsum("be,bpe->bp", query, vectors, dtype=np.float64)
            lengths = np.linalg.norm(query, axis=-1)[:, None] * np.linalg.norm(vectors, axis=-1)
            weights = np.exp(-logits / np.maximum(lengths, 1e-30) / TEMPERATURE)
            pick = np.argmax(weights[:, :POOL] / random.exponential(size=(len(rows), POOL)), -1)
            picked[:, slot] = options[each, pick]

            place = np.where(explores, pick, POOL)
            shown, own = options[each, place], weights[each, place]
            others = weights[:, :POOL].sum(-1) - weights[each, np.where(explores, pick, 0)]
            by_exploring = POOL / np.array(left) * own / (own + others)
            by_exploring *= (picked[:, :slot] != shown[:, None]).all(-1)

            # Only this slot's probability is read, so only its drawn item needs a logit.
            by_policy = shown == drawn[:, slot]
            if self.is_stochastic:
                slates = ScoredItems(drawn, logits[:, POOL:], self.main_topic[drawn])
                scored = ScoredItems(shown, logits[each, place], self.main_topic[shown])
                by_policy = np.exp(
                    compute_slot_log_probs(slates, log_probs, penalty, scored, each)[:, slot]
                )

            chance = (1 - self.epsilon) * by_policy + self.epsilon * by_exploring
            mixed.items[rows, slot], mixed.explored[rows, slot] = shown, explores
            mixed.propensities[rows, slot] = np.minimum(chance, 1)
            mixed.weights[rows, slot] = by_policy / chance
        return mixed


def _draw_pool(
    random: np.random.Generator, allowed: np.ndarray, barred: np.ndarray
) -> tuple[np.ndarray, int]:
    """Independent uniform draws from `allowed` less `barred`, and how many items that leaves."""
    barred = np.sort(barred).astype(allowed.dtype)
    places = allowed.searchsorted(barred)
    is_gap = allowed.take(places, mode="clip") == barred
    is_gap[1:] &= barred[1:] != barred[:-1]
    gaps = places[is_gap]
    left = len(allowed) - len(gaps)
    ranks = random.integers(left, size=POOL)
    return allowed[ranks + np.searchsorted(gaps - np.arange(len(gaps)), ranks, "right")], left
