"""Simulated users: their hidden state and their public profile."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from morec_jax.simulation.catalog import STYLES, Array
from morec_jax.simulation.worlds import CATEGORIES, MEMORY, World

PROFILE = {
    "age_band": ("18-24", "25-34", "35-44", "45-54", "55+"),
    "gender": ("female", "male"),
    "region": ("north", "east", "south", "west"),
}


class Users(NamedTuple):
    """The state of U users. The first five fields never change."""

    profile: Array  # [U, len(PROFILE)] index of each feature's value
    long_term: Array  # [U, C] interest in each category
    taste: Array  # [U, STYLES]
    eagerness: Array  # [U] added to the click logit
    habit: Array  # [U] added to the return logit
    short_term: Array  # [U, C] drifting interest
    boredom: Array  # [U, C] decayed count of impressions
    staleness: Array  # [U, C] in [0, 1]; rises with clicks
    satisfaction: Array  # [U]
    seen: Array  # [U, MEMORY] latest impressions, oldest first; -1 where none

    def take(self, rows: Array) -> "Users":
        return Users(*(field[rows] for field in self))


def draw_users(world: World, count: int, rng: np.random.Generator) -> Users:
    """Draw users who have seen nothing yet."""
    shape = (count, len(CATEGORIES))
    profile = np.stack([rng.integers(len(v), size=count) for v in PROFILE.values()], axis=1)
    world_rng = np.random.default_rng([world.seed, 1])
    of_profile = sum(
        world_rng.normal(size=(len(values), len(CATEGORIES)))[profile[:, column]]
        for column, values in enumerate(PROFILE.values())
    ) / np.sqrt(len(PROFILE))

    def normal(scale: float, *size: int) -> np.ndarray:
        return rng.normal(0, scale, size).astype(np.float32)

    return Users(
        profile=profile.astype(np.int32),
        long_term=(0.6 * of_profile + normal(0.8, *shape)).astype(np.float32),
        taste=normal(0.2, count, STYLES),
        eagerness=normal(0.3, count),
        habit=normal(0.8, count),
        short_term=normal(world.behaviour.interest_drift, *shape),
        boredom=np.zeros(shape, np.float32),
        staleness=np.zeros(shape, np.float32),
        satisfaction=np.zeros(count, np.float32),
        seen=np.full((count, MEMORY), -1, np.int32),
    )


def profile_table(users: Users, ids: np.ndarray) -> pd.DataFrame:
    """The user features that a recommender may see."""
    features = {
        name: np.array(values)[users.profile[:, column]]
        for column, (name, values) in enumerate(PROFILE.items())
    }
    return pd.DataFrame({"user_id": ids, **features})
