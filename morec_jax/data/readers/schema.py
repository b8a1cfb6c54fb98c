"""Matches a source's columns to ours, and checks every row."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from morec_jax.data.formats.base import Layout
from morec_jax.data.options import EVENT_COLUMNS, KNOWN_COLUMNS, DataOptions, plain_name
from morec_jax.data.readers import values
from morec_jax.data.readers.database import Connection, literal
from morec_jax.data.readers.sources import CELL, LIST_MARK, Column, Source, reading
from morec_jax.errors import InputError

REQUIRED = ("user_id", "item_id", "timestamp")
GOOD, BLANK, UNTIMED = 0, -1, -2  # a row's `status`; above 0 it counts the first failed check
TOTAL_LABEL = r"(?i)(grand |sub)?(totals?|sum|summe|gesamt):?"  # of a spreadsheet's last row

# The range of each number, and the words for it. Floats are stored in 32 bits.
_RANGES = {
    "click": ("{} IN (0, 1)", "0, 1, true or false"),
    "watch_seconds": ("{} BETWEEN 0 AND 1e30", "a number of seconds that is not negative"),
    "duration_seconds": ("{} BETWEEN 0 AND 1e30", "a number of seconds that is not negative"),
    "rating": ("abs({}) <= 1e30", "a finite number"),
    "position": ("{0} BETWEEN 0 AND 32767 AND {0} = trunc({0})", "a whole number from 0 to 32767"),
    "propensity": ("{} BETWEEN 1e-44 AND 1", "a probability above 0 and at most 1"),
}
_VALUE_RANGE = _RANGES["rating"]  # of the columns that --value_columns names
# Only for suggestions: a column is never taken for another without being asked.
_USUAL_NAMES = {
    "user_id": "user uid userid customer_id visitor_id member_id account_id reviewerid",
    "item_id": "item iid itemid video_id product_id movie_id article_id content_id asin sku",
    "timestamp": "time ts time_ms datetime date event_time created_at unixreviewtime",
    "click": "clicked is_click clicks label",
    "watch_seconds": "watch_time play_time view_time dwell_time",
    "duration_seconds": "duration video_duration",
    "rating": "stars overall",
    "request_id": "slate_id impression_id",
    "position": "rank slot",
    "session_id": "session visit_id",
    "propensity": "propensity_score pscore",
    "text": "review review_text reviewtext comment",
    "event_type": "event eventtype event_name action behavior behavior_type interaction_type",
}
_INVALID_IDS = {
    r"^-?\d([.,]\d+)?[eE]\+\d+$": (
        "is in scientific notation, which rounds digits. Store ids as integers or text."
    ),
    rf"^({LIST_MARK}|\[.*,.*\]$)": "is a list. Write one row for each id.",
}
_TIME_HELP = (
    "is not a time between 1900 and 2200. Write ISO 8601 (2024-01-31 18:05:00) or Unix time, "
    "or say how times are written: --time_format='%d/%m/%Y %H:%M:%S' for day first, "
    "'%m/%d/%Y %H:%M:%S' for month first, '%Y%m%d', or a unit (s, ms, us, ns)."
)


@dataclass
class Reader:
    """Builds the query that reads one source: typed columns, and the `status` of each row."""

    source: Source
    layout: Layout
    options: DataOptions
    columns: dict[str, Column] = field(init=False)  # by our name, or else by their plain name
    selected: dict[str, str] = field(default_factory=dict)  # output name -> SQL
    _checks: list[tuple[str, Column, str]] = field(default_factory=list)
    _numbers: list[Column] = field(default_factory=list)
    _untimed: str = "false"

    def __post_init__(self) -> None:
        self.columns = _match(self.source, {**self.layout.names, **self.options.column_map()})
        present = {column.sql for column in self.source.columns}
        self._checks = [check for check in self.source.checks if check[1].sql in present]

    def require(self, names: Collection[str]) -> None:
        if missing := [name for name in names if name not in self.columns]:
            found = ", ".join(column.name for column in self.source.columns)
            guesses = self.suggestions(missing)
            has_values = any(c.type == CELL and c.name[:1].isdigit() for c in self.source.columns)
            advice = "Add a header row, or map" if has_values else "Map"
            pairs = {**self.options.column_map(), **dict.fromkeys(missing, "NAME"), **guesses}
            raise InputError(
                f"{self.source.name} has no column {' or '.join(missing)}; it has: {found[:300]}. "
                f"{advice} your names with {columns_flag(pairs)}"
            )

    def suggestions(self, names: Sequence[str]) -> dict[str, str]:
        """For each of our `names`, the unused column that most likely holds it."""
        spare = {name: c.name for name, c in self.columns.items() if name not in KNOWN_COLUMNS}
        guesses = {}
        for name in names:
            usual = [other for other in _USUAL_NAMES[name].split() if other in spare]
            if close := usual or difflib.get_close_matches(name, spare, 1, 0.8):
                guesses[name] = spare.pop(close[0])
        return guesses

    def select_id(self, name: str, required: bool) -> None:
        """Selects `name`_number and `name`_text."""
        column = self._unescape(self.columns[name])
        number, text = f"{name}_number", f"{name}_text"
        self.selected[number], self.selected[text] = values.id_parts(column)
        if required:
            is_blank = f"CASE WHEN {number} IS NULL THEN coalesce(trim({text}), '') = '' END"
            self._checks.append((is_blank, column, "is missing."))
        else:  # rows without a request or a session must not share one that is named NULL
            is_missing = values.is_missing(column)
            self.selected[text] = f"CASE WHEN NOT {is_missing} THEN {self.selected[text]} END"
        lost = "is a float too large to hold an id exactly. Store ids as integers or text."
        self._checks.append((values.lost_digits(column), column, lost))
        for pattern, cause in _INVALID_IDS.items():
            self._checks.append((f"regexp_matches({text}, '{pattern}')", column, cause))

    def _unescape(self, column: Column) -> Column:
        """Removes the quote that `morec export` puts before a formula, in its files only."""
        if not {"model_step", "answered"} <= self.columns.keys() or column.type not in (
            CELL,
            "VARCHAR",
        ):
            return column
        pattern = literal(r"^'('*\s*[-+=@])")
        return replace(column, sql=rf"regexp_replace({column.sql}, {pattern}, '\1')")

    def select_number(self, name: str) -> None:
        column = self.columns[name]
        value = values.number(column, self.options.decimal, booleans=name == "click")
        if name in self.layout.convert and plain_name(column.name) == self.layout.names.get(name):
            value = self.layout.convert[name].format(value)
        self._select_checked(name, column, value, *_RANGES[name])

    def select_values(self, required: bool) -> None:
        """Selects value_0, value_1, ... for the names in the option `value_columns`."""
        for index, name in enumerate(self.options.get_value_names()):
            if column := self.columns.get(name):
                value = values.number(column, self.options.decimal, booleans=True)
                self._select_checked(f"value_{index}", column, value, *_VALUE_RANGE)
            elif required:
                found = ", ".join(column.name for column in self.source.columns)
                raise InputError(
                    f"{self.source.name} has no column {name} for --value_columns; "
                    f"it has: {found[:300]}."
                )
            else:
                self.selected[f"value_{index}"] = "NULL::DOUBLE"

    def _select_checked(
        self, name: str, column: Column, value: str, allowed: str, words: str
    ) -> None:
        self.selected[name] = value
        self._numbers.append(column)
        ambiguous = f"CASE WHEN {name} IS NULL THEN {values.is_ambiguous_number(column)} END"
        self._checks.append((ambiguous, column, AMBIGUOUS_NUMBER))
        wrong = (
            f"CASE WHEN {name} IS NULL THEN NOT {values.is_missing(column)} "
            f"ELSE NOT ({allowed.format(name)}) END"
        )
        self._checks.append((wrong, column, f"must be {words}."))

    def select_time(self, may_lack: bool = False, or_standard: bool = False) -> None:
        column = self.columns["timestamp"]
        self.selected["time_ms"] = values.time_ms(column, self.options, or_standard)
        missing = f"CASE WHEN time_ms IS NULL THEN {values.is_missing(column)} END"
        if may_lack:
            self._untimed = missing
        self._checks.append((missing, column, "is missing."))
        if column.type == "FLOAT":
            cause = "is a 32-bit float, which rounds times. Store times in 64 bits."
            self._checks.append((values.lost_digits(column), column, cause))
        if column.type in (CELL, "VARCHAR"):
            is_suspect = "true" if "%Z" in self.options.time_format else "time_ms IS NULL"
            cause = (
                "has a zone abbreviation, which is ambiguous. Write an offset such as +01:00, "
                "or remove it and pass --timezone."
            )
            is_abbreviated = (
                f"CASE WHEN {is_suspect} THEN {values.has_zone_abbreviation(column)} END"
            )
            self._checks.append((is_abbreviated, column, cause))
        known = f"time_ms BETWEEN {values.EARLIEST_MS} AND {values.LATEST_MS}"
        self._checks.append((f"({known}) IS NOT true", column, _TIME_HELP))

    def select_text(self) -> None:
        """Selects `review`, and `review_key`, which is equal for equal texts."""
        column = self.columns["text"]
        text = f"CASE WHEN NOT {values.is_missing(column)} THEN {values.text(column)} END"
        self.selected |= {"review": text, "review_key": "hash(review)"}

    def select_event_type(self, known: Sequence[str] = ()) -> None:
        """Selects `event_type` as text. If `known` is not empty, any other value is an error."""
        column = self._unescape(self.columns["event_type"])
        label = values.normalize_label(values.text(column))
        self.selected["event_type"] = f"CASE WHEN NOT {values.is_missing(column)} THEN {label} END"
        if known:
            unknown = f"event_type NOT IN ({', '.join(map(literal, known))})"
            cause = f"is not an event type of the prepared log: {', '.join(known)[:300]}."
            self._checks.append((unknown, column, cause))

    def select_events(
        self,
        may_lack_time: bool = False,
        or_standard: bool = False,
        event_types: Sequence[str] = (),
    ) -> None:
        self.require(REQUIRED)
        for name in EVENT_COLUMNS:
            if name == "timestamp":
                self.select_time(may_lack_time, or_standard)
            elif name in self.columns and name == "text":
                self.select_text()
            elif name in self.columns and name == "event_type":
                self.select_event_type(event_types)
            elif name in self.columns and name.endswith("_id"):
                self.select_id(name, required=name in REQUIRED)
            elif name in self.columns:
                self.select_number(name)

    def decimal_marks(self) -> str:
        """SQL for the marks in a row's numbers: 1 for a comma, plus 2 for a point."""
        comma, point = (
            " OR ".join(["false", *(values.holds(column, mark) for column in self._numbers)])
            for mark in ",."
        )
        return f"(({comma}) IS true)::TINYINT + 2::TINYINT * (({point}) IS true)::TINYINT"

    def refuse_points(self) -> None:
        """For a source with decimal commas, where 1.500 may well be fifteen hundred."""
        for column in self._numbers:
            self._checks.append((values.holds(column, "."), column, AMBIGUOUS_NUMBER))

    def query(self, *extra: str) -> str:
        """The selected columns, `status`, and `extra` expressions over the source's columns."""
        cells = all(column.type == CELL for column in self.source.columns)
        empty = " AND ".join(f"{values.text(column)} IS NULL" for column in self.source.columns)
        failed = " ".join(f"WHEN {sql} THEN {i}" for i, (sql, *_) in enumerate(self._checks, 1))
        status = (
            f"CASE WHEN {empty if cells else 'false'} THEN {BLANK} "
            f"WHEN {self._untimed} THEN {UNTIMED} {failed} ELSE {GOOD} END"
        )
        raw = ", ".join(column.sql for column in self.source.columns)
        typed = ", ".join(f"{sql} AS {name}" for name, sql in self.selected.items())
        outputs = ", ".join([*self.selected, f"({status})::TINYINT AS status", *extra])
        return f"SELECT {outputs} FROM (SELECT {raw}, {typed} FROM {self.source.sql})"

    def first_error(self, connection: Connection) -> InputError:
        """Reads the source again, in order, to describe its first bad row."""
        shown = ", ".join(f"{column.sql}::VARCHAR" for _, column, _ in self._checks)
        cells = ", ".join(f"{column.sql}::VARCHAR" for column in self.source.columns)
        rows = self.query(
            "row_number() OVER () - 1 AS row", f"[{shown}] AS shown", f"[{cells}] AS cells"
        )
        with reading(self.source.name):
            [(row, status, cell, row_cells)] = connection.execute(
                f"SELECT row, status, shown[status], cells FROM ({rows}) WHERE status > 0 LIMIT 1"
            ).fetchall()
            _, column, cause = self._checks[status - 1]
            cell = (cell or "").removeprefix(LIST_MARK).replace(LIST_MARK, ", ")
            value = f" {cell[:60]!r}" if cell.strip() else ""
            if re.fullmatch(TOTAL_LABEL, next(filter(None, row_cells), "").strip()):
                cause += " Remove this row if it holds totals."
            return self.source.error(row, f"{column.name}{value} {cause}")

    def reject_id(self, connection: Connection, name: str, text: str, cause: str) -> None:
        """Raises InputError for the first row, if any, whose selected id `name` is `text`."""
        rows = self.query("row_number() OVER () - 1 AS row")
        query = f"SELECT row FROM ({rows}) WHERE {name}_text = {literal(text)} LIMIT 1"
        for row in self.source.fetch(connection, query)["row"].tolist():
            raise self.source.error(row, f"{self.columns[name].name} {text!r} {cause}")


AMBIGUOUS_NUMBER = "is ambiguous. Say which mark is the decimal one: --decimal=, or --decimal=."


def header_names(layout: Layout, options: DataOptions) -> dict[str, str]:
    """The plain names that a table's header may hold, each with ours."""
    pairs = (*layout.names.items(), *options.column_map().items())
    return {name: name for name in KNOWN_COLUMNS} | {plain_name(b): ours for ours, b in pairs}


def columns_flag(pairs: Mapping[str, str]) -> str:
    text = ",".join(f"{ours}={theirs}" for ours, theirs in pairs.items())
    return f"--columns='{text}'" if " " in text else f"--columns={text}"


def _match(source: Source, names: Mapping[str, str]) -> dict[str, Column]:
    found: dict[str, Column] = {}
    for column in source.columns:
        name = plain_name(column.name)
        if name in found:
            advice = "Add a header row" if name[:1].isdigit() else "Rename or remove one"
            raise InputError(f"{source.name} has two columns named {name}. {advice}.")
        if name:  # a column without a name is an index or a trailing separator
            found[name] = column
    mapped = {ours: found[name] for ours in names if (name := plain_name(names[ours])) in found}
    rest = {name: column for name, column in found.items() if column not in mapped.values()}
    return rest | mapped
