"""Ragged ranges of flat arrays, without Python loops."""

from dataclasses import fields, replace

import numpy as np

from morec_jax.data.log import EventLog

EVENT_COLUMNS = tuple(spec.name for spec in fields(EventLog) if spec.name != "user_offsets")


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """[2, 3] -> [0, 2, 5]."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def owners_of(offsets: np.ndarray) -> np.ndarray:
    """[0, 2, 5] -> [0, 0, 1, 1, 1]."""
    return np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))


def spread(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The concatenation of arange(start, end) over all ranges."""
    offsets = offsets_of(ends - starts)
    return np.repeat(starts - offsets[:-1], ends - starts) + np.arange(offsets[-1])


def range_sums(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """values[start:end].sum(0) for each range."""
    totals = np.zeros((len(values) + 1, *values.shape[1:]))
    np.cumsum(values, axis=0, dtype=np.float64, out=totals[1:])
    return totals[ends] - totals[starts]


def search_ranges(
    values: np.ndarray, starts: np.ndarray, ends: np.ndarray, wanted: np.ndarray | int
) -> np.ndarray:
    """In each sorted range, the index of the first value that is not below `wanted`."""
    low, size = starts.astype(np.int64), ends - starts
    for _ in range(int(size.max(initial=0)).bit_length()):
        half = size >> 1
        below = (values.take(low + half, mode="clip") < wanted) & (size > 0)
        low += below * (half + 1)
        size = np.where(below, size - half - 1, half)
    return low


def take_events(events: EventLog, starts: np.ndarray, ends: np.ndarray) -> EventLog:
    """A log in memory with one user for each range."""
    rows = spread(starts, ends)

    def take(column: np.ndarray) -> np.ndarray:
        is_absent = len(column) > 0 and column.strides == (0,)
        return np.broadcast_to(column[0], rows.shape) if is_absent else np.asarray(column)[rows]

    columns = {name: take(getattr(events, name)) for name in EVENT_COLUMNS}
    return EventLog(user_offsets=offsets_of(ends - starts), **columns)


def reordered(events: EventLog, order: np.ndarray) -> EventLog:
    """Each place gets the content of its event in `order`, and keeps its time and its boundary."""
    return replace(
        take_events(events, order, order + 1),
        user_offsets=events.user_offsets,
        time_ms=events.time_ms,
        boundary=events.boundary,
    )
