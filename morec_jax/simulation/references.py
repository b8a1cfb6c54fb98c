"""The logging policy and the other reference policies, which read the hidden state."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from morec_jax.simulation import dynamics
from morec_jax.simulation.catalog import Array, Catalog, Items, build_catalog
from morec_jax.simulation.population import Chooser, Population, Slates, map_chunks
from morec_jax.simulation.users import Users
from morec_jax.simulation.worlds import CATEGORIES, MEMORY, SLATE_SIZE, Behaviour, World

Objective = Literal["click", "reward", "satisfaction"]

SHORTLIST = 100  # items per category that are scored for each slate
FINALISTS = 6  # items per category that compete for its positions


class Planner:
    """Fills each position with the item that adds most to the expected objective."""

    def __init__(self, world: World, objective: Objective):
        catalog = build_catalog(world)
        self._ids = _shortlist(world.behaviour, catalog, objective)
        # Other items, and the -1 of an empty memory, map to one place past the shortlist.
        self._place = np.full(len(catalog) + 1, len(self._ids), np.int32)
        self._place[self._ids] = np.arange(len(self._ids))
        constants = jax.device_put((world.behaviour, catalog.items.take(self._ids)))
        self._plan = partial(_plan_batch, objective, *constants)

    def __call__(
        self, population: Population, rows: np.ndarray, at: np.ndarray, rng: np.random.Generator
    ) -> Slates:
        users = population.users.take(rows)
        places = map_chunks(self._plan, users._replace(seen=self._place[users.seen]))
        return Slates(self._ids[places])


def _payoff(objective: Objective, b: Behaviour, user: Users, items: Items) -> Array:
    """Expected gain from a click on each item."""
    if objective == "click":
        return jnp.ones_like(items.bait)
    if objective == "reward":
        # Probit approximation to the mean of a logit-normal variable.
        damping = jnp.sqrt(1 + jnp.pi / 8 * b.watch_noise**2)
        ratio = jax.nn.sigmoid(dynamics.watch_logit(b, user, items) / damping)
        return dynamics.immediate_reward(1, ratio)
    return dynamics.click_worth(b, items, items.topics @ user.staleness)


def _value(
    objective: Objective, b: Behaviour, user: Users, items: Items, logit: Array, position: Array
) -> tuple[Array, Array]:
    """Expected gain from showing each item next, and its chance of a click."""
    chance = dynamics.click_chance(b, logit, items.topics @ user.boredom, position)
    return chance * _payoff(objective, b, user, items), chance


def _shortlist(b: Behaviour, catalog: Catalog, objective: Objective) -> np.ndarray:
    """Each category's best items for a user with no preferences, category by category."""
    if catalog.by_category.shape[1] <= SHORTLIST:
        return catalog.by_category.ravel()
    items = catalog.items
    flat = np.zeros(len(CATEGORIES))
    neutral = Users(
        profile=None, long_term=flat, taste=np.zeros(items.style.shape[1]), eagerness=0, habit=0,
        short_term=flat, boredom=flat, staleness=flat, satisfaction=0, seen=None,
    )  # fmt: skip
    value, _ = _value(objective, b, neutral, items, dynamics.appeal(b, neutral, items, 0), 0)
    best = np.argsort(-np.asarray(value)[catalog.by_category], axis=1)[:, :SHORTLIST]
    return np.take_along_axis(catalog.by_category, best, axis=1).ravel()


