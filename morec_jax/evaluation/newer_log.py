"""Puts a newer log in the place of a run's test period."""

import os
import re
from contextlib import suppress
from dataclasses import replace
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
    EventLog,
)
from morec_jax.data.options import DataOptions
from morec_jax.data.prepare import prepare
from morec_jax.data.prepared import PreparedDataset, is_prepared, options_of
from morec_jax.data.ranges import EVENT_COLUMNS, owners_of, search_ranges, take_events
from morec_jax.data.readers.database import shared_cursor
from morec_jax.data.readers.filters import check_outlier_times
from morec_jax.data.readers.incremental import check_feedback_columns, read_new_events
from morec_jax.data.rewards import RewardConfig
from morec_jax.data.splits import Split, cut_dataset
from morec_jax.data.steps import slate_times
from morec_jax.data.store.snapshots import STORED_OPTIONS, is_store_or_run, read_store_tables
from morec_jax.data.tokens import encode_features
from morec_jax.errors import InputError, parse_path
from morec_jax.evaluation.off_policy.timeline import MOST_EVENTS
from morec_jax.features.catalog import NewItems, append_items, read_new_items
from morec_jax.features.histories import OBSERVED, Columns, appended, copy_keys, time_order
from morec_jax.features.observations import ObservationBuilder
from morec_jax.runs.manifest import Run

EXPORT_HEADER = re.compile(rb"user_id,item_id,timestamp,.*,model_step\b")
MAX_UNMEASURED_SHARE = 0.05  # of watched rows without a duration, whose watch ratio counts as 0


class EvaluatedLog(NamedTuple):
    split: Split  # its test range is evaluated
    builder: ObservationBuilder
    notes: list[str]  # what was used, and what was not
    offered_count: int = 0  # of a newer log's catalog, the leading items that a policy may select
    missing_columns: tuple[str, ...] = ()  # those of the reward that have no value in the range


def read_newer_log(
    run: Run, data: Any, users: Any = None, items: Any = None, **options: Any
) -> EvaluatedLog:
    """Without `options`, which are those of `prepare`, it is read as the run's own log was."""
    old, unmatched = run.dataset, set[str]()
    if isinstance(old, PreparedDataset) and is_store_or_run(data):
        stored = read_store_tables(data, items, users, options, (*old.feedback, *old.value_names))
        data, items, users, options = stored.events, stored.items, stored.users, {}
        old = replace(old, options=replace(old.options, **STORED_OPTIONS))
    if options or is_prepared(data):
        new = prepare(
            data,
            users=None if is_prepared(data) else users,
            reward_names=old.value_names,
            **options,
        )
        rows, profiles = _columns_of(new, old)
        unmatched = {name for name, _ in {*new.users.vocabulary} - {*old.users.vocabulary}}
        unmatched &= {name for name, _ in old.users.vocabulary}
    else:
        rows, profiles = read_new_events(data, _select_options(data, old)), _no_profiles(old)
    if users is not None:
        profiles = encode_features(users, old.users, "user_id", options_of(new if options else old))
    if items is not None:
        old = append_items(old, read_new_items(items, old))
    offered_count = len(old.items)
    rows, notes = _usable(rows, run)
    if not options and not is_prepared(data):  # else `prepare` has checked
        _check_times(rows)
    missing_columns = _find_missing_columns(rows, old, run.builder.statistics.reward)
    old = _append_unknown_items(old, rows["item_id"])
    rows["item"] = IdIndex(old.items.ids).find(rows["item_id"])
    if count := np.count_nonzero(rows["item"] >= offered_count):
        notes.append(
            f"{count:,} rows name items that the run lacks. They count, but no policy can "
            "recommend those items unless --items has them."
        )

    user = IdIndex(old.users.ids).find(rows["user_id"])
    number, new_ids = pd.factorize(rows["user_id"][user == PAD], sort=True)
    user[user == PAD] = len(old.users) + number
    tokens = np.full((len(new_ids), old.users.tokens.shape[1]), PAD, np.int32)
    found = IdIndex(new_ids).find(profiles[0])
    tokens[found[found != PAD]] = profiles[1][found != PAD]
    everyone = replace(
        old.users,
        ids=np.r_[old.users.ids.astype(object), new_ids],
        tokens=np.concatenate([old.users.tokens, tokens]),
    )
    notes.append(f"{len(new_ids):,} of its {len(np.unique(user)):,} users are new to the run.")
    if unmatched and users is None and len(new_ids):
        notes.append(
            f"New users go without the values or buckets of {', '.join(sorted(unmatched))} that "
            "the run lacks. Give --users to put numbers in the run's buckets."
        )
    notes += [f"It has no {name}, which the run's log has." for name in missing_columns]

    events, test = _merge(old, rows, user, len(everyone))
    has_requests = bool(rows["request"].any())
    dataset = replace(old, events=events, users=everyone, has_request_ids=has_requests)
    statistics = replace(run.builder.statistics, has_requests=has_requests)
    builder = ObservationBuilder.create(
        replace(run.config, split="time"), dataset, statistics.pad_items(len(dataset.items))
    )
    split = cut_dataset(dataset, test, test)
    return EvaluatedLog(split, builder, notes, offered_count, missing_columns)


