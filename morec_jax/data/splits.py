"""Chronological splits of a dataset into ranges of each user's events."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from morec_jax.config import RunConfig
from morec_jax.data.log import STARTS_SESSION, Dataset, EventLog
from morec_jax.data.ranges import search_ranges, take_events
from morec_jax.errors import InputError

SHARD_EVENTS = 3_000_000  # about this many events are in memory at once
SESSION_EVENTS = 8  # a session takes as much memory as this many events


@dataclass(frozen=True)
class EventRange:
    """The events that a caller may read: offsets start:end [users] into `dataset.events`."""

    dataset: Dataset
    start: np.ndarray
    end: np.ndarray
    max_shard_count: int = sys.maxsize

    @cached_property
    def users(self) -> np.ndarray:
        """Those with an event in the range."""
        return np.flatnonzero(self.end > self.start)

    @cached_property
    def event_count(self) -> int:
        return int(np.sum(self.end - self.start))

    @cached_property
    def shard_count(self) -> int:
        boundary = self.dataset.events.boundary
        session_share = np.count_nonzero(boundary == STARTS_SESSION) / len(boundary)
        size = self.event_count * max(1, SESSION_EVENTS * session_share)
        return min(math.ceil(size / SHARD_EVENTS), len(self.users), self.max_shard_count)

    def load_shard(self, index: int, count: int | None = None) -> tuple[np.ndarray, EventLog]:
        """Every `count`-th user from `index` on, and their events."""
        users = self.users[index :: count or self.shard_count]
        return users, take_events(self.dataset.events, self.start[users], self.end[users])

    def iterate_shards(self) -> Iterator[tuple[np.ndarray, EventLog]]:
        return map(self.load_shard, range(self.shard_count))


class Split(NamedTuple):
    training: EventRange
    validation: EventRange
    test: EventRange


def cut_dataset(dataset: Dataset, validation_start: np.ndarray, test_start: np.ndarray) -> Split:
    """The split at these event offsets [users]."""
    offsets = np.asarray(dataset.events.user_offsets)
    return Split(
        EventRange(dataset, offsets[:-1], validation_start),
        EventRange(dataset, validation_start, test_start),
        EventRange(dataset, test_start, offsets[1:]),
    )


def split_dataset(dataset: Dataset, config: RunConfig) -> Split:
    """By time, in the configured shares of rows, or holding out each user's last two events."""
    events = dataset.events
    start, end = np.asarray(events.user_offsets[:-1]), np.asarray(events.user_offsets[1:])
    if config.split == "leave_one_out":
        is_held_out = end - start >= 3
        return cut_dataset(dataset, end - 2 * is_held_out, end - is_held_out)

    shares = np.array([config.validation_share + config.test_share, config.test_share])
    ranks = np.floor(len(events) * (1 - shares) + 1e-6).astype(np.int64)
    inside = np.minimum(ranks, len(events) - 1)
    cuts = np.partition(events.time_ms, inside)[inside] + (ranks > inside)
    split = cut_dataset(dataset, *(search_ranges(events.time_ms, start, end, cut) for cut in cuts))
    if not split.training.event_count:
        raise InputError(
            "No event falls in the training period: the log has too few distinct times. Give it "
            "real timestamps, or use --validation_share=0 --test_share=0 to train on all of it."
        )
    return split


def compute_label_horizon(training_days: int, requested_days: int) -> int:
    """Days that retention labels look ahead: at most a third of the training period."""
    return min(requested_days, training_days // 3)
