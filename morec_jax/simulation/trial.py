"""Runs a policy on a fresh population of simulated users, and measures the outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from morec_jax.errors import InputError
from morec_jax.ops.diversity import HEAD_SHARE, category_coverage, intra_list_similarity
from morec_jax.simulation.dynamics import immediate_reward
from morec_jax.simulation.population import (
    BURN_IN_DAYS,
    Cohort,
    Population,
    Round,
    Slates,
    event_table,
)
from morec_jax.simulation.references import REFERENCES, logging_slates
from morec_jax.simulation.users import profile_table
from morec_jax.simulation.worlds import CATEGORIES, SLATE_SIZE, World, check_count, find_world

_Z95 = 1.959964


@dataclass(frozen=True, eq=False)
class Trial:
    """One arm: U users, D days, S slates of K items, C categories."""

    user_ids: np.ndarray  # [U]
    active: np.ndarray  # [U, D] bool; column 0 is day 1
    slates: np.ndarray  # [S, K] item ids
    slate_users: np.ndarray  # [S] index into user_ids
    totals: dict[str, np.ndarray]  # metric -> [U] sum of its mean in each of the user's slates
    category_counts: np.ndarray  # [U, C] impressions by main category, as in CATEGORIES
    interests: np.ndarray  # [U, C] softmax of true long-term interest
    catalog_size: int

    @property
    def slate_counts(self) -> np.ndarray:
        """Slates shown to each user [U]."""
        return np.bincount(self.slate_users, minlength=len(self.user_ids))

    @property
    def coverage(self) -> float:
        """Share of the catalog shown at least once."""
        return float(np.count_nonzero(np.bincount(self.slates.ravel())) / self.catalog_size)

    def per_user(self) -> pd.DataFrame:
        """A column per metric, indexed by user id, for intervals and t-tests.

        Means over impressions or slates are linearised (the delta method): a column's mean is
        the pooled metric, and its standard error allows for users of unequal activity.
        """
        counts = self.slate_counts
        columns = {}
        for metric, total in self.totals.items():
            pooled = total.sum() / counts.sum()
            columns[metric] = pooled + (total - pooled * counts) / counts.mean()
        if self.active.shape[1] >= 7:
            columns["d7_retention"] = self.active[:, 6]
        columns["active_days"] = self.active.sum(axis=1)
        return pd.DataFrame(columns, index=pd.Index(self.user_ids, name="user_id"), dtype=float)

    def summary(self) -> pd.DataFrame:
        """`metric, value, low, high`, with 95% intervals over users; coverage has none."""
        table = _intervals(self.per_user())
        table.loc["coverage"] = [self.coverage, np.nan, np.nan]
        return table.reset_index(names="metric")

    def retention_curve(self) -> pd.DataFrame:
        """`day, value, low, high`: the share of users active on each day, from day 1."""
        days = np.arange(1, self.active.shape[1] + 1)
        active = pd.DataFrame(self.active, columns=days, dtype=float)
        return _intervals(active).reset_index(names="day")


def _intervals(values: pd.DataFrame) -> pd.DataFrame:
    mean, margin = values.mean(), _Z95 * values.sem()
    return pd.DataFrame({"value": mean, "low": mean - margin, "high": mean + margin})


def measure(population: Population, rounds: Sequence[Round]) -> Trial:
    """Collect the rounds from day 1 of a trial, which is the first round's, up to today."""
    catalog, size, categories = population.catalog, len(population), len(CATEGORIES)
    rows = np.concatenate([one.rows for one in rounds])
    slates = np.concatenate([one.slates.items for one in rounds])
    click = np.concatenate([one.click.mean(axis=1) for one in rounds])
    ratio = np.concatenate([one.watch_ratio.mean(axis=1) for one in rounds])
    tags = catalog.tags[slates].astype(np.int8)
    in_tail = catalog.popularity <= np.quantile(catalog.popularity, 1 - HEAD_SHARE)
    per_slate = {
        "ctr": click,
        "view_seconds": np.concatenate([one.watch_seconds.mean(axis=1) for one in rounds]),
        "reward": immediate_reward(click, ratio),
        "ils": intra_list_similarity(tags),
        "ecc": category_coverage(tags, categories),
        "long_tail_share": in_tail[slates].mean(axis=1),
    }
    first_day = rounds[0].day
    active = np.zeros((size, population.day - first_day), bool)
    for one in rounds:
        active[one.rows, one.day - first_day] = True
    cells = (rows[:, None] * categories + tags[:, :, 0]).ravel()
    interests = np.exp(population.users.long_term)
    return Trial(
        user_ids=population.ids.copy(),
        active=active,
        slates=slates,
        slate_users=rows,
        totals={name: np.bincount(rows, values, size) for name, values in per_slate.items()},
        category_counts=np.bincount(cells, minlength=size * categories).reshape(size, -1),
        interests=interests / interests.sum(axis=1, keepdims=True),
        catalog_size=len(catalog),
    )


