"""An event store's events, users and items, in one run's vocabularies."""

import json
import threading
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from morec_jax.data.ids import IdIndex
from morec_jax.data.log import FEEDBACK, PAD, Dataset, EventLog
from morec_jax.data.prepared import PreparedDataset
from morec_jax.data.ranges import offsets_of, owners_of, take_events
from morec_jax.data.readers.tables import DURATION
from morec_jax.data.store.index import EventIndex
from morec_jax.data.store.snapshots import (
    EVENT_ROW,
    IS_AFTER_SNAPSHOT,
    SELECT_EVENTS,
    STORED_OPTIONS,
    Snapshot,
    create_feature_frame,
    encode_events,
    find_logged_rows,
    merge_feedback,
)
from morec_jax.data.tokens import encode_features
from morec_jax.features.catalog import NewItems, read_new_items
from morec_jax.features.histories import NO_ROWS, Columns, Histories, time_order
from morec_jax.features.statistics import DatasetStatistics

MAX_USER_EVENTS = 10_000  # a server's state reads a user's latest stored events, up to this many


class StoreView:
    """What a store adds to the log `dataset`. One view serves every model of a run."""

    def __init__(self, index: EventIndex, dataset: Dataset, snapshot: Snapshot) -> None:
        assert isinstance(dataset, PreparedDataset)  # as every run's is
        options = replace(dataset.options, **STORED_OPTIONS)
        self.index, self.snapshot = index, snapshot
        self._dataset = replace(dataset, options=options)
        self._logged_users, self._lock = IdIndex(dataset.users.ids), threading.Lock()
        self._user_number, self._profile_position = 0, snapshot.offset
        self.new_user_rows: dict[str, int] = {}  # rows of the user table, after the log's
        self.profiles: dict[str, np.ndarray] = {}

    def update_users(self) -> None:
        """Reads the users and profiles that were indexed since the last call."""
        dataset, query = self._dataset, self.index.query
        with self._lock:
            sql = "SELECT user_id FROM users WHERE number > ? ORDER BY number"
            if rows := query(sql, self._user_number):
                names = np.array([name for (name,) in rows], object)
                for name in names[self._logged_users.find(names) == PAD]:
                    self.new_user_rows[name] = len(dataset.users) + len(self.new_user_rows)
                self._user_number += len(rows)
            sql = "SELECT user_id, features, position FROM profiles WHERE position > ?"
            if rows := query(sql, self._profile_position):
                frame = _create_frame(rows, "user_id", dataset.users.vocabulary)
                ids, tokens = encode_features(frame, dataset.users, "user_id", dataset.options)
                self.profiles.update(zip(ids, tokens, strict=True))
                self._profile_position = max(position for *_, position in rows)

    def read_items(self) -> NewItems:
        """The items that were added or changed after the snapshot."""
        items = self._dataset.items
        if not (rows := self.index.list_items(self.snapshot.offset)):
            durations = self._dataset.item_duration_seconds
            return NewItems(np.zeros(0, object), items.tokens[:0], items.tags[:0], durations[:0])
        return read_new_items(_create_frame(rows, "item_id", items.vocabulary), self._dataset)


def _create_frame(
    rows: list[Any], id_column: str, vocabulary: tuple[tuple[str, str], ...]
) -> pd.DataFrame:
    """A table of (id, JSON features) rows, without the columns that `vocabulary` cannot encode."""
    names = {"category", DURATION, *(name for name, _ in vocabulary)}
    features = {
        row[0]: {name: value for name, value in json.loads(row[1]).items() if name in names}
        for row in rows
    }
    return create_feature_frame(features, id_column)


