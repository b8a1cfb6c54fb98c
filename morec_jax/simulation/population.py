"""A group of users living through days: visits, sessions and nights."""

import copy
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from morec_jax.ops.padding import in_batches
from morec_jax.simulation.catalog import build_catalog
from morec_jax.simulation.dynamics import NOISE, Response, respond_batch
from morec_jax.simulation.users import draw_users
from morec_jax.simulation.worlds import MAX_SLATES, SLATE_SIZE, World

DAY = 86_400
HOUR = 3_600
DAY_ZERO = 1_735_689_600  # 2025-01-01 UTC: logs end here and trials begin here
SCROLL_SECONDS = 2
BURN_IN_DAYS = 14


class Cohort(IntEnum):
    """Groups that share no user and no id, even under the same seed."""

    LOG = 0
    TRIAL = 1


class _Draw(IntEnum):
    USERS = 0
    VISIT = 1
    POLICY = 2
    RESPONSE = 3
    NIGHT = 4


class Slates(NamedTuple):
    """A policy's answer for B users."""

    items: np.ndarray  # [B, K]
    propensity: np.ndarray | None = None  # [B, K]


class Round(NamedTuple):
    """One slate for each of the B users in session, and their feedback."""

    day: int
    turn: int  # slates earlier in the session
    rows: np.ndarray  # [B] rows of the population
    slates: Slates
    click: np.ndarray  # [B, K]
    watch_ratio: np.ndarray  # [B, K]
    watch_seconds: np.ndarray  # [B, K]
    timestamp: np.ndarray  # [B, K]


# (population, rows [B], Unix seconds [B], generator) -> slates
Chooser = Callable[["Population", np.ndarray, np.ndarray, np.random.Generator], Slates]


class Population:
    """Mutable state of a cohort.

    A user's noise depends only on the seed, the day and the turn, never on who else is in
    session, so copies that meet different policies share their random numbers.
    """

    def __init__(self, world: World, size: int, seed: int, cohort: Cohort, first_day: int = 0):
        self.world = world
        self.catalog = build_catalog(world)
        self.cohort = cohort
        self.ids = cohort * 10**9 + np.arange(size)
        self.first_day = self.day = first_day
        self._seed = [seed, world.seed, cohort]
        self.users = draw_users(world, size, self._rng(_Draw.USERS))
        self._respond = partial(
            respond_batch, *jax.device_put((world.behaviour, self.catalog.items))
        )

    def __len__(self) -> int:
        return len(self.ids)

    def copy(self) -> "Population":
        twin = copy.copy(self)
        twin.users = copy.deepcopy(self.users)
        return twin

    def fork(self, seed: int) -> "Population":
        """The same users in the same state, with another future."""
        twin = self.copy()
        twin._seed = [*self._seed, seed + 1]
        return twin

    def return_chance(self) -> np.ndarray:
        """Each user's chance of a visit today."""
        b, users = self.world.behaviour, self.users
        logit = b.return_bias + users.habit + b.return_effect * np.tanh(users.satisfaction)
        return 1 / (1 + np.exp(-logit))

    def visits(self) -> tuple[np.ndarray, np.ndarray]:
        """Who visits today [U], and when each user would arrive [U]."""
        rng = self._rng(_Draw.VISIT)
        visiting = rng.random(len(self)) < self.return_chance()
        # Even the longest session ends before midnight.
        return visiting, DAY_ZERO + self.day * DAY + rng.integers(6 * HOUR, 21 * HOUR, len(self))

    def show(self, rows: np.ndarray, slates: np.ndarray, turn: int) -> Response:
        """Show `slates` [B, K] to the users in `rows` and update their state."""
        noise = self._rng(_Draw.RESPONSE, turn).random((len(self), NOISE), np.float32)
        users, response = map_chunks(
            self._respond, self.users.take(rows), slates.astype(np.int32), noise[rows]
        )
        for field, updated in zip(self.users, users, strict=True):
            field[rows] = updated
        return response._replace(leaves=response.leaves | (turn + 1 >= MAX_SLATES))

    def sleep(self) -> None:
        """Move to the next day: interests drift and memories fade."""
        b, users = self.world.behaviour, self.users
        drift = self._rng(_Draw.NIGHT).standard_normal(users.short_term.shape, np.float32)
        kept = b.interest_kept_overnight
        self.users = users._replace(
            short_term=kept * users.short_term + b.interest_drift * (1 - kept**2) ** 0.5 * drift,
            boredom=b.boredom_kept_overnight * users.boredom,
            staleness=b.staleness_kept_overnight * users.staleness,
            satisfaction=b.satisfaction_kept_overnight * users.satisfaction,
        )
        self.day += 1

    def live(self, choose: Chooser, days: int, all_visit_first: bool = False) -> Iterator[Round]:
        """Live through `days` days, yielding each round before the next is chosen."""
        for day in range(days):
            visiting, arrival = self.visits()
            rows = np.flatnonzero(visiting | (all_visit_first and day == 0))
            yield from self._sessions(choose, rows, arrival[rows])
            self.sleep()

    def _sessions(self, choose: Chooser, rows: np.ndarray, clock: np.ndarray) -> Iterator[Round]:
        turn = 0
        while len(rows):
            slates = choose(self, rows, clock, self._rng(_Draw.POLICY, turn))
            click, ratio, leaves = self.show(rows, slates.items, turn)
            seconds = ratio * self.catalog.items.duration[slates.items]
            spent = SCROLL_SECONDS + np.ceil(seconds).astype(np.int64)
            ends = clock[:, None] + spent.cumsum(axis=1)
            yield Round(self.day, turn, rows, slates, click, ratio, seconds, ends - spent)
            rows, clock, turn = rows[~leaves], ends[~leaves, -1], turn + 1

    def _rng(self, draw: _Draw, turn: int = 0) -> np.random.Generator:
        return np.random.default_rng([*self._seed, draw, self.day - self.first_day, turn])


