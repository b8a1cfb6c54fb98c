"""`EventStore`: raw users, items and events outside any run, and a run's link to its store."""

import logging
import os
import sqlite3
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from filelock import FileLock

from morec_jax.data.formats import get_format
from morec_jax.data.formats.base import Tables
from morec_jax.data.ids import id_texts
from morec_jax.data.log import Dataset
from morec_jax.data.manifests import read_manifest, write_manifest
from morec_jax.data.options import DataOptions
from morec_jax.data.prepared import options_of
from morec_jax.data.readers.incremental import read_raw_events, read_raw_log
from morec_jax.data.readers.sources import LIST_MARK, Table
from morec_jax.data.readers.tables import DURATION
from morec_jax.data.rewards import RewardConfig
from morec_jax.data.store.database import FORMAT_VERSION, StorageError
from morec_jax.data.store.index import EventIndex, list_retired_items
from morec_jax.data.store.migrations import create_record_upgrader, migrate_store_v1
from morec_jax.data.store.stream import FileStream, Record, Stream
from morec_jax.data.tokens import open_features
from morec_jax.errors import InputError, MorecError, parse_path
from morec_jax.options import READING_OPTIONS, StoreOptions

logger = logging.getLogger("morec_jax")

ONLINE_DIRECTORY = "online"  # of a run: its fine-tuned models and, by default, its store
MANIFEST, INDEX, LINK = "online.json", "server.sqlite", "store_link.json"
ROWS_PER_RECORD, RECORDS_PER_WRITE = 100, 100
CHARACTERS_PER_RECORD = 60_000  # of texts and features; a record then fits Kafka's usual 1 MB

type Directory = str | os.PathLike[str]


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MorecError(
            f'This needs {error.name}. In your clone of morec-jax, run: pip install ".[{extra}]"'
        ) from error


class EventStore:
    """Opens or creates the store in the directory `path`. Several processes may use it at once."""

    def __init__(
        self, path: Directory, kafka: str = "", topic: str = "", kafka_config: str = ""
    ) -> None:
        """Creating a store fixes its back end and `topic`, because stored offsets refer to them."""
        self.path, self._kafka_config = parse_path(path, "store").absolute(), kafka_config
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            names = {entry.name for entry in self.path.glob("[!.]*")}
            is_available = self.path.name == ONLINE_DIRECTORY or names <= {f"{MANIFEST}.tmp"}
            if MANIFEST not in names and not is_available:
                raise InputError(f"{path} is neither an event store nor an empty directory.")
            with FileLock(self.path / f".{MANIFEST}.lock"):
                self._open_manifest(kafka, topic)
        except OSError as error:
            raise InputError(f"Cannot use {error.filename}: {error.strerror or error}.") from error
        self.id: str = self._manifest["store_id"]
        has_index = (self.path / INDEX).exists()
        upgrade = create_record_upgrader(self.path)
        self.index = EventIndex(self.path / INDEX, lambda: self.stream, upgrade)
        # Every acknowledged write is already indexed, so reading needs no Kafka connection.
        if not has_index or not self._manifest["kafka"]:
            self.index.catch_up()

    def _open_manifest(self, kafka: str, topic: str) -> None:
        path, store_id = self.path / MANIFEST, uuid.uuid4().hex[:12]
        old = {"kafka": kafka, "topic": topic or f"morec-{store_id}" * bool(kafka)}
        version, old = read_manifest(path, FORMAT_VERSION) if path.exists() else (0, old)
        new = {"store_id": store_id} | old | {"kafka": kafka or old["kafka"]}
        if (topic or old["topic"]) and not new["kafka"]:
            raise InputError("--topic needs --kafka.")
        if bool(new["kafka"]) != bool(old["kafka"]) or topic not in ("", old["topic"]):
            location = f"the Kafka topic {old['topic']}" if old["kafka"] else "a file"
            raise InputError(
                f"The event stream of {self.path} is in {location}, and cannot move. To start an "
                "empty store, pass another --store."
            )
        self._manifest = new
        if version == 1:
            migrate_store_v1(self.path, store_id)
        if new["kafka"] and (not version or new["kafka"] != old["kafka"]):
            self.stream.end()  # an unusable broker or topic must not be recorded
        if new != old:
            write_manifest(path, FORMAT_VERSION, new)

    @cached_property
    def stream(self) -> Stream:
        if not self._manifest["kafka"]:
            return FileStream(self.path / "stream.sqlite")
        with needing_extra("kafka"):
            from morec_jax.data.store.kafka import KafkaStream
        path = self._kafka_config and Path(self._kafka_config).expanduser()
        try:
            lines = path.read_text("utf-8").splitlines() if path else []
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read --kafka_config={path}: {error}") from None
        pairs = (line.partition("=") for line in map(str.strip, lines) if not line.startswith("#"))
        config = {key.strip(): text.strip() for key, _, text in pairs if key}
        return KafkaStream(self._manifest["kafka"], self._manifest["topic"], config)

    @property
    def event_count(self) -> int:
        """The number of distinct events."""
        return self.index.event_count

    def append(
        self,
        events: Table | None = None,
        items: Table | None = None,
        users: Table | None = None,
        **options: Any,
    ) -> int:
        """Validates the tables, then stores them; returns the number of new events.

        `options` are those of `prepare` that say how a table is written, such as `columns`.
        """
        if unknown := sorted(options.keys() - {*READING_OPTIONS}):
            choices = ", ".join(READING_OPTIONS)
            raise InputError(f"Unknown option {', '.join(unknown)}. Choose from {choices}.")
        reading = DataOptions(**options)
        form = get_format(reading.format)
        reading = replace(reading, timezone=reading.timezone or form.timezone)
        frame = None
        if events is not None:
            found = Tables(events)
            if isinstance(events, str | os.PathLike) and parse_path(events, "events").exists():
                found = form.find(parse_path(events))
            items = found.items if items is None else items
            users = found.users if users is None else users
            frame = read_raw_log(Tables(found.events, items, users), reading)
            if found.tips:
                logger.warning("%s is not stored: an event store holds no tips.", found.tips)
        logged_ids = set(frame["item_id"]) if frame is not None and form.logged_items_only else None
        records = [] if items is None else read_feature_records(items, "items", reading, logged_ids)
        records += [] if users is None else read_feature_records(users, "users", reading)
        initial_count, initial_change_count = self.event_count, self.index.change_count
        self.write(records)
        if frame is not None:
            if "click" in frame and frame["click"].notna().any():
                frame["click"] = frame["click"].fillna(0)
            self.write(create_event_records(_number_occurrences(frame)))
        if change_count := self.index.change_count - initial_change_count:
            message = "%s row(s) updated stored events of the same user, item, type and request."
            logger.warning(message, f"{change_count:,}")
        return self.event_count - initial_count

    def retire_items(self, item_ids: Any) -> None:
        """Stops every run on this store from recommending the items, until they are added again."""
        self.write(create_records("retired", ({"item_id": name} for name in id_texts(item_ids))))

    def write(self, records: Iterable[Record]) -> None:
        """Returns once the records are durable and indexed."""
        iterator = iter(records)
        while batch := list(islice(iterator, RECORDS_PER_WRITE)):
            self.stream.append(batch, durable=True)
            self.index.catch_up()

    def close(self) -> None:
        if "stream" in vars(self):
            vars(self).pop("stream").close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __fspath__(self) -> str:
        return str(self.path)


