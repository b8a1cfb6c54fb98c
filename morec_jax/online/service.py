"""What the server does, apart from HTTP: slates, feedback, catalog changes and model swaps."""

import logging
import secrets
import threading
import time
from typing import Any

import numpy as np
import pandas as pd

from morec_jax.data.ids import id_texts
from morec_jax.data.log import FEEDBACK, PAD
from morec_jax.data.prepared import options_of
from morec_jax.data.readers.incremental import read_new_events
from morec_jax.data.store.directory import FOLDER
from morec_jax.data.store.ledger import SERVER_LEDGER, Ledger, feedback_rows
from morec_jax.data.store.stream import Record, Stream
from morec_jax.data.tokens import encode_features
from morec_jax.errors import InputError
from morec_jax.features.catalog import read_new_items
from morec_jax.online.engine import Engine, RecommendRequest, Slate
from morec_jax.online.messages import MAX_FEATURES, Described, Event, SlateRequest
from morec_jax.online.served import load_published_policy
from morec_jax.runs.manifest import Run
from morec_jax.runs.published import Models

logger = logging.getLogger("morec_jax")

ROWS_PER_RECORD = 100
TEXT_PER_RECORD = 60_000  # characters; a record then stays under Kafka's usual 1 MB


class Service:
    """Its methods block, and may run in several threads at once."""

    def __init__(self, run: Run, stream: Stream, epsilon: float) -> None:
        self.run, self._stream, self._epsilon = run, stream, epsilon
        self.ledger, self._models = Ledger(run.path / FOLDER / SERVER_LEDGER, stream), Models(run)
        self._swapping = threading.Lock()
        step = self._models.current
        policy = load_published_policy(self.run, self._models, step)
        self.ledger.catch_up()
        self.engine = Engine(run, policy, step, self.ledger, epsilon)

    def refresh(self) -> None:
        """Swaps in a new engine if the model or catalog changed. The old one serves until then."""
        with self._swapping:
            step = self._models.current
            self._follow_catalog()  # first, so that it does not depend on a model that may not load
            if step != self.engine.step:
                policy = load_published_policy(self.run, self._models, step)
                self.engine = Engine(self.run, policy, step, self.ledger, self._epsilon)
                logger.info("Serving the model of step %d.", step)

    def _follow_catalog(self) -> None:
        self.ledger.catch_up()
        if self.ledger.catalog_version != (old := self.engine).catalog_version:
            self.engine = Engine(self.run, old.policy, old.step, self.ledger, self._epsilon)

    def roll_back(self) -> None:
        self._models.withdraw(self.engine.step)
        self.refresh()

    def recommend(self, requests: list[SlateRequest]) -> list[Record | Exception]:
        engine, now_ms = self.engine, time.time_ns() // 10**6
        validated, answers = dict[int, RecommendRequest](), dict[int, Record | Exception]()
        for row, request in enumerate(requests):
            try:
                validated[row] = engine.validate_request(request, now_ms)
            except InputError as error:
                answers[row] = error
        slates, records = engine.slates(list(validated.values())) if validated else [], []
        for (row, query), slate in zip(validated.items(), slates, strict=True):
            request_id = f"r{now_ms:011x}{secrets.token_hex(8)}"  # in time order, for the index
            answers[row] = _response(request_id, slate, engine.step)
            records.append(_slate_record(request_id, query, slate, engine.step))
        self._stream.append(records, durable=False)
        return [answers[row] for row in range(len(requests))]

    def record_feedback(self, requests: list[list[Event]]) -> list[int | Exception]:
        """Stores each request wholly, or refuses it wholly; gives the number of its events."""
        answers: list[int | Exception] = list(map(len, requests))
        try:
            records = self._feedback_records(requests)
        except InputError:
            records = []
            for row, events in enumerate(requests):
                try:
                    records += self._feedback_records([events])
                except InputError as error:
                    answers[row] = error
        self._stream.append(records, durable=True)
        self.ledger.catch_up()
        return answers

    def set_profiles(self, users: list[Any]) -> None:
        dataset = self.run.dataset
        ids, tokens = encode_features(_frame(users), dataset.users, "user_id", options_of(dataset))
        self._store("users", _rows(user_id=ids, tokens=tokens))

    def add_items(self, items: list[Any]) -> None:
        ids, tokens, tags, seconds = read_new_items(_frame(items), self.run.dataset)
        seconds = np.where(np.isnan(seconds), None, seconds)  # type: ignore[call-overload]
        self._store("items", _rows(item_id=ids, tokens=tokens, tags=tags, duration_seconds=seconds))

    def retire_items(self, item_ids: list[Any]) -> None:
        self.engine.find_items(item_ids, "item")
        self._store("retired", _rows(item_id=id_texts(item_ids)))

    def _store(self, kind: str, rows: list[Record]) -> None:
        self._stream.append(_records(kind, rows), durable=True)
        with self._swapping:
            self._follow_catalog()

    def _feedback_records(self, requests: list[list[Event]]) -> list[Record]:
        sent = []
        for events in requests:
            is_bare = all(getattr(event, name) is None for event in events for name in FEEDBACK)
            sent += [vars(event) | {"click": 1.0} if is_bare else vars(event) for event in events]
        if not sent:
            return []
        frame = pd.DataFrame(sent)
        for name in ("user_id", "item_id", "request_id", "session_id"):
            frame[name] = id_texts([row[name] for row in sent])
        request_ids = frame["request_id"].to_numpy(object)
        frame = frame.dropna(axis="columns", how="all")
        new, histories = read_new_events(frame, self.run.dataset), self.engine.histories
        new |= {
            "request_id": request_ids,
            "is_newcomer": histories.users.find(new["user_id"]) == PAD,
        }
        if new["time_ms"].min() <= histories.log_end_ms:
            is_logged = histories.are_known(new | {"item": histories.items.find(new["item_id"])})
            is_logged &= new["time_ms"] <= histories.log_end_ms
            new = {name: column[~is_logged] for name, column in new.items()}
        return _records("feedback", feedback_rows(new))


