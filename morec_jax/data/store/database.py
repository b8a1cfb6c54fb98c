"""SQLite files that several threads and processes share."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from morec_jax.data.manifests import check_version
from morec_jax.errors import MorecError

FORMAT_VERSION = 1  # of everything in a run's online folder, and of the stream's records
BUSY_SECONDS = 20


class StorageError(MorecError):
    """The stream or a file could not be read or written. The same call may work later."""


class Database:
    """Each thread has its own connection, so that reading never waits for writing."""

    def __init__(self, path: Path, schema: str) -> None:
        self._path, self._local = path, threading.local()
        with FileLock(path.with_name(".lock")), self._connection() as connection:
            [(version,)] = connection.execute("PRAGMA user_version")
            check_version(version, FORMAT_VERSION, path)
            if not version:
                connection.executescript(
                    f"PRAGMA journal_mode = WAL; {schema}; PRAGMA user_version = {FORMAT_VERSION}"
                )
            else:
                connection.executescript(schema)  # adds the tables that an earlier release lacked

    def query(self, sql: str, *arguments: Any) -> list[Any]:
        with self._connection() as connection:
            return connection.execute(sql, arguments).fetchall()

    @contextmanager
    def transaction(self, durable: bool = False) -> Iterator[sqlite3.Connection]:
        """All or nothing. It survives a killed process; if `durable`, a power cut too."""
        with self._connection() as connection, connection:
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def sync(self) -> None:
        """Makes all that has been committed durable. No writer waits for it."""
        with self._connection(), Path(f"{self._path}-wal").open("r+b") as journal:
            os.fsync(journal.fileno())

    @contextmanager
    def snapshot(self) -> Iterator[sqlite3.Connection]:
        """For queries that must all see the same rows."""
        with self._connection() as connection, connection:
            connection.execute("BEGIN")
            yield connection

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            if not hasattr(self._local, "connection"):
                self._local.connection = sqlite3.connect(self._path, timeout=BUSY_SECONDS)
            yield self._local.connection
        except (sqlite3.DatabaseError, OSError) as error:
            raise StorageError(f"Cannot use {self._path.name}: {error}.") from error
