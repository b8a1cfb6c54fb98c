"""How one user responds to one slate. Pure functions: the caller supplies the noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from morec_jax.simulation.catalog import TYPICAL_SECONDS, Array, Items
from morec_jax.simulation.users import Users
from morec_jax.simulation.worlds import SLATE_SIZE, Behaviour

NOISE = 2 * SLATE_SIZE + 1  # uniform draws per slate: clicks, watch times, exit


class Response(NamedTuple):
    """What the platform sees after a slate."""

    click: Array  # [K] bool
    watch_ratio: Array  # [K] 0 without a click
    leaves: Array  # [] bool


def immediate_reward(click: Array, watch_ratio: Array) -> Array:
    """DRL-MOREC's Eq. 16."""
    return 0.3 * click + 0.7 * watch_ratio


def affinity(user: Users, items: Items) -> Array:
    """How well each item suits the user today."""
    return items.topics @ (user.long_term + user.short_term) + items.style @ user.taste


def examination(b: Behaviour, position: Array) -> Array:
    """Chance that the user looks at a position, counted from 0."""
    return 1 / (1 + b.position_bias * position)


def appeal(b: Behaviour, user: Users, items: Items, seen: Array) -> Array:
    """Click logit of each item before boredom."""
    return (
        b.click_bias
        + user.eagerness
        + b.click_affinity * affinity(user, items)
        + b.click_bait * items.bait
        + b.click_quality * items.quality
        - b.click_repeat * seen
    )


def click_chance(b: Behaviour, logit: Array, boredom: Array, position: Array) -> Array:
    """Chance of a click on an item whose `appeal` is `logit`."""
    return examination(b, position) * jax.nn.sigmoid(logit - b.click_boredom * boredom)


def watch_logit(b: Behaviour, user: Users, items: Items) -> Array:
    """Median logit of the share watched after a click."""
    return (
        b.watch_bias
        + b.watch_affinity * affinity(user, items)
        + b.watch_quality * items.quality
        - b.watch_bait * items.bait
        - b.watch_length * jnp.log(items.duration / TYPICAL_SECONDS)
    )


def click_worth(b: Behaviour, items: Items, staleness: Array) -> Array:
    """What a click on each item does for satisfaction, given how stale its topics are."""
    return (
        b.worth_quality * items.quality
        - b.worth_bait * items.bait
        + b.worth_variety * (1 - staleness - b.stale_below)
    )


def respond(
    b: Behaviour, catalog: Items, user: Users, slate: Array, noise: Array
) -> tuple[Users, Response]:
    """Show `slate` [K] to one user; `noise` is [NOISE] uniform draws."""
    items = catalog.take(slate)
    click_noise, watch_noise, exit_noise = noise[:SLATE_SIZE], noise[SLATE_SIZE:-1], noise[-1]
    earlier = jnp.tri(SLATE_SIZE, k=-1, dtype=bool)
    seen = (slate[:, None] == user.seen).any(1) | ((slate[:, None] == slate) & earlier).any(1)
    boredom = (items.topics * (user.boredom + earlier @ items.topics)).sum(1)
    chance = click_chance(b, appeal(b, user, items, seen), boredom, jnp.arange(SLATE_SIZE))
    click = click_noise < chance
    spread = b.watch_noise * jax.scipy.special.ndtri(jnp.clip(watch_noise, 1e-6, 1 - 1e-6))
    watch_ratio = click * jax.nn.sigmoid(watch_logit(b, user, items) + spread)

    # Row k is the staleness of each topic after the clicks before position k.
    kept = jnp.cumprod(1 - b.staling * click[:, None] * items.topics, axis=0)
    staleness = jnp.vstack([user.staleness, 1 - (1 - user.staleness) * kept])
    worth = (click * click_worth(b, items, (items.topics * staleness[:-1]).sum(1))).sum()

    exit_logit = b.exit_bias - b.exit_clicks * click.sum() + b.exit_boredom * boredom.mean()
    user = user._replace(
        short_term=user.short_term + b.interest_pull * watch_ratio @ items.topics,
        boredom=b.boredom_kept * (user.boredom + items.topics.sum(0)),
        staleness=b.staleness_kept * staleness[-1],
        satisfaction=user.satisfaction + b.satisfaction_rate * (worth - user.satisfaction),
        seen=jnp.concatenate([user.seen[SLATE_SIZE:], slate]),
    )
    return user, Response(click, watch_ratio, exit_noise < jax.nn.sigmoid(exit_logit))


respond_batch = jax.jit(jax.vmap(respond, in_axes=(None, None, 0, 0, 0)))
