"""Files and DataFrames as SQL tables that can name the line of a bad row."""

import csv
import json
import logging
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol, TypeGuard

import duckdb
import numpy as np
import pandas as pd

from morec_jax.data.ids import id_text
from morec_jax.data.options import plain_name
from morec_jax.data.readers.database import (
    Connection,
    identifier,
    literal,
    path_literal,
    shared_cursor,
)
from morec_jax.data.readers.files import (
    JSON_SUFFIXES,
    MAX_LINE_BYTES,
    PARQUET_SUFFIXES,
    check_is_text,
    check_line_lengths,
    get_suffix,
    list_files,
    open_file,
    parse_partitions,
)
from morec_jax.data.readers.parquet import read_conversions
from morec_jax.errors import InputError, parse_path

logger = logging.getLogger("morec_jax")


class ArrowTable(Protocol):
    """A table that exports Arrow's C stream, such as a Polars DataFrame or a PyArrow Table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type InMemoryTable = pd.DataFrame | ArrowTable
type Table = str | os.PathLike[str] | InMemoryTable  # as a user gives it

CELL = "CELL"  # the type of a CSV column: text that may stand for anything
LIST_MARK = "\x1f"  # precedes each element of a list that is held as text
MAX_COLUMNS = 1_000
MAX_RECORD_BYTES = 2**24  # of JSON: DuckDB's own limit
_TIDIED_BYTES = 2**26  # a file up to this size may have been edited by hand
_TITLE_LINES = 50  # how far down the header may be
_HEADER_CHARACTERS = 50_000  # enough of a line to know the header by
_SEPARATORS = ",;\t|"
_TYPE_CONVERSIONS = {
    "INTERVAL": ("epoch({})", "DOUBLE"),
    "BLOB": ("coalesce(try(decode({0})), {0}::VARCHAR)", "VARCHAR"),  # as `id_text` does
}
_WRONG_ENCODING = "the text is not in the expected encoding. Pass --encoding, such as cp1252."

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


@dataclass(frozen=True)
class Column:
    name: str  # as the source spells it
    sql: str
    type: str  # DuckDB's, or CELL


@dataclass(frozen=True)
class Source:
    """One file or frame."""

    name: str
    sql: str  # what follows FROM
    columns: tuple[Column, ...]
    place: Callable[[int], str]  # from a row's index to words such as "line 7"
    # Conditions that mark a row as malformed: SQL, the column that it reads, and the cause.
    checks: tuple[tuple[str, Column, str], ...] = ()

    def error(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.name}, {self.place(row)}: {cause}")

    def fetch(self, connection: Connection, query: str) -> dict[str, Any]:
        """The columns of a `query` over this source. Raises if DuckDB rejected any CSV row."""
        with reading(self.name):
            columns = connection.execute(query).fetchnumpy()
        if "store_rejects = true" in self.sql:
            rejects = "SELECT line, error_type, error_message FROM reject_errors ORDER BY line"
            for line, kind, message in connection.execute(rejects).fetchall():
                cause = _WRONG_ENCODING if kind == "INVALID ENCODING" else message
                raise InputError(f"{self.name}, line {line}: {cause}")
        return columns

    def derive(self, name: str, sql: str, type: str = CELL) -> "Source":
        """The source with the column `name` added or replaced; `sql` is over its columns."""
        column = Column(name, f"d{uuid.uuid4().hex}", type)
        table = f"(SELECT *, {sql} AS {column.sql} FROM {self.sql})"
        return replace(self, sql=table, columns=(*self.without([name]).columns, column))

    def without(self, names: Collection[str]) -> "Source":
        return replace(self, columns=tuple(c for c in self.columns if c.name not in names))


@dataclass(frozen=True)
class TextFile:
    """A file for a format to open."""

    connection: Connection
    path: Path
    wanted: Mapping[str, str]  # each plain name that a header may hold -> our name
    encoding: str
    scratch: Path | None
    errors: str = "strict"  # as in `open`

    def as_utf8(self) -> Path:
        """The file itself, or a decoded copy in `scratch`."""
        if self.encoding in ("utf-8", "utf-8-sig") and self.errors == "strict":
            return self.path
        assert self.scratch is not None
        copy = self.scratch / f"{uuid.uuid4().hex}{get_suffix(self.path)}"
        with (
            open_file(self.path, encoding=self.encoding, errors=self.errors) as text,
            copy.open("w", encoding="utf-8") as out,
        ):
            shutil.copyfileobj(text, out)
        return copy

    def tidied(self) -> Path:
        """`as_utf8`, without the lines of spaces and the mixed line ends that DuckDB refuses."""
        path = self.as_utf8()
        check_line_lengths(path, str(self.path))
        if self.scratch is None or get_suffix(path) != path.suffix.lower():
            return path
        content = path.read_bytes() if path.stat().st_size <= _TIDIED_BYTES else b""
        is_mixed = 0 < content.count(b"\r\n") < content.count(b"\n")
        tidy, blanks = re.subn(rb"\n +(?=\n|$)", b"\n", content.replace(b"\r\n", b"\n"))
        if is_mixed or blanks:
            path = self.scratch / f"{uuid.uuid4().hex}{path.suffix}"
            path.write_bytes(tidy)
        return path


def is_in_memory_table(table: Any) -> TypeGuard[InMemoryTable]:
    """Whether `table` is a pandas or Polars DataFrame, or an Arrow table."""
    return hasattr(type(table), "__arrow_c_stream__") and hasattr(table, "columns")


def convert_to_pandas(table: InMemoryTable) -> pd.DataFrame:
    """`table` itself if it is a pandas DataFrame, else a copy made by DuckDB."""
    if isinstance(table, pd.DataFrame):
        return table
    with shared_cursor() as connection, reading("The frame"):
        source = _open_arrow(connection, table, "The frame")
        selected = ", ".join(f"{c.sql} AS {identifier(c.name)}" for c in source.columns)
        return connection.execute(f"SELECT {selected} FROM {source.sql}").df()


def list_parts(table: Table | Sequence[Path]) -> list[Path | InMemoryTable]:
    """The in-memory table, the file, or every data file under the directory."""
    if is_in_memory_table(table):
        return [table]
    if isinstance(table, list | tuple) and table:
        return [part for entry in table for part in list_parts(entry)]
    if not isinstance(table, str | os.PathLike):
        raise InputError(
            "Expected a path, a pandas or Polars DataFrame or an Arrow table, "
            f"not {type(table).__name__}."
        )
    return [*list_files(parse_path(table))]


def open_parts(
    table: Table | Sequence[Path], open_part: Callable[[Path | InMemoryTable], Source]
) -> list[Source]:
    """Opens each part. A Hive partition below a directory `table` adds a column that it lacks."""
    sources = []
    for part in list_parts(table):
        source = open_part(part)
        if isinstance(table, str | os.PathLike) and isinstance(part, Path):
            names = {plain_name(column.name) for column in source.columns}
            for name, value in parse_partitions(part, parse_path(table)).items():
                if plain_name(name) not in names:
                    source = source.derive(name, f"nullif({literal(value)}, '')")
        sources.append(source)
    return sources


def open_text(file: TextFile, keys: Mapping[str, str] | None = None) -> Source:
    """A CSV with a header, or JSON Lines. `keys` names the only JSON keys to read, with types."""
    if get_suffix(file.path) in JSON_SUFFIXES:
        return _open_json(file.connection, file.as_utf8(), str(file.path), keys)
    ids = {name for name, ours in file.wanted.items() if ours in ("user_id", "item_id")}
    return _open_csv(file.tidied(), str(file.path), ids)


def open_headless(file: TextFile, separator: str, names: Sequence[str]) -> Source:
    """Lines of the cells `names`, without a header or quoting."""
    path = file.tidied()
    columns = tuple(Column(name, f"c{i}", CELL) for i, name in enumerate(names))
    sql = _read_csv(path, columns, separator, "header = false, quote = '', escape = ''")
    return Source(str(file.path), sql, columns, lambda row: _line(_filled_lines(path), row))


def open_source(
    connection: Connection,
    part: Path | InMemoryTable,
    role: str,
    wanted: Mapping[str, str],
    encoding: str = "utf-8",
    scratch: Path | None = None,
    read: Callable[[TextFile], Source] = open_text,
) -> Source:
    """Opens one part; `read` opens it if it is a text file."""
    name = str(part) if isinstance(part, Path) else f"The {role} frame"
    with reading(name):
        if isinstance(part, pd.DataFrame):
            return _open_frame(connection, part, name)
        if not isinstance(part, Path):
            return _open_arrow(connection, part, name)
        if get_suffix(part) in PARQUET_SUFFIXES:
            sql = f"read_parquet({path_literal(part)}, hive_partitioning = false)"
            columns = _describe(connection, sql)
            conversions = read_conversions(connection, path_literal(part))
            return _numbered(name, sql, columns, lambda row: f"row {row + 1}", conversions)
        check_is_text(part)
        return read(TextFile(connection, part, wanted, encoding, scratch))


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns a reader's failure into a message about the source called `name`."""
    try:
        yield
    except UnicodeError:
        raise InputError(f"{name}: {_WRONG_ENCODING}") from None
    except (duckdb.OutOfMemoryException, duckdb.InterruptException):
        raise
    except (duckdb.Error, OSError, EOFError, zlib.error, csv.Error) as error:
        cause = str(error).partition("\n")[0].split(" Error: ", 1)[-1] or type(error).__name__
        if "UTF-8" in cause:
            cause = _WRONG_ENCODING
        elif "state machine" in cause:  # the one CSV error that is not stored as a reject
            cause = "it mixes kinds of line ending, or has a stray quote. Save it again as CSV."
        elif re.search("JSON|maximum_object_size", cause) and (bad := _bad_json_line(name)):
            name, cause = f"{name}, line {bad[0]}", bad[1]
        raise InputError(f"{name}: {cause[:400]}") from None


