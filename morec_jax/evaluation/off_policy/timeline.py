"""The part of a log that estimates are made from: a sample of users, with all their events."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from morec_jax.data.log import CONTINUES, PAD, EventLog
from morec_jax.data.ranges import owners_of, reordered, spread
from morec_jax.data.splits import Split
from morec_jax.evaluation.evaluation_set import EQ_16_CLICK_WEIGHT, EvaluationSet
from morec_jax.evaluation.logged import TOP_K
from morec_jax.features.observations import (
    ObservationBuilder,
    Observations,
)
from morec_jax.types import CLICK

LONGEST_SLATE = 50
MOST_EVENTS = 2_000_000
SLATE_WORK = 10**9  # states times items, which bounds the slates drawn from a large catalog
MOST_SLATES, FEWEST_SLATES = 60_000, 2000


class Timeline(EvaluationSet):
    """Arrays are [events] unless marked. The events `rows`, in the steps `slates`, are the test
    period of the first `judged` users. The other users' events stop before it."""

    def __init__(self, split: Split, builder: ObservationBuilder) -> None:
        judged, others = _sample_users(split, builder.statistics.has_negatives)
        end = split.test.start.copy()
        end[judged] = split.test.end[judged]
        super().__init__(replace(split.test, end=end), builder, np.r_[judged, others])
        self.split, self.judged = split, len(judged)
        validation = split.validation
        self.training_end = self.start - (validation.end - validation.start)[self.users]  # [users]
        self.events = events = _in_order_shown(self.events)

        # Where each session is one request, only the positions show that its items came together.
        has_requests = self.statistics.has_requests
        self.has_slates = has_requests or bool(np.any(events.position != PAD))
        self.slate_size = _slate_size(events) if has_requests else TOP_K
        self.step = owners_of(self.steps.offsets)
        self.rank = np.arange(len(events)) - self.steps.start[self.step]
        self.past = spread(events.user_offsets[:-1], self.start)
        self.slot = self._slots()
        self.slates, self.slate_of_row = np.unique(self.step[self.rows], return_inverse=True)
        self.topic_of_item = builder.catalog.topics[:, 0].astype(np.int32) + 1  # 0 for none

        self.click = self.feedback[:, CLICK].copy()
        feedback = self.feedback * self.feedback[self.rows].any(0)  # a newer log may lack a kind
        self.outcomes = {
            "ctr": self.click,
            "view_seconds": np.nan_to_num(events.watch_seconds),
            "reward": self.statistics.feedback.reward(feedback, EQ_16_CLICK_WEIGHT),
        }
        if not all(self.outcomes["view_seconds"][part].any() for part in (self.rows, self.past)):
            del self.outcomes["view_seconds"]

    def _slots(self) -> np.ndarray:
        """A step's positions from 0, where they rise and fit a slate, and else its ranks."""
        slot = self.events.position.astype(np.int64)
        is_known = slot != PAD
        for part in (self.past, self.rows):  # a newer log may count from another number
            if len(known := part[is_known[part]]):
                slot[known] -= slot[known].min()
        is_rising = (self.rank == 0) | (np.diff(slot, prepend=0) > 0)
        misfits = np.bincount(self.step, ~(is_known & is_rising & (slot < self.slate_size)))
        return np.where(misfits[self.step] == 0, slot, self.rank)

    @cached_property
    def observations(self) -> Observations:
        """What a policy knows before each of `slates`."""
        return self.observe_before(self.steps.start[self.slates])

    def earlier_in_slate(
        self, rows: np.ndarray, topic: np.ndarray, values: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """For whole steps' `rows`: the sum of `values` over earlier slots with the same topic."""
        rank, total = self.rank[rows], np.zeros(len(rows), np.float32)
        values = values * (topic > 0)
        for lag in range(1, int(rank.max(initial=0)) + 1):
            total[lag:] += values[:-lag] * ((topic[lag:] == topic[:-lag]) & (rank[lag:] >= lag))
        return total

    def by_slate(self, values: np.ndarray) -> np.ndarray:
        """[rows] -> their sums [slates]."""
        return np.bincount(self.slate_of_row, values, len(self.slates))


def _in_order_shown(events: EventLog) -> EventLog:
    """Where feedback is stamped as it arrives, time has sorted each request by its outcomes.

    A request or session that repeats a position is not one slate, and keeps its order.
    """
    run = np.cumsum(events.boundary != CONTINUES)
    if np.all((np.diff(run) > 0) | (np.diff(events.position) >= 0)):
        return events
    order = np.lexsort((events.position, run))
    repeats = (np.diff(run) == 0) & (np.diff(events.position[order]) == 0)
    return reordered(events, np.where(np.isin(run, run[1:][repeats]), np.arange(len(run)), order))


def _slate_size(events: EventLog) -> int:
    """Room for most of the log's requests, whatever size a policy was trained with."""
    lengths = np.diff(np.flatnonzero(events.boundary), append=len(events))
    return int(np.clip(np.quantile(lengths, 0.9), TOP_K, LONGEST_SLATE))


def _sample_users(split: Split, has_negatives: bool) -> tuple[np.ndarray, np.ndarray]:
    """An even sample of the users seen after training, and others as the response model's data."""
    dataset, start, test_start, end = (
        split.test.dataset,
        split.training.start,
        split.test.start,
        split.test.end,
    )
    recent = np.flatnonzero(end > split.training.end)
    runs = np.flatnonzero(dataset.events.boundary)
    run_counts = np.searchsorted(runs, end) - np.searchsorted(runs, test_start)
    slate_count = np.maximum(run_counts, (end - test_start) / TOP_K).sum()
    # Without negatives nothing is estimated, and the report needs only a few slates.
    max_slates = np.clip(
        has_negatives * SLATE_WORK // len(dataset.items), FEWEST_SLATES, MOST_SLATES
    )
    stride = max(np.sum((end - start)[recent]) / MOST_EVENTS, slate_count / max_slates, 1)
    # The sample starts at a user with test rows, so that it is never without any.
    rotated = np.roll(recent, -int(np.argmax((end > test_start)[recent])))
    judged = np.sort(rotated[np.arange(0, len(recent), stride).astype(np.int64)])
    others = np.setdiff1d(np.flatnonzero((test_start > start) & has_negatives), judged)
    capacity = max(MOST_EVENTS - np.sum((end - start)[judged]), MOST_EVENTS // 2)
    return judged, others[:: int(np.sum((test_start - start)[others]) // capacity) + 1]