def map_chunks(function: Callable[..., Any], *trees: Any) -> Any:
    """Applies a jitted `function` to pytrees of NumPy rows, in batches of one size."""
    count = len(jax.tree.leaves(trees)[0])
    return in_batches(lambda rows: function(*jax.tree.map(lambda x: x[rows], trees)), count, (256,))


_SESSION_IDS_PER_COHORT = 10**12


def event_table(population: Population, rounds: Sequence[Round]) -> pd.DataFrame:
    """One row per impression, in time order. `propensity` is there if every round has it."""
    parts = [_columns(population, one) for one in rounds or [_empty_round()]]
    columns = {
        name: np.concatenate([part[name] for part in parts])
        for name in parts[0]
        if all(name in part for part in parts)
    }
    order = np.argsort(columns["timestamp"], kind="stable")
    return pd.DataFrame({name: values[order] for name, values in columns.items()})


def _columns(population: Population, one: Round) -> dict[str, np.ndarray]:
    items, propensity = one.slates
    session = (one.day - population.first_day) * len(population) + one.rows[:, None]
    session += population.cohort * _SESSION_IDS_PER_COHORT
    columns = {
        "user_id": population.ids[one.rows, None],
        "item_id": items,
        "timestamp": one.timestamp,
        "click": one.click.astype(np.int8),
        "watch_seconds": one.watch_seconds,
        "duration_seconds": population.catalog.items.duration[items],
        "request_id": session * MAX_SLATES + one.turn,
        "position": np.arange(SLATE_SIZE),
        "session_id": session,
    }
    if propensity is not None:
        columns["propensity"] = propensity
    return {name: np.broadcast_to(x, items.shape).ravel() for name, x in columns.items()}


def _empty_round() -> Round:
    """Gives a period without visits the usual columns."""
    whole, real = np.empty((0, SLATE_SIZE), np.int64), np.empty((0, SLATE_SIZE), np.float32)
    return Round(0, 0, whole[:, 0], Slates(whole, real), whole, real, real, whole)