def _bad_json_line(name: str) -> tuple[int, str] | None:
    """The first line of a JSON Lines file that is no record. DuckDB's own count is often off."""
    with suppress(OSError, EOFError, UnicodeError, zlib.error), open_file(Path(name)) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_BYTES), ""), 1):
            if number == 1 and (line.lstrip().startswith("[") or line.strip() == "{"):
                break  # one document over many lines
            if len(line) == MAX_RECORD_BYTES:
                return number, f"a record may have at most {MAX_RECORD_BYTES >> 20} MiB."
            try:
                if line.strip() and not isinstance(json.loads(line), dict):
                    return number, "this is not a JSON object."
            except (ValueError, RecursionError) as error:
                return number, f"this is not valid JSON ({getattr(error, 'msg', error)})."
    return None


def file_arguments(path: Path) -> str:
    """The arguments that open `path` in DuckDB's CSV and JSON readers."""
    compression = "gzip" if path.suffix.lower() == ".gz" else "uncompressed"
    return f"{path_literal(path)}, compression = '{compression}', hive_partitioning = false"


def _check_column_count(name: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{name} has {count:,} columns, and the limit is {MAX_COLUMNS:,}.")


def _describe(connection: Connection, sql: str) -> tuple[Column, ...]:
    described = connection.execute(f"DESCRIBE FROM {sql}").fetchall()
    return tuple(Column(name, identifier(name), kind) for name, kind, *_ in described)


def _numbered(
    name: str,
    sql: str,
    columns: Sequence[Column],
    place: Callable[[int], str],
    conversions: Mapping[str, tuple[str, str]] | None = None,
) -> Source:
    """A source whose columns are c0, c1, ... in SQL, so that none can clash with ours.

    `conversions` has an SQL template and a resulting type by column name, for scalar columns.
    """
    _check_column_count(name, len(columns))
    selected, numbered = [], []
    for index, column in enumerate(columns):
        template, kind = _TYPE_CONVERSIONS.get(column.type, ("{}", column.type))
        if conversions and column.type in ("TIMESTAMP", "BIGINT"):
            template, kind = conversions.get(column.name, (template, kind))
        selected.append(f"{template.format(column.sql)} AS c{index}")
        numbered.append(Column(column.name, f"c{index}", kind))
    return Source(name, f"(SELECT {', '.join(selected)} FROM {sql})", tuple(numbered), place)


def _read_csv(path: Path, columns: Sequence[Column], separator: str, dialect: str) -> str:
    types = ", ".join(f"{column.sql}: 'VARCHAR'" for column in columns)
    return (
        f"read_csv({file_arguments(path)}, auto_detect = false, columns = {{{types}}}, "
        f"delim = {literal(separator)}, {dialect}, max_line_size = {MAX_LINE_BYTES}, "
        "store_rejects = true, rejects_limit = 1)"
    )


def _open_csv(path: Path, name: str, ids: Collection[str]) -> Source:
    """Every cell is read as text under the header: the first line with the most of `ids`.

    DuckDB's sniffer is off: it takes rows that start with # for comments, and rows above a wider
    one for a title, and drops both without a word.
    """
    with open_file(path) as text:
        lines = [text.readline(MAX_LINE_BYTES) for _ in range(_TITLE_LINES)]
    if not "".join(lines).strip():
        raise InputError(f"{name} is empty.")

    def likeness(number: int) -> tuple[int, int]:
        found = re.split("[,;\t|]", lines[number][:_HEADER_CHARACTERS])
        cells = {plain_name(cell.strip(' "\n')) for cell in found}
        return len(cells.intersection(ids)), min(len(cells - {""}), 2)

    skip = max(range(len(lines)), key=likeness)
    if "\0" in lines[skip]:
        raise UnicodeError
    if titles := sum(bool(line.strip()) for line in lines[:skip]):
        logger.info("%s: skipped %d line(s) above the header.", name, titles)
    separator = max(_SEPARATORS, key=lines[skip].count)
    header = next(csv.reader([lines[skip]], delimiter=separator, skipinitialspace=True))
    _check_column_count(name, len(header))
    columns = tuple(Column(cell.strip(), f"c{i}", CELL) for i, cell in enumerate(header))
    dialect = f"header = true, skip = {skip}, quote = '\"', escape = '\"'"
    sql = _read_csv(path, columns, separator, dialect)

    def read_rows() -> Iterator[tuple[int, list[str]]]:
        """Each row and the line on which it starts. An empty line is not a row."""
        with open_file(path) as text:
            rest = islice(text, skip + 1, None)
            reader = csv.reader(rest, delimiter=separator, skipinitialspace=True)
            start = 0
            for cells in reader:
                if cells or len(header) == 1:
                    yield skip + 2 + start, cells
                start = reader.line_num

    # With a wrong header, DuckDB would hold an error for every row in memory before it reports one.
    for line, cells in islice(read_rows(), 1):
        if 0 < len(cells) < len(header) or any(cells[len(header) :]):
            cause = f"the header has {len(header)} cells, but this row has {len(cells)}."
            raise InputError(f"{name}, line {line}: {cause}")

    cause = (
        "has an unbalanced quote, which joins the following rows into one cell. "
        "Put cells that contain a quote in quotes, and double that quote."
    )
    checks = tuple((_has_joined_rows(c, separator, len(header)), c, cause) for c in columns)
    return Source(
        name, sql, columns, lambda row: _line((line for line, _ in read_rows()), row), checks
    )


def _has_joined_rows(column: Column, separator: str, column_count: int) -> str:
    """SQL: whether a cell has a digit, and one row's worth of separators for each line break.

    A separator that a space follows is taken for punctuation.
    """
    cell = column.sql
    separators, spaced = (
        f"len(string_split({cell}, {literal(text)}))" for text in (separator, f"{separator} ")
    )
    line_breaks = rf"len(regexp_extract_all({cell}, '[\r\n]+'))"
    return (
        f"CASE WHEN contains({cell}, chr(10)) THEN regexp_matches({cell}, '[0-9]') "
        f"AND {separators} - {spaced} = {line_breaks} * {column_count - 1} END"
    )


def _open_json(
    connection: Connection, path: Path, name: str, keys: Mapping[str, str] | None
) -> Source:
    start = f"read_json({file_arguments(path)}, records = true"
    with open_file(path) as text:
        if not text.read(MAX_LINE_BYTES).strip():
            raise InputError(f"{name} is empty.")
    keys = keys or _json_keys(connection, start)
    columns = [Column(key, identifier(key), kind) for key, kind in keys.items()]
    types = ", ".join(f"{column.sql}: '{column.type}'" for column in columns)

    def place(row: int) -> str:
        return (
            f"record {row + 1}" if get_suffix(path) == ".json" else _line(_filled_lines(path), row)
        )

    return _numbered(name, f"{start}, format = 'auto', columns = {{{types}}})", columns, place)


def _json_keys(connection: Connection, start: str) -> dict[str, str]:
    every_key = "sample_size = -1, field_appearance_threshold = 0, map_inference_threshold = -1"
    # Text stays text: DuckDB would guess the order of day and month, and rewrite UUIDs.
    kept = ("BOOLEAN", "BIGINT", "UBIGINT", "HUGEINT", "DOUBLE")
    return {
        c.name: c.type if c.type in kept else "VARCHAR" + "[]" * c.type.endswith("[]")
        for c in _describe(connection, f"{start}, {every_key})")
    }


def _filled_lines(path: Path) -> Iterator[int]:
    with open_file(path) as text:
        yield from (number for number, line in enumerate(text, 1) if line.strip())


def _line(starts: Iterator[int], row: int) -> str:
    line = next(islice(starts, row, None), None)
    return f"line {line}" if line else f"row {row + 1}"


def _open_arrow(connection: Connection, table: ArrowTable, name: str) -> Source:
    view = f"frame_{uuid.uuid4().hex}"
    # Given only the C stream, DuckDB does not import PyArrow, which Polars users may lack.
    connection.register(view, SimpleNamespace(__arrow_c_stream__=table.__arrow_c_stream__))
    return _numbered(name, view, _describe(connection, view), lambda row: f"row {row}")


def _open_frame(connection: Connection, frame: pd.DataFrame, name: str) -> Source:
    if named := [n for n in frame.index.names if n is not None and n not in frame.columns]:
        frame = frame.reset_index(named)
    if frame.columns.empty:
        raise InputError(f"{name} is empty.")
    _check_column_count(name, len(frame.columns))
    arrays = {f"c{i}": _scannable(series) for i, (_, series) in enumerate(frame.items())}
    view = f"frame_{uuid.uuid4().hex}"
    connection.register(view, pd.DataFrame(arrays, copy=False))
    relation = connection.view(view)
    columns = tuple(
        Column(str(label), sql, str(kind))
        for label, sql, kind in zip(frame.columns, arrays, relation.types, strict=True)
    )
    return Source(name, view, columns, lambda row: f"row {row}")


def _scannable(series: pd.Series) -> Any:
    """An array of one type. DuckDB would guess the type of Python objects from a sample."""
    if isinstance(series.dtype, pd.CategoricalDtype) and series.cat.categories.dtype.kind in "fmM":
        series = series.astype(series.cat.categories.dtype)
    if str(series.dtype).startswith(("date32", "date64")):  # Arrow dates have no `.dt.tz`
        series = series.astype("datetime64[ms]")
    kind = series.dtype.kind
    if kind == "m":
        return series.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    if kind == "M":
        aware = series.dt.tz is not None
        return (series.dt.tz_convert("UTC").dt.as_unit("us") if aware else series).array
    if kind in "biuf":
        if isinstance(series.dtype, np.dtype):
            dtype = np.float32 if series.dtype == np.float16 else series.dtype.newbyteorder("=")
            return np.ascontiguousarray(series, dtype)
        # A float keeps its width, which determines the largest id that it holds exactly.
        floats = "Float32" if getattr(series.dtype, "itemsize", 8) <= 4 else "Float64"
        nullable = {"b": "boolean", "i": "Int64", "u": "UInt64", "f": floats}[kind]
        return series.astype(nullable).array
    values = series.astype(object).to_numpy()
    inferred = pd.api.types.infer_dtype(values)
    missing = pd.isna(values)
    if inferred == "integer" and all(-(2**63) <= value < 2**63 for value in values[~missing]):
        return pd.array(values, "Int64")
    if inferred == "floating":
        return pd.array(np.where(missing, None, values), "Float64")
    if inferred != "string":
        values = np.fromiter(map(_object_text, values), object, len(values))
    return pd.array(np.where(missing, None, values), "string[python]")


def _object_text(value: Any) -> str:
    if isinstance(value, list | tuple | set | np.ndarray):
        elements = sorted(map(id_text, value)) if isinstance(value, set) else map(id_text, value)
        return "".join(LIST_MARK + element for element in elements)
    return id_text(value)
