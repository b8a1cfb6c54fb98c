"""Reads events, tables and times that arrive after a log was prepared, with its options."""

import logging
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from morec_jax.data.formats import get_format
from morec_jax.data.formats.base import Layout, Tables
from morec_jax.data.log import PAD, Dataset
from morec_jax.data.options import EVENT_COLUMNS, DataOptions, plain_name
from morec_jax.data.prepared import options_of
from morec_jax.data.readers.checks import check_mapping, check_times
from morec_jax.data.readers.database import Connection, connect, shared_cursor
from morec_jax.data.readers.schema import GOOD, REQUIRED, Reader, header_names
from morec_jax.data.readers.sorting import MISSING, list_value_columns, stored_columns
from morec_jax.data.readers.sources import (
    Source,
    Table,
    TextFile,
    is_in_memory_table,
    open_parts,
    open_source,
    open_text,
    reading,
)
from morec_jax.data.readers.staging import list_event_types, number_ids, stage_events
from morec_jax.data.readers.tables import read_feature_table
from morec_jax.data.readers.values import id_text, is_ambiguous_number, is_missing, number
from morec_jax.data.words import encode_texts
from morec_jax.errors import InputError, parse_path

logger = logging.getLogger("morec_jax")

_ABSENT = {
    **MISSING,
    "request": np.int64(0),
    "session": np.int64(0),
    "tips": np.float32("nan"),
    "event_type": np.int16(PAD),
}
_EXPORT_COLUMNS = ("explored", "model_step", "answered")  # describe the slate, not the event
_NO_ROWS = pd.DataFrame(dict.fromkeys(REQUIRED, np.zeros(0, np.int64)))


