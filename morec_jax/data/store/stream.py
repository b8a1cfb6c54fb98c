"""The event stream: an ordered log of slates, feedback, and changes to items and users."""

import json
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from morec_jax.data.manifests import check_version
from morec_jax.data.store.database import FORMAT_VERSION, Database
from morec_jax.errors import InputError

READ_RECORDS = 500

Record = dict[str, Any]  # with a "kind"; docs/serving.md lists them


class Stream(Protocol):
    def append(self, records: Sequence[Record], durable: bool) -> None:
        """Returns only once the records are stored, if `durable`. They may be stored twice."""

    def end(self) -> int:
        """The offset that the next record will have."""

    def read(self, offset: int) -> tuple[list[Record], int]:
        """Some records from `offset`, which is before the end, and the offset that follows them."""

    def close(self) -> None: ...


def encode(record: Record) -> str:
    versioned = {"format_version": FORMAT_VERSION, **record}
    return json.dumps(versioned, ensure_ascii=False, separators=(",", ":"))


def decode(text: str | bytes) -> Record:
    try:
        record = json.loads(text)
        version = record.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError("The event stream holds a record that morec did not write.") from None
    check_version(version, FORMAT_VERSION, "The event stream")
    return record


class FileStream:
    """The default back end: one SQLite file."""

    def __init__(self, path: Path) -> None:
        schema = "CREATE TABLE IF NOT EXISTS records (number INTEGER PRIMARY KEY, body TEXT)"
        self._database = Database(path, schema)
        self._turn = threading.Lock()  # SQLite's own writers wait by sleeping

    def append(self, records: Sequence[Record], durable: bool) -> None:
        bodies = [(encode(record),) for record in records]
        with self._turn, self._database.transaction(durable) as connection:
            connection.executemany("INSERT INTO records (body) VALUES (?)", bodies)

    def end(self) -> int:
        return self._database.query("SELECT coalesce(max(number), 0) FROM records")[0][0]

    def read(self, offset: int) -> tuple[list[Record], int]:
        sql = "SELECT number, body FROM records WHERE number > ? ORDER BY number LIMIT ?"
        rows = self._database.query(sql, offset, READ_RECORDS)
        self._database.sync()  # or a power cut could leave a reader's offset past the end
        return [decode(body) for _, body in rows], rows[-1][0]

    def close(self) -> None:
        """Every append has already been committed."""
