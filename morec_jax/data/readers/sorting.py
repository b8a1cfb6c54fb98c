"""The second pass: staged rows sorted by DuckDB, and streamed into the columns of an EventLog."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from morec_jax.data.log import PAD, EventLog
from morec_jax.data.prepared import write_header
from morec_jax.data.ranges import offsets_of
from morec_jax.data.readers import values
from morec_jax.data.readers.database import Connection, literal
from morec_jax.data.readers.staging import Numbering
from morec_jax.data.steps import mark_boundaries, slate_times
from morec_jax.data.words import Texts
from morec_jax.errors import InputError

logger = logging.getLogger("morec_jax")

Rows = dict[str, np.ndarray]

# The optional columns of an EventLog, each with the value that stands for a missing one.
MISSING: dict[str, Any] = {
    "click": np.float32("nan"),
    "watch_seconds": np.float32("nan"),
    "duration_seconds": np.float32("nan"),
    "rating": np.float32("nan"),
    "position": np.int16(PAD),
    "propensity": np.float32("nan"),
}
VECTORS_PER_FETCH = 512  # of 2,048 rows each
_LOADED_EVENTS = 5_000_000  # longer logs stay memory-mapped


def stored_columns(present: Collection[str], event_types: Sequence[str]) -> dict[str, str]:
    """SQL for the optional columns and the id keys, in their final types, from a Reader's names."""
    columns = {}
    for name in ("request", "session"):
        if f"{name}_id_number" in present:
            columns[name] = values.id_key(f"{name}_id_number", f"{name}_id_text")
    for name in MISSING:
        if name == "position" and name in present:
            columns[name] = f"coalesce(position, {PAD})::SMALLINT"
        elif name in present:
            value = f"nullif({name}, 0)" if name == "duration_seconds" else f"({name} + 0)"
            columns[name] = f"coalesce({value}::FLOAT, 'nan'::FLOAT)"
    if event_types and "event_type" in present:
        index = f"list_position([{', '.join(map(literal, event_types))}], event_type) - 1"
        columns["event_type"] = f"coalesce({index}, {PAD})::SMALLINT"
    for name in list_value_columns(present):
        columns[name] = f"coalesce(({name} + 0)::FLOAT, 'nan'::FLOAT)"
    return columns


def list_value_columns(present: Collection[str]) -> list[str]:
    """value_0, value_1, ... as far as `present` has them."""
    return [f"value_{index}" for index in range(sum(n.startswith("value_") for n in present))]


def sort_events(
    connection: Connection,
    present: Collection[str],
    users: Numbering,
    items: Numbering,
    texts: Texts | None,
    event_types: Sequence[str],
    item_durations: np.ndarray,
    session_gap_ms: int,
    min_user_events: int,
    scratch: Path,
) -> EventLog:
    """The events of `staged` without duplicates and too-short histories, for all of `users`."""
    counts = np.zeros(len(users.ids), np.int64)
    duplicates = short_rows = short_users = 0
    kinds: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
    has_values = {"item", "time_ms", "boundary", *(["words"] if texts else [])}
    if list_value_columns(present):
        has_values.add("values")
    with ExitStack() as stack:
        files = {}
        for rows in _whole_users(connection, _sorted_query(present, users, items, event_types)):
            repeated = _repeats_previous(rows)
            duplicates += int(repeated.sum())
            per_user = np.bincount(rows["user"][~repeated] - rows["user"][0])
            short = (per_user > 0) & (per_user < min_user_events)
            short_users += int(short.sum())
            short_rows += int(per_user[short].sum())
            per_user[short] = 0
            first = rows["user"][0]
            counts[first : first + len(per_user)] = per_user
            if not (kept := ~repeated & ~short[rows["user"] - first]).all():
                rows = {name: column[kept] for name, column in rows.items()}
            rows = _with_whole_slates(rows, session_gap_ms)
            finished = _finish(rows, per_user, item_durations, session_gap_ms)
            if texts:
                finished |= texts.columns(rows["review_key"])
            for name, column in finished.items():
                if name not in files:
                    files[name] = stack.enter_context((scratch / f"{name}.npy").open("wb"))
                    kinds[name] = column.dtype, column.shape[1:]
                    write_header(files[name], column.dtype, column.shape)
                files[name].write(np.ascontiguousarray(column).data)
                if name not in has_values and is_known(column).any():
                    has_values.add(name)
        total = int(counts.sum())
        for name, file in files.items():
            file.seek(0)
            dtype, width = kinds[name]
            write_header(file, dtype, (total, *width))
    if duplicates:
        logger.info("Dropped %s exact duplicate row(s).", f"{duplicates:,}")
    if min_user_events:
        message = "Dropped %s row(s) of %s user(s) with fewer than %d events."
        logger.info(message, f"{short_rows:,}", f"{short_users:,}", min_user_events)
    if not total:
        raise InputError(f"No user has {min_user_events} events. Lower --min_user_events.")
    columns = {name: np.broadcast_to(missing, total) for name, missing in MISSING.items()}
    for name in has_values:
        mapped = total > _LOADED_EVENTS
        columns[name] = np.load(scratch / f"{name}.npy", mmap_mode="r" if mapped else None)
    return EventLog(user_offsets=offsets_of(counts), **columns)


