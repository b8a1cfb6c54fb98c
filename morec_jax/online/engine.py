"""One model and one catalog, compiled for every request that the server accepts."""

import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from morec_jax.data.log import PAD
from morec_jax.data.readers.values import EARLIEST_MS, LATEST_MS
from morec_jax.data.store.ledger import Ledger
from morec_jax.errors import InputError
from morec_jax.features.histories import NO_ROWS
from morec_jax.features.observations import seen_items
from morec_jax.inference.exploration import Explorer, Mixed
from morec_jax.inference.policy import Policy, Shape, take_states
from morec_jax.models.base import State
from morec_jax.online.messages import MAX_CANDIDATES, MAX_K, SlateRequest
from morec_jax.online.served import ServedRecommender
from morec_jax.ops.padding import in_batches
from morec_jax.runs.manifest import Run
from morec_jax.runtime import usable_cores

BATCH = 16
# Every request runs in one of these shapes: most in batches, and unusual ones alone.
USUAL = Shape(batches=(1, BATCH), slots=20, exclusions=1024)
UNUSUAL = Shape(batches=(1,), slots=MAX_K, exclusions=32_768, candidates=MAX_CANDIDATES)
VECTOR_BATCHES = (32, 512)
WARMING_THREADS = 4


@dataclass(frozen=True)
class RecommendRequest:
    """A request that has been checked, in the catalog's own numbers."""

    user_id: str
    time_ms: int
    k: int
    sample: bool = True
    weight: float = 0.0
    seen_window: int = 0
    excluded: np.ndarray = field(default_factory=lambda: NO_ROWS)
    candidates: np.ndarray | None = None


@dataclass(frozen=True)
class Slate:
    """Each array is [items]."""

    item_ids: np.ndarray
    scores: np.ndarray
    explored: np.ndarray
    propensities: np.ndarray
    weights: np.ndarray


class Engine(ServedRecommender):
    """It never changes. A new model or catalog gets a new engine, warmed before it serves."""

    def __init__(self, run: Run, policy: Policy, step: int, ledger: Ledger, epsilon: float) -> None:
        self.catalog_version = ledger.catalog_version  # read first, so that no change is missed
        super().__init__(run, policy, step, ledger)
        self._random = np.random.default_rng()
        self._explorer = Explorer(
            epsilon, self._vectors_of, self._policy.main_topic, policy.model.is_stochastic
        )
        self.policy, self.histories = self._policy, self._histories
        self._warm()

    def validate_request(self, request: SlateRequest, now_ms: int) -> RecommendRequest:
        """Raises InputError for a request with an unknown candidate or an unusable time."""
        user_id = str(request.user_id)
        if request.at is None:  # a client whose clock runs ahead still sees its own feedback
            time_ms = max(now_ms, self._ledger.latest_ms(user_id, now_ms) + 1)
        else:
            time_ms = round(1000 * request.at.timestamp())
            if not EARLIEST_MS <= time_ms <= LATEST_MS:  # the export would not read as a log
                raise InputError(f"at must be between 1900 and 2200, got {request.at}.")
        return RecommendRequest(
            user_id,
            time_ms,
            request.k,
            request.sample,
            self._policy.calibration.default_weight
            if request.retention_weight is None
            else request.retention_weight,
            self._seen_window(request.exclude_seen),
            self._histories.items.find(request.exclude) if request.exclude else NO_ROWS,
            self._allowed(request.candidates),
        )

    def slates(self, requests: Sequence[RecommendRequest]) -> list[Slate]:
        times = np.array([request.time_ms for request in requests])
        observations = self._observe([request.user_id for request in requests], times)
        states = self._policy.states(observations, USUAL)
        excluded, groups = [], dict[tuple[Shape, int, bool, int], list[int]]()
        for row, request in enumerate(requests):
            room = UNUSUAL.exclusions - len(request.excluded)
            seen = seen_items(observations, min(request.seen_window, room))
            excluded.append(np.r_[request.excluded, seen(np.array([row]))[0] if seen else NO_ROWS])
            fits = request.k <= USUAL.slots and len(excluded[row]) <= USUAL.exclusions
            shape = USUAL if fits and request.candidates is None else UNUSUAL
            groups.setdefault(
                (shape, request.k, request.sample, row * (shape is UNUSUAL)), []
            ).append(row)
        slates: dict[int, Slate] = {}
        for (shape, *_), rows in groups.items():
            filled = self._fill(
                [requests[row] for row in rows],
                take_states(states, np.array(rows)),
                [excluded[r] for r in rows],
                shape,
            )
            slates |= dict(zip(rows, filled, strict=True))
        return [slates[row] for row in range(len(requests))]

    def _fill(
        self,
        requests: list[RecommendRequest],
        states: State,
        excluded: list[np.ndarray],
        shape: Shape,
    ) -> list[Slate]:
        """For requests that differ only in their user, time, weight and exclusions."""
        first, policy = requests[0], self._policy
        weight = np.array([request.weight for request in requests])
        seed = int(self._random.integers(2**32)) if first.sample else None
        exclusions = np.full((len(requests), max(map(len, excluded))), PAD)
        for row, items in zip(exclusions, excluded, strict=True):
            row[: len(items)] = items
        distribution = policy.compute_distribution(states, weight, seed, shape)
        items, scores, propensities = policy.slates(
            states,
            first.k,
            weight,
            seed=seed,
            candidates=first.candidates,
            excluded=exclusions.__getitem__,
            distribution=distribution,
            shape=shape,
        )
        mixed = Mixed.unexplored(items, propensities)
        if first.sample:
            allowed = policy.offered if first.candidates is None else first.candidates
            mixed = self._explorer.mix(
                self._random, items, propensities, distribution, allowed, exclusions
            )
        if mixed.explored.any():
            scores = policy.slate_scores(states, mixed.items, weight, shape)
        columns = self._dataset.items.ids[mixed.items], scores, *mixed[1:]
        return [
            Slate(*(column[row, :size] for column in columns))
            for row, size in enumerate(np.sum(mixed.items != PAD, 1))
        ]

    def _vectors_of(self, items: np.ndarray) -> np.ndarray:
        flat = items.ravel().astype(np.int32)
        vectors = in_batches(
            lambda rows: self._policy.item_vectors(flat[rows]), len(flat), VECTOR_BATCHES
        )
        return vectors.reshape(*items.shape, -1)

    def _warm(self) -> None:
        """Compiling releases the GIL, so the shapes are compiled side by side."""
        calls: list[partial[Any]] = [
            partial(self._vectors_of, np.zeros(size)) for size in VECTOR_BATCHES
        ]
        for sample in (True, False):
            usual = RecommendRequest("warm", self._histories.now_ms, 1, sample)
            large = replace(usual, k=MAX_K)
            among = replace(usual, candidates=self._policy.offered[:1])
            shapes = [usual], [usual] * BATCH, [large], [among]
            calls += [partial(self.slates, requests) for requests in shapes]
        # What all calls read is made first, or each thread would make its own.
        self._observe(["warm"], np.array([self._histories.now_ms]))
        self._policy.get_item_index()
        with ThreadPoolExecutor(min(len(usable_cores()), WARMING_THREADS)) as pool:
            list(pool.map(operator.call, calls))
