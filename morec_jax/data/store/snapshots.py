"""Reads a store as training tables, and reconciles its events with a log that may hold them."""

import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from morec_jax.data.ids import IdIndex, id_texts
from morec_jax.data.log import (
    CONTINUES,
    FEEDBACK,
    PAD,
    STARTS_REQUEST,
    STARTS_SESSION,
    Dataset,
    Entities,
    EventLog,
)
from morec_jax.data.manifests import read_manifest, write_manifest
from morec_jax.data.options import EVENT_COLUMNS, DataOptions, plain_name
from morec_jax.data.prepared import fingerprint, is_prepared, load_dataset, options_of
from morec_jax.data.ranges import owners_of
from morec_jax.data.readers.database import shared_cursor
from morec_jax.data.readers.schema import TOTAL_LABEL
from morec_jax.data.readers.staging import MIN_PLACEHOLDER_ROWS
from morec_jax.data.readers.tables import DURATION
from morec_jax.data.readers.values import LATEST_MS, MISSING_MARKERS
from morec_jax.data.rewards import IMPLIED_CLICK_RATIO, watch_ratio
from morec_jax.data.store.database import FORMAT_VERSION
from morec_jax.data.store.event_store import (
    EventStore,
    find_run_store,
    is_store,
    read_feature_records,
)
from morec_jax.data.store.index import get_max_due_ms, list_retired_items, merge_item_features
from morec_jax.data.store.migrations import decode_features
from morec_jax.data.words import encode_texts
from morec_jax.errors import InputError, parse_path

logger = logging.getLogger("morec_jax")

type Columns = dict[str, np.ndarray]

_FLOATS = ("click", "watch_seconds", DURATION, "rating", "propensity")
_TEXTS = ("user_id", "item_id", "request_id", "session_id", "event_type", "text", "value_json")
EVENT_ROW = np.dtype(
    [
        *((name, object) for name in _TEXTS),
        *((name, np.int64) for name in ("arrival", "time_ms", "request", "session")),
        *((name, np.float32) for name in (*_FLOATS, "weight")),
        ("position", np.int16),
    ]
)
SELECT_EVENTS = f"SELECT {', '.join(EVENT_ROW.names or ())} FROM events"
# Takes the three fields of a Snapshot.
IS_AFTER_SNAPSHOT = (
    "(EXISTS (SELECT 1 FROM changes c WHERE c.arrival = events.arrival AND +c.position > ?) "
    "OR arrival > ? OR time_ms >= ?)"
)
# Stored rows are in the standard schema, however their source was written.
STORED_OPTIONS: dict[str, Any] = {"format": "events", "columns": "", "decimal": "."}
_INHERITED_OPTIONS = (
    *("value_columns", "timezone", "time_format", "session_gap_minutes"),
    *("long_video_minutes", "fill_user_features"),
)


class Snapshot(NamedTuple):
    """The part of a store that a log was prepared from. By default, none."""

    offset: int = 0
    event_count: int = 0
    end_ms: int = LATEST_MS  # the end of --end_date, or the time from which events were not due


@dataclass(frozen=True)
class StoreTables:
    events: pd.DataFrame
    items: pd.DataFrame | None
    users: pd.DataFrame | None
    options: DataOptions
    retired_item_ids: list[str]
    store_path: Path | None
    snapshot: Snapshot

    def finish_dataset[T: Dataset](self, dataset: T) -> T:
        """Adds the retired items to the prepared `dataset`, and records in the store which part of
        it `dataset` holds."""
        ids = np.array(self.retired_item_ids, object)
        if retired_ids := tuple(ids[IdIndex(dataset.items.ids).find(ids) != PAD]):
            dataset = replace(dataset, retired_item_ids=retired_ids)
            dataset = replace(dataset, fingerprint=fingerprint(dataset))
        if self.store_path and not (path := _get_snapshot_path(self.store_path, dataset)).exists():
            path.parent.mkdir(exist_ok=True)
            write_manifest(path, FORMAT_VERSION, self.snapshot._asdict())
        return dataset


