"""From the files or frames that a user has to a Dataset."""

import logging
import os
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from morec_jax.data import prepared, tokens
from morec_jax.data.formats import get_format
from morec_jax.data.formats.base import Layout, Tables
from morec_jax.data.log import FEEDBACK, PAD, Dataset, Entities, EventLog
from morec_jax.data.options import EVENT_COLUMNS, DataOptions, plain_name
from morec_jax.data.readers.checks import check_mapping, check_times
from morec_jax.data.readers.database import Connection, connect
from morec_jax.data.readers.filters import check_outlier_times, filter_events, keep_logged
from morec_jax.data.readers.schema import Reader, header_names
from morec_jax.data.readers.sorting import sort_events
from morec_jax.data.readers.sources import (
    InMemoryTable,
    Source,
    Table,
    list_parts,
    open_parts,
    open_source,
)
from morec_jax.data.readers.staging import (
    Numbering,
    compute_request_id_share,
    count_tips,
    list_event_types,
    logged_durations,
    number_ids,
    stage_events,
)
from morec_jax.data.readers.tables import DURATION, FeatureTable, read_feature_table
from morec_jax.data.store.snapshots import is_store_or_run, read_store_tables
from morec_jax.data.summary import describe, list_watch_time_warnings
from morec_jax.data.words import encode_staged
from morec_jax.errors import InputError, parse_path

logger = logging.getLogger("morec_jax")


def prepare(
    data: Table,
    items: Table | None = None,
    users: Table | None = None,
    out: prepared.Folder | None = None,
    *,
    reward_names: Collection[str] = (),
    **options: Any,
) -> Dataset:
    """Reads, checks, sorts and encodes a log. `options` are the fields of `DataOptions`.

    `data`, `items` and `users` are each a file, a directory of parts, a pandas or Polars DataFrame
    or an Arrow table. `data` may also be an event store, a run directory (its log and its store),
    or a prepared log, which is only opened. With `out`, the result is stored there. Those of
    `reward_names` that are event columns outside the schema are added to `value_columns`.
    """
    known = [option.name for option in fields(DataOptions)]
    if unknown := sorted(set(options) - set(known)):
        raise InputError(f"Unknown option {', '.join(unknown)}. Choose from {', '.join(known)}.")
    settings = DataOptions(**options)
    try:
        if out is not None:
            prepared.check_destination(out)
        if prepared.is_prepared(data):
            directory = parse_path(data)
            dataset = _reopen(directory, settings, items is not None or users is not None)
            return _stored(dataset, out, directory)
        stored = None
        if is_store_or_run(data):
            stored = read_store_tables(data, items, users, options, reward_names)
            data, items, users, settings = stored.events, stored.items, stored.users, stored.options
        tables = _find_tables(data, items, users, settings)
        # Beside `out`, because the system's temporary folder is often small or held in memory.
        parent = None if out is None else parse_path(out).resolve().parent
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=prepared.SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True
        ) as scratch:
            with connect(Path(scratch), settings.memory_gb) as connection:
                dataset = _build(connection, tables, settings, reward_names, Path(scratch))
            dataset = stored.finish_dataset(dataset) if stored else dataset
            for line in describe(dataset):
                logger.info("%s", line)
            if "watch_seconds" not in reward_names:
                for line in list_watch_time_warnings(dataset):
                    logger.warning("%s", line)
            return _stored(dataset, out)
    except duckdb.OutOfMemoryException:
        raise InputError(
            f"Preparing this log needs more than --memory_gb={settings.memory_gb:g}, "
            "or more free disk space."
        ) from None
    except (OSError, duckdb.IOException) as error:
        raise InputError(f"Cannot prepare the log: {error}") from None


def _stored(dataset: Dataset, out: prepared.Folder | None, source: Path | None = None) -> Dataset:
    if out is None:
        return dataset
    prepared.save_dataset(dataset, out, source)
    return prepared.load_dataset(out)


def _reopen(folder: Path, asked: DataOptions, has_tables: bool) -> prepared.PreparedDataset:
    """Opens a prepared log. An option left at its default asks for nothing."""
    dataset = prepared.load_dataset(folder)
    advice = "Leave that out, or prepare the original log again."
    if has_tables:
        raise InputError(
            f"{folder} is already prepared, so it takes no --items or --users. {advice}"
        )
    for option in fields(DataOptions):
        new, old = getattr(asked, option.name), getattr(dataset.options, option.name)
        same = asked.zone() == dataset.options.zone() if option.name == "timezone" else new == old
        if option.name == "value_columns":
            same = set(asked.get_value_names()) <= set(dataset.value_names)
        if not same and new != option.default and option.name != "memory_gb":
            raise InputError(
                f"{folder} was prepared with --{option.name}={old}, not {new}. {advice}"
            )
    return dataset


