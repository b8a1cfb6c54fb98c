"""The optional filters, which narrow the view `staged`: city, dates and k-core."""

import logging
from collections.abc import Collection
from datetime import datetime, time

import numpy as np

from morec_jax.data.log import DAY_MS
from morec_jax.data.options import DataOptions
from morec_jax.data.readers.database import Connection
from morec_jax.data.readers.tables import FeatureTable
from morec_jax.data.readers.values import id_text
from morec_jax.errors import InputError

logger = logging.getLogger("morec_jax")

MAX_OUTLIER_SHARE, MIN_OUTLIER_GAP_DAYS, MIN_ROWS_FOR_OUTLIERS = 0.01, 90, 50
_USER, _ITEM = id_text("user_id"), id_text("item_id")


def filter_events(
    connection: Connection,
    present: Collection[str],
    items: FeatureTable | None,
    options: DataOptions,
) -> bool:
    """Applies the filters that are on, and returns whether any is."""
    first, last = options.days()
    if options.city:
        _keep(connection, "city", options, _in_city(items, options.city))
    if options.start_date:
        start = datetime.combine(first, time.min, options.zone())
        _keep(connection, "start_date", options, f"time_ms >= {start.timestamp():.0f}000")
    if options.end_date:
        last_second = datetime.combine(last, time(23, 59, 59, fold=1), options.zone())
        _keep(connection, "end_date", options, f"time_ms < {last_second.timestamp() + 1:.0f}000")
    if options.k_core:
        _keep(connection, "k_core", options, _in_core(connection, present, options.k_core))
    return any((options.city, options.start_date, options.end_date, options.k_core))


def check_outlier_times(connection: Connection, options: DataOptions, source_name: str) -> None:
    """Refuses a few rows that lie far from all others in time, as a default or mistyped date does.

    They would move the log's first or last day, on which retention labels and `at` depend.
    """
    query = f"SELECT floor(time_ms / {DAY_MS})::BIGINT AS day, count(*) FROM staged GROUP BY day"
    day, size = connection.execute(f"{query} ORDER BY day").fetchnumpy().values()
    if (row_count := int(size.sum())) < MIN_ROWS_FOR_OUTLIERS:
        return
    cumulative, max_outliers = np.cumsum(size), max(int(MAX_OUTLIER_SHARE * row_count), 1)
    first, last = np.searchsorted(cumulative, [max_outliers + 1, row_count - max_outliers])
    gaps = np.flatnonzero(np.diff(day) > max(MIN_OUTLIER_GAP_DAYS, 2 * (day[last] - day[first])))
    if len(early := gaps[gaps < first]) and not options.start_date:
        flag, limit, count = "start_date", day[early[-1] + 1] - 1, cumulative[early[-1]]
    elif len(late := gaps[gaps >= last]) and not options.end_date:
        flag, limit, count = "end_date", day[late[0]] + 1, row_count - cumulative[late[0]]
    else:
        return
    [(user_id, item_id, date)] = connection.execute(
        f"SELECT {_USER}, {_ITEM}, epoch_ms(time_ms)::DATE FROM staged "
        f"ORDER BY time_ms {'DESC' if flag == 'end_date' else ''} LIMIT 1"
    ).fetchall()
    raise InputError(
        f"{source_name}: {count:,} row(s) are dated far from all others, such as user_id "
        f"{user_id!r} and item_id {item_id!r} on {date}. Correct them, drop them with "
        f"--{flag}={np.datetime64(int(limit), 'D')}, or keep them with a --{flag} of {date}."
    )


def keep_logged(table: FeatureTable, role: str) -> None:
    """Takes the items or users that have no event out of their table."""
    if dropped := table.keep(f"SELECT {id_text(f'{role}_id')} FROM staged"):
        logger.info("Left out %s listed %s(s) with no event.", f"{dropped:,}", role)


def _keep(connection: Connection, option: str, options: DataOptions, condition: str) -> None:
    flag = f"--{option}={getattr(options, option)}"
    [(total, kept)] = connection.execute(
        f"SELECT count(*), count(*) FILTER ({condition}) FROM staged"
    ).fetchall()
    if not kept:
        raise InputError(f"{flag} leaves none of {total:,} row(s). Change it, or leave it out.")
    logger.info("%s dropped %s of %s row(s).", flag, f"{total - kept:,}", f"{total:,}")
    connection.execute(f"ALTER VIEW staged RENAME TO before_{option}")
    connection.execute(f"CREATE VIEW staged AS FROM before_{option} WHERE {condition}")


def _in_city(items: FeatureTable | None, city: str) -> str:
    if items is None or "city" not in items.features:
        raise InputError("--city needs an item table with a city, such as Yelp's business file.")
    return f"{_ITEM} IN ({items.ids_with('city', city)})"


def _in_core(connection: Connection, present: Collection[str], k: int) -> str:
    """Peels a table of the distinct events; gives the condition for the rows that are left."""
    content = ", ".join(sorted(set(present) - {"tie_order", "review"}))
    connection.execute(
        f"CREATE TABLE core AS SELECT {_USER} AS who, {_ITEM} AS what "
        f"FROM (SELECT DISTINCT {content} FROM staged)"
    )
    too_rare = " OR ".join(
        f"{side} IN (SELECT {side} FROM core GROUP BY {side} HAVING count(*) < {k})"
        for side in ("who", "what")
    )
    while connection.execute(f"DELETE FROM core WHERE {too_rare}").fetchall()[0][0]:
        pass
    return f"{_USER} IN (SELECT who FROM core) AND {_ITEM} IN (SELECT what FROM core)"
