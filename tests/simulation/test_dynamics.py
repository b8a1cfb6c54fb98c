"""Each mechanism, by changing one thing for users who share their noise."""

import numpy as np
import pytest

from morec_jax.simulation.catalog import Items, build_catalog
from morec_jax.simulation.dynamics import NOISE, respond_batch
from morec_jax.simulation.population import Cohort, Population
from morec_jax.simulation.users import draw_users
from morec_jax.simulation.worlds import WORLDS

USERS = 2_000
SLATE = np.tile(np.arange(10), (USERS, 1))
ONE_TOPIC = np.eye(20)[[0] * 10]


def show(world="quality", slate=SLATE, state=None, **traits):
    """Show ten plain items of ten topics, but for `traits`; fill user fields from `state`."""
    rng = np.random.default_rng(0)
    users = draw_users(WORLDS[world], USERS, rng)
    users.long_term[:] = 0
    for name, value in (state or {}).items():
        getattr(users, name)[:] = value
    items = Items(np.eye(10, 20), np.zeros((10, 4)), np.zeros(10), np.zeros(10), np.full(10, 35.0))
    items = items._replace(**{k: getattr(items, k) * 0 + v for k, v in traits.items()})
    return respond_batch(WORLDS[world].behaviour, items, users, slate, rng.random((USERS, NOISE)))


def ctr(**changes):
    return show(**changes)[1].click.mean()


def watched(**changes):
    response = show(**changes)[1]
    return response.watch_ratio.sum() / response.click.sum()


def satisfaction(world, **changes):
    return show(world, **changes)[0].satisfaction.mean()


def test_later_positions_get_fewer_clicks():
    rate = show()[1].click.mean(axis=0)
    assert rate[0] > rate[4] > rate[9]


def test_bait_wins_clicks_and_quality_is_watched():
    assert ctr(bait=1) > ctr(quality=1) > ctr()
    assert watched(quality=1) > watched() > watched(bait=1)
    assert watched(duration=100) < watched()


@pytest.mark.parametrize("interest", ["long_term", "short_term"])
def test_interests_raise_clicks(interest):
    assert ctr(state={interest: 1}) > ctr(state={interest: 0})


def test_repeated_topics_bore_within_and_across_slates():
    assert ctr(topics=ONE_TOPIC, state={"short_term": 0}) < ctr(state={"short_term": 0})
    assert ctr(state={"boredom": 5}) < ctr()
    assert (show(topics=ONE_TOPIC)[0].boredom[:, 0] > show()[0].boredom[:, 0]).all()


def test_an_item_seen_again_appeals_less():
    assert ctr(state={"seen": show()[0].seen}) < 0.6 * ctr()
    assert ctr(topics=ONE_TOPIC, slate=SLATE * 0) < 0.7 * ctr(topics=ONE_TOPIC)


def test_clicks_prolong_a_session_and_boredom_ends_it():
    leaves = [show(**x)[1].leaves.mean() for x in ({"bait": 2}, {}, {"state": {"boredom": 5}})]
    assert leaves[0] < leaves[1] < leaves[2]


def test_each_world_has_its_own_source_of_satisfaction():
    assert satisfaction("quality", quality=1) > 0 > satisfaction("quality", bait=1)
    assert satisfaction("quality", topics=ONE_TOPIC) == satisfaction("quality")
    assert satisfaction("variety") > satisfaction("variety", topics=ONE_TOPIC)
    assert satisfaction("variety", state={"staleness": 0.9}) < 0


@pytest.mark.parametrize("world", WORLDS)
def test_return_follows_habit_and_satisfaction(world):
    population = Population(WORLDS[world], 100, 0, Cohort.LOG)
    before = population.return_chance()
    assert (np.diff(before[np.argsort(population.users.habit)]) >= 0).all()
    population.users.satisfaction[:] = 0.5
    after = population.return_chance()
    assert (after == before).all() if world == "null" else (after > before).all()


def test_only_short_term_interests_drift():
    population = Population(WORLDS["quality"], 500, 0, Cohort.LOG)
    before = population.copy().users
    for _ in range(7):
        population.sleep()
    after = population.users
    np.testing.assert_array_equal(after.long_term, before.long_term)
    assert 0.2 < np.corrcoef(after.short_term.ravel(), before.short_term.ravel())[0, 1] < 0.5
    assert after.short_term.std() == pytest.approx(before.short_term.std(), rel=0.05)


def test_public_features_partly_predict_the_truth():
    def explained(values, groups):
        means = np.bincount(groups, values) / np.maximum(np.bincount(groups), 1)
        return means[groups].var() / values.var()

    catalog = build_catalog(WORLDS["quality"])
    assert 0.3 < explained(catalog.items.bait, catalog.author) < 0.8
    assert 0.3 < explained(catalog.items.quality, catalog.author) < 0.8
    users = draw_users(WORLDS["quality"], USERS, np.random.default_rng(0))
    segment = np.unique(users.profile, axis=0, return_inverse=True)[1].ravel()
    assert 0.1 < np.mean([explained(interest, segment) for interest in users.long_term.T]) < 0.5
