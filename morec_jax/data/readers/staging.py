"""The first pass over a log: every row checked and typed into the view `staged`; ids numbered."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from morec_jax.data.log import DAY_MS
from morec_jax.data.options import EVENT_COLUMNS
from morec_jax.data.readers import values
from morec_jax.data.readers.database import Connection, literal, path_literal
from morec_jax.data.readers.schema import BLANK, GOOD, TOTAL_LABEL, UNTIMED, Reader, columns_flag
from morec_jax.data.readers.tables import FeatureTable
from morec_jax.data.readers.values import id_text
from morec_jax.errors import InputError

logger = logging.getLogger("morec_jax")


MAX_IDS = 100_000_000  # of items, and of users
MAX_EVENT_TYPES = 1_000
MIN_PLACEHOLDER_ROWS = 10


@dataclass(frozen=True)
class Numbering:
    """The users or the items of a log. The table `name`_rows maps their ids to rows."""

    ids: np.ndarray
    table_rows: np.ndarray  # the entity that each row of the feature table describes
    has_text: bool  # whether any id is not a canonical integer


def stage_events(
    connection: Connection,
    readers: Sequence[Reader],
    scratch: Path,
    may_lack_time: bool,
    view: str = "staged",
) -> set[str]:
    """Creates `view` over Parquet files in `scratch`, and returns its columns."""
    files, rows = [], 0
    for number, reader in enumerate(readers):
        reader.select_events(may_lack_time)
        if view == "staged":
            reader.select_values(required=True)
        _check_same_columns(readers[0], reader)
        file = scratch / f"{view}{number}.parquet"
        # Rows are duplicates only if the columns that we do not use are equal too.
        others = [c.sql for name, c in sorted(reader.columns.items()) if name not in EVENT_COLUMNS]
        rest = f"hash({', '.join(f'{sql}::VARCHAR' for sql in others)})" if others else "0::UBIGINT"
        added = {"rest": rest}
        if reader.layout.keeps_row_order:
            added["tie_order"] = f"{rows} + row_number() OVER ()"
        extra = (f"{sql} AS {name}" for name, sql in added.items())
        query = reader.query(*extra, f"{reader.decimal_marks()} AS marks")
        reader.source.fetch(connection, f"COPY ({query}) TO {literal(str(file))} (FORMAT parquet)")
        files.append(path_literal(file))
        groups = connection.execute(
            f"SELECT status, count(*), bit_or(marks) FROM {_parquet(files[-1:])} GROUP BY ALL"
        ).fetchall()
        counts = {status: count for status, count, _ in groups}
        if max(counts, default=GOOD) > GOOD:
            raise reader.first_error(connection)
        if not reader.options.decimal and any(marks == 3 for *_, marks in groups):
            reader.refuse_points()
            raise reader.first_error(connection)
        for status, words in ((BLANK, "blank row(s)"), (UNTIMED, "row(s) without a time")):
            if status in counts:
                logger.info("%s: skipped %s %s.", reader.source.name, f"{counts[status]:,}", words)
        rows += counts.get(GOOD, 0)
    name = readers[0].source.name
    if len(readers) > 1:
        name += f" and {len(readers) - 1} more"
    if not rows:
        raise InputError(f"{name}: the log is empty.")
    logger.info("%s: read %s row(s).", name, f"{rows:,}")
    _report_unused(readers[0])
    connection.execute(f"CREATE VIEW {view} AS FROM {_parquet(files)} WHERE status = {GOOD}")
    return {*readers[0].selected, *added}


def number_ids(
    connection: Connection, name: str, readers: Sequence[Reader], table: FeatureTable | None
) -> Numbering:
    """Numbers the ids of the log and of the table: integers by value, and then texts."""
    ids = (
        f"SELECT DISTINCT {name}_number AS number, {name}_text AS text, true AS logged FROM staged"
    )
    if table:
        ids += f" UNION ALL SELECT number, text, false FROM {table.name}"
    connection.execute(
        f"CREATE TABLE {name}_rows AS SELECT number, text, bool_or(logged) AS logged, "
        "bool_or(NOT logged) AS listed, "
        "(row_number() OVER (ORDER BY number NULLS LAST, text) - 1)::INTEGER AS row "
        f"FROM ({ids}) GROUP BY number, text"
    )
    [(count, texts, logged, like_floats)] = connection.execute(
        "SELECT count(*), count(text), count(*) FILTER (logged), "
        f"bool_and(regexp_full_match(text, '[0-9]+[.]0')) FROM {name}_rows"
    ).fetchall()
    if count > MAX_IDS:
        raise InputError(
            f"There are {count:,} values of {name}, and the most is {MAX_IDS:,}. "
            "Check the column, or drop rare ones with --k_core."
        )
    if like_floats:
        logger.warning("Values of %s end in .0. Ids are kept as written: 7.0 is not 7.", name)
    if texts:
        _check_text_ids(connection, name, [*readers, *(table.readers if table else ())])
    as_text = texts > 0 or any(values.is_text(reader.columns[name]) for reader in readers)
    spelled = "coalesce(text, number::VARCHAR)" if as_text else "number"
    found = connection.execute(f"SELECT {spelled} AS id FROM {name}_rows ORDER BY row").fetchnumpy()
    rows = np.zeros(0, np.int32)
    if table:
        described = connection.execute(
            f"SELECT r.row, r.logged FROM {table.name} t JOIN {name}_rows r ON t.number IS NOT "
            "DISTINCT FROM r.number AND t.text IS NOT DISTINCT FROM r.text ORDER BY t.part, t.row"
        ).fetchnumpy()
        rows = np.asarray(described["row"])
        if lacking := logged - np.count_nonzero(described["logged"]):
            level = logging.WARNING if lacking == logged else logging.INFO
            message = "%s of the log's %s values of %s are not in its feature table."
            logger.log(level, message, f"{lacking:,}", f"{logged:,}", name)
    return Numbering(np.asarray(found["id"]), rows, texts > 0)


def _check_text_ids(connection: Connection, name: str, readers: Sequence[Reader]) -> None:
    """Rejects ids that are missing-value markers or labels, and integers with two spellings."""

    def reject(text: str, cause: str) -> None:
        for reader in readers:
            reader.reject_id(connection, name, text, cause)

    is_marker = f"lower(trim(text)) IN {values.MISSING_MARKERS}"
    is_label = f"regexp_full_match(text, '{TOTAL_LABEL}|{name}')"
    [(markers, labels, text_count, integer_count)] = connection.execute(
        f"SELECT list(text) FILTER ({is_marker}), list(text) FILTER ({is_label}), count(text), "
        f"count(number) FROM {name}_rows"
    ).fetchall()
    markers, labels = sorted(markers or ()), sorted(labels or ())
    missing_cause = "stands for a missing id. Remove these rows, or rename the id if it is real."
    if integer_count and len(markers) + len(labels) == text_count:
        if markers:
            reject(markers[0], missing_cause)
        reject(labels[0], "is not an id. Remove rows of totals and repeated headers.")
    if markers:
        # Among text ids, NA can be a name. A placeholder collects the rows of many real ids.
        [(commonest, row_count)] = connection.execute(
            f"SELECT {id_text(name)}, count(*) FROM staged GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 1"
        ).fetchall()
        if commonest in markers and row_count >= MIN_PLACEHOLDER_ROWS:
            reject(commonest, missing_cause)
        logger.warning("%s %r is read as an id, not as a missing value.", name, markers[0])
    for text, number in connection.execute(
        f"SELECT a.text, b.number FROM {name}_rows a JOIN {name}_rows b ON b.number = "
        "TRY_CAST(regexp_extract(a.text, '^(-?[0-9]+)([.]0+)?$', 1) AS BIGINT) WHERE "
        "contains(a.text, '.') OR (a.logged != b.logged AND a.listed != b.listed) "
        "ORDER BY 2 LIMIT 1"
    ).fetchall():
        reject(text, f"does not match the id {number} of other rows. Write both the same way.")


def list_event_types(connection: Connection) -> tuple[str, ...]:
    """The sorted distinct values of `event_type` in `staged`."""
    rows = connection.execute(
        "SELECT DISTINCT event_type FROM staged WHERE event_type IS NOT NULL "
        f"LIMIT {MAX_EVENT_TYPES + 1}"
    ).fetchall()
    if len(rows) > MAX_EVENT_TYPES:
        raise InputError(
            f"event_type has more than {MAX_EVENT_TYPES:,} distinct values. "
            "Rename the column if it does not hold types such as view or like."
        )
    return tuple(sorted(name for (name,) in rows))


def compute_request_id_share(connection: Connection) -> float:
    """The share of the rows of `staged` that have a `request_id`."""
    [(share,)] = connection.execute(
        "SELECT avg((request_id_number IS NOT NULL OR request_id_text IS NOT NULL)::INT) "
        "FROM staged"
    ).fetchall()
    return share


def logged_durations(connection: Connection, count: int) -> np.ndarray:
    """Each item's first logged duration, which no later event can change; NaN if it has none."""
    found = connection.execute(
        "SELECT row, one.seconds::FLOAT AS seconds FROM item_id_rows JOIN ("
        "SELECT item_id_number, item_id_text, min({t: time_ms, seconds: duration_seconds}) AS one "
        "FROM staged WHERE duration_seconds > 0 GROUP BY ALL) ON number IS NOT DISTINCT FROM "
        "item_id_number AND text IS NOT DISTINCT FROM item_id_text"
    ).fetchnumpy()
    durations = np.full(count, np.nan, np.float32)
    durations[np.asarray(found["row"])] = found["seconds"]
    return durations