def _get_snapshot_path(store_path: Path, dataset: Dataset) -> Path:
    return store_path / "snapshots" / f"{dataset.fingerprint}.json"


def read_snapshot(store_path: Path, dataset: Dataset) -> Snapshot:
    path = _get_snapshot_path(store_path, dataset)
    return Snapshot(**read_manifest(path, FORMAT_VERSION)[1]) if path.exists() else Snapshot()


def is_store_or_run(data: Any) -> bool:
    if not isinstance(data, str) and not hasattr(type(data), "__fspath__"):
        return False
    path = parse_path(data, "data")
    return is_store(path) or ((path / "run.json").is_file() and is_prepared(path / "data"))


def encode_events(rows: np.ndarray, dataset: Dataset, items: IdIndex) -> Columns:
    """EVENT_ROW records as the columns of `EventLog`, in the vocabularies of `dataset`."""
    columns = {name: rows[name] for name in EVENT_ROW.names or () if name not in _TEXTS}
    columns["item"] = items.find(rows["item_id"]).astype(np.int32)
    columns[DURATION] = np.where(rows[DURATION] > 0, rows[DURATION], np.float32("nan"))
    columns["tips"] = np.full(len(rows), np.nan, np.float32)
    types = {name: index for index, name in enumerate(dataset.event_types)}
    columns["event_type"] = np.array(
        [types.get(name, PAD) for name in rows["event_type"]], np.int16
    )
    columns["values"] = _decode_values(rows["value_json"], dataset.value_names)
    columns["words"], columns["text_length"] = encode_texts(rows["text"], dataset)
    return columns


def _decode_values(value_json: np.ndarray, names: Sequence[str]) -> np.ndarray:
    values = np.full((len(value_json), len(names)), np.nan, np.float32)
    for row in np.flatnonzero(value_json) if names else ():
        stored = json.loads(value_json[row])
        values[row] = [stored.get(name, np.nan) for name in names]
    return values


def find_logged_rows(
    log: EventLog, user: np.ndarray, new: Columns, snapshot: Snapshot
) -> np.ndarray:
    """For each stored event of the log's `user`, the row of `log` that is the same event, or PAD.

    That row has the same item and event type, and the time of the event or of its slate, to which
    `prepare` may move it. An event of the snapshot needs no equal time: a later report can move it.
    """
    keys = ["user", "item", "event_type"]
    stored = pd.DataFrame({name: new[name] for name in (*keys[1:], "time_ms", "request")})
    stored["user"] = user
    logged = pd.DataFrame({name: getattr(log, name) for name in (*keys[1:], "time_ms")})
    logged = logged.assign(user=owners_of(log.user_offsets), row=logged.index, log_ms=log.time_ms)
    if stored.duplicated([*keys, "time_ms"]).any():  # such events are paired by their feedback
        stored["rank"] = _rank_by_feedback(stored, new)
        logged["rank"] = _rank_by_feedback(logged, vars(log))
        keys.append("rank")
    left, right = (
        frame.astype(np.int64).reset_index().sort_values("time_ms") for frame in (stored, logged)
    )
    nearest = pd.merge_asof(left, right, on="time_ms", by=keys, direction="nearest")
    nearest = nearest.sort_values("index_x")
    log_ms = nearest["log_ms"].to_numpy()
    slate_ms = stored.groupby(["user", "request"])["time_ms"].transform("min").to_numpy()
    is_same = (log_ms == new["time_ms"]) | ((log_ms == slate_ms) & (new["request"] != 0))
    is_same |= (new["arrival"] <= snapshot.event_count) & (new["time_ms"] < snapshot.end_ms)
    rows = nearest["row"].fillna(PAD).to_numpy(np.int64)
    return np.where(is_same & (new["item"] != PAD), rows, PAD)


