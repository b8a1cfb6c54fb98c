"""The state that the stream's records add up to, indexed on disk.

Records are applied in one transaction with the offset that follows them, and applying one again
changes nothing. So no crash or retry can lose an event or count it twice.
"""

import json
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from morec_jax.data.log import DAY_MS
from morec_jax.data.readers.tables import DURATION
from morec_jax.data.store.database import Database
from morec_jax.data.store.stream import Record, Stream
from morec_jax.errors import InputError

MAX_CLOCK_SKEW_MS = DAY_MS  # how far a client's clock may lead, as with a wrong time zone
WRITE_CACHE_KB = 32_768  # holds the index pages that a large batch changes

_MAXIMIZED = ("click", "watch_seconds", "duration_seconds", "position", "propensity")
_MERGED = ("time_ms", "session", *_MAXIMIZED, "rating", "text", "value_json")
# `occasion` identifies an impression: its request_id or, without one, its time, after the
# `occurrence` of a table's repeated row. `request` and `session` are integer hashes of the ids.
# `value_json` holds the other numeric columns.
SCHEMA = f"""
CREATE TABLE IF NOT EXISTS progress AS SELECT 0 AS position, 0 AS catalog;
CREATE TABLE IF NOT EXISTS slates (request_id TEXT PRIMARY KEY, user_id TEXT, body TEXT);
CREATE TABLE IF NOT EXISTS users (number INTEGER PRIMARY KEY, user_id TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS profiles (user_id TEXT PRIMARY KEY, features TEXT, position INTEGER);
CREATE INDEX IF NOT EXISTS profiles_by_position ON profiles (position);
CREATE TABLE IF NOT EXISTS items (item_id TEXT PRIMARY KEY, features TEXT);
CREATE TABLE IF NOT EXISTS item_updates (position INTEGER, item_id TEXT);
CREATE TABLE IF NOT EXISTS retired (item_id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS events (
    arrival INTEGER PRIMARY KEY, user_id TEXT, occasion TEXT, item_id TEXT, request_id TEXT,
    session_id TEXT, event_type TEXT, time_ms, latest_ms, click, watch_seconds, duration_seconds,
    rating, text TEXT, value_json TEXT, request, session, position, propensity, weight,
    UNIQUE (user_id, occasion, item_id, event_type)
);
CREATE INDEX IF NOT EXISTS by_time ON events (user_id, time_ms);
CREATE TABLE IF NOT EXISTS changes (position INTEGER, arrival INTEGER);
CREATE INDEX IF NOT EXISTS by_position ON changes (position);
CREATE INDEX IF NOT EXISTS by_arrival ON changes (arrival);
CREATE TRIGGER IF NOT EXISTS on_change AFTER UPDATE ON events
WHEN {" OR ".join(f"old.{name} IS NOT new.{name}" for name in _MERGED)}
BEGIN INSERT INTO changes SELECT position, new.arrival FROM progress; END
"""
_DEFAULT_EVENT = {
    **dict.fromkeys(("user_id", "item_id", "request_id", "session_id", *_MERGED)),
    **{"event_type": "", "request": 0, "session": 0, "position": -1, "weight": 1.0},
    **dict.fromkeys(("occasion", "latest_ms")),
}
# Two reports of one event are merged, with the same result in either order.
_MERGES = [
    "time_ms = min(time_ms, excluded.time_ms)",
    "session = iif(session AND excluded.session, max(session, excluded.session), "
    "session | excluded.session)",  # 0 is none, and a key may be negative
    "session_id = iif(session AND (session >= excluded.session OR NOT excluded.session), "
    "session_id, excluded.session_id)",
    *(
        f"{name} = max(coalesce({name}, excluded.{name}), coalesce(excluded.{name}, {name}))"
        for name in ("latest_ms", *_MAXIMIZED)
    ),
    *(
        f"{name} = iif(excluded.latest_ms >= latest_ms, coalesce(excluded.{name}, {name}), "
        f"coalesce({name}, excluded.{name}))"
        for name in ("rating", "text")
    ),
    "value_json = merge_values(value_json, excluded.value_json, excluded.latest_ms >= latest_ms)",
]
_INSERT = (
    f"INSERT INTO events ({', '.join(_DEFAULT_EVENT)}) "
    f"VALUES ({', '.join('?' * len(_DEFAULT_EVENT))}) "
    f"ON CONFLICT (user_id, occasion, item_id, event_type) DO UPDATE SET {', '.join(_MERGES)}"
)
_encode_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


