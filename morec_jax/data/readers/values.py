"""SQL that reads a cell as text, an id, a number or a time. Each gives NULL where it cannot."""

from datetime import timezone

from morec_jax.data.options import UNIT_MS, DataOptions
from morec_jax.data.readers.database import literal
from morec_jax.data.readers.sources import CELL, LIST_MARK, Column

MISSING_MARKERS = "('', 'na', 'n/a', '#n/a', 'nan', '<na>', 'nat', 'null', 'none', '\\n')"
_INTEGERS = ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER")
_FLOATS = {"FLOAT": 2**24, "DOUBLE": 2**53}  # from here up, whole numbers are rounded
_DATE = r"\d{4}[-/]\d\d?[-/]\d\d?"
_CLOCK = r"[T ]\d\d?:\d\d(:\d\d(\.\d+)?)?"
_ZONE = r" ?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)"
_GROUPED = r"[+-]?[1-9]\d{0,2}((,\d{3})+(\.\d*)?|(\.\d{3})+(,\d*)?)"
_AMBIGUOUS = r"[+-]?[1-9]\d{0,2},\d{3}"
EARLIEST_MS, LATEST_MS = -2_208_988_800_000, 7_258_118_400_000  # the years 1900 and 2200


def is_text(column: Column) -> bool:
    """Whether the source itself says that the column is no number."""
    return column.type != CELL and not _is_number(column)


def text(column: Column) -> str:
    """Canonical text, as `ids.id_text` gives it; NULL if empty."""
    x = column.sql
    if column.type == CELL:
        # Few cells are padded, and trim is slow.
        padded = f"{x} < '!' OR suffix({x}, ' ')"
        return f"(CASE WHEN {padded} THEN nullif(trim({x}), '') ELSE {x} END)"
    if column.type.endswith("]"):
        mark = literal(LIST_MARK)
        return f"nullif({mark} || array_to_string({x}, {mark}), {mark})"
    if column.type in _FLOATS or column.type.startswith("DECIMAL"):
        whole = f"TRY_CAST({x} AS HUGEINT)::VARCHAR"
        return (
            f"(CASE WHEN isnan({x}) THEN NULL WHEN {x} = trunc({x}) THEN {whole} "
            f"ELSE {x}::VARCHAR END)"
        )
    return f"nullif({x}::VARCHAR, '')"


def normalize_label(text_sql: str) -> str:
    """The text trimmed, in Unicode NFC, and with plain spaces for no-break spaces."""
    return f"trim(replace(nfc_normalize({text_sql}), chr(160), ' '))"


def is_missing(column: Column) -> str:
    """True for an empty cell and for the usual spellings of one. Ids do not use it: NA is an id."""
    if column.type in _FLOATS:
        return f"coalesce(isnan({column.sql}), true)"
    if column.type in (CELL, "VARCHAR"):
        return f"({column.sql} IS NULL OR lower(trim({column.sql})) IN {MISSING_MARKERS})"
    return f"({column.sql} IS NULL)"


def id_parts(column: Column) -> tuple[str, str]:
    """An id as (BIGINT, VARCHAR): the first if its text is a canonical int64, else the second."""
    if column.type in _INTEGERS:
        return f"{column.sql}::BIGINT", "NULL::VARCHAR"
    x = text(column)
    canonical = f"TRY_CAST({x} AS BIGINT)::VARCHAR = {x}"
    return (
        f"(CASE WHEN {canonical} THEN TRY_CAST({x} AS BIGINT) END)",
        f"(CASE WHEN {canonical} THEN NULL ELSE {x} END)",
    )


def id_text(name: str) -> str:
    """The canonical text of the id that a Reader selects as `name`."""
    return f"coalesce({name}_text, {name}_number::VARCHAR)"


def id_key(number: str, words: str) -> str:
    """A stable int64 for the two parts of an id, and 0 for none."""
    hashed = f"((md5_number_lower({words}) >> 1) | 1)::BIGINT"
    return f"coalesce(CASE WHEN {number} = 0 THEN {-(2**63)} ELSE {number} END, {hashed}, 0)"


def lost_digits(column: Column) -> str:
    """True for an id or a time that a float cannot have held exactly."""
    return f"abs({column.sql}) >= {_FLOATS[column.type]}" if column.type in _FLOATS else "false"


def has_zone_abbreviation(column: Column) -> str:
    """True for a time that ends in a zone such as BST or CST, each of which has several offsets."""
    pattern = r":\d\d(?:\.\d+)?(?: ?[AP]M)? ?([A-Z]{3,5})\b"
    return f"regexp_extract({column.sql}::VARCHAR, '{pattern}', 1) NOT IN ('', 'UTC', 'GMT')"


