"""Recommends from a trained run, in the user's own ids."""

import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd

from morec_jax.config import MAX_SLATE_SIZE, checked
from morec_jax.data.ids import id_texts
from morec_jax.data.log import PAD
from morec_jax.data.readers.incremental import parse_times
from morec_jax.errors import InputError
from morec_jax.features.catalog import NewItems, append_items, read_new_items
from morec_jax.features.histories import Histories
from morec_jax.features.observations import ObservationBuilder, Observations, moments_at, seen_items
from morec_jax.inference.policy import Policy, load_policy
from morec_jax.runs.manifest import Run
from morec_jax.runtime import enable_compilation_cache

logger = logging.getLogger("morec_jax")

USERS_AT_ONCE = 2048  # whose histories are in memory together


class Recommender:
    """A user that it has never seen gets what it would show any newcomer with that profile."""

    def __init__(self, run: Run, policy: Policy | None = None) -> None:
        enable_compilation_cache()
        self.run, self._dataset, self._builder = run, run.dataset, run.builder
        self._policy, self._histories = policy or load_policy(run), self._create_histories()

    def _create_histories(self) -> Histories:
        return Histories(self._dataset, self._builder.statistics.has_negatives)

    @classmethod
    def load(cls, run: str | os.PathLike[str]) -> Self:
        """Opens a run folder. It knows every event of the log, the held-out periods included."""
        opened = Run.open(run)
        if any(opened.path.glob("online/models/*[0-9]")):
            logger.warning(
                "This is the offline model. For the fine-tuned one, with the served feedback, use "
                "morec_jax.online.served.ServedRecommender.load."
            )
        return cls(opened)

    def observe(self, events: Any, users: Any = None) -> None:
        """Adds events and user features, from frames or files. The run folder is not changed."""
        if users is not None:
            self._histories.set_profiles(users)
        self._histories.add(events)

    def add_items(self, items: Any) -> None:
        """Offers the items of a frame or file, each embedded from its features.

        An item that is already known keeps its features, and is offered again if it was retired.
        """
        new = read_new_items(items, self._dataset)
        self._append_items(new)
        self._offer(np.union1d(self._policy.offered, self._histories.items.find(new.ids)))

    def retire_items(self, item_ids: Any) -> None:
        """Stops recommending items. Events on them still count in their users' states."""
        self._offer(np.setdiff1d(self._policy.offered, self.find_items(item_ids, "item")))

    def recommend(
        self,
        user_ids: Any,
        k: int = 10,
        at: Any = None,
        sample: bool = True,
        retention_weight: float | None = None,
        candidates: Any = None,
        exclude_seen: bool | None = None,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """A slate for each user: rows of user_id, position (from 1), item_id, score, propensity.

        Only events before `at` (one time, or one per user) count; None is just after the latest
        known event. A slate is shorter than `k` only when no allowed item is left.
        """
        k = checked("k", k, int, low=1, high=MAX_SLATE_SIZE)
        weight = self._check_weight(retention_weight)
        seeds = np.random.default_rng(seed if seed is None else checked("seed", seed, int))
        allowed, window = self._allowed(candidates), self._seen_window(exclude_seen)
        users = _as_series(user_ids)

        items = np.full((len(users), k), PAD)
        scores, propensities = np.zeros((2, len(users), k))
        for rows, observations in self._observe_users(users, self._times(at, len(users))):
            items[rows], scores[rows], propensities[rows] = self._policy.slates(
                self._policy.states(observations),
                k,
                weight,
                seed=int(seeds.integers(2**32)) if sample else None,
                candidates=allowed,
                excluded=seen_items(observations, window),
            )
        user, place = np.nonzero(items != PAD)
        return pd.DataFrame(
            {
                "user_id": users.array.take(user),
                "position": place + 1,
                "item_id": self._dataset.items.ids[items[user, place]],
                "score": scores[user, place],
                "propensity": propensities[user, place],
            }
        )

    def score(self, pairs: pd.DataFrame, retention_weight: float | None = None) -> np.ndarray:
        """A score for each row's user_id and item_id; higher is better.

        With a timestamp column, each row is scored from the events before its time. An item that
        the run lacks scores as one of which nothing is known.
        """
        if not isinstance(pairs, pd.DataFrame) or not {"user_id", "item_id"} <= set(pairs.columns):
            raise InputError("score needs a DataFrame with the columns user_id and item_id.")
        weight = self._check_weight(retention_weight)
        times = self._times(pairs.get("timestamp"), len(pairs))
        keys = pd.DataFrame({"user": id_texts(pairs["user_id"]), "time": times})
        moment = keys.groupby(["user", "time"]).ngroup().to_numpy()
        first = np.unique(moment, return_index=True)[1]
        items, scores = self._histories.items.find(pairs["item_id"]), np.zeros(len(pairs))
        order = np.argsort(moment, kind="stable")
        for rows, observations in self._observe_users(keys["user"].iloc[first], times[first]):
            start, stop = np.searchsorted(moment, [rows.start, rows.stop], sorter=order)
            wanted = order[start:stop]
            states = self._policy.states(observations)
            scores[wanted] = self._policy.scores(
                states, moment[wanted] - rows.start, items[wanted], weight
            )
        return scores

    def explain(self, user_ids: Any, at: Any = None) -> pd.DataFrame:
        """The past items that the attention weighed: rows of user_id, item_id, events_ago (1 for
        the latest) and weight, the heaviest first for each user."""
        if not getattr(self.run.config, "attention", False):
            raise InputError(
                f"{self.run.config.model} has no attention over past items. Train --model=rl_rec."
            )
        users, length = _as_series(user_ids), self.run.config.history_length
        items, weights = np.full((len(users), length), PAD), np.zeros((len(users), length))
        for rows, observations in self._observe_users(users, self._times(at, len(users))):
            items[rows] = observations.gather(np.arange(len(observations.end)), length).history
            weights[rows] = self._policy.attention(observations)
        user, place = np.nonzero(items != PAD)
        order = np.lexsort((-weights[user, place], user))
        user, place = user[order], place[order]
        return pd.DataFrame(
            {
                "user_id": users.array.take(user),
                "item_id": self._dataset.items.ids[items[user, place]],
                "events_ago": length - place,
                "weight": weights[user, place],
            }
        )

    def _observe_users(
        self, users: pd.Series, times: np.ndarray
    ) -> Iterator[tuple[slice, Observations]]:
        for start in range(0, len(users), USERS_AT_ONCE):
            rows = slice(start, start + USERS_AT_ONCE)
            yield rows, self._observe(users.iloc[rows], times[rows])

    def _observe(self, user_ids: Any, times: np.ndarray) -> Observations:
        user, names = pd.factorize(id_texts(user_ids))
        if "" in names:
            raise InputError("A user_id is missing or empty.")
        histories = self._histories
        events = histories.events_of(names)
        moments = moments_at(events, user, times, self._dataset.session_gap_ms)
        return self._builder.build(events, moments, *histories.users_of(names))

    def _append_items(self, new: NewItems) -> None:
        self._dataset = append_items(self._dataset, new)
        self._builder = ObservationBuilder.create(
            self.run.config, self._dataset, self._builder.statistics
        )
        self._histories.set_items(self._dataset)

    def _offer(self, items: np.ndarray) -> None:
        self._policy = self._policy.offering(self._builder.catalog.arrays, items)

    def _allowed(self, candidates: Any) -> np.ndarray | None:
        """The candidates that are not retired, sorted."""
        if candidates is None:
            return None
        items, offered = np.unique(self.find_items(candidates, "candidate")), self._policy.offered
        if not len(items):
            raise InputError("candidates is empty. Leave it out to choose from the whole catalog.")
        return items[np.searchsorted(offered, items, "right") > np.searchsorted(offered, items)]

    def _seen_window(self, exclude_seen: bool | None) -> int:
        return self.run.seen_window if exclude_seen is None else bool(exclude_seen) * sys.maxsize

    def _times(self, at: Any, count: int) -> np.ndarray:
        times = (
            np.array(self._histories.now_ms + 1) if at is None else parse_times(at, self._dataset)
        )
        if times.ndim and len(times) != count:
            raise InputError(f"at has {len(times)} times for {count} users; give one, or one each.")
        return np.broadcast_to(times, count)

    @staticmethod
    def _check_weight(weight: float | None) -> float | None:
        return None if weight is None else checked("retention_weight", weight, float, high=1)

    def find_items(self, item_ids: Any, role: str) -> np.ndarray:
        ids = _as_series(item_ids)
        items = self._histories.items.find(ids)
        if len(unknown := ids[items == PAD]):
            raise InputError(
                f"{len(unknown)} {role}(s) are not in the catalog, such as {unknown.iloc[0]}."
            )
        return items


def _as_series(ids: Any) -> pd.Series:
    """One id or many, unchanged: Python values are not coerced to a common type."""
    if hasattr(ids, "dtype") and np.ndim(ids) == 1:
        return pd.Series(ids)
    values = pd.Series(list(ids) if pd.api.types.is_list_like(ids) else [ids], dtype=object)
    return values.infer_objects() if len(set(map(type, values))) == 1 else values