def _plan(objective: Objective, b: Behaviour, shortlist: Items, user: Users) -> Array:
    """One user's slate [K]. Both it and `user.seen` are places in the shortlist."""
    seen = jnp.zeros_like(shortlist.bait).at[user.seen].set(1, mode="drop")
    logit = dynamics.appeal(b, user, shortlist, seen)
    value, _ = _value(objective, b, user, shortlist, logit, 0)
    value = value.reshape(len(CATEGORIES), -1)
    _, best = jax.lax.top_k(value, FINALISTS)
    finalists = (best + value.shape[1] * jnp.arange(len(CATEGORIES))[:, None]).ravel()
    items, logit = shortlist.take(finalists), logit[finalists]

    def fill(carry: tuple[Users, Array], position: Array) -> tuple[tuple[Users, Array], Array]:
        user, taken = carry
        value, chance = _value(objective, b, user, items, logit, position)
        pick = jnp.argmax(jnp.where(taken, -jnp.inf, value))
        used = b.staling * chance[pick] * items.topics[pick]
        user = user._replace(
            boredom=user.boredom + items.topics[pick],
            staleness=1 - (1 - user.staleness) * (1 - used),
        )
        return (user, taken.at[pick].set(True)), finalists[pick]

    return jax.lax.scan(fill, (user, jnp.zeros(len(finalists), bool)), jnp.arange(SLATE_SIZE))[1]


@partial(jax.jit, static_argnums=0)
def _plan_batch(objective: Objective, b: Behaviour, shortlist: Items, users: Users) -> Array:
    return jax.vmap(partial(_plan, objective, b, shortlist))(users)


PERSONALISATION = 0.5


def logging_slates(
    population: Population, rows: np.ndarray, at: np.ndarray, rng: np.random.Generator
) -> Slates:
    """Draw slates, with the probability of each item given the earlier positions."""
    catalog = population.catalog
    popularity = catalog.popularity[catalog.by_category]
    mass = popularity.sum(axis=1)
    share = mass * np.exp(PERSONALISATION * population.users.long_term[rows])
    share /= share.sum(axis=1, keepdims=True)
    category_edges = share.cumsum(axis=1)[:, :-1]
    item_edges = (popularity / mass[:, None]).cumsum()[:-1]  # category c spans [c, c + 1)

    def draw(users: np.ndarray) -> np.ndarray:
        category = (category_edges[users] < rng.random((len(users), 1))).sum(axis=1)
        place = np.searchsorted(item_edges, category + rng.random(len(users)))
        return catalog.by_category.ravel()[place]

    items = distinct_draws(draw, len(rows))
    main = catalog.tags[items, 0]
    weight = np.take_along_axis(share, main, axis=1) * catalog.popularity[items] / mass[main]
    return Slates(items, weight / (1 - (weight.cumsum(axis=1) - weight)))


def distinct_draws(draw: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """Fill `count` slates from `draw(slate indices)`, drawing again after a repeat."""
    items = np.empty((count, SLATE_SIZE), np.int64)
    for position in range(SLATE_SIZE):
        pending = np.arange(count)
        while len(pending):
            drawn = items[pending, position] = draw(pending)
            pending = pending[(items[pending, :position] == drawn[:, None]).any(axis=1)]
    return items


def random_slates(
    population: Population, rows: np.ndarray, at: np.ndarray, rng: np.random.Generator
) -> Slates:
    """Distinct items drawn uniformly."""
    size = len(population.catalog)
    return Slates(distinct_draws(lambda some: rng.integers(size, size=len(some)), len(rows)))


def popular_slates(
    population: Population, rows: np.ndarray, at: np.ndarray, rng: np.random.Generator
) -> Slates:
    """The most popular items that the user does not remember."""
    top = np.argsort(-population.catalog.popularity)[: MEMORY + SLATE_SIZE]
    rank = np.full(len(population.catalog) + 1, len(top))
    rank[top] = np.arange(len(top))
    seen = np.zeros((len(rows), len(top) + 1), bool)
    np.put_along_axis(seen, rank[population.users.seen[rows]], True, axis=1)
    return Slates(top[np.argsort(seen[:, :-1], axis=1, kind="stable")[:, :SLATE_SIZE]])


def oracle(world: World) -> Planner:
    """Plans for satisfaction, or for reward where satisfaction does not affect return."""
    return Planner(world, "satisfaction" if world.behaviour.return_effect else "reward")


REFERENCES: dict[str, Callable[[World], Chooser]] = {
    "logging": lambda world: logging_slates,
    "random": lambda world: random_slates,
    "popular": lambda world: popular_slates,
    "greedy_click": lambda world: Planner(world, "click"),
    "greedy_reward": lambda world: Planner(world, "reward"),
    "oracle": oracle,
}
