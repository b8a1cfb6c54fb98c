from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from planted import DAY, START
from scipy.special import expit
from training_setup import TrainingSetup

from morec_jax import prepare
from morec_jax.data.ranges import range_sums
from morec_jax.data.steps import cut_steps
from morec_jax.features.repetition import topic_repeats
from morec_jax.ops import regression
from morec_jax.training import retention as habit
from morec_jax.training.attribution import fit_attribution
from morec_jax.training.propensity import (
    fit_inverse_propensity,
    fit_propensity_model,
    predict_propensities,
)
from morec_jax.training.retention import (
    Visits,
    compute_retention_labels,
    compute_session_rewards,
    fit_session_model,
)


def set_up_whole_log(events, **settings):
    setup = TrainingSetup(prepare(events), validation_share=0, test_share=0, **settings)
    _, events = setup.split.training.load_shard(0)
    return setup, events, cut_steps(events, 10)


def returning_log(effect, users=1200, days=14):
    """Each of items 0-9 shown in a visit raises the chance of the next visits by `effect`."""
    random = np.random.default_rng(0)
    habits, mood, frames = random.normal(0, 0.7, users), np.zeros(users), []
    for day in range(days):
        user = np.flatnonzero(random.random(users) < expit(habits + mood))
        item = random.integers(20, size=(len(user), 6))
        mood *= 0.8
        mood[user] += effect * np.sum(np.where(item < 10, 1, -1), 1)
        times = START + day * DAY + np.tile(np.arange(6), len(user))
        frames.append(
            pd.DataFrame({"user_id": user.repeat(6), "item_id": item.ravel(), "timestamp": times})
        )
    return pd.concat(frames)


@pytest.mark.parametrize(
    ("label", "expected"), [("active_share", [2 / 3, 1 / 3, 0]), ("returned", [1, 1, 0])]
)
def test_labels_look_ahead_and_are_censored_near_the_end(label, expected):
    days = np.array([0, 1, 3, 7, 10])  # 11 days shorten the horizon to 3; day 10 may be incomplete
    frame = pd.DataFrame({"user_id": 1, "item_id": 1, "timestamp": START + days * DAY})
    setup, events, steps = set_up_whole_log(frame, retention_label=label)
    labels = Visits(setup.builder, events, steps).labels()
    np.testing.assert_allclose(labels, [*expected, np.nan, np.nan])


def test_a_misdated_event_changes_no_other_users_habit():
    setup, events, steps = set_up_whole_log(returning_log(effect=0.25))
    times, last = events.time_ms.copy(), events.user_offsets[1] - 1
    times[last] += 400 * 86_400_000
    misdated = replace(events, time_ms=times)
    others = steps.session_events[:-1] > last
    before, after = (
        Visits(setup.builder, log, steps).habit()[others] for log in (events, misdated)
    )
    np.testing.assert_array_equal(before, after)


