"""Which events a ranked state holds, and what the report's summary says about the result."""

import numpy as np
import pandas as pd
import pytest
from planted import DAY, START
from training_setup import TrainingSetup

import morec_jax as morec
from morec_jax.evaluation import logged
from morec_jax.evaluation.evaluation_set import EvaluationSet
from morec_jax.evaluation.off_policy import timeline as timeline_module


def compute_history_lengths(seconds, columns, **settings):
    """For one user's events at `seconds`: the length of each test event's history."""
    events = pd.DataFrame({"user_id": 1, "item_id": range(len(seconds)), **columns})
    dataset = morec.prepare(events.assign(timestamp=START + np.array(seconds)))
    setup = TrainingSetup(dataset, "rl_rec", **settings)
    evaluation_set = EvaluationSet(setup.split.test, setup.builder, setup.split.test.users)
    return evaluation_set.observe_before(evaluation_set.rows).end.tolist()


def read_summary(directory):
    html = (directory / "report.html").read_text(encoding="utf-8")
    return html[html.index("<body") : html.index("<nav")]


def read_values(results, model):
    return results[results.model == model].drop_duplicates("metric").set_index("metric").value


@pytest.mark.parametrize("slate_size", [1, 10])
@pytest.mark.parametrize(
    ("seconds", "columns", "expected"),
    [
        pytest.param([0, 1, 2, 3, 4, 5], {}, [3, 4, 5], id="distinct_times"),
        pytest.param([0, 1, 2, 3, 3, 4], {}, [3, 3, 5], id="same_timestamp"),
        pytest.param([0, 0, DAY, *[2 * DAY] * 3], {}, [3, 3, 3], id="same_date"),
        pytest.param(range(6), {"request_id": [1, 1, 2, 2, 3, 3]}, [2, 4, 4], id="same_request"),
        pytest.param(
            [0, 1, 2, DAY, DAY + 1, DAY + 2],
            {"request_id": [1, 1, 1, 2, 2, 2]},
            [3, 3, 3],
            id="one_request_per_session",
        ),
    ],
)
def test_state_excludes_the_same_request_and_timestamp(seconds, columns, expected, slate_size):
    settings = {"validation_share": 0, "test_share": 0.45, "slate_size": slate_size}
    assert compute_history_lengths(seconds, columns, **settings) == expected


@pytest.mark.parametrize(
    ("seconds", "columns", "expected"),
    [
        pytest.param([0, DAY, DAY, DAY], {}, [3], id="dates"),
        pytest.param([3600, DAY, DAY, DAY], {}, [3], id="dates_across_daylight_saving"),
        pytest.param([0, 77, 77, 77], {}, [1], id="seconds"),
        pytest.param(
            [0, DAY, 2 * DAY, 2 * DAY], {"request_id": [1, 2, 3, 3]}, [2, 2], id="request"
        ),
    ],
)
def test_leave_one_out_keeps_tie_order_only_for_dates(seconds, columns, expected):
    assert compute_history_lengths(seconds, columns, split="leave_one_out") == expected


def test_estimates_use_the_users_of_the_logged_metrics(dataset, monkeypatch):
    monkeypatch.setattr(logged, "MAX_IMPRESSION_EVENTS", 2000)
    setup = TrainingSetup(dataset, "popular")
    split, builder = setup.split, setup.builder
    expected = logged.sample_test_users(split.test, has_negatives=True)
    timeline = timeline_module.Timeline(split, builder)
    assert len(expected) < len(split.test.users) / 2
    np.testing.assert_array_equal(timeline.users[np.unique(timeline.user[timeline.rows])], expected)


def test_summary_separates_repeats_and_names_a_better_baseline(tmp_path):
    """Half of the events are on item 0. The others are on an item that is new to the user."""
    user, day = np.divmod(np.arange(40 * 24), 24)
    item = np.where(day % 2, 1 + (user * 24 + day) // 2 % 59, 0)
    events = pd.DataFrame({"user_id": user, "item_id": item, "timestamp": START + day * DAY})
    run = morec.train(events, model="random", out=tmp_path)
    popular = read_values(pd.read_csv(run.path / "results.csv"), "popular")
    assert popular["repeat_hr@10"] == 1 and popular["new_hr@10"] < 0.3
    assert popular["hr@10"] == pytest.approx((1 + popular["new_hr@10"]) / 2)
    summary = read_summary(tmp_path)
    assert "50% of the positives repeat" in summary
    assert "The popular baseline beats random on hr@10" in summary
    assert "holdout model" in summary and "refit on the whole log" in summary


def generate_impressions(seed=0):
    """12,000 impressions of 60 items by 200 users, with uniform propensities."""
    rng = np.random.default_rng(seed)
    user, index = np.divmod(np.arange(200 * 60), 60)
    events = pd.DataFrame({"user_id": user, "item_id": rng.integers(60, size=len(user))})
    events["timestamp"] = START + index // 10 * DAY + user * 60 + index % 10
    return events.assign(propensity=1 / 60), rng.random(len(user))


def test_summary_names_a_baseline_with_a_higher_estimate(tmp_path):
    events, uniform = generate_impressions()
    events = events.drop(columns="propensity").assign(item_id=events.item_id % 50)
    events["click"] = uniform < np.where(events.item_id < 10, 0.05, 0.6)  # shown twice as often
    morec.train(events, model="popular", out=tmp_path)
    summary = read_summary(tmp_path)
    assert "The random baseline beats popular" in summary and "estimated ctr" in summary


@pytest.mark.parametrize(("like", "dislike"), [(30, -40), (30, 0), (0.003, -0.004)])
def test_estimates_of_a_weighted_reward_hold_the_truth(tmp_path, like, dislike):
    """`popular` shows items 0 to 19, which get a like with probability 0.5 and no dislike."""
    events, uniform = generate_impressions()
    is_good = events.item_id < 20
    events["event_type"] = np.where(uniform > 0.5, "skip", np.where(is_good, "like", "dislike"))
    reward = f"like={like},dislike={dislike},skip=0"
    morec.train(events, model="popular", reward=reward, out=tmp_path, refit=False)
    results = pd.read_csv(tmp_path / "results.csv").set_index(["model", "metric", "estimator"])
    rows = results.sort_index().loc
    mean_reward = like / 6 + dislike / 3
    for key, expected in {
        ("popular", "reward", "dr"): like / 2,
        ("popular", "ctr", "dr"): 0.5,
        ("popular", "reward_difference", "dr"): like / 2 - mean_reward,
        ("random", "reward", "dr"): mean_reward,
    }.items():
        assert rows[key].low < expected < rows[key].high, key
        assert rows[key].value == pytest.approx(expected, rel=0.25), key
    assert rows["random", "reward", "dm"].value == pytest.approx(mean_reward, rel=0.25)
    summary = read_summary(tmp_path)
    assert ("needs a reward that is never negative" in summary) == (dislike < 0)
    assert "engage users more" in summary and "a change of +" in summary


def test_feedback_in_separate_rows_gets_no_estimate(tmp_path):
    impressions, uniform = generate_impressions()
    likes = impressions[uniform < 0.3].assign(
        event_type="like", timestamp=lambda x: x.timestamp + 20
    )
    events = pd.concat([impressions.assign(event_type="view"), likes])
    morec.train(events, model="popular", reward="view=0,like=1", out=tmp_path, refit=False)
    assert "one row per impression" in read_summary(tmp_path)
    assert set(pd.read_csv(tmp_path / "results.csv").kind) == {"logged"}
