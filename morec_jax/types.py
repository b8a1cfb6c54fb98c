"""Array containers that cross from the data layer into jitted code.

B: batch, L: history length, K: slate size, M: sampled candidates, C: topics.
Index arrays are padded with -1.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:  # the data layer imports this module, and must not load JAX
    import jax

type Array = jax.Array | np.ndarray
type Params = Any
type Metrics = dict[str, jax.Array]
type Tables = dict[str, Any]  # table name -> [rows, width]
type Lookups = dict[str, dict[str, Array]]  # vector name -> table name -> ids [..., bag] to sum
type Rows = dict[str, jax.Array]  # vector name -> [..., width]

CLICK, WATCH_RATIO, RATING = range(3)  # the last axis of feedback
ENGAGEMENT, RETENTION = range(2)  # the last axis of rewards


class Obs(NamedTuple):
    """What is known of a user just before a slate."""

    history: Array  # [B, L] items, latest last
    feedback: Array  # [B, L, 3]
    details: Array  # [B, L, features] each event's time gap and text
    user: Array  # [B]
    neighbours: Array  # [B, neighbours] items that the user liked
    co_users: Array  # [B, neighbours, co_users] others who liked them
    profile: Array  # [B, tokens]
    topics: Array  # [B, C, 2] the whole history, summed by topic
    context: Array  # [B, features]


class CatalogArrays(NamedTuple):
    """What is fixed about each item."""

    tokens: Array  # [items, tokens] rows of the feature table
    topics: Array  # [items, tags] the main one first


class Batch(NamedTuple):
    """Logged transitions, and items sampled for all of them."""

    obs: Obs
    slate: Array  # [B, K]
    feedback: Array  # [B, K, 3]
    rewards: Array  # [B, K, 2]
    weight: Array  # [B, K] inverse propensity, mean 1; 0 in padding
    repeats: (
        Array  # [B, K, 2] items with the same main topic: earlier in the slate, and in all of it
    )
    future: Array  # [B, 2] discounted rewards of steps t+1 .. t+n-1
    # Transitions that bootstrap come first, so only R <= B next states need to be encoded.
    discount: Array  # [R] gamma^n, or 0 where the session ends first
    next_obs: Obs  # [R] at step t+n
    next_size: Array  # [R] items in that step's slate
    candidates: Array  # [M]
    catalog: CatalogArrays
    max_coefficient: Array  # [] the retention coefficient at retention_weight=1
    keys: Array  # [B] one random key per transition
    step: Array  # [] updates made so far


class TrainState(NamedTuple):
    step: Array  # []
    params: Params
    target: Params  # moving average of `params`: bootstraps in training, and is what is served
    optimiser: Any
    tables: Tables
    accumulators: Tables  # table name -> [rows] Adagrad sums
    scratch: Tables | None = None  # table name -> int32 [rows], reused across a loop; not stored