def _find_tables(
    data: Table, items: Table | None, users: Table | None, options: DataOptions
) -> Tables:
    find = get_format(options.format).find
    if isinstance(data, str | os.PathLike) and (path := parse_path(data)).exists():
        found = find(path)
    else:
        list_parts(data)  # raises for a missing path and for an unsupported type
        found = Tables(data)
    return Tables(
        found.events,
        found.items if items is None else items,
        found.users if users is None else users,
        found.tips,
    )


def _build(
    connection: Connection,
    tables: Tables,
    options: DataOptions,
    reward_names: Collection[str],
    scratch: Path,
) -> prepared.PreparedDataset:
    form = get_format(options.format)
    options = replace(options, timezone=options.timezone or form.timezone)

    def readers(table: Table | Sequence[Path] | None, role: str, layout: Layout) -> list[Reader]:
        wanted = header_names(layout, options)

        def open_part(part: Path | InMemoryTable) -> Source:
            return open_source(
                connection, part, role, wanted, options.encoding, scratch, layout.read
            )

        sources = [] if table is None else open_parts(table, open_part)
        return [Reader(source, layout, options) for source in sources]

    log = readers(tables.events, "events", form.events)
    extra_columns = set(log[0].columns).difference(EVENT_COLUMNS)
    reward_columns = sorted(extra_columns.intersection(map(plain_name, reward_names)))
    options = replace(options, value_columns=",".join([options.value_columns, *reward_columns]))
    log = [replace(reader, options=options) for reader in log]
    item_parts = readers(tables.items, "items", form.items)
    user_parts = readers(tables.users, "users", form.users)
    check_mapping(options, log + item_parts + user_parts)
    item_table = read_feature_table(connection, item_parts, "item_id")
    user_table = read_feature_table(connection, user_parts, "user_id")
    present = stage_events(connection, log, scratch, form.drops_untimed_rows)
    is_filtered = filter_events(connection, present, item_table, options)
    if item_table and (is_filtered or form.logged_items_only):
        keep_logged(item_table, "item")
    if user_table and is_filtered:
        keep_logged(user_table, "user")
    utc_offset_ms = check_times(connection, options)
    check_outlier_times(connection, options, log[0].source.name)
    items = number_ids(connection, "item_id", log, item_table)
    users = number_ids(connection, "user_id", log, user_table)

    durations = np.full(len(items.ids), np.nan, np.float32)
    if item_table:
        durations[items.table_rows] = item_table.durations()
    if DURATION in present and np.isnan(durations).any():
        logged = logged_durations(connection, len(durations))
        durations = np.where(np.isnan(durations), logged, durations)
    item_entities = _items(items, item_table, durations, options)

    texts = encode_staged(connection, scratch) if "review" in present else None
    if tables.tips:
        stage_events(connection, readers(tables.tips, "tips", form.tips), scratch, False, "tips")
        count_tips(connection, utc_offset_ms)
        present.add("tips")

    event_types = list_event_types(connection) if "event_type" in present else ()
    request_id_share = compute_request_id_share(connection) if "request_id_number" in present else 0
    gap_ms = round(options.session_gap_minutes * 60_000)
    events = sort_events(
        connection,
        present,
        users,
        items,
        texts,
        event_types,
        durations,
        gap_ms,
        options.min_user_events,
        scratch,
    )
    events, user_entities = _users(events, users, user_table, options)
    dataset = prepared.PreparedDataset(
        events=events,
        items=item_entities,
        users=user_entities,
        item_duration_seconds=durations,
        feedback=tuple(name for name in FEEDBACK if any(getattr(events, name).strides)),
        utc_offset_ms=utc_offset_ms,
        session_gap_ms=gap_ms,
        fingerprint="",
        words=texts.vocabulary if texts else (),
        event_types=event_types,
        value_names=options.get_value_names(),
        has_request_ids=request_id_share >= 0.5,
        has_sparse_request_ids=0 < request_id_share < 0.5,
        options=options,
    )
    return replace(dataset, fingerprint=prepared.fingerprint(dataset))


def _items(
    items: Numbering, table: FeatureTable | None, durations: np.ndarray, options: DataOptions
) -> Entities:
    derived = [tokens.bucketed(DURATION, durations, tokens.DURATION_BUCKETS)]
    if options.long_video_minutes:
        derived.append(long := tokens.long_videos(durations, options.long_video_minutes))
        message = "Marked %s item(s) longer than %g minutes as long videos."
        logger.info(message, f"{np.sum(long.codes != PAD):,}", options.long_video_minutes)
    return tokens.build_entities(items.ids, table, items.table_rows, derived, tagged=True)


def _users(
    events: EventLog, users: Numbering, table: FeatureTable | None, options: DataOptions
) -> tuple[EventLog, Entities]:
    """Leaves out the users who lost all their events, unless the user table lists them."""
    kept = np.diff(events.user_offsets) > 0
    kept[users.table_rows] = True
    rows = (np.cumsum(kept) - 1)[users.table_rows]
    entities = tokens.build_entities(users.ids[kept], table, rows, fill=options.fill_user_features)
    return replace(events, user_offsets=events.user_offsets[np.append(True, kept)]), entities
