"""Builds shards of transitions in background threads, and batches them in a seeded order."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from morec_jax.data.log import EventLog
from morec_jax.data.splits import EventRange
from morec_jax.data.steps import Steps, cut_steps
from morec_jax.features.observations import (
    Moments,
    ObservationBuilder,
    Observations,
    moments_of_steps,
)
from morec_jax.features.transitions import Outcomes, Shard
from morec_jax.ops.padding import pad_rows, rounded_up
from morec_jax.runtime import usable_cores
from morec_jax.training import parallel

CHUNK_UPDATES = 25  # updates per jitted call
BOOTSTRAP_SHARES = (0.125, 0.25, 0.5, 1.0)
MIN_PASS_CHUNKS = 8  # a small shard is passed over several times before it is rebuilt
MAX_THREADS = 6  # that build shards for an accelerator


def _shuffle_steps(
    leads: np.ndarray, updates: int, batch_size: int, random: np.random.Generator
) -> np.ndarray:
    """Shuffled steps [updates, batch]. Every batch starts with an equal number of `leads`."""
    total = updates * batch_size
    leading = total * int(leads.sum()) // len(leads)
    order = [
        random.permutation(np.resize(random.permutation(np.flatnonzero(kind)), count))
        for kind, count in ((leads, leading), (~leads, total - leading))
    ]
    return random.permutation(np.concatenate(order).reshape(batch_size, updates).T).astype(np.int32)


def _pad_fields(arrays: Any, events: int, steps: int, visits: int) -> Any:
    """`Observations` or `Outcomes`, padded to these numbers of rows."""
    rows = dict.fromkeys(("item", "feedback", "details", "rewards", "weight"), events)
    rows |= dict.fromkeys(("user", "neighbours", "co_users", "profile", "topics"), visits)
    named = arrays._asdict().items()
    return type(arrays)(*(pad_rows(array, rows.get(name, steps)) for name, array in named))


class InputPipeline:
    """A shard holds one partition of the users. Each pass rebuilds it with new graph neighbours.

    The batch of update t depends only on the seed and t, so a resumed run continues exactly.
    """

    def __init__(
        self,
        events: EventRange,
        builder: ObservationBuilder,
        label: Callable[[EventLog, Steps], Outcomes],
        max_coefficient: float,
    ) -> None:
        self._events, self._builder, self._config = events, builder, builder.config
        self._label, self._max_coefficient = label, max_coefficient
        self._batch_size = parallel.local_batch_size(self._config.batch_size)
        processes = jax.process_count()
        self._shard_count = min(-(-events.shard_count // processes) * processes, len(events.users))
        self._load_cached_shard = lru_cache(maxsize=1)(self._load_shard)

        counts = np.array([self._count_rows(number) for number in range(self._shard_count)])
        self.transition_count = int(counts[:, 1].sum())
        self._padded_sizes = [rounded_up(size) for size in counts.max(0).tolist()[:3]]
        share = np.max(counts[:, 3] / counts[:, 1])
        self.bootstrap_share = next(size for size in BOOTSTRAP_SHARES if size >= share)
        chunks = -(-int(counts[:, 1].max()) // (self._batch_size * CHUNK_UPDATES))
        self._pass_updates = CHUNK_UPDATES * max(chunks, MIN_PASS_CHUNKS)

    def _count_rows(self, number: int) -> tuple[int, int, int, int]:
        """A shard's events, steps, sessions, and steps that bootstrap."""
        _, events = self._events.load_shard(number, self._shard_count)
        steps = cut_steps(events, self._config.slate_size)
        bootstrapping = int(np.sum(steps.left_in(self._config.episode) >= self._config.n_step))
        return len(events) + 1, len(steps), len(steps.session_offsets), bootstrapping

    def _load_shard(self, number: int) -> tuple[np.ndarray, EventLog, Moments, Outcomes]:
        users, events = self._events.load_shard(number, self._shard_count)
        steps = cut_steps(events, self._config.slate_size)
        return (
            users,
            events,
            moments_of_steps(events, steps, self._builder.statistics.has_requests),
            self._label(events, steps),
        )

    def build_shard(self, number: int) -> tuple[Shard, np.ndarray]:
        """A shard, padded to the common size, and the steps of each update [updates, batch]."""
        position = number * jax.process_count() + jax.process_index()
        users, events, moments, outcomes = self._load_cached_shard(position % self._shard_count)
        random = np.random.default_rng([self._config.seed, position])
        dataset = self._events.dataset
        observations = self._builder.build(
            events, moments, users, dataset.users.tokens[users], seed=int(random.integers(2**40))
        )
        shard = self._assemble_shard(observations, outcomes, self._padded_sizes)
        return shard, _shuffle_steps(
            np.asarray(outcomes.discount) > 0, self._pass_updates, self._batch_size, random
        )

    def _assemble_shard(
        self, observations: Observations, outcomes: Outcomes, sizes: Sequence[int]
    ) -> Shard:
        return Shard(
            _pad_fields(observations, *sizes),
            _pad_fields(outcomes, *sizes),
            self._builder.catalog.arrays,
            np.array(self._builder.statistics.has_requests),
            np.array(self._max_coefficient, np.float32),
        )

    def iterate_chunks(self, start: int, stop: int) -> Generator[tuple[Shard, np.ndarray, int]]:
        """For updates start:stop: a replicated shard, a chunk's steps, and how many rows to run."""

        def load(number: int) -> tuple[Shard, np.ndarray]:
            shard, order = self.build_shard(number)
            return parallel.replicate(shard), order

        visits = range(start // self._pass_updates, -(-stop // self._pass_updates))
        threads = 1 if jax.default_backend() == "cpu" else min(len(usable_cores()), MAX_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            upcoming = deque([pool.submit(load, visits.start)])
            for number in visits:
                shard, order = upcoming.popleft().result()
                ahead = range(number + 1 + len(upcoming), min(number + 1 + threads, visits.stop))
                upcoming.extend(pool.submit(load, later) for later in ahead)
                first = number * self._pass_updates
                for step in range(max(start, first), min(stop, first + len(order)), CHUNK_UPDATES):
                    rows = order[step - first :][:CHUNK_UPDATES]
                    yield shard, rows, min(CHUNK_UPDATES, stop - step)