def _select_options(data: Any, dataset: Dataset) -> Dataset:
    """`dataset` with the options that read `data`: its own, unless `morec export` wrote `data`."""
    header = b""
    if isinstance(data, str | os.PathLike):
        with suppress(OSError), parse_path(data, "data").open("rb") as file:  # readers report it
            header = file.readline(4096)
    if isinstance(dataset, PreparedDataset) and EXPORT_HEADER.match(header):
        return replace(dataset, options=DataOptions())
    return dataset


def _check_times(rows: Columns) -> None:
    """A misdated row would move the log's last day, on which retention labels depend."""
    staged = pd.DataFrame({"time_ms": rows["time_ms"], "user_id_number": 0, "item_id_number": 0})
    staged = staged.assign(user_id_text=rows["user_id"], item_id_text=rows["item_id"])
    with shared_cursor() as connection:
        connection.register("staged", staged)
        check_outlier_times(connection, DataOptions(), "The newer log")


def _append_unknown_items(dataset: Dataset, item_ids: np.ndarray) -> Dataset:
    """Adds the ids that the catalog lacks, as items without features."""
    known = dataset.items
    ids = np.unique(item_ids[IdIndex(known.ids).find(item_ids) == PAD])
    tokens, tags = (
        np.full((len(ids), table.shape[1]), PAD) for table in (known.tokens, known.tags)
    )
    return append_items(dataset, NewItems(ids, tokens, tags, np.full(len(ids), np.nan)))


def _find_missing_columns(rows: Columns, dataset: Dataset, reward: RewardConfig) -> tuple[str, ...]:
    """The reward's columns that have no value in `rows`. Raises InputError if positives cannot be
    identified without them."""
    columns = {name: rows[name] for name in FEEDBACK}
    columns |= dict(zip(dataset.value_names, rows["values"].T, strict=True))
    columns["event_type"] = np.where(rows["event_type"] == PAD, np.nan, 0)
    present = [name for name, column in columns.items() if not np.isnan(column).all()]
    required = reward.get_required_columns(dataset)
    decisive = [name for name in ("event_type", "click") if name in required]
    check_feedback_columns("The newer log", present, decisive[:1] or required)
    used = required if reward.has_weights else reward.columns
    missing = [name for name in used if name not in present]
    if not reward.has_weights and "watch_seconds" in used and "watch_seconds" in present:
        durations = np.r_[dataset.item_duration_seconds, np.nan]
        has_duration = ~np.isnan(durations[IdIndex(dataset.items.ids).find(rows["item_id"])])
        is_unmeasured = (rows["watch_seconds"] > 0) & ~has_duration
        is_unmeasured &= np.isnan(rows["duration_seconds"])
        unmeasured_share = is_unmeasured.sum() / max(np.sum(rows["watch_seconds"] > 0), 1)
        if unmeasured_share > MAX_UNMEASURED_SHARE and not np.isnan(durations).all():
            missing.append("duration_seconds for some watched items")
    return tuple(missing)


