"""Held-out events with their users' histories, built once for any number of policies."""

from functools import cached_property

import numpy as np

from morec_jax.data.log import STARTS_REQUEST
from morec_jax.data.ranges import owners_of, spread, take_events
from morec_jax.data.rewards import is_positive
from morec_jax.data.splits import EventRange
from morec_jax.data.steps import Steps, cut_steps
from morec_jax.features.observations import (
    Moments,
    ObservationBuilder,
    Observations,
    moments_of_steps,
)

EQ_16_CLICK_WEIGHT = 0.3  # every model is evaluated on the paper's reward, whatever it trained on


def sample_users(held_out: EventRange, max_events: int) -> np.ndarray:
    """An even sample of the range's users, with about `max_events` events including history."""
    users = held_out.users
    event_count = np.sum(held_out.end[users] - held_out.dataset.events.user_offsets[users])
    return users[:: max(-(-int(event_count) // max_events), 1)]


class EvaluationSet:
    """The events of `users` up to the end of `held_out`. `rows` are those inside that range.

    Arrays are [events] unless marked.
    """

    def __init__(
        self, held_out: EventRange, builder: ObservationBuilder, users: np.ndarray
    ) -> None:
        self.dataset, self.builder, self.users = held_out.dataset, builder, users
        self.statistics, self.slate_size = builder.statistics, builder.config.slate_size
        history_start = self.dataset.events.user_offsets[users]
        self.events = events = take_events(self.dataset.events, history_start, held_out.end[users])
        self.start = events.user_offsets[:-1] + held_out.start[users] - history_start  # [users]
        # The range starts a step of its own, so that no slate straddles the cut.
        cuts = self.start[self.start < events.user_offsets[1:]]
        events.boundary[cuts] = np.maximum(events.boundary[cuts], STARTS_REQUEST)
        self.rows = spread(self.start, events.user_offsets[1:])
        self.user = owners_of(events.user_offsets)

    @cached_property
    def feedback(self) -> np.ndarray:
        return self.statistics.feedback.features(self.events)

    @cached_property
    def reward(self) -> np.ndarray:
        return self.statistics.feedback.reward(self.feedback, EQ_16_CLICK_WEIGHT)

    @cached_property
    def positive_rows(self) -> np.ndarray:
        return self.rows[is_positive(self.feedback[self.rows])]

    @cached_property
    def steps(self) -> Steps:
        return cut_steps(self.events, self.slate_size)

    @cached_property
    def moments(self) -> Moments:
        """[steps]: when each slate was selected."""
        return moments_of_steps(self.events, self.steps, self.statistics.has_requests)

    def observe_before(self, rows: np.ndarray) -> Observations:
        """What a policy knew when it selected the slate of each of the events `rows`."""
        step = np.searchsorted(self.steps.start, rows, side="right") - 1
        moments = Moments(*(column[step] for column in self.moments))
        profiles = self.dataset.users.tokens[self.users]
        return self.builder.build(self.events, moments, self.users, profiles)

    @cached_property
    def initial_observations(self) -> Observations:
        """[users]: at the start of the range."""
        return self.observe_before(self.start)


def sample_rows(rows: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(rows)[:count])
