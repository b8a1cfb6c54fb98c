"""Converts a format 1 `online` directory, which holds one run's tokens, to a format 2 store."""

import functools
import hashlib
import json
import math
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from morec_jax.data.ids import id_texts
from morec_jax.data.log import PAD
from morec_jax.data.manifests import check_version, read_manifest, write_manifest
from morec_jax.data.prepared import load_dataset
from morec_jax.data.readers.tables import DURATION
from morec_jax.data.store.database import FORMAT_VERSION, StorageError
from morec_jax.data.store.index import SCHEMA
from morec_jax.data.store.stream import Record
from morec_jax.data.tokens import BUCKET_LABEL, LONG_VIDEO

VOCABULARY_V1 = "vocabulary_v1.json"
_EVENT_COLUMNS_V1 = (
    "arrival, user_id, occasion, item_id, request_id, time_ms, latest_ms, click, watch_seconds, "
    "duration_seconds, rating, text, request, session, position, propensity, weight"
)
# One transaction. The indexes and the trigger would otherwise follow their renamed tables.
_MIGRATE_INDEX = f"""
BEGIN IMMEDIATE;
DROP TRIGGER IF EXISTS on_change; DROP INDEX by_time; DELETE FROM users;
ALTER TABLE events RENAME TO events_v1; ALTER TABLE items RENAME TO items_v1;
ALTER TABLE profiles RENAME TO profiles_v1;
{SCHEMA};
INSERT INTO events ({_EVENT_COLUMNS_V1}, event_type, session_id)
    SELECT {_EVENT_COLUMNS_V1}, '', nullif(session, 0) FROM events_v1;
INSERT INTO users (user_id) SELECT user_id FROM events GROUP BY user_id ORDER BY min(arrival);
INSERT INTO items SELECT item_id, decode_row('items', body) FROM items_v1;
INSERT INTO item_updates SELECT 1, item_id FROM items_v1 ORDER BY number;
INSERT INTO profiles
    SELECT user_id, decode_row('users', json_object('tokens', json(tokens))), 1 FROM profiles_v1;
DROP TABLE events_v1; DROP TABLE items_v1; DROP TABLE profiles_v1;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT
"""


def compute_run_id(run_directory: Path) -> str:
    """A hash of the run's log and settings, as its manifest stores them."""
    manifest = json.loads((run_directory / "run.json").read_bytes())
    identity = json.dumps([manifest["data_fingerprint"], manifest["settings"]], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


def decode_features(
    tokens: Iterable[int],
    vocabulary: Sequence[Sequence[str]],
    categories: Sequence[str] = (),
    duration_seconds: float | None = None,
) -> dict[str, Any]:
    """Raw features that encode to `tokens`. A bucket gives a number at its edge."""
    features: dict[str, Any] = {}
    for name, label in (vocabulary[token] for token in tokens if token != PAD):
        if bucket := BUCKET_LABEL.fullmatch(label):
            low, high = map(float, bucket.groups())
            features[name] = repr(low if low > -math.inf else high - max(1, abs(high) / 2))
        else:
            features.setdefault(name, []).append(label)
    if duration_seconds is not None and duration_seconds > 0:
        features.pop(LONG_VIDEO, None)  # derived from the duration
        features[DURATION] = repr(duration_seconds)
    return features | ({"category": list(categories)} if categories else {})


def _decode_row(vocabulary: dict[str, Any], kind: str, row: Record) -> dict[str, Any]:
    if kind == "items" and row["item_id"] in vocabulary["item_ids"]:
        return {}  # format 1 ignored the posted features of the run's own items
    categories = [vocabulary["tag_names"][tag] for tag in row.get("tags", ()) if tag != PAD]
    return decode_features(row["tokens"], vocabulary[kind], categories, row.get(DURATION))


def create_record_upgrader(directory: Path) -> Callable[[Record], Record]:
    """Records are converted as they are read, because a Kafka topic cannot be rewritten."""

    @functools.cache
    def read_vocabulary() -> dict[str, Any]:
        return read_manifest(directory / VOCABULARY_V1, FORMAT_VERSION)[1]

    def upgrade_record(record: Record) -> Record:
        if record.pop("format_version") > 1:
            return record
        for row in record.get("rows", ()):
            if "tokens" in row:
                row["features"] = _decode_row(read_vocabulary(), record["kind"], row)
            elif row.get("session"):
                row["session_id"] = str(row["session"])  # an integer id is its own hash
        return record | {"is_v1": True} if record["kind"] == "items" else record

    return upgrade_record


def migrate_store_v1(directory: Path, store_id: str) -> None:
    """Every step can be repeated, so an interrupted migration completes on the next open."""
    dataset = load_dataset(directory.parent / "data")
    vocabulary: dict[str, Any] = {
        "items": dataset.items.vocabulary,
        "users": dataset.users.vocabulary,
        "tag_names": dataset.items.tag_names,
        "item_ids": dict.fromkeys(id_texts(dataset.items.ids), 1),
    }
    write_manifest(directory / VOCABULARY_V1, FORMAT_VERSION, vocabulary)

    def decode_row(kind: str, body: str) -> str:
        return json.dumps(_decode_row(vocabulary, kind, json.loads(body)))

    if (index_path := directory / "server.sqlite").exists():
        try:
            with closing(sqlite3.connect(index_path)) as connection:
                [(version,)] = connection.execute("PRAGMA user_version")
                check_version(version, FORMAT_VERSION, index_path)
                connection.create_function("decode_row", 2, decode_row)
                if version == 1:
                    connection.executescript(_MIGRATE_INDEX)
        except sqlite3.DatabaseError as error:
            raise StorageError(f"Cannot migrate {index_path}: {error}.") from error
    for path in directory.glob("trainer.sqlite*"):  # the trainer copies server.sqlite again
        path.unlink()
    owners = {"run_id": compute_run_id(directory.parent), "store_id": store_id}
    for path in directory.glob("models/[0-9]*/model.json"):
        write_manifest(path, FORMAT_VERSION, read_manifest(path, FORMAT_VERSION)[1] | owners)