@runtime_checkable
class Policy(Protocol):
    """A recommender that sees only what a platform would record."""

    def observe(self, events: pd.DataFrame, users: pd.DataFrame | None = None) -> object:
        """Take in newer events, and the profiles of new users."""

    def recommend(self, user_ids: Any, k: int = ..., *, at: Any, seed: int) -> pd.DataFrame:
        """Return `user_id, position, item_id`: k rows per user, in the order of `user_ids`."""


def ask(
    policy: Policy,
    population: Population,
    rows: np.ndarray,
    at: np.ndarray,
    rng: np.random.Generator,
) -> Slates:
    """Get one round of slates from `policy`; raise InputError unless they can be shown."""
    user_ids = population.ids[rows]
    frame = policy.recommend(
        user_ids.copy(), k=SLATE_SIZE, at=at.copy(), seed=int(rng.integers(2**31))
    )
    names = ["user_id", "position", "item_id"]
    if not isinstance(frame, pd.DataFrame) or not set(names) <= set(frame.columns):
        raise InputError(f"recommend() must return a DataFrame with {', '.join(names)}.")
    if len(frame) != len(rows) * SLATE_SIZE:
        raise InputError(
            f"recommend() must return {SLATE_SIZE} rows per user; "
            f"got {len(frame)} rows for {len(rows)} users."
        )
    users, positions, items = (
        pd.to_numeric(frame[name], errors="coerce").to_numpy(float).reshape(-1, SLATE_SIZE)
        for name in names
    )
    if (users != user_ids[:, None]).any() or not (np.diff(positions, axis=1) > 0).all():
        raise InputError("recommend() must return rows in the order of user_ids, then position.")
    known = (items >= 0) & (items < len(population.catalog)) & (items == np.floor(items))
    if not known.all():
        raise InputError(
            f"recommend() returned item {frame['item_id'].iloc[int(np.argmin(known))]}, "
            f"which is not in the catalog of the world {population.world.name!r}."
        )
    repeats = (np.diff(np.sort(items, axis=1), axis=1) == 0).any(axis=1)
    if repeats.any():
        raise InputError(f"recommend() repeated an item for user {user_ids[repeats][0]}.")
    return Slates(items.astype(np.int64))


__all__ = ["Policy", "Trial", "run_trial"]


def run_trial(
    world: str | World, policy: str | Policy, users: int = 15_000, days: int = 14, seed: int = 0
) -> Trial:
    """Serve fresh users with `policy` for `days` days, after a warm-up under logging.

    Everyone visits on day 1. Arms with one seed share their users, warm-up and noise. A policy
    object keeps what it observes, so give each trial a fresh one.
    """
    world = find_world(world)
    check_count("users", users)
    check_count("days", days)
    check_count("seed", seed, least=0)
    if not (isinstance(policy, Policy) or (isinstance(policy, str) and policy in REFERENCES)):
        raise InputError(
            f"Unknown policy {policy!r}. Choose from: {', '.join(REFERENCES)}; "
            "or pass an object with observe() and recommend()."
        )
    warmed_up, history = _warm_up(world, users, seed)
    population = warmed_up.copy()
    if isinstance(policy, str):
        rounds = list(population.live(REFERENCES[policy](world), days, all_visit_first=True))
    else:
        profiles = profile_table(population.users, population.ids)
        policy.observe(event_table(population, history), users=profiles)
        rounds = []
        for one in population.live(partial(ask, policy), days, all_visit_first=True):
            policy.observe(event_table(population, [one]))
            rounds.append(one)
    return measure(population, rounds)


@lru_cache(maxsize=3)
def _warm_up(world: World, users: int, seed: int) -> tuple[Population, tuple[Round, ...]]:
    population = Population(world, users, seed, Cohort.TRIAL)
    return population, tuple(population.live(logging_slates, BURN_IN_DAYS))
