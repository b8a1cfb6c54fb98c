"""Checks across a whole log: its column mapping, and whether its times are ambiguous."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from morec_jax.data.options import DataOptions, plain_name
from morec_jax.data.readers.database import Connection
from morec_jax.data.readers.schema import Reader
from morec_jax.errors import InputError

# Dates without separators that pass for Unix time: digits, and the milliseconds read per unit.
_COMPACT_TIMES = {
    "%Y%m%d%H": (10, 1000),
    "%y%m%d": (6, 1000),
    "%y%m%d%H": (8, 1000),
    "%y%m%d%H%M": (10, 1000),
    "%y%m%d%H%M%S": (12, 1),
    "%d%m%Y": (8, 1000),
    "%m%d%Y": (8, 1000),
}


def check_mapping(options: DataOptions, readers: Sequence[Reader]) -> None:
    names = {plain_name(c.name): c.name for reader in readers for c in reader.source.columns}
    for ours, theirs in options.column_map().items():
        if plain_name(theirs) not in names:
            raise InputError(
                f"--columns maps {ours} to {theirs!r}, but the data has no such column; "
                f"it has: {', '.join(names.values())[:300]}."
            )


def check_times(connection: Connection, options: DataOptions) -> int:
    """Refuses times that look like a spreadsheet's; returns the zone's offset at the first one."""
    [(first, last)] = connection.execute("SELECT min(time_ms), max(time_ms) FROM staged").fetchall()
    if not options.time_format and first >= 36_526_000 and last <= 55_153_000:
        raise InputError(
            f"Times from {first / 1000:g} to {last / 1000:g} may be spreadsheet dates or seconds. "
            "Say which with --time_format=excel or --time_format=s."
        )
    if not options.time_format and (pattern := _find_compact_pattern(connection, first, last)):
        raise InputError(
            f"Every timestamp is both a Unix time and a date written as {pattern}. "
            f"Say which with --time_format={pattern}, or a unit: --time_format=s or ms."
        )
    moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=first)
    offset = moment.astimezone(options.zone()).utcoffset() or timedelta(0)
    return offset // timedelta(milliseconds=1)


def _find_compact_pattern(connection: Connection, first_ms: int, last_ms: int) -> str | None:
    """The pattern of _COMPACT_TIMES that matches every time as it was written, if any."""
    for pattern, (digit_count, unit_ms) in _COMPACT_TIMES.items():
        # A narrow range of real Unix times can match by chance.
        if last_ms - first_ms < 60 * unit_ms or len(str(last_ms // unit_ms)) != digit_count:
            continue
        digits = f"lpad((time_ms // {unit_ms})::VARCHAR, {digit_count}, '0')"
        is_date = f"year(try_strptime({digits}, '{pattern}')) BETWEEN 1990 AND 2068"
        if not connection.execute(
            f"SELECT 1 FROM staged WHERE (time_ms % {unit_ms} = 0 AND {is_date}) IS NOT true "
            "LIMIT 1"
        ).fetchall():
            return pattern
    return None
