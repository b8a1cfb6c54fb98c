"""A `Recommender` with the server's model, catalog and feedback."""

import os
import sys
from typing import Any, NoReturn, Self

import numpy as np

from morec_jax.data.ids import id_texts
from morec_jax.data.prepared import options_of
from morec_jax.data.store.event_store import (
    EventStore,
    create_event_records,
    open_run_store,
    read_feature_records,
    read_feedback,
)
from morec_jax.data.store.index import get_max_due_ms, list_retired_items
from morec_jax.features.stored_histories import StoredHistories, StoreView
from morec_jax.inference.policy import Policy, load_policy, restore_policy
from morec_jax.inference.recommender import Recommender
from morec_jax.options import StoreOptions
from morec_jax.runs.manifest import Run
from morec_jax.runs.published import Models


def load_published_policy(run: Run, models: Models, step: int) -> Policy:
    if step == models.offline_step:
        return load_policy(run)
    with models.open_checkpoint(step) as checkpoint:
        return restore_policy(run, *checkpoint)


class ServedRecommender(Recommender):
    """For batch work. Its slates are not recorded and never explore; its updates are stored."""

    max_user_events = sys.maxsize
    _histories: StoredHistories

    def __init__(
        self, run: Run, policy: Policy, step: int, store: EventStore, view: StoreView
    ) -> None:
        self.step, self.store, self._view = step, store, view
        super().__init__(run, policy)
        self._read_catalog()

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A ServedRecommender holds database connections and cannot be pickled. Call "
            "ServedRecommender.load in each process."
        )

    def _create_histories(self) -> StoredHistories:
        statistics = self._builder.statistics
        return StoredHistories(self._dataset, statistics, self._view, self.max_user_events)

    @classmethod
    def load(
        cls, run: str | os.PathLike[str], kafka_config: str = "", store: str | os.PathLike[str] = ""
    ) -> Self:
        """Opens a run on an event store, with its latest fine-tuned model, if it has one."""
        opened = Run.open(run)
        options = StoreOptions(store=os.fspath(store), kafka_config=kafka_config)
        event_store = open_run_store(opened.path, options, create=not store)
        models = Models(opened, event_store)
        view = StoreView(event_store.index, opened.dataset, models.snapshot)
        step = models.current
        loaded = cls(opened, load_published_policy(opened, models, step), step, event_store, view)
        sql = "SELECT coalesce(max(time_ms), 0) FROM events WHERE time_ms <= ?"
        loaded._advance_clock(event_store.index.query(sql, get_max_due_ms())[0])
        return loaded

    def observe(self, events: Any, users: Any = None) -> None:
        """Adds events and user features to the store, as /feedback and /users do."""
        dataset = self.run.dataset
        frame = read_feedback(events, dataset, self._builder.statistics.reward)
        if users is not None:
            self.store.write(read_feature_records(users, "users", options_of(dataset)))
        self.store.write(create_event_records(frame))
        self._advance_clock(frame["time_ms"])

    def add_items(self, items: Any) -> None:
        """Adds items to the store, as /items does."""
        self.store.write(read_feature_records(items, "items", options_of(self.run.dataset)))
        self._read_catalog()

    def retire_items(self, item_ids: Any) -> None:
        """Retires items in the store, as /items/retire does."""
        self.store.retire_items(
            id_texts(self._dataset.items.ids[self.find_items(item_ids, "item")])
        )
        self._read_catalog()

    def _read_catalog(self) -> None:
        retired_ids = list_retired_items(self.store.index.query, self._dataset.retired_item_ids)
        with self._lock:
            self._append_items(self._view.read_items())
            retired = self._histories.items.find(retired_ids)
            self._offer(np.setdiff1d(np.arange(len(self._dataset.items)), retired))

    def _advance_clock(self, event_times_ms: Any) -> None:
        times = np.asarray(event_times_ms, np.int64)
        is_due = times <= get_max_due_ms()
        self._histories.now_ms = int(times.max(initial=self._histories.now_ms, where=is_due))