def _no_profiles(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros(0, object), dataset.users.tokens[:0]


def _columns_of(new: Dataset, old: Dataset) -> tuple[Columns, tuple[np.ndarray, np.ndarray]]:
    """A prepared log as `read_new_events` would give it, and its profiles in `old`'s tokens."""

    def places(values: tuple, among: tuple) -> np.ndarray:
        place = {value: index for index, value in enumerate(among)}
        return np.array([*(place.get(value, PAD) for value in values), PAD])

    events, user_ids = new.events, id_texts(new.users.ids)
    has_requests = new.has_request_ids or STARTS_REQUEST in events.boundary
    rows = {name: np.asarray(getattr(events, name)) for name in EVENT_COLUMNS} | {
        "user_id": user_ids[owners_of(events.user_offsets)],
        "item_id": id_texts(new.items.ids)[events.item],
        "request": np.cumsum(events.boundary != CONTINUES) * has_requests,
        "session": np.cumsum(events.boundary == STARTS_SESSION),
        "tie_order": np.arange(len(events)),
    }
    words = places(new.words, old.words)[events.words.astype(np.int32) - 1] + 1
    shape = len(events), old.events.words.shape[1]
    rows["words"] = words if words.shape == shape else np.zeros(shape, np.uint16)
    if old.event_types and (unknown := sorted({*new.event_types} - {*old.event_types})):
        raise InputError(f"The newer log has event types that the run lacks: {', '.join(unknown)}.")
    rows["event_type"] = places(new.event_types, old.event_types)[events.event_type]
    values = np.pad(events.values, ((0, 0), (0, 1)), constant_values=np.nan)
    rows["values"] = values[:, places(old.value_names, new.value_names)[:-1]]
    tokens = places(new.users.vocabulary, old.users.vocabulary)[new.users.tokens]
    width = old.users.tokens.shape[1]
    tokens = np.pad(-np.sort(-tokens), ((0, 0), (0, width)), constant_values=PAD)[:, :width]
    return rows, (user_ids, tokens)


def _usable(rows: Columns, run: Run) -> tuple[Columns, list[str]]:
    old, test_start = run.dataset, run.split.test.start
    studied_ms = old.events.time_ms[test_start[test_start > run.split.training.start] - 1].max()
    studied = pd.Timestamp(studied_ms, unit="ms").strftime("%Y-%m-%d %H:%M:%S UTC")
    keys = {name: rows[name] for name in ("user_id", "item_id", "request", "position")}
    faults = {
        f"are not after {studied}, where training and validation end": rows["time_ms"]
        <= studied_ms,
        "repeat another row": pd.DataFrame(keys | copy_keys(rows, old)).duplicated().to_numpy(),
    }
    is_usable, causes = np.ones(len(rows["item_id"]), bool), []
    for cause, is_faulty in faults.items():
        if count := np.count_nonzero(is_usable & is_faulty):
            causes.append(f"{count:,} {cause}")
        is_usable &= ~is_faulty
    note = f"{is_usable.sum():,} of the newer log's {len(is_usable):,} rows are usable"
    note += f": {'; '.join(causes)}." if causes else "."
    if not is_usable.any():
        raise InputError(note)
    return {name: column[is_usable] for name, column in rows.items()}, [note]


def _merge(
    old: Dataset, rows: Columns, user: np.ndarray, users: int
) -> tuple[EventLog, np.ndarray]:
    """The run's events before the first of `rows`, and then those; and where each user's begin.

    Of a large log's other users, who only inform the judge, it keeps an even sample.
    """
    offsets = np.pad(old.events.user_offsets, (0, users - len(old.users)), "edge")
    start = offsets[:-1]
    end = search_ranges(old.events.time_ms, start, offsets[1:], rows["time_ms"].min())
    added = np.bincount(user, minlength=users)
    is_kept = (added > 0) | (np.arange(users) % (len(old.events) // MOST_EVENTS + 1) == 0)
    earlier = take_events(old.events, start, np.where(is_kept, end, start))

    def in_order(rows: Columns) -> Columns:
        order = time_order(rows["user"], rows)
        return {name: column[order] for name, column in rows.items()}

    typed = {name: rows[name].astype(getattr(earlier, name).dtype) for name in OBSERVED}
    rows = in_order(rows | typed | {"user": user})
    rows = in_order(rows | {"time_ms": slate_times(rows, old.session_gap_ms)})
    events, _ = appended(old, earlier, added, rows)
    return events, events.user_offsets[1:] - added