class EventIndex(Database):
    """Items and users are numbered in the stream's order, so all indexes number them alike."""

    def __init__(
        self, path: Path, get_stream: Callable[[], Stream], upgrade: Callable[[Record], Record]
    ) -> None:
        """`upgrade` converts a record of any format version to the current one."""
        super().__init__(path, SCHEMA)
        self._get_stream, self._upgrade, self._lock = get_stream, upgrade, threading.Lock()

    @property
    def offset(self) -> int:
        return self.query("SELECT position FROM progress")[0][0]

    @property
    def catalog_version(self) -> int:
        return self.query("SELECT catalog FROM progress")[0][0]

    @property
    def event_count(self) -> int:
        return self.query("SELECT coalesce(max(arrival), 0) FROM events")[0][0]

    @property
    def change_count(self) -> int:
        """Reports that altered an event which was already stored."""
        return self.query("SELECT coalesce(max(rowid), 0) FROM changes")[0][0]

    def catch_up(self) -> None:
        """Applies every record that the stream held when it was called."""
        with self._lock:
            stream = self._get_stream()
            offset, end = self.offset, stream.end()
            if end < offset:
                raise InputError(
                    f"The event stream ends at {end}, but {offset} records were read from it: it "
                    f"was deleted or replaced. Put it back, or move {self._path.parent} away to "
                    "start anew, with no feedback and no fine-tuned model."
                )
            while (offset := self.offset) < end:
                records, following = stream.read(offset)
                with self.transaction() as connection:
                    if self.offset != offset:  # another process has applied them meanwhile
                        continue
                    connection.execute(f"PRAGMA cache_size = -{WRITE_CACHE_KB}")
                    connection.create_function("merge_values", 3, _merge_values)
                    connection.create_function("merge_features", 2, _merge_feature_json)
                    for position, record in enumerate(records, following - len(records) + 1):
                        connection.execute("UPDATE progress SET position = ?", (position,))
                        _APPLY[record["kind"]](connection, self._upgrade(record))

    def open_replica(self, path: Path) -> "EventIndex":
        """An index at `path` that advances on its own. A new one starts as a copy of this one."""
        if not path.exists():
            temporary_path = path.with_suffix(".tmp")
            for stale_path in (temporary_path, *path.parent.glob(f"{path.name}-*")):
                stale_path.unlink(missing_ok=True)
            with self._connection() as source, closing(sqlite3.connect(temporary_path)) as target:
                source.backup(target)
            temporary_path.replace(path)
        return EventIndex(path, self._get_stream, self._upgrade)

    def list_changed_events(self, offset: int, event_count: int) -> dict[int, str]:
        """Those of the first `event_count` events that changed after `offset`: arrival -> user."""
        sql = (
            "SELECT arrival, user_id FROM changes CROSS JOIN events USING (arrival) "
            "WHERE changes.position > ? AND +changes.arrival <= ?"
        )
        return dict(self.query(sql, offset, event_count))

    def list_active_users(self, arrival: int) -> np.ndarray:
        """The users with an event after `arrival`, the most recent first."""
        rows = self.query(
            "SELECT user_id FROM events NOT INDEXED WHERE arrival > ? "
            "GROUP BY user_id ORDER BY max(arrival) DESC",
            arrival,
        )
        return np.array([user_id for (user_id,) in rows], object)

    def list_items(self, offset: int) -> list[tuple[str, str]]:
        """The id and JSON features of each item posted after `offset`, by its first such post."""
        sql = (
            "SELECT item_id, features FROM item_updates CROSS JOIN items USING (item_id) "
            "WHERE position > ? GROUP BY item_id ORDER BY min(item_updates.rowid)"
        )
        return self.query(sql, offset)

    def get_latest_ms(self, user_id: str, now_ms: int) -> int:
        """The time of the user's latest event that is not dated too far ahead of `now_ms`."""
        sql = "SELECT coalesce(max(time_ms), 0) FROM events WHERE user_id = ? AND time_ms <= ?"
        return self.query(sql, user_id, now_ms + MAX_CLOCK_SKEW_MS)[0][0]


def get_max_due_ms() -> int:
    """An event after this time is misdated, or not yet due."""
    return int(1000 * time.time()) + MAX_CLOCK_SKEW_MS


