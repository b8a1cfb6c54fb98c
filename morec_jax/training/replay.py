"""The experience pool of one round: recent served events, and a sample of the offline log."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
import pandas as pd

from morec_jax.data.ids import id_texts
from morec_jax.data.log import PAD, Dataset, EventLog
from morec_jax.data.ranges import offsets_of, owners_of, range_sums, spread
from morec_jax.data.splits import cut_dataset
from morec_jax.data.steps import Steps, cut_steps
from morec_jax.data.store.index import get_max_due_ms
from morec_jax.features.observations import ObservationBuilder
from morec_jax.features.stored_histories import MAX_USER_EVENTS, StoredHistories, StoreView
from morec_jax.features.transitions import Outcomes, Shard, make_outcomes
from morec_jax.ops.padding import pad_rows, rounded_up
from morec_jax.runs.published import Rollback
from morec_jax.training.input_pipeline import InputPipeline
from morec_jax.training.labeler import Labeler
from morec_jax.types import RETENTION

OFFLINE_EVENTS, MOST_EVENTS = 300_000, 3_000_000  # about so many are in memory
HELD_OUT_SHARE = 0.2  # of the users with new events; the later half of those events is held out
FEWEST_HELD_OUT = 20
CLOCK_EVENTS = 1000  # the present is the latest time among so many last arrivals
MIN_SHARD_ROWS = 1024


class Replay:
    """The events that arrived after the first `known` are new; the last `window` are replayed.

    Known events that have `changed` (arrival -> user) are new too, but are never held out.
    The events of `rollbacks` are inputs of states, but never training steps.
    """

    def __init__(
        self,
        dataset: Dataset,
        builder: ObservationBuilder,
        view: StoreView,
        known: int,
        changed: dict[int, str],
        window: int,
        random: np.random.Generator,
        rollbacks: Sequence[Rollback] = (),
    ) -> None:
        self._random, self._known, self._rollbacks = random, known, rollbacks
        self._oldest = max(view.index.event_count - window, view.snapshot.event_count)
        self._changed, self._builder = changed, builder
        histories = StoredHistories(dataset, builder.statistics, view, MAX_USER_EVENTS)
        names = self._choose_users(dataset, view, histories)
        index, profiles = histories.users_of(names)
        order = np.argsort(index)
        names, index = names[order], index[order]
        counts, served = histories.observed(names)
        events, source = histories.merged(histories.users.find(names), counts, served)
        self._arrival, self._weight = (
            np.pad(served[name], (0, 1))[source] for name in ("arrival", "weight")
        )
        times = served["time_ms"][np.argsort(served["arrival"])[-CLOCK_EVENTS:]]
        self.now_ms = times.max(initial=0, where=times <= get_max_due_ms())
        self._log_end_ms = histories.log_end_ms
        has_response = builder.statistics.reward.compute_feedback(events).has_response
        self.new_responses = has_response[self._arrival > known]

        # A log over every user, in which only the chosen ones have events.
        users = dataset.users
        self.num_users = len(users) + len(view.new_user_rows)
        lengths = np.zeros(self.num_users, np.int64)
        tokens = np.full((self.num_users, profiles.shape[1]), PAD, np.int32)
        lengths[index], tokens[index] = np.diff(events.user_offsets), profiles[order]
        offsets = offsets_of(lengths)
        start, end = offsets[:-1], offsets[1:]
        cut = end - self._held_out(offsets)
        self.holds_out = bool(np.any(cut < end))
        dataset = replace(
            dataset,
            events=replace(events, user_offsets=offsets),
            users=replace(users, ids=np.arange(self.num_users), tokens=tokens),
        )
        split = cut_dataset(dataset, cut, end)
        self.split = split._replace(training=replace(split.training, max_shard_count=1))
        self._rows = spread(start, cut)

    def _choose_users(
        self, dataset: Dataset, view: StoreView, histories: StoredHistories
    ) -> np.ndarray:
        """Those with events in the window, the latest first while they fit, and some of the log."""
        changed = np.array(list(self._changed.values()), object)
        active = pd.unique(np.r_[changed, view.index.list_active_users(self._oldest)])
        logged = np.diff(dataset.events.user_offsets)
        loads = np.append(logged, 0)[histories.users.find(active)] + histories.count_events(active)
        active = active[np.cumsum(loads) - loads < MOST_EVENTS]
        sample = self._random.permutation(np.flatnonzero(logged))
        sample = sample[np.cumsum(logged[sample]) - logged[sample] < OFFLINE_EVENTS]
        return np.union1d(active, id_texts(dataset.users.ids[sample]))

    def _held_out(self, offsets: np.ndarray) -> np.ndarray:
        """How many of each user's last events to hold out. No model has been trained on them."""
        is_new, start, end = self._arrival > self._known, offsets[:-1], offsets[1:]
        last_old = np.maximum.accumulate(np.where(is_new, -1, np.arange(len(is_new))))
        fresh = np.where(end > start, end - np.maximum(last_old[end - 1] + 1, start), 0)
        eligible = self._random.permutation(np.flatnonzero(fresh))
        chosen = eligible[: max(round(HELD_OUT_SHARE * len(eligible)), FEWEST_HELD_OUT)]
        held = np.zeros(len(fresh), np.int64)
        held[chosen] = -(-fresh[chosen] // 2)
        return held

    def build_shard(self, labeler: Labeler, max_coefficient: float) -> Shard:
        """Every step before the held-out events. Its sizes are powers of two, to compile seldom."""

        def label(events: EventLog, steps: Steps) -> Outcomes:
            outcomes = labeler(events, steps)
            rewards, is_served = np.array(outcomes.rewards), self._arrival[self._rows] > 0
            rewards[is_served & self._in_open_sessions(events, steps), RETENTION] = 0
            # Served events are on-policy but for exploration, so Eq. 22 takes the place of Eq. 20.
            weight = np.where(is_served, self._weight[self._rows], outcomes.weight)
            return make_outcomes(steps, rewards, weight, self._builder.config)

        def padded(array: np.ndarray) -> np.ndarray:
            return pad_rows(array, rounded_up(max(len(array), MIN_SHARD_ROWS), steps=1))

        shard, _ = InputPipeline(
            self.split.training, self._builder, label, max_coefficient
        ).build_shard(0)
        observations, outcomes = jax.tree.map(padded, (shard.observations, shard.outcomes))
        return shard._replace(observations=observations, outcomes=outcomes)

    def _in_open_sessions(self, events: EventLog, steps: Steps) -> np.ndarray:
        """[events]: whether the session is its user's last, and has not yet been idle for long."""
        ends = steps.session_events[1:]
        is_recent = (
            self.now_ms - events.time_ms[ends - 1] <= self.split.training.dataset.session_gap_ms
        )
        return (is_recent & np.isin(ends, events.user_offsets))[owners_of(steps.session_events)]

    def steps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The shard's new steps, all those in the window, and those of the offline log."""
        _, events = self.split.training.load_shard(0, 1)
        steps = cut_steps(events, self._builder.config.slate_size)
        arrival = self._arrival[self._rows]
        is_changed = np.logical_or.reduceat(np.isin(arrival, list(self._changed)), steps.start)
        is_unusable = events.item == PAD
        if self._log_end_ms <= (max_due_ms := get_max_due_ms()):
            is_unusable |= events.time_ms > max_due_ms
        for rollback in self._rollbacks:
            is_unusable |= (rollback.start_count < arrival) & (arrival <= rollback.end_count)
        arrival = np.maximum.reduceat(arrival, steps.start)
        is_usable = range_sums(is_unusable, steps.start, steps.offsets[1:]) == 0
        is_replayed = is_usable & (is_changed | (arrival > self._oldest))
        kinds = is_replayed & (is_changed | (arrival > self._known)), is_replayed, arrival == 0
        new, replayed, offline = map(np.flatnonzero, kinds)
        return new, replayed, offline