def is_known(column: np.ndarray) -> np.ndarray:
    """Where an optional column has a value."""
    return ~np.isnan(column) if column.dtype.kind == "f" else column != PAD


def tie_shuffle(item: np.ndarray, user: np.ndarray | int, time_ms: np.ndarray) -> np.ndarray:
    """The `shuffle` of `_sorted_query`, for events that come later."""
    return np.fmod((item + np.int64(1)) * np.fmod(user * np.int64(7919) + time_ms, 999983), 1000003)


def _sorted_query(
    present: Collection[str], users: Numbering, items: Numbering, event_types: Sequence[str]
) -> str:
    columns = {"user": "u.row", "time_ms": "time_ms", "item": "i.row", "rest": "rest"}
    columns |= stored_columns(present, event_types)
    columns |= {name: name for name in ("review_key", "tips") if name in present}
    # Feedback comes last, so that the order of rows at one moment tells nothing about it.
    keys = ["user", "time_ms", "request_id_number", "request_id_text", "position", "tie_order"]
    keys += [
        "session",
        "shuffle",
        "item",
        *(name for name in MISSING if name != "position"),
        "event_type",
        "rest",
        "review_key",
    ]
    # Ties are not left in item order, from which a model could tell which item comes next.
    sql = {key: f'"{key}"' for key in (*columns, *present)}
    sql["shuffle"] = "(i.row + 1::BIGINT) * ((u.row * 7919::BIGINT + time_ms) % 999983) % 1000003"
    if "tie_order" in present:  # a duplicate goes next to its first copy, where it is noticed
        sql["tie_order"] = f"min(tie_order) OVER (PARTITION BY {', '.join(columns.values())})"
    order = ", ".join(sql[key] for key in keys if key in sql)
    selected = ", ".join(f'{sql} AS "{name}"' for name, sql in columns.items())
    joins = ""
    for alias, name, numbering in (("u", "user_id", users), ("i", "item_id", items)):
        joins += f" JOIN {name}_rows {alias} ON {alias}.number IS NOT DISTINCT FROM {name}_number"
        if numbering.has_text:
            joins += f" AND {alias}.text IS NOT DISTINCT FROM {name}_text"
    return f"SELECT {selected} FROM staged{joins} ORDER BY {order}"


def _whole_users(connection: Connection, query: str) -> Iterator[Rows]:
    """The query's rows in batches that never divide a user."""
    result = connection.execute(query)
    held: Rows = {}
    while len(frame := result.fetch_df_chunk(VECTORS_PER_FETCH)):
        rows = {str(name): column.to_numpy() for name, column in frame.items()}
        if held:
            rows = {name: np.concatenate([held[name], rows[name]]) for name in rows}
        cut = np.searchsorted(rows["user"], rows["user"][-1])
        held = {name: column[cut:] for name, column in rows.items()}
        if cut:
            yield {name: column[:cut] for name, column in rows.items()}
    yield held


def _repeats_previous(rows: Rows) -> np.ndarray:
    repeated = np.ones(len(rows["user"]), bool)
    repeated[0] = False
    for column in rows.values():
        bits = column.view(f"u{column.itemsize}")  # so that NaN equals NaN
        repeated[1:] &= bits[1:] == bits[:-1]
    return repeated


def _with_whole_slates(rows: Rows, gap_ms: int) -> Rows:
    if not {"request", "position"} <= rows.keys() or not len(rows["user"]):
        return rows
    time_ms = slate_times(rows, gap_ms)
    if np.array_equal(time_ms, rows["time_ms"]):
        return rows
    order = np.lexsort((rows["position"], rows["request"], time_ms, rows["user"]))
    return {name: column[order] for name, column in (rows | {"time_ms": time_ms}).items()}


def _finish(rows: Rows, per_user: np.ndarray, durations: np.ndarray, gap_ms: int) -> Rows:
    """The columns to store for one batch."""
    none = np.zeros(len(rows["item"]), np.int8)
    columns = {
        name: rows[name]
        for name in ("item", "time_ms", "tips", "event_type", *MISSING)
        if name in rows
    }
    if value_columns := list_value_columns(rows):
        columns["values"] = np.stack([rows[name] for name in value_columns], axis=1)
    columns["boundary"] = mark_boundaries(
        offsets_of(per_user),
        rows["time_ms"],
        rows.get("request", none),
        rows.get("session", none),
        gap_ms,
    )
    logged = rows.get("duration_seconds", MISSING["duration_seconds"])
    columns["duration_seconds"] = np.where(np.isnan(logged), durations[rows["item"]], logged)
    return columns