def _rank_by_feedback(frame: pd.DataFrame, columns: Columns) -> pd.Series:
    """Each row's index among the rows of its user, item, event type and time."""
    order = np.lexsort((*columns["values"].T, *(columns[name] for name in FEEDBACK)))
    return frame.iloc[order].groupby(["user", "item", "event_type", "time_ms"]).cumcount()


def merge_feedback(log: EventLog, rows: np.ndarray, new: Columns) -> tuple[EventLog, np.ndarray]:
    """`log` with the later reports `new` merged into its `rows`, and which reports changed it."""
    merged, is_changed = {}, np.zeros(len(rows), bool)
    for name in ("click", "watch_seconds", "rating", "values", "text_length", "words"):
        old = getattr(log, name)[rows]
        if name in ("click", "watch_seconds"):
            update = np.fmax(old, new[name])
        else:
            is_missing = np.isnan(new["text_length"][:, None] if name == "words" else new[name])
            update = np.where(is_missing, old, new[name])
        differs = np.nan_to_num(update) != np.nan_to_num(old)
        if (differs := differs.any(1) if differs.ndim > 1 else differs).any():
            merged[name] = np.array(getattr(log, name))
            merged[name][rows[differs]] = update[differs]
            is_changed |= differs
    return replace(log, **merged), is_changed


def create_feature_frame(features: dict[str, Any], id_column: str) -> pd.DataFrame:
    """A table with one row for each id and its dictionary of features."""
    rows = [{**row, id_column: name} for name, row in features.items()]
    return pd.DataFrame(rows, dtype=object)


def read_store_tables(
    data: Any, items: Any, users: Any, given: dict[str, Any], reward_names: Collection[str]
) -> StoreTables:
    """The tables of a store, or those of a run directory's log together with its store's.

    `given` are options of `prepare`. The store's features replace those of `items` and `users`.
    """
    path = parse_path(data, "data").absolute()
    dataset = None if is_store(path) else load_dataset(path / "data")
    inherited = {n: getattr(options_of(dataset), n) for n in _INHERITED_OPTIONS} if dataset else {}
    options, snapshot = DataOptions(**inherited | given), Snapshot()
    features: dict[str, dict[str, Any]] = {"items": {}, "users": {}}
    retired_ids = dataset.retired_item_ids if dataset else ()
    if dataset:
        path = find_run_store(path)
        snapshot = read_snapshot(path, dataset)
        features["items"] = _decode_entities(dataset.items, dataset.item_duration_seconds)
        features["users"] = _decode_entities(dataset.users, np.zeros(len(dataset.users)))
    for kind, table in (("items", items), ("users", users)):
        for record in () if table is None else read_feature_records(table, kind, options):
            features[kind] |= {row[f"{kind[:-1]}_id"]: row["features"] for row in record["rows"]}
    rows, current, retired = np.zeros(0, EVENT_ROW), Snapshot(), list(retired_ids)
    if is_store(path):
        with EventStore(path) as store, store.index.snapshot() as connection:
            index = store.index
            current = Snapshot(index.offset, index.event_count, _get_end_ms(options))
            sql = f"{SELECT_EVENTS} WHERE {IS_AFTER_SNAPSHOT}"
            rows = np.fromiter(connection.execute(sql, snapshot), EVENT_ROW)
            retired = list_retired_items(index.query, retired_ids)
            stored = index.query("SELECT user_id, features FROM profiles")
            features["users"] |= {name: json.loads(text) for name, text in stored}
            for name, text in index.list_items(0):
                features["items"][name] = merge_item_features(
                    features["items"].get(name, {}), json.loads(text)
                )
    is_future = rows["time_ms"] >= (max_due_ms := get_max_due_ms())
    times = dataset.events.time_ms if dataset else rows["time_ms"]
    # A log that is itself dated in the future, as a simulated one may be, is kept whole.
    if not options.end_date and is_future.any() and np.median(times) < max_due_ms:
        message = "Left out %s event(s) dated over a day ahead. To keep them, pass --end_date."
        logger.warning(message, f"{is_future.sum():,}")
        end_ms = int(rows["time_ms"][is_future].min())
        rows, current = rows[~is_future], current._replace(end_ms=end_ms)
    names = {*options.get_value_names(), *map(plain_name, reward_names)} - {*EVENT_COLUMNS}
    events = _build_event_frame(rows, dataset, snapshot, sorted(names))
    for kind in ("items", "users"):
        events = _drop_placeholder_ids(events, features[kind], f"{kind[:-1]}_id")
    _imply_clicks(events, features["items"], keep="click" in reward_names)
    item_frame, user_frame = (
        create_feature_frame(features[kind], f"{kind[:-1]}_id") if features[kind] else None
        for kind in ("items", "users")
    )
    options = replace(options, **STORED_OPTIONS)
    store_path = path if is_store(path) else None
    return StoreTables(events, item_frame, user_frame, options, retired, store_path, current)