class StoredHistories(Histories):
    """Histories whose observed events stay on disk, so memory does not grow with events."""

    def __init__(
        self, dataset: Dataset, statistics: DatasetStatistics, view: StoreView, max_events: int
    ) -> None:
        """Reads each user's latest `max_events` stored events."""
        super().__init__(dataset, statistics)
        self._view, self._max_events = view, max_events

    def users_of(self, user_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        index, tokens = super().users_of(user_ids)
        self._view.update_users()
        for row, name in enumerate(user_ids):
            index[row] = self._view.new_user_rows.get(name, index[row])
            tokens[row] = self._view.profiles.get(name, tokens[row])
        return index, tokens

    def count_events(self, user_ids: np.ndarray) -> np.ndarray:
        """An upper bound on how many events `observed` gives for each user."""
        sql = "SELECT (SELECT count(*) FROM events WHERE user_id = value) FROM json_each(?)"
        counts = self._view.index.query(sql, json.dumps(list(user_ids)))
        return np.minimum(np.ravel(counts), self._max_events)

    def observed(self, user_ids: np.ndarray) -> tuple[np.ndarray, Columns]:
        """Also each event's `arrival`, counted from 1, and its `weight` (Eq. 22)."""
        sql = (
            f"{SELECT_EVENTS} WHERE user_id = ? AND {IS_AFTER_SNAPSHOT} "
            "ORDER BY time_ms DESC LIMIT ?"
        )
        user, offsets = self.users.find(user_ids), self._dataset.events.user_offsets
        # The snapshot's events are in the log, except those of a user whom a filter dropped.
        is_logged = (user != PAD) & (offsets[user + 1] > offsets[user])
        snapshots = Snapshot(), self._view.snapshot
        user_rows = [
            np.array(
                self._view.index.query(sql, name, *snapshots[flag], self._max_events), EVENT_ROW
            )
            for name, flag in zip(user_ids, is_logged.tolist(), strict=True)
        ]
        owner = owners_of(offsets_of(np.fromiter(map(len, user_rows), np.int64, len(user_rows))))
        rows = np.concatenate([np.zeros(0, EVENT_ROW), *user_rows])
        new = encode_events(rows, self._dataset, self.items)
        order = time_order(owner, new | {"user": user[owner]})
        # Another writer may store an event type that this run cannot interpret.
        is_unknown = (rows["event_type"] != "") & (new["event_type"] == PAD)
        is_unknown &= np.isnan([new[name] for name in FEEDBACK]).all(0)
        order = order[~is_unknown[order]]
        counts = np.bincount(owner[order], minlength=len(user_ids))
        return counts, {name: column[order] for name, column in new.items()}

    def merged(
        self, index: np.ndarray, counts: np.ndarray, new: Columns
    ) -> tuple[EventLog, np.ndarray]:
        """An event that the log also holds counts once, with the feedback of both copies."""
        owner, offsets = owners_of(offsets_of(counts)), self._dataset.events.user_offsets
        may_be_logged = new["time_ms"] <= self.log_end_ms + self._dataset.session_gap_ms
        may_be_logged |= new["arrival"] <= self._view.snapshot.event_count
        if not np.any(may_be_logged & (index[owner] != PAD)):
            return super().merged(index, counts, new)
        starts, ends = (np.where(index == PAD, 0, offsets[index + side]) for side in (0, 1))
        log = take_events(self._dataset.events, starts, ends)
        logged = find_logged_rows(log, owner, new, self._view.snapshot)
        kept, copies = np.flatnonzero(logged == PAD), np.flatnonzero(logged != PAD)
        events, source = super().merged(
            index,
            np.bincount(owner[kept], minlength=len(counts)),
            {name: column[kept] for name, column in new.items()},
        )
        rows = np.flatnonzero(source == PAD)[logged[copies]]
        reports = {name: column[copies] for name, column in new.items()}
        events, is_changed = merge_feedback(events, rows, reports)
        source = np.append(kept, PAD)[source]
        source[rows[is_changed]] = copies[is_changed]
        return events, source

    def find_older_items(self, user_id: str, time_ms: int) -> np.ndarray:
        """The items of the user's events before `time_ms` that are beyond `max_events`."""
        sql = (
            "SELECT DISTINCT item_id FROM (SELECT item_id, time_ms FROM events WHERE user_id = ? "
            "ORDER BY time_ms DESC LIMIT -1 OFFSET ?) WHERE time_ms < ?"
        )
        rows = self._view.index.query(sql, user_id, self._max_events, time_ms)
        return self.items.find([item_id for (item_id,) in rows]) if rows else NO_ROWS
