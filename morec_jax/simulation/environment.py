"""The simulator as a Gymnasium environment: one user per episode, one slate per step."""

from typing import Any

import numpy as np
import pandas as pd

from morec_jax.errors import InputError, MorecError
from morec_jax.simulation.catalog import build_catalog
from morec_jax.simulation.dynamics import immediate_reward
from morec_jax.simulation.population import Cohort, Population
from morec_jax.simulation.users import PROFILE
from morec_jax.simulation.worlds import SLATE_SIZE, World, check_count, find_world

try:
    import gymnasium
    from gymnasium import spaces
except ImportError as error:
    raise ImportError(
        "The environment needs Gymnasium: in the clone, pip install '.[gym]'"
    ) from error

Observation = dict[str, Any]


class SlateEnv(gymnasium.Env[Observation, np.ndarray]):
    """A new user's first `days` days. Days without a visit pass inside `step`.

    The reward is the slate's summed immediate reward, plus `return_bonus` when the slate ends a
    session and the user comes back within the episode.
    """

    def __init__(self, world: str | World = "quality", days: int = 14, return_bonus: float = 0.0):
        check_count("days", days)
        self.world, self.days, self.return_bonus = find_world(world), days, return_bonus
        self.action_space = spaces.MultiDiscrete([self.world.items] * SLATE_SIZE)
        self.observation_space = spaces.Dict(
            profile=spaces.MultiDiscrete([len(values) for values in PROFILE.values()]),
            day=spaces.Discrete(days + 1),
            new_session=spaces.Discrete(2),
            slate=spaces.MultiDiscrete(
                [self.world.items + 1] * SLATE_SIZE, start=[-1] * SLATE_SIZE
            ),
            click=spaces.MultiBinary(SLATE_SIZE),
            watch_ratio=spaces.Box(0, 1, (SLATE_SIZE,)),
        )
        self._population: Population | None = None
        self._turn = 0

    @property
    def items(self) -> pd.DataFrame:
        """The public features of the items that actions choose from."""
        return build_catalog(self.world).table()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        user_seed = int(self.np_random.integers(2**31))
        self._population = Population(self.world, 1, user_seed, Cohort.TRIAL)
        self._turn = 0
        nothing = np.zeros(SLATE_SIZE)
        return self._observation(self._population, nothing - 1, nothing, nothing), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        population = self._population
        if population is None or population.day >= self.days:
            raise MorecError("No episode is running: call reset() first.")
        slate = np.asarray(action)
        if slate.dtype.kind not in "iu" or not self.action_space.contains(slate):
            raise InputError(
                f"An action is {SLATE_SIZE} item ids from 0 to {self.world.items - 1}, "
                f"got {action!r}."
            )
        response = population.show(np.array([0]), slate[None], self._turn)
        click, ratio, leaves = (x[0] for x in response)
        today = population.day
        self._turn = 0 if leaves else self._turn + 1
        if leaves:
            population.sleep()
            while population.day < self.days and not population.visits()[0][0]:
                population.sleep()
        over = population.day >= self.days
        returned = bool(leaves) and not over
        reward = float(immediate_reward(click, ratio).sum()) + self.return_bonus * returned
        info = {"returned": returned, "days_passed": population.day - today}
        return self._observation(population, slate, click, ratio), reward, over, False, info

    def _observation(
        self, population: Population, slate: np.ndarray, click: np.ndarray, ratio: np.ndarray
    ) -> Observation:
        return {
            "profile": population.users.profile[0].astype(np.int64),
            "day": np.int64(population.day),
            "new_session": np.int64(self._turn == 0),
            "slate": slate.astype(np.int64),
            "click": click.astype(np.int8),
            "watch_ratio": ratio.astype(np.float32),
        }


gymnasium.register("morec/Slate-v0", entry_point=f"{__name__}:SlateEnv")