def list_retired_items(query: Callable[[str], Any], retired_ids: tuple[str, ...]) -> list[str]:
    """An index's retired items, and those of a log's `retired_ids` that it never added."""
    posted = {row[0] for row in query("SELECT item_id FROM items")} if retired_ids else set()
    return sorted({*retired_ids} - posted | {row[0] for row in query("SELECT * FROM retired")})


def merge_item_features(old: Record, new: Record) -> Record:
    """`new` replaces the features if it has any, and the duration if it has one."""
    has_features = bool(new.keys() - {DURATION})
    return {name: old[name] for name in old if name == DURATION or not has_features} | new


def _merge_feature_json(old: str, new: str) -> str:
    return _encode_json(merge_item_features(json.loads(old), json.loads(new)))


def _merge_values(old: str | None, new: str | None, is_later: bool) -> str | None:
    """The union of two `value_json` objects. For a column in both, the later report's value."""
    if old is None or new is None:
        return old or new
    earlier, later = (old, new) if is_later else (new, old)
    return _encode_json(json.loads(earlier) | json.loads(later))


def _apply_slate(connection: sqlite3.Connection, record: Record) -> None:
    row = record["request_id"], record["user_id"], _encode_json(record)
    connection.execute("INSERT OR IGNORE INTO slates VALUES (?, ?, ?)", row)


def _apply_feedback(connection: sqlite3.Connection, record: Record) -> None:
    """Joins each event to its position in the slate that was served, if it names one."""
    events, served = record["rows"], {}
    for key in {
        (event["request_id"], event["user_id"]) for event in events if "request_id" in event
    }:
        sql = "SELECT body FROM slates WHERE request_id = ? AND user_id = ?"
        for (body,) in connection.execute(sql, key):
            slate = json.loads(body)
            for index, item_id in enumerate(slate["item_id"]):
                served[*key, item_id] = {
                    "position": index + 1,
                    "propensity": slate["propensity"][index],
                    "weight": slate["weight"][index],
                }

    def build_row(event: Record) -> tuple[Any, ...]:
        request_id, time_ms = event.get("request_id"), event["time_ms"]
        row = (
            _DEFAULT_EVENT
            | event
            | served.get((request_id, event["user_id"], event["item_id"]), {})
        )
        occasion = f"#{request_id}" if request_id else f"@{time_ms}"
        row["occasion"], row["latest_ms"] = f"{event.get('occurrence', '')}{occasion}", time_ms
        if values := row.pop("values", None):
            row["value_json"] = _encode_json(values)
        return tuple(row.values())[: len(_DEFAULT_EVENT)]

    connection.executemany(_INSERT, map(build_row, events))
    user_ids = dict.fromkeys((event["user_id"],) for event in events)
    connection.executemany("INSERT OR IGNORE INTO users (user_id) VALUES (?)", user_ids)


def _apply_users(connection: sqlite3.Connection, record: Record) -> None:
    rows = [(row["user_id"], _encode_json(row["features"])) for row in record["rows"]]
    sql = "INSERT OR REPLACE INTO profiles SELECT ?, ?, position FROM progress"
    connection.executemany(sql, rows)


def _apply_items(connection: sqlite3.Connection, record: Record) -> None:
    """A format 1 record changes no item that is already stored."""
    rows = [(row["item_id"], _encode_json(row["features"])) for row in record["rows"]]
    update = "UPDATE SET features = merge_features(features, excluded.features)"
    action = "NOTHING" if "is_v1" in record else update
    connection.executemany(f"INSERT INTO items VALUES (?, ?) ON CONFLICT DO {action}", rows)
    item_ids = [row[:1] for row in rows]
    connection.executemany("INSERT INTO item_updates SELECT position, ? FROM progress", item_ids)
    connection.executemany("DELETE FROM retired WHERE item_id = ?", item_ids)
    connection.execute("UPDATE progress SET catalog = catalog + 1")


def _apply_retired(connection: sqlite3.Connection, record: Record) -> None:
    rows = [(row["item_id"],) for row in record["rows"]]
    connection.executemany("INSERT OR IGNORE INTO retired VALUES (?)", rows)
    connection.execute("UPDATE progress SET catalog = catalog + 1")


_APPLY = {
    "slate": _apply_slate,
    "feedback": _apply_feedback,
    "users": _apply_users,
    "items": _apply_items,
    "retired": _apply_retired,
}