def _parquet(files: Sequence[str]) -> str:
    return f"read_parquet([{', '.join(files)}], hive_partitioning = false)"


def _check_same_columns(first: Reader, reader: Reader) -> None:
    if differing := [n for n in EVENT_COLUMNS if (n in first.columns) != (n in reader.columns)]:
        raise InputError(
            f"Only one of {first.source.name} and {reader.source.name} has "
            f"{', '.join(differing)}. The parts of a log need the same columns."
        )


def _report_unused(reader: Reader) -> None:
    used = (*EVENT_COLUMNS, *reader.options.get_value_names())
    unused = [column.name for name, column in reader.columns.items() if name not in used]
    if not unused or reader.layout.names:
        return
    logger.info("Columns not used: %s.", ", ".join(unused))
    if guesses := reader.suggestions([n for n in EVENT_COLUMNS if n not in reader.columns]):
        flag = columns_flag(reader.options.column_map() | guesses)
        logger.warning("To use %s, pass %s", ", ".join(guesses.values()), flag)


def count_tips(connection: Connection, utc_offset_ms: int) -> None:
    """Adds `tips` to `staged`: how many rows of `tips` its pair has by the end of its day."""
    who, what = id_text("user_id"), id_text("item_id")
    day = f"floor((time_ms + {utc_offset_ms}) / {DAY_MS})"
    connection.execute(
        "CREATE TABLE tip_totals AS SELECT who, what, tip_day, "
        "sum(count(*)) OVER (PARTITION BY who, what ORDER BY tip_day) AS total FROM (SELECT "
        f"DISTINCT {who} AS who, {what} AS what, {day} AS tip_day, time_ms, review_key FROM tips) "
        "GROUP BY who, what, tip_day"
    )
    connection.execute("ALTER VIEW staged RENAME TO before_tips")
    connection.execute(
        "CREATE VIEW staged AS SELECT before_tips.*, coalesce(total, 0)::FLOAT AS tips "
        "FROM before_tips ASOF LEFT JOIN tip_totals "
        f"ON who = {who} AND what = {what} AND {day} >= tip_day"
    )
