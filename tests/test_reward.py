"""`--reward`, the meaning of a row, and what a run stores and serves."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from planted import DAY, ITEMS, SMALL, START

import morec_jax as morec
from morec_jax.data.ranges import take_events
from morec_jax.data.rewards import fit_reward
from morec_jax.data.splits import split_dataset
from morec_jax.ops.losses import weigh_cross_entropy
from morec_jax.registry import create_config
from morec_jax.runs.manifest import Run
from morec_jax.training.labeler import fit_labeler, load_labeler

WEIGHTS = "view=1,like=3,dislike=-4,shown=0,revenue=0.01"


def build_events(**columns):
    row_count = len(next(iter(columns.values())))
    rows = np.arange(row_count)
    return pd.DataFrame({"user_id": 1, "item_id": rows, "timestamp": START + rows, **columns})


def fit_on(events, **settings):
    dataset = morec.prepare(events, reward_names=("revenue",))
    config = create_config(validation_share=0, test_share=0, **settings)
    return fit_reward(split_dataset(dataset, config).training, config), dataset.events


@pytest.fixture(scope="module")
def typed_events():
    return build_events(
        event_type=["view", "like", "dislike", "shown", "view", None],
        revenue=[None, 0, 0, 0, 250, 100],
    )


def test_weights_sum_event_types_and_numeric_columns(typed_events):
    reward, events = fit_on(typed_events, reward=WEIGHTS)
    feedback = reward.compute_feedback(events)
    np.testing.assert_allclose(feedback.reward, [1, 3, -4, 0, 3.5, 1])
    np.testing.assert_array_equal(reward.compute_training_reward(events), feedback.reward)
    assert feedback.is_positive.tolist() == [True, True, False, False, True, True]
    assert feedback.has_response.tolist() == [True, True, True, False, True, True]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (WEIGHTS + ",share=2", "'share', which is neither"),
        ("view=1,like=3,shown=0", "no weight for the event type dislike"),
        ("engagement", "Give each a weight.*--reward=dislike=1,like=1"),
        ("view=1,view=2", "distinct names"),
        ("view=high", "got 'view=high'"),
        ("view=nan", "got 'view=nan'"),
    ],
)
def test_invalid_reward_is_refused(typed_events, tmp_path, reward, message):
    with pytest.raises(morec.InputError, match=message):
        morec.train(typed_events, out=tmp_path, model="rl_rec", reward=reward)


def test_low_rating_is_a_response_but_no_positive():
    reward, events = fit_on(build_events(rating=[1, 2, 3, 5, None]))
    feedback = reward.compute_feedback(events)
    assert feedback.has_response.all()
    assert feedback.is_positive.tolist() == [False, False, True, True, True]
    np.testing.assert_allclose(feedback.reward, [0, 0.175, 0.65, 1, 0.3], rtol=1e-6)


def test_rating_decides_over_the_click():
    reward, events = fit_on(build_events(click=[None, 0, 1, 1, 0], rating=[5, 5, 1, None, None]))
    assert reward.compute_feedback(events).is_positive.tolist() == [True, True, False, True, False]


@pytest.mark.parametrize(
    ("ratings", "negative_count"),
    [([4, 5], 0), ([0.5, 2, 2.5, 5], 2), ([0, 1], 1), ([-1, 0, 1], 1), ([1, 4, 5, 10], 2)],
)
def test_negative_ratings_on_common_scales(ratings, negative_count):
    reward, events = fit_on(build_events(rating=ratings))
    is_positive = reward.compute_feedback(events).is_positive
    np.testing.assert_array_equal(is_positive, np.arange(len(ratings)) >= negative_count)


@pytest.mark.parametrize("seed", range(5))
def test_feedback_of_a_row_does_not_depend_on_other_rows(seed):
    rng = np.random.default_rng(seed)
    columns = {
        "click": rng.integers(2, size=20),
        "watch_seconds": rng.uniform(0, 40, 20),
        "rating": rng.integers(1, 6, 20),
    }
    names = rng.permutation(list(columns))[: rng.integers(1, 4)]
    blanked = {name: np.where(rng.random(20) < 0.3, np.nan, columns[name]) for name in names}
    reward, events = fit_on(build_events(**blanked).assign(duration_seconds=30))
    together = reward.compute_feedback(events)
    for row in np.arange(20)[:, None]:
        alone = reward.compute_feedback(take_events(events, row, row + 1))
        for actual, expected in zip(alone, together, strict=True):
            np.testing.assert_array_equal(actual, expected[row])


def test_negative_weight_bounds_its_cross_entropy():
    losses = weigh_cross_entropy(np.array([2.0, 50, 2, 50]), np.array([3.0, 3, -1, -1]), 10)
    np.testing.assert_allclose(losses, [6, 150, -2, -np.log(10) - 3], rtol=1e-6)


@pytest.mark.parametrize("model", ["popular", "mf"])
def test_negative_weight_lowers_an_items_rank(tmp_path, model):
    """Items below 10 get three times as many views, of which half are followed by a dislike."""
    rng = np.random.default_rng(0)
    frequencies = np.where(np.arange(ITEMS) < 10, 3, 1)
    item_ids = rng.choice(ITEMS, 4000, p=frequencies / frequencies.sum())
    views = build_events(item_id=item_ids, event_type="view").assign(user_id=np.arange(4000) % 100)
    dislikes = views[(item_ids < 10) & (rng.random(4000) < 0.5)].assign(event_type="dislike")
    events, shares = pd.concat([views, dislikes]), []
    for weight in (0, -4):
        run = morec.train(
            events,
            out=tmp_path / str(weight),
            model=model,
            reward={"view": 1, "dislike": weight},
            steps=200,
            learning_rate=0.01,
            evaluate=False,
            **SMALL,
        )
        slates = morec.Recommender(run).recommend(range(100), k=10, exclude_seen=False)
        shares.append(np.mean(slates.item_id < 10))
    assert shares[0] > 0.5 and shares[1] < 0.05


@pytest.mark.parametrize("model", ["popular", "mf"])
def test_served_model_learns_from_the_test_split_and_the_evaluated_one_does_not(tmp_path, model):
    rng = np.random.default_rng(0)
    is_late = np.arange(3000) >= 2100
    item_ids = np.where(is_late, 50 + rng.integers(4, size=3000), rng.integers(50, size=3000))
    events = build_events(item_id=item_ids).assign(user_id=np.arange(3000) % 100)
    events["timestamp"] += np.arange(3000) * DAY // 500
    settings = SMALL | {"refit": True, "steps": 100, "learning_rate": 0.01}
    run = morec.train(events, out=tmp_path, model=model, evaluate=False, **settings)
    served, evaluated = (
        recommender.recommend(["new"], k=4).item_id
        for recommender in (
            morec.Recommender.load(tmp_path),
            morec.Recommender(run.select_stage("holdout")),
        )
    )
    assert sorted(served) == [50, 51, 52, 53] and evaluated.max() < 50


def test_resumed_format_1_run_has_no_negative_rating_in_either_stage(tmp_path, caplog):
    events = build_events(rating=[1, 5] * 6)
    run = morec.train(events, out=tmp_path, model="popular", evaluate=False, refit=False)
    run.fitted_path.unlink()
    replace(run, seen_window_v1=0, is_finished=False).write_manifest()
    caplog.clear()
    with caplog.at_level("INFO", "morec_jax"):
        run = morec.train(events, out=tmp_path, model="popular", evaluate=False)
    assert run.stage == "refit" and "negative feedback" not in caplog.text
    for stage in (run, run.select_stage("holdout")):
        feedback = stage.builder.statistics.reward.compute_feedback(run.dataset.events)
        assert feedback.is_positive.all()


def test_run_is_opened_without_fitting_anything(run, monkeypatch):
    expected = fit_labeler(run.split.training, run.builder).models
    monkeypatch.setattr("morec_jax.data.splits.EventRange.load_shard", None)
    actual = load_labeler(Run.open(run)).models
    assert actual.reward_scale == expected.reward_scale
    np.testing.assert_equal(vars(actual.attribution), vars(expected.attribution))
    np.testing.assert_equal(vars(actual.inverse_propensity), vars(expected.inverse_propensity))
    assert len(morec.Recommender.load(run).recommend([1], k=4)) == 4


def test_arms_of_a_comparison_share_one_reward(typed_events, tmp_path):
    with pytest.raises(morec.InputError, match="share the weights"):
        morec.compare(["mf", "rl_rec:reward=rating"], typed_events, out=tmp_path, reward=WEIGHTS)