def _drop_placeholder_ids(
    events: pd.DataFrame, features: dict[str, Any], name: str
) -> pd.DataFrame:
    """Removes from `events` and `features` the ids, such as "null", for which `prepare` would
    refuse the log. A client may send them, and nothing can be deleted from a store."""
    counts = events[name].value_counts()
    with shared_cursor() as connection:
        connection.register("ids", pd.DataFrame({"id": list({*counts.index, *features})}))
        [(markers, labels, text_count, id_count)] = connection.execute(
            f"SELECT list(id) FILTER (lower(trim(id)) IN {MISSING_MARKERS}), "
            f"list(id) FILTER (regexp_full_match(id, '{TOTAL_LABEL}|{name}')), "
            "count(*) FILTER (TRY_CAST(id AS BIGINT)::VARCHAR IS DISTINCT FROM id), count(*) "
            "FROM ids"
        ).fetchall()
    markers = markers or []
    dropped = sorted([*markers, *(labels or ())])
    if not len(dropped) == text_count < id_count:  # among text ids, NA can be a name
        commonest = counts.index[counts >= max(counts.max(), MIN_PLACEHOLDER_ROWS)]
        dropped = sorted(markers) if commonest.isin(markers).any() else []
    if not dropped:
        return events
    is_dropped = events[name].isin(dropped)
    message = "Left out %s event(s) whose %s is a placeholder: %s."
    logger.warning(message, f"{is_dropped.sum():,}", name, ", ".join(dropped))
    for placeholder in dropped:
        features.pop(placeholder, None)
    return events[~is_dropped].reset_index(drop=True)


def _get_end_ms(options: DataOptions) -> int:
    if not options.end_date:
        return LATEST_MS
    return 1000 * int(
        datetime.combine(options.days()[1], time.max, options.zone()).timestamp() + 0.5
    )


def _decode_entities(entities: Entities, durations: np.ndarray) -> dict[str, Any]:
    columns = entities.tokens.tolist(), entities.tags.tolist(), durations.tolist()
    return {
        name: decode_features(
            tokens, entities.vocabulary, [entities.tag_names[t] for t in tags if t != PAD], seconds
        )
        for name, tokens, tags, seconds in zip(id_texts(entities.ids), *columns, strict=True)
    }


