"""The inputs of the state (Eq. 1) at given moments. Training and serving share this code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from morec_jax.config import RunConfig
from morec_jax.data.log import DAY_MS, HOUR_MS, PAD, STARTS_SESSION, Dataset, EventLog
from morec_jax.data.ranges import range_sums, search_ranges
from morec_jax.data.rewards import is_positive
from morec_jax.data.steps import Steps
from morec_jax.features.catalog import Catalog, build_catalog
from morec_jax.features.graph import Adjacency
from morec_jax.features.statistics import DatasetStatistics
from morec_jax.types import CLICK, WATCH_RATIO, Array, Obs


class Moments(NamedTuple):
    """Points in a log at which a slate is chosen. All fields are [moments]."""

    user: np.ndarray
    time_ms: np.ndarray
    end: np.ndarray  # offset of the first event that is not yet known
    session_start: np.ndarray  # offset of the session's first event; `end` if it starts now


def moments_of_steps(events: EventLog, steps: Steps, has_requests: bool) -> Moments:
    """All steps of one long request were chosen together, before any feedback on it."""
    end = steps.run_start if has_requests else steps.start
    return Moments(steps.user, events.time_ms[end], end, steps.session_events[steps.session])


def moments_at(events: EventLog, user: np.ndarray, time_ms: np.ndarray, gap_ms: int) -> Moments:
    """Each user at a time: only earlier events count, and a session goes on within `gap_ms`."""
    first = events.user_offsets[user]
    end = search_ranges(events.time_ms, first, events.user_offsets[user + 1], time_ms)
    ongoing = end > first
    ongoing[ongoing] = time_ms[ongoing] - events.time_ms[end[ongoing] - 1] <= gap_ms
    session_starts = np.flatnonzero(events.boundary == STARTS_SESSION)
    session_start = end.copy()
    session_start[ongoing] = session_starts[np.searchsorted(session_starts, end[ongoing]) - 1]
    return Moments(user, time_ms, end, session_start)


class Observations(NamedTuple):
    """The observations of many moments, flat: windows are cut only when a batch is gathered."""

    item: Array  # [events + 1]; the last row is padding
    feedback: Array  # [events + 1, 3]
    details: Array  # [events + 1, features]
    first: Array  # [moments] offset of the user's first event
    end: Array  # [moments]
    context: Array  # [moments, features]
    visit: Array  # [moments] row of the arrays below, which a session's moments share
    user: Array  # [visits] row of the user table, or PAD
    neighbours: Array  # [visits, neighbours]
    co_users: Array  # [visits, neighbours, co_users]
    profile: Array  # [visits, tokens]
    topics: Array  # [visits, topics, 2]

    def recent_rows(self, index: Any, length: int) -> Any:
        """The last events before the moments `index` [B] -> [B, length]; -1 where there is none."""
        rows = self.end[index][:, None] + np.arange(-length, 0, dtype=np.int32)
        return (rows >= self.first[index][:, None]) * (rows + 1) - 1

    def gather(self, index: Any, history_length: int) -> Obs:
        """The moments `index` [B], on the host or inside jit."""
        rows = self.recent_rows(index, history_length)
        visit = self.visit[index]
        return Obs(
            history=self.item[rows],
            feedback=self.feedback[rows],
            details=self.details[rows].astype(np.float32),
            user=self.user[visit],
            neighbours=self.neighbours[visit],
            co_users=self.co_users[visit],
            profile=self.profile[visit],
            topics=self.topics[visit].astype(np.float32),
            context=self.context[index],
        )


@dataclass(frozen=True)
class ObservationBuilder:
    """Builds observations from any events on the items of `catalog`."""

    config: Any  # a RunConfig
    statistics: DatasetStatistics
    catalog: Catalog

    @classmethod
    def create(cls, config: RunConfig, dataset: Dataset, statistics: DatasetStatistics) -> Self:
        return cls(config, statistics, build_catalog(dataset, statistics, config.inputs != "ids"))

    def build(
        self,
        events: EventLog,
        moments: Moments,
        user_index: np.ndarray,
        profiles: np.ndarray,
        seed: int = 0,
    ) -> Observations:
        """`user_index` and `profiles` give each user of `events` its row (or PAD) and tokens."""
        feedback = self.statistics.feedback.features(events)
        positive = is_positive(feedback)
        first = events.user_offsets[moments.user]
        session_ms = _session_times(events, moments)
        is_new = np.ones(len(first), bool)
        is_new[1:] = (np.diff(moments.user) != 0) | (np.diff(session_ms) != 0)
        users = moments.user[is_new]
        neighbours, co_users = self._sample_graph(events, positive, users, session_ms[is_new], seed)
        co_users[co_users == user_index[users, None, None]] = PAD
        return Observations(
            item=np.append(events.item, np.int32(PAD)),
            feedback=np.concatenate([feedback, np.zeros((1, 3), np.float32)]),
            details=event_details(
                events, self._are_read(events, moments), self.statistics.word_vectors
            ),
            first=first.astype(np.int32),
            end=moments.end.astype(np.int32),
            context=self.context(events, moments, feedback),
            visit=np.cumsum(is_new, dtype=np.int32) - 1,
            user=user_index[users].astype(np.int32),
            neighbours=neighbours,
            co_users=co_users,
            profile=profiles[users],
            topics=self._summarize_topics(
                events.item, positive, first[is_new], moments.session_start[is_new]
            ),
        )

    def _summarize_topics(
        self, item: np.ndarray, liked: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        """For each range of events [R, count, 2]: smoothed log-ratios of how often each topic was
        shown, and of how often it was liked when shown, to the user's own average."""
        cuts = np.unique(np.r_[0, starts, ends, len(item)])
        width = 2 * (self.statistics.topic_count + 1)
        cell = np.repeat(np.arange(1, len(cuts)) * width, np.diff(cuts)) + liked
        is_known = item != PAD
        counts = sum(
            np.bincount(cell + 2 * (topic[item] + 1) * is_known, minlength=len(cuts) * width)
            for topic in self.catalog.topics.T
        )
        totals = np.cumsum(np.reshape(counts, (len(cuts), -1, 2))[:, 1:], 0, dtype=np.int32)
        first, last = np.searchsorted(cuts, [starts, ends])
        within = (totals[last] - totals[first]).astype(np.float32)
        shown, likes = within.sum(-1), within[..., 1]
        rate = likes.sum(-1, keepdims=True) / np.maximum(shown.sum(-1, keepdims=True), 1)
        exposure = (shown + 3) / (shown.mean(-1, keepdims=True) + 3)
        return np.log(np.stack([exposure, (likes + 2) / (rate * shown + 2)], -1)).astype(np.float16)

    def _are_read(self, events: EventLog, moments: Moments) -> np.ndarray:
        """Whether each event is in some moment's history."""
        ends = np.cumsum(
            np.bincount(moments.end, minlength=len(events) + self.config.history_length)
        )
        return ends[self.config.history_length :][: len(events)] > ends[: len(events)]

    def _sample_graph(
        self, events: EventLog, positive: np.ndarray, users: np.ndarray, at: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Items that each user liked before `at`, and other users who had liked those."""
        config = self.config
        shape = (config.neighbours, config.co_users) if config.graph else (0, 0)
        co_users = np.full((len(users), *shape), PAD, np.int32)
        if not config.graph:
            return np.zeros((len(users), 0), np.int32), co_users
        window_ms = config.graph_days * DAY_MS
        liked = np.flatnonzero(positive & (events.item != PAD))
        user_items = Adjacency(
            np.searchsorted(liked, events.user_offsets), events.item[liked], events.time_ms[liked]
        )
        neighbours = user_items.sample(users, at, window_ms, config.neighbours, seed)
        visit, place = np.nonzero(neighbours != PAD)
        # Only users of the training period have embeddings, so this window stops moving at its end.
        before_ms = np.minimum(at[visit], self.statistics.end_ms + 1)
        co_users[visit, place] = self.statistics.item_users.sample(
            neighbours[visit, place], before_ms, window_ms, config.co_users, seed
        )
        return neighbours, co_users

    def context(self, events: EventLog, moments: Moments, feedback: np.ndarray) -> np.ndarray:
        """c_t: the clock, the time away, how earlier sessions went and, last, how this one goes."""
        session_ms = _session_times(events, moments)
        first, start = events.user_offsets[moments.user], moments.session_start
        days = (moments.time_ms + self.statistics.utc_offset_ms) / DAY_MS
        angles = 2 * np.pi * np.stack([days % 1, days % 7 / 7])
        away_ms = session_ms - _time_where(start > first, events, start - 1, session_ms)
        before, now = range_sums(
            feedback[:, : WATCH_RATIO + 1], np.stack([first, start]), np.stack([start, moments.end])
        )
        seen_before, seen_now = start - first, moments.end - start
        features = [
            *np.sin(angles),
            *np.cos(angles),
            np.log1p(np.minimum(away_ms / HOUR_MS, 24 * 30)) / 3,
            start == first,
            np.log1p(seen_now) / 3,
            *(4 * before.T / (seen_before + 3)),
            3 / (seen_before + 3),
            np.log1p(np.minimum(seen_before, 100)) / 3,
            (seen_now - now[:, CLICK]) / np.maximum(seen_now, 1),
        ]
        return np.stack(features, -1, dtype=np.float32)


def seen_items(observations: Observations, most: int) -> Callable[[np.ndarray], np.ndarray] | None:
    """Maps moments [B] to the items of up to `most` events before each [B, X]; None for none."""

    def items(index: np.ndarray) -> np.ndarray:
        length = min(most, int(np.max(observations.end[index] - observations.first[index])))
        return np.asarray(observations.item)[observations.recent_rows(index, length)]

    return items if most else None


def _session_times(events: EventLog, moments: Moments) -> np.ndarray:
    is_ongoing = moments.session_start < moments.end
    return _time_where(is_ongoing, events, moments.session_start, moments.time_ms)


def _time_where(
    exists: np.ndarray, events: EventLog, rows: np.ndarray, otherwise: np.ndarray
) -> np.ndarray:
    time_ms = otherwise.copy()
    time_ms[exists] = events.time_ms[rows[exists]]
    return time_ms


LONGEST_GAP_MS = 365 * DAY_MS
ROWS_AT_ONCE = 1 << 16


def event_details(events: EventLog, is_read: np.ndarray, word_vectors: np.ndarray) -> np.ndarray:
    """[events + 1, 1 + text width] in [0, 1]: the log time since the user's previous event, then
    the direction of the sum of its words' vectors. Only the texts that `is_read` marks are summed.
    """
    details = np.full((len(events) + 1, 1 + word_vectors.shape[1]), 0.5, np.float16)
    gaps = np.diff(events.time_ms, prepend=0, append=0)
    gaps[events.user_offsets] = LONGEST_GAP_MS
    details[:, 0] = np.log1p(np.clip(gaps, 0, LONGEST_GAP_MS) / 1e3) / np.log1p(
        LONGEST_GAP_MS / 1e3
    )
    wanted = np.flatnonzero(is_read & bool(word_vectors.size))
    for start in range(0, len(wanted), ROWS_AT_ONCE):
        rows = wanted[start : start + ROWS_AT_ONCE]
        words = events.words[rows]
        bags = sparse.csr_array(
            (
                np.ones(words.size, np.float32),
                words.ravel(),
                np.arange(len(rows) + 1) * words.shape[1],
            ),
            shape=(len(rows), len(word_vectors)),
        )
        details[rows, 1:] = (unit_rows(bags @ word_vectors) + 1) / 2
    return details


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Rows of zeros stay so."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
