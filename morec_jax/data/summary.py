"""What a prepared log holds, in a few lines."""

import math
from collections import Counter
from datetime import date, timedelta

import numpy as np

from morec_jax.config import RetentionConfig
from morec_jax.data.log import DAY_MS, STARTS_REQUEST, STARTS_SESSION, Dataset, Entities
from morec_jax.data.prepared import chunks
from morec_jax.data.readers.sorting import MISSING, is_known
from morec_jax.data.splits import compute_label_horizon


def describe(dataset: Dataset) -> list[str]:
    """Sizes, days, sessions, rates, missing values, features and the outlook for retention."""
    events = dataset.events
    kinds = sum(np.bincount(chunk, minlength=3) for chunk in chunks(events.boundary))
    sessions, requests = (int(np.asarray(kinds)[k]) for k in (STARTS_SESSION, STARTS_REQUEST))
    first, last, returning = _days(dataset)
    active = int(np.count_nonzero(np.diff(events.user_offsets)))
    days = last - first + 1
    start, end = (date(1970, 1, 1) + timedelta(days=day) for day in (first, last))
    lines = [
        f"{len(events):,} events of {active:,} users over {days:,} day(s), {start} to {end}.",
        f"{sessions:,} sessions of {len(events) / sessions:.1f} events on average"
        + (f", in {sessions + requests:,} requests." if requests else "."),
        _features("items", dataset.items),
        _features("users", dataset.users),
    ]
    for name in (*MISSING, "text_length", "tips"):
        known, total = _known_and_total(getattr(events, name))
        if known:
            gaps = f", missing in {len(events) - known:,} row(s)" if known < len(events) else ""
            lines.append(f"{name}: mean {total / known:.4g}{gaps}.")
        if known and name == "click" and total in (0, known):
            lines.append(f"Every click is {total / known:.0f}, so clicks cannot rank items.")
    if dataset.words:
        lines.append(f"The texts' vocabulary has {len(dataset.words):,} words.")
    if not dataset.feedback:
        lines.append("No click, watch_seconds or rating: every row counts as a positive.")
    return [*lines, _retention(days, returning, active)]


def _features(name: str, table: Entities) -> str:
    columns = Counter(column for column, _ in table.vocabulary)
    listed = [f"{column} ({count:,})" for column, count in columns.items()]
    if len(listed) > 8:
        listed[7:] = [f"{len(listed) - 7} more"]
    features = f"features (distinct tokens): {', '.join(listed)}" if listed else "no features"
    return f"{len(table):,} {name}; {features}."


def _known_and_total(column: np.ndarray) -> tuple[int, float]:
    known, total = 0, 0.0
    if any(column.strides) or is_known(column[:1]).any():
        for chunk in chunks(column):
            present = chunk[is_known(chunk)]
            known, total = known + len(present), total + float(present.sum(dtype=np.float64))
    return known, total


def _days(dataset: Dataset) -> tuple[int, int, int]:
    """The first and last local day, and how many users were seen on several days."""
    offsets = dataset.events.user_offsets
    active = np.diff(offsets) > 0
    ends = np.stack([offsets[:-1][active], offsets[1:][active] - 1], axis=1).ravel()
    times, start = [], 0
    for chunk in chunks(dataset.events.time_ms):
        low, high = np.searchsorted(ends, [start, start + len(chunk)])
        times.append(chunk[ends[low:high] - start])
        start += len(chunk)
    days = (np.concatenate(times).reshape(-1, 2) + dataset.utc_offset_ms) // DAY_MS
    return int(days.min()), int(days.max()), int(np.count_nonzero(days[:, 0] < days[:, 1]))


def _retention(days: int, returning: int, users: int) -> str:
    if days == 1:
        return "No retention signal: the log covers one day."
    if not returning:
        return "No retention signal: no user comes back on a later day."
    share = f"{returning:,} of {users:,} users come back on a later day"
    usual = (
        RetentionConfig()
    )  # its split is by rows, which are taken to be spread evenly over the days
    training_days = math.ceil(round(days * (1 - usual.validation_share - usual.test_share), 6))
    horizon = compute_label_horizon(training_days, usual.retention_days)
    if not horizon:
        return f"No retention signal: {share}, but {days} days are too few."
    if horizon < usual.retention_days:
        return (
            f"Weak retention signal: {share}, but in {days} days labels look about "
            f"{horizon} day(s) ahead, not {usual.retention_days}."
        )
    return f"The log can support a retention signal: {share}."
