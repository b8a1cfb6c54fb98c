"""Reads an item or user table into checked ids and feature columns."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from morec_jax.data.readers import values
from morec_jax.data.readers.database import Connection, literal
from morec_jax.data.readers.schema import AMBIGUOUS_NUMBER, BLANK, GOOD, Reader
from morec_jax.data.readers.sources import CELL, Column
from morec_jax.errors import InputError

logger = logging.getLogger("morec_jax")

DURATION = "duration_seconds"
_NUMBER = r"[-+.0-9][-+.0-9eE]*"
_NUMBER_WITH_UNIT = r"\p{Sc} ?[0-9][0-9., ]*|[0-9][0-9., ]*(\p{Sc}|%| [a-zA-Z]{1,3})"
# A typed list, or one saved as text with brackets or with spaces between its numbers.
_NUMBER_LIST = rf"[\x1f\[({{]([-+.0-9eE\s,\x1f\[\](){{}}]|nan)*|{_NUMBER}( {_NUMBER}){{4,}}"


class FeatureTable:
    """The rows of an item or user table, held in DuckDB as `name` with ids `number` and `text`."""

    def __init__(self, connection: Connection, readers: Sequence[Reader], id_column: str) -> None:
        self.name = f"{id_column}_table"
        self._connection, self.readers, self._id = connection, readers, id_column
        self._layout, self._decimal = readers[0].layout, readers[0].options.decimal
        for reader in readers:
            reader.require([id_column])
        self.has_duration = id_column == "item_id" and DURATION in readers[0].columns
        wanted = self._layout.features
        names = sorted({name for reader in readers for name in reader.columns})
        self.features = [
            name
            for name in names
            if name not in (id_column, "text")
            and not name.startswith("unnamed:")  # pandas' name for a saved index
            and not (name == DURATION and self.has_duration)
            and (wanted is None or name in wanted)
        ]
        if wanted and (unused := sorted({*names} - {*wanted, id_column, DURATION})):
            logger.info("%s: columns not used: %s.", readers[0].source.name, ", ".join(unused))
        for part, reader in enumerate(readers):
            self._load(part, reader)

    def drop_repeats(self) -> None:
        """Leaves one row per id. Rows that disagree about an id are refused."""
        content = ["number", "text", DURATION, *(f"f{i}" for i in range(len(self.features)))]
        repeats = self._connection.execute(
            f"SELECT count(*) - count(DISTINCT (number, text)) FROM {self.name}"
        ).fetchall()[0][0]
        if not repeats:
            return
        self._connection.execute(
            f"DELETE FROM {self.name} WHERE rowid NOT IN "
            f"(SELECT min(rowid) FROM {self.name} GROUP BY {', '.join(content)})"
        )
        for part, row, text in self._connection.execute(
            f"SELECT part, row, coalesce(text, number::VARCHAR) FROM {self.name} QUALIFY "
            "row_number() OVER (PARTITION BY number, text ORDER BY part, row) > 1 "
            "ORDER BY part, row LIMIT 1"
        ).fetchall():
            cause = f"{self._id} {text!r} is listed again with other values."
            raise self.readers[part].source.error(row, cause)
        logger.info("%s: dropped %s repeated row(s).", self.readers[0].source.name, f"{repeats:,}")

    def keep(self, ids: str) -> int:
        """Keeps the rows whose id's text the query `ids` gives; returns how many others went."""
        return self._connection.execute(
            f"DELETE FROM {self.name} WHERE coalesce(text, number::VARCHAR) NOT IN ({ids})"
        ).fetchall()[0][0]

    def ids_with(self, feature: str, value: str) -> str:
        """A query for the id texts whose `feature` is `value`, in any case."""
        label = values.normalize_label(literal(value.strip()))
        return (
            f"SELECT coalesce(text, number::VARCHAR) FROM {self.name} "
            f"WHERE lower({self._column(feature).sql}) = lower({label})"
        )

    def id_texts(self) -> np.ndarray:
        return self._fetch("coalesce(text, number::VARCHAR)").to_numpy(object)

    def durations(self) -> np.ndarray:
        return self._fetch(f"nullif({DURATION}, 0)").to_numpy(np.float32, na_value=np.nan)

    def texts(self, feature: str) -> pd.Series:
        return self._fetch(self._column(feature).sql)

    def numbers(self, feature: str) -> np.ndarray:
        """float64, with NaN for whatever is not a finite number."""
        number = values.number(self._column(feature), self._decimal, booleans=True)
        # Typed sources always write a point, whatever --decimal says about text.
        if all(self._is_typed_number(reader, feature) for reader in self.readers):
            number = f"TRY_CAST({self._column(feature).sql} AS DOUBLE)"
        found = self._fetch(number).to_numpy(np.float64, na_value=np.nan)
        return np.where(np.isfinite(found), found, np.nan)

    def columns(self) -> Iterator[tuple[str, np.ndarray | pd.Series]]:
        """Each feature: an array if it holds quantities, else a Series of texts."""
        for name in self.features:
            if name != "category" and self._holds_vectors(name):
                logger.warning("%s is not used: it holds vectors (lists of numbers).", name)
                continue
            is_code = name in ("category", "author", *self._layout.categorical)
            if not is_code and not name.endswith("_id") and self._holds_quantities(name):
                yield name, self.numbers(name)
            else:
                yield name, self.texts(name)

    def _holds_vectors(self, feature: str) -> bool:
        """Whether all values are number lists: of fractions, or of one length above 4."""
        cell = self._column(feature).sql
        length = f"len(regexp_extract_all({cell}, '{_NUMBER}'))"
        rows = f"FROM {self.name} WHERE {cell} IS NOT NULL"
        if self._connection.execute(
            f"SELECT 1 {rows} AND NOT regexp_full_match({cell}, '{_NUMBER_LIST}') LIMIT 1"
        ).fetchall():
            return False
        [(holds_vectors,)] = self._connection.execute(
            f"SELECT max({length}) > 1 AND (bool_or(contains({cell}, '.')) "
            f"OR (min({length}) > 4 AND min({length}) = max({length}))) {rows}"
        ).fetchall()
        return bool(holds_vectors)

    def _holds_quantities(self, feature: str) -> bool:
        if all(self._is_typed_number(reader, feature) for reader in self.readers):
            return True
        column = self._column(feature)
        number = values.number(column, self._decimal, booleans=True)
        ambiguous = f"{number} IS NULL AND {values.is_ambiguous_number(column)}"
        words = f"({number} IS NULL OR regexp_matches({column.sql}, '^0\\d')) AND NOT ({ambiguous})"
        rows = f"SELECT part, row, {column.sql} FROM {self.name} WHERE {column.sql} IS NOT NULL"
        [(total, wordy, with_unit, example)] = self._connection.execute(
            f"SELECT count(*), count(*) FILTER ({words}), "
            f"count(*) FILTER (regexp_full_match({column.sql}, '{_NUMBER_WITH_UNIT}')), "
            f"min({column.sql}) FILTER ({number} IS NULL AND {words}) FROM ({rows})"
        ).fetchall()
        if example is not None and wordy - with_unit < total / 2:
            message = "%s is read as categories, not as numbers, because it holds %r."
            logger.warning(message, feature, example[:60])
        if wordy:
            return False
        for part, row, text in self._connection.execute(
            f"{rows} AND {ambiguous} LIMIT 1"
        ).fetchall():
            raise self.readers[part].source.error(row, f"{feature} {text!r} {AMBIGUOUS_NUMBER}")
        return True

    @staticmethod
    def _is_typed_number(reader: Reader, feature: str) -> bool:
        return reader.columns[feature].type != CELL and not values.is_text(reader.columns[feature])

    def _column(self, feature: str) -> Column:
        return Column(feature, f"f{self.features.index(feature)}", "VARCHAR")

    def _fetch(self, sql: str) -> pd.Series:
        return self._connection.execute(f"SELECT {sql} AS x FROM {self.name}").df()["x"]

    def _load(self, part: int, reader: Reader) -> None:
        first = self.readers[0]
        for name in (*self.features, *[DURATION] * self.has_duration):
            if name not in reader.columns:
                raise InputError(f"{reader.source.name} lacks the column {name} of other parts.")
        reader.select_id(self._id, required=True)
        if self.has_duration:
            reader.select_number(DURATION)
        else:
            reader.selected[DURATION] = "NULL::DOUBLE"
        extra = [f"{self._text(reader.columns[n])} AS f{i}" for i, n in enumerate(self.features)]
        query = reader.query(f"{part} AS part", "row_number() OVER () - 1 AS row", *extra)
        rows = f"SELECT * RENAME ({self._id}_number AS number, {self._id}_text AS text)"
        into = (
            f"CREATE TEMP TABLE {self.name} AS" if reader is first else f"INSERT INTO {self.name}"
        )
        reader.source.fetch(self._connection, f"{into} {rows} FROM ({query})")
        [(worst, blank)] = self._connection.execute(
            f"SELECT max(status), count(*) FILTER (status = {BLANK}) FROM {self.name}"
        ).fetchall()
        if (worst or GOOD) > GOOD:
            raise reader.first_error(self._connection)
        if blank:
            self._connection.execute(f"DELETE FROM {self.name} WHERE status = {BLANK}")
            logger.info("%s: skipped %s blank row(s).", reader.source.name, f"{blank:,}")

    def _text(self, column: Column) -> str:
        """A feature's text, in which 4.0 is 4 however the table was saved."""
        text = values.normalize_label(values.text(column))
        if self._decimal != ",":  # there, 1.000 is a thousand
            text = rf"regexp_replace({text}, '^(-?\d+)\.0+$', '\1')"
        for marker in self._layout.missing:
            text = f"nullif({text}, {literal(marker)})"
        return f"CASE WHEN NOT {values.is_missing(column)} THEN {text} END"


def read_feature_table(
    connection: Connection, readers: Sequence[Reader], id_column: str
) -> FeatureTable | None:
    if not readers:
        return None
    table = FeatureTable(connection, readers, id_column)
    table.drop_repeats()
    return table