def read_new_events(
    events: Table, dataset: Dataset, feedback_columns: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Checked event columns in input order, in our schema or as the original log was written.

    `user_id` and `item_id` are canonical texts. `request` and `session` are stable int64 keys, 0
    where missing, and `text` is "" there. The rest are as in `EventLog`, but a missing duration is
    not yet the item's. A format that keeps the order of its rows adds `tie_order`. If
    `feedback_columns` is not empty, a table needs at least one of them.
    """
    options = replace(options_of(dataset), value_columns=",".join(dataset.value_names))
    form = get_format(options.format)
    table: Table | Sequence[Path] = events
    if _is_empty_table(events):
        table = _NO_ROWS
    elif isinstance(events, str | Path) and parse_path(events).is_dir():
        with suppress(InputError):  # without the format's files, it is a folder of parts
            table = form.find(parse_path(events)).events
    may_lack_time = _may_lack_time(events, options)
    parts = []
    with open_later(table, "events", REQUIRED, options) as (connection, readers):
        for reader in readers:
            reader.select_events(may_lack_time, or_standard=True, event_types=dataset.event_types)
            reader.select_values(required=False)
            if table is not _NO_ROWS:
                check_feedback_columns(reader.source.name, reader.columns, feedback_columns)
            ids = {n: id_text(n) for n in ("user_id", "item_id")}
            columns = (
                ids | {"time_ms": "time_ms"} | stored_columns(reader.selected, dataset.event_types)
            )
            if "review" in reader.selected:
                columns["text"] = "coalesce(review, '')"
            rows = _fetch(connection, reader, columns)
            count = len(rows["time_ms"])
            value_columns = [rows.pop(name) for name in list_value_columns(rows)]
            rows["values"] = np.column_stack([np.zeros((count, 0), np.float32), *value_columns])
            texts = rows.setdefault("text", np.full(count, "", object))
            rows["words"], rows["text_length"] = encode_texts(texts, dataset)
            parts.append({n: np.full(count, v) for n, v in _ABSENT.items() if n not in rows} | rows)
    new = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    if form.events.keeps_row_order:
        new["tie_order"] = np.arange(len(new["time_ms"]))
    return new


def check_feedback_columns(name: str, columns: Collection[str], expected: Sequence[str]) -> None:
    """Raises InputError if the table `name` has none of the `expected` columns."""
    if expected and not any(column in columns for column in expected):
        raise InputError(
            f"{name} has no feedback: it needs the column {' or '.join(expected)}, from which this "
            "run computes its reward."
        )


def parse_times(times: Any, dataset: Dataset) -> np.ndarray:
    """Unix milliseconds as int64: shape () for one time, and [n] for a sequence."""
    if hasattr(times, "to_pylist"):  # an Arrow array
        times = times.to_pylist()
    elif hasattr(times, "to_list") and not isinstance(times, pd.Series | pd.Index):  # Polars
        times = times.to_list()
    several = pd.api.types.is_list_like(times)
    if not several:
        column = pd.Series([times[()] if isinstance(times, np.ndarray) else times], dtype=object)
    elif hasattr(times, "dtype"):
        column = pd.Series(times if isinstance(times, pd.Series | pd.Index) else np.ravel(times))
    else:
        column = pd.Series(list(times), dtype=object)
    options = replace(options_of(dataset), columns="")
    with shared_cursor() as connection:
        frame = pd.DataFrame({"at": column.reset_index(drop=True)})
        source = replace(open_source(connection, frame, "times", {}), name="The times")
        reader = Reader(source, Layout(names={"timestamp": "at"}), options)
        reader.select_time(or_standard=True)
        found = _fetch(connection, reader, {"time_ms": "time_ms"})["time_ms"]
    return found if several else found.reshape(())


def read_raw_events(
    events: Table | Sequence[Path], options: DataOptions, event_types: Sequence[str] = ()
) -> pd.DataFrame:
    """Checked events in input order, in no run's vocabulary. A table's absent columns are absent.

    Ids are canonical texts, with the keys `request` and `session` as in `read_new_events`. `values`
    holds a dictionary of the row's numeric columns outside the schema.
    """
    if _is_empty_table(events):
        events = _NO_ROWS
    may_lack_time = _may_lack_time(events, options)
    with open_later(events, "events", REQUIRED, options) as (connection, readers):
        frames = []
        for reader in readers:
            reader = _with_value_columns(reader, _find_value_columns(connection, reader))
            reader.select_events(may_lack_time, or_standard=True, event_types=event_types)
            frames.append(_fetch_raw_events(connection, reader))
    return pd.concat(frames, ignore_index=True)


def read_raw_log(tables: Tables, options: DataOptions) -> pd.DataFrame:
    """`read_raw_events` after the checks that `prepare` makes across rows and tables.

    The column `rest` is a hash of the cells outside the schema, which tell equal events apart.
    """
    if _is_empty_table(tables.events):
        return read_raw_events(tables.events, options)
    may_lack_time = _may_lack_time(tables.events, options)
    with tempfile.TemporaryDirectory() as scratch, connect(Path(scratch)) as connection:

        def open_readers(role: str, *required: str) -> list[Reader]:
            if (table := getattr(tables, role)) is None:
                return []
            return _open_readers(connection, table, role, required, options, Path(scratch))

        parts = open_readers("events", *REQUIRED)
        features = {
            "item_id": open_readers("items", "item_id"),
            "user_id": open_readers("users", "user_id"),
        }
        check_mapping(options, [*parts, *chain(*features.values())])
        names = [_find_value_columns(connection, part, warn=True) for part in parts]
        shared = [name for name in names[0] if all(name in others for others in names)]
        log = [_with_value_columns(part, [*options.get_value_names(), *shared]) for part in parts]
        if "event_type" in stage_events(connection, log, Path(scratch), may_lack_time):
            list_event_types(connection)
        check_times(connection, options)
        for name, readers in features.items():
            number_ids(connection, name, log, read_feature_table(connection, readers, name))
        frames = []
        for reader in map(_with_value_columns, parts, names):
            reader.select_events(may_lack_time)
            cells = [c.sql for n, c in sorted(reader.columns.items()) if n not in EVENT_COLUMNS]
            reader.selected["rest"] = f"(hash({', '.join(['0', *cells])}) >> 1)::BIGINT"
            frames.append(_fetch_raw_events(connection, reader))
    return pd.concat(frames, ignore_index=True)


def _is_empty_table(table: Any) -> bool:
    is_sized = isinstance(table, list | tuple) or is_in_memory_table(table)
    return is_sized and isinstance(table, Sized) and not len(table)


def _may_lack_time(events: Any, options: DataOptions) -> bool:
    return get_format(options.format).drops_untimed_rows and not is_in_memory_table(events)


def _with_value_columns(reader: Reader, names: Sequence[str]) -> Reader:
    options = replace(reader.options, value_columns=",".join(names))
    return Reader(reader.source, reader.layout, options)


def _fetch_raw_events(connection: Connection, reader: Reader) -> pd.DataFrame:
    """The rows of a reader whose events are selected."""
    reader.select_values(required=False)
    columns = stored_columns(reader.selected, ())  # of these, only the id keys stay
    columns |= {name: name for name in reader.selected if "_id_" not in name}
    columns |= {name: id_text(name) for name in EVENT_COLUMNS if f"{name}_text" in reader.selected}
    columns |= {"position": "position::SMALLINT"} if "position" in columns else {}
    columns.pop("review_key", None)
    rows = _fetch_masked(connection, reader, columns)
    value_columns = [rows.pop(name).tolist() for name in list_value_columns(rows)]
    frame = pd.DataFrame({name: _unmask(column) for name, column in rows.items()})
    if names := reader.options.get_value_names():
        frame["values"] = [
            {n: x for n, x in zip(names, row, strict=True) if x is not None} or None
            for row in zip(*value_columns, strict=True)
        ]
    return frame.rename(columns={"review": "text"})


def _unmask(column: np.ma.MaskedArray) -> Any:
    """A pandas array with missing values, in which 64-bit integers stay exact."""
    if column.dtype.kind == "i":
        return pd.arrays.IntegerArray(np.asarray(column.data), np.ma.getmaskarray(column))
    filled = np.where(np.ma.getmaskarray(column), np.nan, column.data)
    return pd.Series(filled, dtype=column.dtype)


def _find_value_columns(connection: Connection, reader: Reader, warn: bool = False) -> list[str]:
    """The reader's `value_columns`, and its other columns outside the schema, except ids, whose
    cells are all numbers or missing. With `warn`, reports those in which only most cells are."""
    names = [name for name in reader.options.get_value_names() if name in reader.columns]
    is_export = {"model_step", "answered"} <= reader.columns.keys()
    skipped, counts = (*EVENT_COLUMNS, *names, *_EXPORT_COLUMNS * is_export), {}
    for name, column in reader.columns.items():
        if name not in skipped and not re.search("_id$|^unnamed:|,", name):
            value = number(column, reader.options.decimal, booleans=True)
            is_number = f"coalesce(abs({value}) <= 1e30, false)"
            counts[name] = (
                f"count(*) FILTER (NOT {is_number} AND NOT {is_missing(column)}), "
                f"count(*) FILTER ({is_number} OR {is_ambiguous_number(column)})"
            )
    if not counts:
        return names
    query = f"SELECT [{', '.join(counts.values())}] AS counts FROM {reader.source.sql}"
    pairs = np.reshape(reader.source.fetch(connection, query)["counts"][0], (-1, 2)).tolist()
    for name, (invalid_count, number_count) in zip(counts, pairs, strict=True):
        if not invalid_count:
            names.append(name)
        elif warn and number_count >= invalid_count:
            message = (
                "%s: %s is not stored, because %d cell(s) are not valid numbers. To find them, "
                "pass --value_columns=%s."
            )
            logger.warning(message, reader.source.name, name, invalid_count, name)
    return names


def _fetch(
    connection: Connection, reader: Reader, columns: dict[str, str]
) -> dict[str, np.ndarray]:
    rows = _fetch_masked(connection, reader, columns)
    return {name: np.asarray(column) for name, column in rows.items()}


def _fetch_masked(
    connection: Connection, reader: Reader, columns: dict[str, str]
) -> dict[str, np.ma.MaskedArray]:
    selected = ", ".join(
        f'CASE WHEN status = {GOOD} THEN {sql} END AS "{name}"' for name, sql in columns.items()
    )
    rows = reader.source.fetch(connection, f"SELECT status, {selected} FROM ({reader.query()})")
    status = np.asarray(rows.pop("status"))
    if (status > GOOD).any():
        raise reader.first_error(connection)
    return {name: np.ma.asarray(column)[status == GOOD] for name, column in rows.items()}


@contextmanager
def open_later(
    table: Table | Sequence[Path], role: str, required: Collection[str], options: DataOptions
) -> Iterator[tuple[Connection, list[Reader]]]:
    """A reader for each part. `role` is events, items or users."""
    with (
        shared_cursor() as connection,
        nullcontext(".") if is_in_memory_table(table) else tempfile.TemporaryDirectory() as scratch,
    ):
        yield connection, _open_readers(connection, table, role, required, options, Path(scratch))


def _open_readers(
    connection: Connection,
    table: Table | Sequence[Path],
    role: str,
    required: Collection[str],
    options: DataOptions,
    scratch: Path,
) -> list[Reader]:
    layout = getattr(get_format(options.format), role)
    names, read = header_names(layout, options), partial(_read, layout, required)
    if isinstance(table, pd.DataFrame) and options.decimal == ",":
        table = _with_typed_floats(table)
    sources = open_parts(
        table,
        lambda part: open_source(connection, part, role, names, options.encoding, scratch, read),
    )
    return [Reader(source, layout, options) for source in sources]


def _read(layout: Layout, required: Collection[str], file: TextFile) -> Source:
    """A file that has our names is read plainly, since a format's reader may not take it."""
    if layout.read is not open_text:
        with suppress(InputError), reading(str(file.path)):
            source = open_text(file)
            if {plain_name(column.name) for column in source.columns}.issuperset(required):
                return source
    return layout.read(file)


def _with_typed_floats(frame: pd.DataFrame) -> pd.DataFrame:
    """Floats held as objects would become text, whose points a decimal comma refuses."""
    kinds = {name: pd.api.types.infer_dtype(column) for name, column in frame.items()}
    floats = [name for name, kind in kinds.items() if kind in ("floating", "mixed-integer-float")]
    return frame.astype(dict.fromkeys(floats, "Float64"))
