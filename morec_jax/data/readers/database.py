"""DuckDB connections, and the quoting that keeps users' text out of SQL."""

import functools
import glob
import os
from pathlib import Path

import duckdb

from morec_jax.errors import InputError

Connection = duckdb.DuckDBPyConnection


def connect(scratch: Path | None = None, memory_gb: float = 4.0) -> Connection:
    """A private database that spills into `scratch` and never downloads an extension."""
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "memory_limit": f"{int(memory_gb * 1000)}MB",
            "temp_directory": str(scratch / "spill") if scratch else "",
        }
    )
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def shared_cursor() -> Connection:
    """A connection for small, frequent reads from any thread; opening a database takes 15 ms."""
    return _shared(os.getpid()).cursor()


@functools.cache
def _shared(process: int) -> Connection:
    return connect()


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def path_literal(path: Path) -> str:
    """A path that DuckDB's readers take as one local file, whatever characters it holds."""
    text = str(path.absolute())
    if os.sep == "\\" or "\\" not in text:
        return literal(glob.escape(text))
    # DuckDB splits a glob pattern at backslashes, and takes it literally only if nothing matches.
    if glob.escape(text) != text and glob.glob(text.replace("\\", "/")):  # noqa: PTH207
        raise InputError(f"{path} has a backslash and matches other files as a glob. Rename it.")
    return literal(text)