def _build_event_frame(
    rows: np.ndarray, dataset: Dataset | None, snapshot: Snapshot, value_names: Sequence[str]
) -> pd.DataFrame:
    """The log's events, then the stored `rows` that it lacks, in the event schema."""
    frames = []
    if dataset:
        new = encode_events(rows, dataset, IdIndex(dataset.items.ids))
        if dataset.event_types:  # a type that the log lacks must match no row
            new["item"][(new["event_type"] == PAD) & (rows["event_type"] != "")] = PAD
        user = IdIndex(dataset.users.ids).find(rows["user_id"])
        logged = find_logged_rows(dataset.events, user, new, snapshot)
        reports = {name: column[logged != PAD] for name, column in new.items()}
        log, _ = merge_feedback(dataset.events, logged[logged != PAD], reports)
        frames.append(_decode_log(log, dataset))
        rows = rows[logged == PAD]
    columns = {name: rows[name] for name in (*_TEXTS[:-1], "time_ms", *_FLOATS, "position")}
    columns |= dict(
        zip(value_names, _decode_values(rows["value_json"], value_names).T, strict=True)
    )
    frame = pd.concat([*frames, pd.DataFrame(columns)], ignore_index=True)
    if frame.empty:
        raise InputError("The event store has no events. Add some with `morec ingest`.")
    keys = ["user_id", "item_id", "time_ms", "event_type"]
    if (occurrence := frame.groupby(keys, sort=False).cumcount()).any():
        frame["occurrence_id"] = occurrence  # or `prepare` would drop equal events as duplicates
    frame["timestamp"] = pd.to_datetime(frame.pop("time_ms"), unit="ms", utc=True)
    frame["position"] = frame["position"].where(frame["position"] != PAD)
    frame["event_type"] = frame["event_type"].where(frame["event_type"] != "")
    return frame.dropna(axis="columns", how="all")


def _decode_log(log: EventLog, dataset: Dataset) -> pd.DataFrame:
    columns = {name: getattr(log, name) for name in ("time_ms", *_FLOATS, "position")} | {
        "user_id": id_texts(dataset.users.ids)[owners_of(log.user_offsets)],
        "item_id": id_texts(dataset.items.ids)[log.item],
        "session_id": id_texts(np.cumsum(log.boundary == STARTS_SESSION)),
        "event_type": np.array([*dataset.event_types, ""], object)[log.event_type],
        **dict(zip(dataset.value_names, log.values.T, strict=True)),
    }
    if dataset.has_request_ids or dataset.has_sparse_request_ids or STARTS_REQUEST in log.boundary:
        request = np.cumsum(log.boundary != CONTINUES)
        columns["request_id"] = id_texts(request)
        if dataset.has_sparse_request_ids:
            is_slate = np.isin(request, request[log.position != PAD])
            is_slate |= np.isin(request, request[log.boundary == STARTS_REQUEST])
            columns["request_id"][~is_slate] = None
    if dataset.words:
        words = np.array(["", *dataset.words], object)
        columns["text"] = [" ".join(words[row]).strip() or None for row in log.words]
    return pd.DataFrame(columns)


def _imply_clicks(events: pd.DataFrame, item_features: dict[str, Any], keep: bool) -> None:
    """Beside events with a click, those from a source without one would all read as ignored."""
    if "click" not in events:
        return
    if not keep and "watch_seconds" not in events and not (events["click"] == 0).any():
        del events["click"]  # a list of interactions
        return
    is_missing = events["click"].isna()
    if "event_type" in events and events["event_type"].nunique() > 1:  # a type may mean a view
        has_feedback = events.reindex(columns=["rating", "watch_seconds"]).notna().any(axis=1)
        is_missing &= events["event_type"].isna() | has_feedback
    rows = events[is_missing].reindex(columns=["item_id", "watch_seconds", DURATION])
    item_seconds = [float(item_features.get(name, {}).get(DURATION, 0)) for name in rows["item_id"]]
    watched, seconds = rows["watch_seconds"].to_numpy(), rows[DURATION].to_numpy()
    seconds = np.where(seconds > 0, seconds, item_seconds)
    is_click = (
        np.isnan(watched) | (seconds == 0) | (watch_ratio(watched, seconds) >= IMPLIED_CLICK_RATIO)
    )
    events.loc[is_missing, "click"] = is_click.astype(np.float32)
