"""Every user's events: those of a prepared log, and those observed since."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from morec_jax.data.ids import IdIndex, id_texts
from morec_jax.data.log import FEEDBACK, PAD, Dataset, EventLog
from morec_jax.data.prepared import options_of
from morec_jax.data.ranges import EVENT_COLUMNS, offsets_of, owners_of, take_events
from morec_jax.data.readers.incremental import read_new_events
from morec_jax.data.readers.sorting import tie_shuffle
from morec_jax.data.steps import mark_boundaries
from morec_jax.data.tokens import encode_features

logger = logging.getLogger("morec_jax")

Columns = dict[str, np.ndarray]

OBSERVED = tuple(name for name in EVENT_COLUMNS if name != "boundary")
KEYS = ("request", "session")
NO_ROWS = np.zeros(0, np.int64)


def time_order(user: np.ndarray, events: Columns) -> np.ndarray:
    """Sorts events by user and time, and ties as `prepare` does.

    `events` may hold a `tie_order`, and the `user` row of the run's table.
    """
    item, time_ms = events["item"], events["time_ms"]
    shuffle = tie_shuffle(item, events.get("user", 0), time_ms)
    names = ("session", "tie_order", "position", "request", "time_ms")
    return np.lexsort((item, shuffle, *(events[name] for name in names if name in events), user))


def as_clicks_if_bare(events: Columns) -> bool:
    """Rows without any feedback are a list of clicks, as in a log. Returns whether these are."""
    if is_bare := all(np.isnan(events[name]).all() for name in FEEDBACK):
        events["click"] = np.ones(len(events["click"]), np.float32)
    return is_bare


def appended(
    dataset: Dataset, old: EventLog, counts: np.ndarray, new: Columns
) -> tuple[EventLog, np.ndarray]:
    """`old` with `counts` rows of `new` for each user, and each event's row of `new`, or PAD."""
    offsets = old.user_offsets + offsets_of(counts)
    owners = np.concatenate([owners_of(old.user_offsets), owners_of(offsets_of(counts))])
    times = np.concatenate([old.time_ms, new["time_ms"]])
    order = np.argsort(owners, kind="stable")
    if np.any((np.diff(times[order]) < 0) & (np.diff(owners[order]) == 0)):
        order = np.lexsort((times, owners))

    def joined(logged: np.ndarray, observed: np.ndarray) -> np.ndarray:
        return np.concatenate([logged, observed]).take(order, 0)

    item, duration = new["item"], new["duration_seconds"]
    usual = np.where(item == PAD, np.nan, dataset.item_duration_seconds[item])
    new = new | {"duration_seconds": np.where(np.isnan(duration), usual, duration)}
    columns = {name: joined(getattr(old, name), new[name]) for name in OBSERVED}
    request, session = (joined(np.zeros(len(old), np.int64), new[name]) for name in KEYS)
    marks = mark_boundaries(offsets, columns["time_ms"], request, session, dataset.session_gap_ms)
    source = np.where(order < len(old), PAD, order - len(old))
    boundary = np.where(source < 0, joined(old.boundary, np.zeros(len(item), np.int8)), marks)
    return EventLog(user_offsets=offsets, boundary=boundary, **columns), source


def copy_keys(events: Columns, dataset: Dataset) -> Columns:
    """What copies of an event share, besides the user and the item."""
    keys = {name: events[name] for name in ("time_ms", *dataset.feedback)}
    return keys | {"is_ignored": events["click"] == 0}  # it counts even in a log without clicks


