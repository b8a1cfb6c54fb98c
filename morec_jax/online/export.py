"""Served traffic as a CSV file in the event schema."""

__lazy_modules__ = ["morec_jax.runs.manifest"]  # imports JAX

import csv
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from morec_jax.data.csv_output import escape_formula
from morec_jax.data.ids import id_texts
from morec_jax.data.prepared import load_dataset
from morec_jax.data.ranges import take_events
from morec_jax.data.store.event_store import open_run_store
from morec_jax.data.store.index import EventIndex
from morec_jax.errors import InputError, parse_path
from morec_jax.options import StoreOptions
from morec_jax.runs.manifest import Run

logger = logging.getLogger("morec_jax")

ROWS_PER_BATCH = 10_000
_TIME = "strftime('%Y-%m-%dT%H:%M:%fZ', {} / 1000.0, 'unixepoch')"
_AT_POSITION = "json_extract(body, '$.{}[' || ({}) || ']')"
_ANSWERED = f"""
SELECT e.user_id, item_id, {_TIME.format("time_ms")} AS timestamp, CAST(click AS INTEGER) AS click,
    watch_seconds, duration_seconds, rating, text, e.request_id,
    nullif(position, -1) AS position, session_id, propensity,
    iif(body IS NULL, NULL, {_AT_POSITION.format("explored", "position - 1")}) AS explored,
    json_extract(body, '$.model_step') AS model_step, 1 AS answered,
    nullif(event_type, '') AS event_type, value_json
FROM events e LEFT JOIN slates s ON s.request_id = e.request_id AND s.user_id = e.user_id
    AND position > 0 AND {_AT_POSITION.format("item_id", "max(position - 1, 0)")} = item_id
ORDER BY arrival
"""
_UNANSWERED = f"""
SELECT user_id, value, {_TIME.format("json_extract(body, '$.time_ms')")}, 0, ?, NULL, NULL, NULL,
    request_id, key + 1, NULL, {_AT_POSITION.format("propensity", "key")},
    {_AT_POSITION.format("explored", "key")}, json_extract(body, '$.model_step'), 0, NULL, NULL
FROM slates s, json_each(body, '$.item_id')
WHERE NOT EXISTS (
    SELECT 1 FROM events e
    WHERE e.user_id = s.user_id AND occasion = '#' || s.request_id AND item_id = value
)
"""
_VALUE_NAMES = "SELECT DISTINCT key FROM events, json_each(value_json) ORDER BY key"


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    unanswered: bool,
    options: StoreOptions,
) -> None:
    """Writes the whole file or none. The server may be running."""
    path, run_directory = parse_path(out, "out"), parse_path(run, "run")
    if path.exists() or path.suffix != ".csv":
        raise InputError(f"--out must be a new file whose name ends in .csv, not {out}.")
    with open_run_store(run_directory, options) as store:
        index = store.index
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export", dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            with temporary_path.open("w", encoding="utf-8", newline="") as file:
                rows = _read_rows(index, run_directory, unanswered)
                csv.writer(file).writerows(map(_escape_cell, row) for row in rows)
            temporary_path.rename(path)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror or error}.") from error
    logger.info("Wrote %s.", out)
    tables = "items", "profiles", "retired"
    if any(counts := [index.query(f"SELECT count(*) FROM {name}")[0][0] for name in tables]):
        logger.warning(
            "The file has events only. To retrain with the store's %d item(s), %d user profile(s) "
            "and %d retired item(s) too, run: morec train --data=%s --out=NEW_RUN",
            *counts,
            options.store or run,
        )


def _escape_cell(cell: Any) -> Any:
    """As `escape_formula`, but reversible: `'=1` gets a second quote, and readers remove one."""
    if type(cell) is not str:
        return cell
    unquoted = cell.lstrip("'")
    is_ambiguous = unquoted != cell and unquoted.lstrip().startswith(tuple("-+=@"))
    return f"'{cell}" if is_ambiguous else escape_formula(cell)


def _read_rows(index: EventIndex, run_directory: Path, unanswered: bool) -> Iterator[Any]:
    """The header, and then the rows."""
    dataset = load_dataset(run_directory / "data")
    with index.snapshot() as connection:
        cursor = connection.execute(_ANSWERED)
        header = [name for name, *_ in cursor.description]
        stored_names = [name for (name,) in connection.execute(_VALUE_NAMES)]
        value_names = [
            n for n in dict.fromkeys([*dataset.value_names, *stored_names]) if n not in header
        ]
        has_types = dataset.event_types or index.query(
            "SELECT 1 FROM events WHERE event_type <> '' LIMIT 1"
        )
        width = len(header) - (1 if has_types else 2)
        yield [*header[:width], *value_names]
        rows: Iterator[Any] = cursor
        if "click" not in dataset.feedback:
            rows = _imply_clicks(rows, header, Run.open(run_directory), index)
        if unanswered:
            watch_seconds = 0 if "watch_seconds" in dataset.feedback else None
            rows = chain(rows, connection.execute(_UNANSWERED, [watch_seconds]))
        for row in rows:
            values = json.loads(row[-1]) if row[-1] else {}
            yield [*row[:width], *map(values.get, value_names)]


def _imply_clicks(
    rows: Iterator[Any], header: list[str], run: "Run", index: EventIndex
) -> Iterator[Any]:
    """The rows with the clicks that their feedback implies: beside a 0, no click reads as 0."""
    dataset, reward = run.dataset, run.builder.statistics.reward
    if reward.has_weights:  # they define the feedback without a click
        yield from rows
        return
    item_seconds = dict(
        zip(id_texts(dataset.items.ids), dataset.item_duration_seconds, strict=True)
    )
    for item_id, features in index.list_items(0):
        if seconds := json.loads(features).get("duration_seconds"):
            item_seconds[item_id] = float(seconds)
    while batch := list(islice(rows, ROWS_PER_BATCH)):
        frame = pd.DataFrame(batch, columns=header, dtype=object)
        click, watched, duration = (
            frame[name].to_numpy(np.float32, na_value=np.nan)
            for name in ("click", "watch_seconds", "duration_seconds")
        )
        default = np.array([item_seconds.get(name, np.nan) for name in frame["item_id"]])
        events = replace(
            take_events(dataset.events, np.zeros(len(frame), int), np.ones(len(frame), int)),
            click=click,
            watch_seconds=watched,
            duration_seconds=np.where(duration > 0, duration, default),
        )
        frame["click"] = reward.compute_feedback(events).click.astype(int)
        yield from frame.to_numpy()