def _number_occurrences(frame: pd.DataFrame) -> pd.DataFrame:
    """Drops exact duplicates. Other rows that the index would merge get distinct values of
    `occurrence`, which do not depend on the row order, so that the table can be appended again."""
    keys = frame.reindex(columns=["user_id", "item_id", "event_type", "request_id"])
    keys["time_ms"] = frame["time_ms"].where(keys["request_id"].isna())
    rows = frame[keys.duplicated(keep=False)]
    if "values" in rows:
        rows = rows.assign(values=rows["values"].map(str))
    # Descending, because a merge keeps the largest click and watch time.
    names = ["time_ms", *sorted(set(rows) - {"time_ms", "rest"})]
    distinct = rows.drop_duplicates().sort_values(names, ascending=[n == "time_ms" for n in names])
    occurrence = keys.loc[distinct.index].groupby(list(keys), dropna=False).cumcount()
    frame = frame.assign(occurrence=occurrence[occurrence > 0].astype("Int64"))
    return frame.drop(rows.index.difference(distinct.index)).drop(columns="rest", errors="ignore")


def is_store(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def find_run_store(run_directory: Path) -> Path:
    """The directory of the store that the run was last served or fine-tuned on, else its own."""
    online_directory = run_directory / ONLINE_DIRECTORY
    if not (online_directory / LINK).exists():
        return online_directory
    relative_path = read_manifest(online_directory / LINK, FORMAT_VERSION)[1]["path"]
    if not is_store(path := (online_directory / relative_path).resolve()):
        raise InputError(
            f"{run_directory} uses the event store {path}, which does not exist. Pass its new "
            f"location to `morec serve --store`, or delete {online_directory / LINK}."
        )
    return path


def open_run_store(run_directory: Path, options: StoreOptions, create: bool = False) -> EventStore:
    """The store that `options.store` names, else that of `find_run_store`."""
    path = parse_path(options.store, "store") if options.store else find_run_store(run_directory)
    if not create and not is_store(path):
        raise InputError(
            f"{path} is not an event store. Start `morec serve` or run `morec ingest` first."
        )
    store = EventStore(path, options.kafka, options.topic, options.kafka_config)
    store.index.catch_up()
    return store


def link_run_store(run_directory: Path, store: EventStore) -> None:
    """Makes `store` the run's default. The path is relative, so that both can move together."""
    online_directory = (run_directory / ONLINE_DIRECTORY).resolve()
    if store.path.resolve() == online_directory:
        (online_directory / LINK).unlink(missing_ok=True)
    else:
        relative_path = os.path.relpath(store.path.resolve(), online_directory)
        write_manifest(online_directory / LINK, FORMAT_VERSION, {"path": relative_path})


def read_retired_items(run_directory: Path, dataset: Dataset) -> list[str]:
    """The run's retired item ids. It neither migrates the store nor needs write access to it."""
    if not is_store(path := find_run_store(run_directory)):
        return list(dataset.retired_item_ids)
    if not (path / INDEX).exists():
        EventStore(path).close()
    mode = "mode=ro" if os.access(path, os.W_OK) or any(path.glob("*-shm")) else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{(path / INDEX).as_uri()}?{mode}", uri=True)) as connection:
            return list_retired_items(connection.execute, dataset.retired_item_ids)
    except sqlite3.DatabaseError as error:
        raise StorageError(f"Cannot read {path / INDEX}: {error}.") from error


def read_feedback(events: Any, dataset: Dataset, reward: RewardConfig) -> pd.DataFrame:
    """`read_raw_events` for a run, which refuses the events that `reward` cannot interpret."""
    frame = read_raw_events(events, options_of(dataset), dataset.event_types)
    if not dataset.event_types and "event_type" in frame and frame["event_type"].notna().any():
        raise InputError(
            f"event_type {frame['event_type'].dropna().iloc[0][:60]!r} is unknown: this run's log "
            "has no event types."
        )
    required = reward.get_required_columns(dataset)
    sent = frame.reindex(columns=[name for name in required if name not in dataset.value_names])
    has_feedback = sent.notna().any(axis="columns").to_numpy()
    if names := set(required) & set(dataset.value_names):
        values = frame.reindex(columns=["values"])["values"]
        has_values = [isinstance(row, dict) and not names.isdisjoint(row) for row in values]
        has_feedback = has_feedback | np.array(has_values, bool)
    if required and not has_feedback.all():
        raise InputError(
            f"Event {np.argmin(has_feedback)} has no feedback. This run's reward needs "
            f"{' or '.join(required)}."
        )
    # What a missing click means depends on the run, and the store outlives the run.
    if "click" in dataset.feedback or not required:
        clicks = frame.get("click", pd.Series(np.nan, frame.index))
        frame["click"] = clicks.fillna(float(not required))
    return frame


def create_event_records(frame: pd.DataFrame) -> Iterator[Record]:
    """The records of a frame from `read_raw_events`."""
    chunk_size = ROWS_PER_RECORD * RECORDS_PER_WRITE
    for start in range(0, len(frame), chunk_size):
        chunk = frame.iloc[start : start + chunk_size]
        names, columns = (
            list(chunk),
            [chunk[name].to_numpy(object, na_value=None) for name in chunk],
        )
        rows = (
            {name: value for name, value in zip(names, row, strict=True) if value is not None}
            for row in zip(*columns, strict=True)
        )
        yield from create_records("feedback", rows)


def read_feature_records(
    table: Any, kind: str, options: DataOptions, kept_ids: Collection[str] | None = None
) -> list[Record]:
    """The records of an `items` or `users` table. A feature is a text or a list of texts."""
    id_column, layout = f"{kind[:-1]}_id", getattr(get_format(options.format), kind)
    with open_features(table, id_column, options) as features:
        rows: list[Record] = [{id_column: name, "features": {}} for name in features.id_texts()]
        columns = {name: features.texts(name) for name in features.features}
        if options.decimal:  # numbers are stored with a decimal point and no grouping
            numbers = {n: c for n, c in features.columns() if isinstance(c, np.ndarray)}
            columns |= {name: pd.Series(column) for name, column in numbers.items()}
        if features.has_duration:
            columns[DURATION] = pd.Series(features.durations())
    for name, column in columns.items():
        present = column.dropna()
        for index, text in zip(present.index, id_texts(present.tolist()), strict=True):
            value = text.split(LIST_MARK)[1:] if text.startswith(LIST_MARK) else text
            # A list is always categorical, also when its one element is a number.
            is_code = name in layout.categorical and value is text
            rows[index]["features"][name] = [text] if is_code else value
    kept = (row for row in rows if kept_ids is None or row[id_column] in kept_ids)
    return list(create_records(kind, kept))


def create_records(kind: str, rows: Iterable[Record]) -> Iterator[Record]:
    batch: list[Record] = []
    character_count = 0
    for row in rows:
        length = len(row.get("text", "")) + len(str(row.get("features") or row.get("values", "")))
        character_count += length
        if batch and (character_count > CHARACTERS_PER_RECORD or len(batch) == ROWS_PER_RECORD):
            yield {"kind": kind, "rows": batch}
            batch, character_count = [], length
        batch.append(row)
    if batch:
        yield {"kind": kind, "rows": batch}