class Histories:
    """Observing costs time in the new events only; the prepared log is never copied or changed.

    A subclass that keeps what was observed elsewhere overrides `observed` and `users_of`.
    """

    def __init__(self, dataset: Dataset, has_negatives: bool) -> None:
        self._dataset, self._has_negatives = dataset, has_negatives
        self.users, self.items = IdIndex(dataset.users.ids), IdIndex(dataset.items.ids)
        events = dataset.events
        self._columns = {name: np.array(getattr(events, name)[:0]) for name in OBSERVED}
        self._columns |= dict.fromkeys(KEYS, NO_ROWS)
        self._size = 0
        self._rows: dict[str, np.ndarray] = {}  # user -> its rows of `_columns`
        self._unknown_items: dict[int, str] = {}  # row -> the id that it names
        self._unknown_events: set[str] = set()
        self._latest_ms: dict[str, int] = {}
        self._profiles: dict[str, np.ndarray] = {}
        last = events.user_offsets[1:][np.diff(events.user_offsets) > 0] - 1
        self.log_end_ms = self.now_ms = int(events.time_ms[last].max())

    def set_profiles(self, users: Any) -> None:
        ids, tokens = encode_features(
            users, self._dataset.users, "user_id", options_of(self._dataset)
        )
        self._profiles.update(zip(ids, tokens, strict=True))

    def set_items(self, dataset: Dataset) -> None:
        """Takes the same log with more items. Events that already named them now find them."""
        self._dataset, self.items = dataset, IdIndex(dataset.items.ids)
        rows = np.fromiter(self._unknown_items, np.int64)
        self._columns["item"][rows] = self.items.find(list(self._unknown_items.values()))

    def add(self, events: Any) -> None:
        """Takes events in any order. One that is already known is not counted twice."""
        new = read_new_events(events, self._dataset)
        if not len(new["time_ms"]):
            return
        new["item"] = self.items.find(new["item_id"])
        if unknown := np.count_nonzero(new["item"] == PAD):
            logger.warning(
                "%d event(s) name items that this run lacks; only their feedback counts.", unknown
            )
        as_clicks_if_bare(new)
        user, names = pd.factorize(new["user_id"])
        order = time_order(user, new | {"user": self.users.find(names)[user]})
        order = order[~(self.are_known(new) | self._repeat_unknown_items(new))[order]]

        if self._size + len(order) > len(self._columns["item"]):
            capacity = 2 * (self._size + len(order))
            self._columns = {
                name: np.resize(old, (capacity, *old.shape[1:]))
                for name, old in self._columns.items()
            }
        rows = np.arange(self._size, self._size + len(order))
        for name, column in self._columns.items():
            column[rows] = new[name][order]
        self._size += len(order)
        lacking = new["item"][order] == PAD
        self._unknown_items.update(zip(rows[lacking], new["item_id"][order[lacking]], strict=True))
        edges = offsets_of(np.bincount(user[order], minlength=len(names))).tolist()
        times = new["time_ms"][order]
        for name, start, end in zip(names, edges[:-1], edges[1:], strict=True):
            if end > start:
                self._rows[name] = np.concatenate([self._rows.get(name, NO_ROWS), rows[start:end]])
                latest = int(times[end - 1])
                self._latest_ms[name] = max(latest, self._latest_ms.get(name, latest))
        self.now_ms = int(times.max(initial=self.now_ms))

    def are_known(self, new: Columns) -> np.ndarray:
        """Whether each new event is a copy of a stored one, or of an earlier new one."""
        user, names = pd.factorize(new["user_id"])
        latest = np.array([self._latest_ms.get(name, self.log_end_ms) for name in names])
        late = np.unique(user[new["time_ms"] <= np.maximum(latest, self.log_end_ms)[user]])
        stored = self.events_of(names[late])
        both = {name: np.r_[getattr(stored, name), new[name]] for name in ("time_ms", *FEEDBACK)}
        keys = pd.DataFrame(copy_keys(both, self._dataset))
        keys["item"] = np.r_[stored.item, new["item"]]
        keys["user"] = np.r_[late[owners_of(stored.user_offsets)], user]
        return keys.duplicated().to_numpy()[len(stored) :] & (new["item"] != PAD)

    def _repeat_unknown_items(self, new: Columns) -> np.ndarray:
        """`are_known` for events whose item has only an id, which are remembered here."""
        is_copy = np.zeros(len(new["item"]), bool)
        columns = new["user_id"], new["item_id"], *copy_keys(new, self._dataset).values()
        for row in np.flatnonzero(new["item"] == PAD):
            key = repr([column[row] for column in columns])  # so that NaN equals NaN
            is_copy[row] = key in self._unknown_events
            self._unknown_events.add(key)
        return is_copy

    def users_of(self, user_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows of the user table [users] and feature tokens [users, tokens]; PAD where unknown."""
        index = self.users.find(user_ids)
        tokens = np.where(index[:, None] == PAD, PAD, self._dataset.users.tokens[index])
        for row, name in enumerate(user_ids if self._profiles else ()):
            if name in self._profiles:
                tokens[row] = self._profiles[name]
        return index, tokens.astype(np.int32)

    def observed(self, user_ids: np.ndarray) -> tuple[np.ndarray, Columns]:
        """How many events each user has beyond the log, and their columns, user by user."""
        owned = [self._rows.get(name, NO_ROWS) for name in user_ids]
        rows = np.concatenate([NO_ROWS, *owned])
        counts = np.fromiter(map(len, owned), np.int64, len(owned))
        return counts, {name: column[rows] for name, column in self._columns.items()}

    def events_of(self, user_ids: Any) -> EventLog:
        """A log with one user for each id."""
        names = id_texts(user_ids)
        return self.merged(self.users.find(names), *self.observed(names))[0]

    def merged(
        self, index: np.ndarray, counts: np.ndarray, new: Columns
    ) -> tuple[EventLog, np.ndarray]:
        """The log's users `index` with their `observed` events, and each event's row of `new`,
        which is PAD for an event of the log."""
        dataset = self._dataset
        starts = np.where(index == PAD, 0, dataset.events.user_offsets[index])
        ends = np.where(index == PAD, 0, dataset.events.user_offsets[index + 1])
        old = take_events(dataset.events, starts, ends)
        kept = np.flatnonzero(~self._are_skipped(new))
        if not len(kept):
            return old, np.full(len(old), PAD)
        if len(kept) < len(new["item"]):
            counts = np.diff(np.searchsorted(kept, offsets_of(counts)))
            new = {name: column[kept] for name, column in new.items()}

        events, source = appended(dataset, old, counts, new)
        return events, np.append(kept, PAD)[source]

    def _are_skipped(self, new: Columns) -> np.ndarray:
        """A model that only ever saw positives would take an ignored item for a liked one."""
        is_ignored = (new["click"] == 0) & np.isnan(new["rating"])
        return is_ignored & (is_ignored.any() and not self._has_negatives)
