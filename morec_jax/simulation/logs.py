"""Simulated interaction logs."""

import os
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from morec_jax.errors import InputError
from morec_jax.options import LOG_DAYS, LOG_USERS
from morec_jax.simulation.population import BURN_IN_DAYS, Cohort, Population, event_table
from morec_jax.simulation.references import logging_slates
from morec_jax.simulation.users import profile_table
from morec_jax.simulation.worlds import World, check_count, find_world


class SimulatedLog(NamedTuple):
    """What a platform would record; none of the hidden truth."""

    events: pd.DataFrame
    items: pd.DataFrame
    users: pd.DataFrame

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write events.csv, items.csv and users.csv, overwriting nothing."""
        paths = [Path(folder).expanduser() / f"{name}.csv" for name in self._fields]
        if taken := [path for path in paths if path.exists()]:
            raise InputError(f"{taken[0]} already exists. Choose another --out.")
        try:
            paths[0].parent.mkdir(parents=True, exist_ok=True)
            for path, table in zip(paths, self, strict=True):
                table.to_csv(path, index=False)
        except OSError as error:
            raise InputError(f"Cannot write {folder}: {error.strerror or error}.") from error


def simulate(
    world: str | World = "quality", users: int = LOG_USERS, days: int = LOG_DAYS, seed: int = 0
) -> SimulatedLog:
    """Log `days` days of the logging policy; the defaults give about a million events."""
    return record(world, users, days, seed)[1]


def record(world: str | World, users: int, days: int, seed: int) -> tuple[Population, SimulatedLog]:
    """The log of `simulate`, and its users as it ends."""
    world = find_world(world)
    check_count("users", users)
    check_count("days", days)
    check_count("seed", seed, least=0)
    population = Population(world, users, seed, Cohort.LOG, first_day=-days - BURN_IN_DAYS)
    for _ in population.live(logging_slates, BURN_IN_DAYS):
        pass
    return population, SimulatedLog(
        events=event_table(population, list(population.live(logging_slates, days))),
        items=population.catalog.table(),
        users=profile_table(population.users, population.ids),
    )