def number(column: Column, decimal: str, booleans: bool = False) -> str:
    """A DOUBLE; never NaN."""
    if _is_number(column) or column.type == "BOOLEAN":
        return f"nullif({column.sql}::DOUBLE, 'nan'::DOUBLE)"
    raw = f"{column.sql}::VARCHAR"
    x = f"trim({raw})"

    def when(pattern: str, spelled: str) -> str:
        return f"WHEN regexp_full_match({x}, '{pattern}') THEN TRY_CAST({spelled} AS DOUBLE)"

    points = f"replace({x}, ',', '.')"
    plain = f"TRY_CAST({raw} AS DOUBLE)"
    if decimal == ",":
        plain = f"CASE WHEN NOT contains({raw}, '.') THEN {plain} END"
        grouped = r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"
        other = when(grouped, f"replace(replace({x}, '.', ''), ',', '.')") + when(
            "[^.]*,[^.]*", points
        )
    elif decimal == ".":
        other = when(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", f"replace({x}, ',', '')")
    else:
        other = when(_AMBIGUOUS, "NULL") + when("[^.]*,[^.]*", points)
    if booleans:
        other += f" WHEN lower({x}) IN ('true', 'yes') THEN 1"
        other += f" WHEN lower({x}) IN ('false', 'no') THEN 0"
    return f"nullif(coalesce({plain}, CASE {other} END), 'nan'::DOUBLE)"


def is_ambiguous_number(column: Column) -> str:
    """True for a number such as 1,234 or 1.234,5, which is read only if --decimal is given."""
    if column.type not in (CELL, "VARCHAR"):
        return "false"
    return f"regexp_full_match(trim({column.sql}), '{_GROUPED}')"


def holds(column: Column, mark: str) -> str:
    """True for a number written as text with `mark` in it."""
    return f"contains({column.sql}, '{mark}')" if column.type in (CELL, "VARCHAR") else "false"


def time_ms(column: Column, options: DataOptions, or_standard: bool = False) -> str:
    """Unix milliseconds. With `or_standard`, ISO and Unix times pass whatever the format is."""
    if column.type == "TIMESTAMP WITH TIME ZONE":
        return f"epoch_ms({column.sql})"
    if column.type.startswith(("TIMESTAMP", "DATE")):
        return _from_local(f"{column.sql}::TIMESTAMP", options)
    form, x = options.time_format, text(column)
    count = number(column, options.decimal)
    unix = _unix_ms(count, "" if "%" in form or form == "excel" else form)
    standard = [unix] if _is_number(column) else [unix, _iso_ms(x, options)]
    if "%" in form:
        parsed = f"try_strptime({x}, {literal(form)})"
        zoned = "%z" in form.lower()
        special = f"epoch_ms({parsed})" if zoned else _from_local(f"{parsed}::TIMESTAMP", options)
    elif form == "excel":
        days = f"CASE WHEN {count} BETWEEN 0 AND 1e5 THEN {count} - 25569 END"
        special = _from_local(f"epoch_ms(round(({days}) * 864e5)::BIGINT)", options)
    else:
        return f"coalesce({', '.join(standard)})"
    return f"coalesce({', '.join([special, *standard])})" if or_standard else special


def _is_number(column: Column) -> bool:
    wide = ("UBIGINT", "HUGEINT", "UHUGEINT", *_FLOATS)
    return column.type in _INTEGERS + wide or column.type.startswith("DECIMAL")


def _unix_ms(count: str, unit: str) -> str:
    if unit:
        return f"TRY_CAST(round({count} * {UNIT_MS[unit]:e}) AS BIGINT)"
    # 20240131 and 202401311200 are far likelier to be dates than moments of the 1970s.
    scale = (
        f"CASE WHEN {count} BETWEEN 3e11 AND 1e14 THEN 1 "
        f"WHEN {count} BETWEEN 1e9 AND 1e11 THEN 1e3 "
        f"WHEN {count} >= 1e17 THEN 1e-6 WHEN {count} >= 1e14 THEN 1e-3 "
        f"WHEN {count} BETWEEN 19e6 AND 21e6 OR {count} BETWEEN 19e10 AND 21e10 THEN NULL "
        f"WHEN {count} > 1e11 THEN 1 WHEN {count} >= 0 THEN 1e3 END"
    )
    return f"TRY_CAST(round({count} * {scale}) AS BIGINT)"


def _iso_ms(x: str, options: DataOptions) -> str:
    # The patterns guard DuckDB's cast, which reads 01/02/24 as a day in the year 1.
    local = _from_local(f"TRY_CAST({x} AS TIMESTAMP)", options)
    joined = f"regexp_replace({x}, ' ([+-]|Z)', '\\1')"
    return (
        f"CASE WHEN regexp_full_match({x}, '{_DATE}({_CLOCK})?') THEN {local} "
        f"WHEN regexp_full_match({x}, '{_DATE}{_CLOCK}{_ZONE}') "
        f"THEN epoch_ms(TRY_CAST({joined} AS TIMESTAMPTZ)) END"
    )


def _from_local(timestamp: str, options: DataOptions) -> str:
    zone = options.zone()
    if isinstance(zone, timezone):
        return f"(epoch_ms({timestamp}) - {round(zone.utcoffset(None).total_seconds() * 1000)})"
    return f"epoch_ms(timezone({literal(str(zone))}, {timestamp}))"
