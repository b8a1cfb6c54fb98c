"""Items laid out for the sampler: grouped by main topic, in equal runs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from morec_jax.data.log import PAD
from morec_jax.data.ranges import offsets_of
from morec_jax.ops.padding import rounded_up

SHORTEST_RUN, LONGEST_RUN = 16, 512


@dataclass(frozen=True)
class Layout:
    item_of_row: np.ndarray  # [rows]; PAD for filler
    topic_of_run: np.ndarray  # [runs]

    @classmethod
    def of(
        cls, items: np.ndarray, topic: np.ndarray, num_topics: int, shards: int, room: int = 1
    ) -> Self:
        """For `items` with their main `topic`. Its size depends only on their number, or on `room`
        if that is more, so that similar lists of candidates share compiled code."""
        room = max(room, len(items))
        room = room if room > 4096 else 1 << (room - 1).bit_length()
        run = int(np.clip(1 << (room // (16 * num_topics)).bit_length(), SHORTEST_RUN, LONGEST_RUN))
        runs = rounded_up(-(-room // run) + num_topics + 1, steps=32)
        runs += -runs % shards
        counts = np.bincount(topic + 1, minlength=num_topics + 1)
        topic_runs = -(-counts // run)
        order = np.argsort(topic, kind="stable")
        shift = offsets_of(topic_runs) * run - offsets_of(counts)
        item_of_row = np.full(runs * run, PAD, np.int32)
        item_of_row[np.arange(len(items)) + shift[topic[order] + 1]] = items[order]
        topic_of_run = np.full(runs, PAD, np.int32)
        topic_of_run[: topic_runs.sum()] = np.repeat(np.arange(-1, num_topics), topic_runs)
        return cls(item_of_row, topic_of_run)

    def rows_of(self, items: np.ndarray) -> np.ndarray:
        """The row of each item, or PAD if it is not here."""
        rows = self._row_of_item
        return np.where((items >= 0) & (items < len(rows)), rows.take(items, mode="clip"), PAD)

    @cached_property
    def _row_of_item(self) -> np.ndarray:
        used = np.flatnonzero(self.item_of_row != PAD)
        rows = np.full(self.item_of_row.max(initial=0) + 1, PAD, np.int32)
        rows[self.item_of_row[used]] = used
        return rows
