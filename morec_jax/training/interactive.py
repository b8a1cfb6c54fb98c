"""RL-Rec's interactive training: epsilon-greedy episodes against the log, in a replay buffer."""

from collections import deque
from collections.abc import Generator
from typing import Any

import jax
import numpy as np

from morec_jax.data.log import PAD, EventLog
from morec_jax.data.ranges import offsets_of, owners_of, reordered, take_events
from morec_jax.data.steps import Steps, cut_steps
from morec_jax.errors import InputError
from morec_jax.features.observations import Moments, Observations, moments_of_steps, seen_items
from morec_jax.features.transitions import Shard, make_outcomes
from morec_jax.inference.policy import Policy
from morec_jax.ops.padding import rounded_up
from morec_jax.training import parallel
from morec_jax.training.input_pipeline import CHUNK_UPDATES, InputPipeline


class ReplayEnvironment:
    """An episode for each user of `events`, from a random point of that user's history.

    A hit joins the history. A miss leaves the state as it was, since such logs record no misses.
    """

    def __init__(self, events: EventLog, random: np.random.Generator) -> None:
        first, self._end = events.user_offsets[:-1], events.user_offsets[1:]
        self._logged, self._user = events, owners_of(events.user_offsets)
        self._order = np.arange(len(events))
        self.next_row = random.integers(first, self._end)  # the events from here on are hidden

    @property
    def is_running(self) -> np.ndarray:
        return self.next_row < self._end

    @property
    def events(self) -> EventLog:
        """The log in the order in which the episodes have met its items."""
        return reordered(self._logged, self._order)

    def step(self, items: np.ndarray) -> np.ndarray:
        """Shows each user an item. Returns the row of `events` that each hit now has, else PAD."""
        is_hidden = np.arange(len(self._order)) >= self.next_row[self._user]
        matches = np.flatnonzero(is_hidden & (self._logged.item[self._order] == items[self._user]))
        users, earliest = np.unique(self._user[matches], return_index=True)
        found, place = matches[earliest], self.next_row[users]
        self._order[found], self._order[place] = self._order[place], self._order[found]
        rows = np.full(len(items), PAD)
        rows[users] = place
        self.next_row[users] += 1
        return rows


EPISODES, EPISODE_STEPS = 256, 100  # in one round
FIRST_EPSILON, LAST_EPSILON = 0.3, 0.05
BUFFER_ROUNDS = 4


class InteractivePipeline(InputPipeline):
    """Every second chunk of updates comes from the buffer, and the rest from the log, since a
    policy that has only its own hits to learn from seldom finds one."""

    def __init__(self, *arguments: Any) -> None:
        if jax.process_count() > 1:
            raise InputError("--interactive runs on one host only.")
        super().__init__(*arguments)
        self.bootstrap_share = 1.0
        self._buffer: deque[tuple[Shard, int]] = deque(maxlen=BUFFER_ROUNDS)
        self._random = np.random.default_rng(self._config.seed)
        self._progress = 0.0

    def iterate_chunks(self, start: int, stop: int) -> Generator[tuple[Shard, np.ndarray, int]]:
        for number, (shard, rows, count) in enumerate(super().iterate_chunks(start, stop)):
            self._progress = (start + number * CHUNK_UPDATES) / stop
            if self._buffer and number % 2:
                shard, transitions = self._buffer[self._random.integers(len(self._buffer))]
                rows = self._random.integers(transitions, size=rows.shape, dtype=np.int32)
            yield shard, rows, count

    def play(self, policy: Policy) -> float:
        """Adds a round of episodes to the buffer, and returns their mean reward."""
        training, builder, random = self._events, self._builder, self._random
        users = np.sort(random.permutation(training.users)[:EPISODES])
        events = take_events(training.dataset.events, training.start[users], training.end[users])
        environment = ReplayEnvironment(events, random)
        moments = moments_of_steps(events, cut_steps(events, 1), builder.statistics.has_requests)

        def observe(rows: np.ndarray) -> Observations:
            at = Moments(*(column[rows] for column in moments))
            profiles = training.dataset.users.tokens[users]
            return builder.build(environment.events, at, users, profiles)

        # [episodes, steps]: the row that the state stands before, the item, and the row it hit.
        before, shown, hit = np.full((3, len(users), EPISODE_STEPS), PAD)
        for step in range(EPISODE_STEPS):
            is_running = environment.is_running
            rows = np.minimum(environment.next_row, events.user_offsets[1:] - 1)
            shown[:, step] = self._act(policy, observe(rows), shown)
            before[:, step] = np.where(is_running, rows, PAD)
            hit[:, step] = environment.step(shown[:, step])
        episode, turn = np.nonzero((before != PAD) & (shown != PAD))
        if not len(episode):
            return 0.0
        hit, played = hit[episode, turn], environment.events
        rewards = np.asarray(self._label(played, cut_steps(played, 1)).rewards)[hit]
        rewards *= (hit != PAD)[:, None]
        shard = self._build_episode_shard(
            observe(before[episode, turn]), episode, shown[episode, turn], hit, rewards
        )
        self._buffer.append((parallel.replicate(shard), len(episode)))
        return float(rewards.sum() / len(users))

    def _act(self, policy: Policy, observations: Observations, shown: np.ndarray) -> np.ndarray:
        seen = seen_items(observations, self._builder.statistics.seen_window)

        def excluded(rows: np.ndarray) -> np.ndarray:
            return np.c_[shown[rows], seen(rows)] if seen else shown[rows]

        best = policy.slates(policy.states(observations), 1, 0.0, excluded=excluded).items[:, 0]
        epsilon = FIRST_EPSILON + (LAST_EPSILON - FIRST_EPSILON) * self._progress
        uniform = self._random.integers(len(self._builder.catalog), size=len(best))
        return np.where(self._random.random(len(best)) < epsilon, uniform, best)

    def _build_episode_shard(
        self,
        states: Observations,
        episode: np.ndarray,
        items: np.ndarray,
        hit: np.ndarray,
        rewards: np.ndarray,
    ) -> Shard:
        """The items shown go ahead of the histories, where no state reads them."""
        count = len(episode)
        observations = states._replace(
            item=np.r_[items.astype(np.int32), states.item],
            feedback=np.r_[states.feedback[hit], states.feedback],  # PAD finds the row of padding
            details=np.r_[states.details[hit], states.details],
            first=states.first + count,
            end=states.end + count,
        )
        offsets = np.arange(count + 1)
        steps = Steps(offsets, offsets[:-1], offsets_of(np.bincount(episode)), episode, episode)
        outcomes = make_outcomes(steps, rewards, np.ones(count), self._config)
        most = EPISODES * EPISODE_STEPS
        sizes = most + rounded_up(len(states.item), 1), most, rounded_up(len(states.user), 1)
        return self._assemble_shard(observations, outcomes, sizes)
