"""The Parquet column types that DuckDB does not recover from a file's schema."""

import base64
import struct

from morec_jax.data.readers.database import Connection

_ARROW_DURATION = 18  # in the union `Type` of Arrow's Schema.fbs
_TICKS_PER_SECOND = (1, 10**3, 10**6, 10**9)  # by Arrow's `TimeUnit`


def read_conversions(connection: Connection, path_sql: str) -> dict[str, tuple[str, str]]:
    """For each column to convert: SQL with {} in place of the column, and the resulting type.

    Spark's INT96 timestamps are UTC instants, and an Arrow duration is stored as a plain integer.
    """
    int96_query = f"SELECT name FROM parquet_schema({path_sql}) WHERE type = 'INT96'"
    conversions = {
        name: ("timezone('UTC', {})", "TIMESTAMP WITH TIME ZONE")
        for (name,) in connection.execute(int96_query).fetchall()
    }
    for (encoded_schema,) in connection.execute(
        f"SELECT value FROM parquet_kv_metadata({path_sql}) WHERE key = 'ARROW:schema'"
    ).fetchall():
        try:
            durations = _parse_durations(base64.b64decode(encoded_schema))
        except (ValueError, IndexError, struct.error):
            raise OSError("its metadata ARROW:schema is damaged.") from None
        conversions |= {name: (f"{{}} / {ticks}", "DOUBLE") for name, ticks in durations.items()}
    return conversions


def _parse_durations(message: bytes) -> dict[str, int]:
    """The ticks per second of each duration field in an Arrow IPC schema message (FlatBuffers)."""

    def read(code: str, offset: int) -> int:
        return struct.unpack_from(f"<{code}", message, offset)[0]

    def follow(offset: int) -> int:
        return offset + read("I", offset)

    def find_field(table: int, index: int) -> int:
        """The offset of field `index` of `table`, or 0 if the field has its default value."""
        vtable, entry = table - read("i", table), 4 + 2 * index
        offset = read("H", vtable + entry) if entry < read("H", vtable) else 0
        return offset and table + offset

    root = follow(8 if message.startswith(b"\xff" * 4) else 4)
    fields = follow(find_field(follow(find_field(root, 2)), 1))  # Message.header.fields
    durations = {}
    for index in range(read("I", fields)):
        field = follow(fields + 4 + 4 * index)
        if read("B", find_field(field, 2)) == _ARROW_DURATION:
            name, unit = follow(find_field(field, 0)), find_field(follow(find_field(field, 3)), 0)
            ticks = _TICKS_PER_SECOND[read("H", unit) if unit else 1]
            durations[message[name + 4 : name + 4 + read("I", name)].decode()] = ticks
    return durations
