import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from morec_jax.errors import InputError
from morec_jax.simulation.logs import simulate
from morec_jax.simulation.population import DAY, DAY_ZERO, Cohort, Population
from morec_jax.simulation.references import logging_slates
from morec_jax.simulation.worlds import CATEGORIES, WORLDS


@pytest.fixture(scope="module")
def log():
    return simulate(users=300, days=10)


def test_tables_hold_the_public_columns_only(log):
    assert list(log.events) == [
        "user_id", "item_id", "timestamp", "click", "watch_seconds", "duration_seconds",
        "request_id", "position", "session_id", "propensity",
    ]  # fmt: skip
    assert list(log.items) == ["item_id", "category", "author", "duration_seconds"]
    assert list(log.users) == ["user_id", "age_band", "gender", "region"]
    assert set(log.items.category.str.split(",").explode()) == set(CATEGORIES)
    assert log.events.item_id.isin(log.items.item_id).all()
    assert log.events.user_id.isin(log.users.user_id).all()


def test_feedback_is_consistent(log):
    events = log.events
    assert ((events.watch_seconds > 0) == (events.click == 1)).all()
    assert (events.watch_seconds <= events.duration_seconds).all()
    assert events.propensity.between(0, 1, inclusive="neither").all()


def test_slates_and_sessions_are_well_formed(log):
    events = log.events
    slates = events.groupby("request_id")
    assert (slates.item_id.nunique() == 10).all()
    assert (slates.cumcount() == events.position).all()
    assert events.timestamp.is_monotonic_increasing
    assert events.timestamp.between(DAY_ZERO - 10 * DAY, DAY_ZERO).all()
    sessions = events.assign(day=events.timestamp // DAY).groupby("session_id")
    assert (sessions[["user_id", "day"]].nunique() == 1).all().all()
    assert sessions.timestamp.diff().dropna().between(1, 1800).all()


def test_the_seed_fixes_the_log_but_not_the_catalog(log):
    pd.testing.assert_frame_equal(simulate(users=300, days=10).events, log.events)
    other = simulate(users=300, days=10, seed=1)
    assert not other.events.equals(log.events)
    pd.testing.assert_frame_equal(other.items, log.items)


def test_a_log_without_visits_keeps_its_columns(log):
    world = WORLDS["null"]
    deserted = replace(world, behaviour=world.behaviour._replace(return_bias=-30.0))
    events = simulate(deserted, users=2, days=1).events
    assert events.empty and list(events) == list(log.events)


@pytest.fixture(scope="module")
def draws():
    population = Population(replace(WORLDS["long_tail"], items=200), 1, 0, Cohort.LOG)
    rows = np.zeros(200_000, int)
    return logging_slates(population, rows, rows, np.random.default_rng(0))


@pytest.mark.parametrize("position", [0, 1, 2])
def test_propensities_match_frequencies_after_the_commonest_prefix(draws, position):
    items, propensity = draws
    for earlier in range(position):
        keep = items[:, earlier] == np.bincount(items[:, earlier]).argmax()
        items, propensity = items[keep], propensity[keep]
    _, first, counts = np.unique(items[:, position], return_index=True, return_counts=True)
    expected = len(items) * propensity[first, position]
    common = expected >= 5
    chi2 = ((counts - expected) ** 2 / expected)[common].sum()
    assert common.sum() >= 10 and stats.chi2.sf(chi2, common.sum()) > 1e-3


def test_inverse_propensities_count_the_items_left(draws):
    np.testing.assert_allclose((1 / draws.propensity).mean(axis=0), 200 - np.arange(10), rtol=0.02)


@pytest.mark.parametrize(
    "arguments",
    [
        {"world": "mars"},
        {"world": replace(WORLDS["null"], items=201)},
        {"users": 0},
        {"days": 1.5},
        {"seed": -1},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(InputError):
        simulate(**arguments)


def test_worlds_can_be_listed_without_jax():
    code = "import sys, morec_jax.simulation.worlds; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