def keep_fresh(service: Service, stop: threading.Event, seconds: float) -> None:
    """Looks for a new model until `stop`. A failure is reported once, and the old model stays."""
    complaint = ""
    while not stop.wait(seconds):
        try:
            service.refresh()
            complaint = ""
        except Exception as error:  # if this thread ended, no model would be swapped in again
            if str(error) != complaint:
                logger.warning("Still serving step %d: %s", service.engine.step, error)
            complaint = str(error)


def _response(request_id: str, slate: Slate, step: int) -> Record:
    items = _rows(
        item_id=slate.item_ids,
        score=slate.scores,
        propensity=slate.propensities,
        explored=slate.explored,
    )
    return {"request_id": request_id, "items": items, "model_step": step}


def _slate_record(request_id: str, query: RecommendRequest, slate: Slate, step: int) -> Record:
    return {
        "kind": "slate",
        "request_id": request_id,
        "user_id": query.user_id,
        "time_ms": query.time_ms,
        "model_step": step,
        "item_id": list(map(str, slate.item_ids.tolist())),
        "explored": slate.explored.tolist(),
        "propensity": slate.propensities.tolist(),
        "weight": slate.weights.tolist(),
    }


def _frame(rows: list[Described]) -> pd.DataFrame:
    records = [row.model_dump() for row in rows]
    if len(set().union(*records)) > MAX_FEATURES:
        raise InputError(f"The rows name more than {MAX_FEATURES} features.")
    return pd.DataFrame(records, dtype=object)


def _rows(**columns: np.ndarray) -> list[Record]:
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in values]


def _records(kind: str, rows: list[Record]) -> list[Record]:
    records: list[Record] = []
    characters = 0
    for row in rows:
        characters += (length := len(row.get("text", "")))
        if (
            not records
            or characters > TEXT_PER_RECORD
            or len(records[-1]["rows"]) == ROWS_PER_RECORD
        ):
            records.append({"kind": kind, "rows": []})
            characters = length
        records[-1]["rows"].append(row)
    return records
