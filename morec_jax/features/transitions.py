"""A shard of transitions: built flat on the host, gathered into batches on the device."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from morec_jax.data.ranges import range_sums
from morec_jax.data.steps import Steps
from morec_jax.features.observations import Observations
from morec_jax.ops.embeddings import take_rows
from morec_jax.ops.returns import n_step_future
from morec_jax.types import Array, Batch, CatalogArrays


class Outcomes(NamedTuple):
    rewards: Array  # [events, 2]
    weight: Array  # [events]
    start: Array  # [steps]
    size: Array  # [steps]
    future: Array  # [steps, 2]
    discount: Array  # [steps]
    next_step: Array  # [steps]


class Shard(NamedTuple):
    observations: Observations  # one moment per step
    outcomes: Outcomes
    catalog: CatalogArrays
    has_requests: Array  # [] whether steps are real slates, each chosen all at once
    max_coefficient: Array  # []


def make_outcomes(steps: Steps, rewards: np.ndarray, weight: np.ndarray, config: Any) -> Outcomes:
    """Adds each step's n-step future to the rewards [events, 2] and weights [events]."""
    step_rewards = range_sums(rewards, steps.start, steps.offsets[1:])
    future, discount, next_step = n_step_future(
        step_rewards, steps.left_in(config.episode), config.gamma, config.n_step
    )
    return Outcomes(
        rewards=rewards.astype(np.float32),
        weight=weight.astype(np.float32),
        start=steps.start.astype(np.int32),
        size=steps.size.astype(np.int32),
        future=future.astype(np.float32),
        discount=discount.astype(np.float32),
        next_step=next_step.astype(np.int32),
    )


def gather_batch(
    shard: Shard,
    index: jax.Array,
    key: jax.Array,
    step: Array,
    config: Any,
    bootstrap_share: float,
) -> Batch:
    """The steps `index` [B]. What is drawn for a step does not depend on the device that has it."""
    observations, outcomes = shard.observations, shard.outcomes
    places = jnp.arange(config.slate_size)
    shown = places < outcomes.size[index][:, None]
    rows = jnp.where(shown, outcomes.start[index][:, None] + places, -1)
    slate = observations.item[rows]
    topic = take_rows(shard.catalog.topics, slate, -1)[..., 0]
    same = (topic[:, :, None] == topic[:, None]) & (topic[:, None] >= 0)
    before = jnp.sum(same & (places < places[:, None]), -1)
    # In a feed, later items were chosen after this one's feedback and would give it away.
    beside = (same.sum(-1) - (topic >= 0)) * shard.has_requests
    candidate_key, step_key = jax.random.split(key)
    bootstrapping = index[: math.ceil(bootstrap_share * len(index))]
    next_step = outcomes.next_step[bootstrapping]
    return Batch(
        obs=observations.gather(index, config.history_length),
        slate=slate,
        feedback=observations.feedback[rows],
        rewards=take_rows(outcomes.rewards, rows),
        weight=take_rows(outcomes.weight, rows),
        repeats=jnp.stack([before, beside], -1, dtype=jnp.float32),
        future=outcomes.future[index],
        discount=outcomes.discount[bootstrapping],
        next_obs=observations.gather(next_step, config.history_length),
        next_size=outcomes.size[next_step],
        candidates=sample_candidates(candidate_key, len(shard.catalog.topics), config.candidates),
        catalog=shard.catalog,
        max_coefficient=shard.max_coefficient,
        keys=jax.vmap(jax.random.fold_in, (None, 0))(step_key, index),
        step=step,
    )


def sample_candidates(key: jax.Array, num_items: int, count: int) -> jax.Array:
    """Distinct items, one from each of `count` equal stretches of the catalog; or all items."""
    edges = np.linspace(0, num_items, min(count, num_items) + 1).astype(np.int32)
    return jax.random.randint(key, (len(edges) - 1,), edges[:-1], edges[1:])