def test_season_is_not_attributed_to_its_items():
    """The week sets both the items and the visit rate."""
    rng = np.random.default_rng(0)
    visit_probability = np.repeat([0.7, 0.2, 0.2, 0.7, 0.7, 0.2], 7)
    user, day = np.nonzero(rng.random((200, 42)) < visit_probability)
    item = 10 * (day // 7) + rng.integers(10, size=len(day))
    frame = pd.DataFrame({"user_id": user, "item_id": item, "timestamp": START + day * DAY})
    setup, events, steps = set_up_whole_log(frame)
    arguments = setup.builder, events, steps, compute_retention_labels(setup.builder, events, steps)
    assert fit_attribution(*arguments, has_date_effects=False).strength > 0.5
    assert fit_attribution(*arguments).strength == 0


def test_credit_goes_to_the_items_that_bring_users_back():
    setup, events, steps = set_up_whole_log(returning_log(effect=0.25))
    labels = compute_retention_labels(setup.builder, events, steps)
    attribution = fit_attribution(setup.builder, events, steps, labels)
    assert attribution.strength == 1
    assert (
        np.corrcoef(attribution.compute_rewards(setup.builder, events), events.item < 10)[0, 1]
        > 0.9
    )


@pytest.mark.parametrize(("effect", "shuffle"), [(0.0, False), (0.25, True)])
def test_habit_alone_or_shuffled_labels_give_no_credit(effect, shuffle):
    setup, events, steps = set_up_whole_log(returning_log(effect), shuffle_retention_labels=shuffle)
    labels = compute_retention_labels(setup.builder, events, steps)
    attribution = fit_attribution(setup.builder, events, steps, labels)
    assert (
        attribution.strength == 0 and not attribution.compute_rewards(setup.builder, events).any()
    )


def test_session_credit_adds_up_to_a_calibrated_probability():
    setup, events, steps = set_up_whole_log(returning_log(0.0), retention_credit="session")
    labels = compute_retention_labels(setup.builder, events, steps)
    params = fit_session_model(setup.builder, events, steps, labels)
    rewards = compute_session_rewards(params, setup.builder, events, steps)
    predicted = range_sums(rewards, steps.session_events[:-1], steps.session_events[1:])
    known = ~np.isnan(labels)
    assert abs(predicted[known].mean() - labels[known].mean()) < 0.02
    assert np.corrcoef(predicted[known], labels[known])[0, 1] > 0.15


def test_the_gru_reads_the_last_steps_of_its_own_session():
    states, lengths = habit.session_sequences(np.arange(10)[:, None], np.array([0, 2, 10]))
    assert lengths.tolist() == [2, 6]
    assert states[0, :2, 0].tolist() == [0, 1] and states[1, :, 0].tolist() == [4, 5, 6, 7, 8, 9]


def test_ridge_matches_the_closed_form():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(200, 3)), random.normal(size=200)
    expected = np.linalg.solve(x.T @ x + 50 * np.eye(3), x.T @ y)
    np.testing.assert_allclose(regression.ridge(x, y, 50), expected, atol=1e-4)


def test_weak_coefficients_are_dropped_and_strong_ones_confirmed():
    random = np.random.default_rng(0)
    x = random.normal(size=(5000, 6))
    y = x @ [0.3, -0.2, 0, 0, 0, 0] + random.normal(size=5000)
    fit = regression.confirm(x, y - y.mean(), np.arange(5000), [regression.selective_ridge])
    np.testing.assert_allclose(fit.coefficients[:2], [0.3, -0.2], atol=0.04)
    np.testing.assert_allclose(fit.coefficients[2:], 0, atol=1e-6)


def test_topic_repeats_stay_within_a_user():
    frame = pd.DataFrame(
        {"user_id": [1, 1, 1, 2], "item_id": [0, 1, 2, 0], "timestamp": START + np.arange(4)}
    )
    _, events, _ = set_up_whole_log(frame)
    tags, clicked = np.array([[7], [7], [7]]), np.array([True, False, True, True])
    shown, liked = topic_repeats(events, events.item, tags, clicked, range(1, 3))
    assert (shown.tolist(), liked.tolist()) == ([0, 0.5, 1, 0], [0, 0.5, 0.5, 0])


def skewed_log():
    random = np.random.default_rng(0)
    law = 1 / np.arange(1, 51) / np.sum(1 / np.arange(1, 51))
    item = random.choice(50, 20_000, p=law)
    columns = {"user_id": np.arange(20_000) % 100, "timestamp": START + np.arange(20_000)}
    return pd.DataFrame({**columns, "item_id": item, "propensity": law[item]}), law


def test_the_propensity_model_recovers_a_popularity_biased_policy():
    frame, law = skewed_log()
    setup, events, _ = set_up_whole_log(frame.drop(columns="propensity"))
    coefficients = fit_propensity_model(setup.builder, events)
    ratio = predict_propensities(coefficients, setup.builder, events) / law[events.item]
    assert np.median(np.abs(np.log(ratio))) < 0.1


def test_logged_propensities_are_used_clipped_and_normalised():
    setup, events, _ = set_up_whole_log(skewed_log()[0], ips_clip=3.0)
    ips = fit_inverse_propensity(setup.split.training, setup.builder, events)
    raw = 1 / (events.propensity + 1e-6)
    expected = np.minimum(raw, 3 * np.median(raw))
    assert ips.coefficients is None
    np.testing.assert_allclose(
        ips.compute_weights(setup.builder, events), expected / expected.mean(), rtol=1e-4
    )
