import shutil

import numpy as np
import pandas as pd
import pytest
from planted import DAY, ITEMS, START, share_liked

import morec_jax as morec
from morec_jax.data.steps import cut_steps
from morec_jax.features.observations import moments_of_steps
from morec_jax.inference.policy import load_policy
from morec_jax.registry import get_model_class

ALL_ITEMS = [f"{number:03}" for number in range(ITEMS)]


@pytest.fixture
def recommender(run):
    return morec.Recommender.load(run.path)


def pairs(user, **columns):
    return pd.DataFrame({"user_id": user, "item_id": ALL_ITEMS, **columns})


def test_slates_follow_the_order_and_spelling_of_the_ids(recommender):
    slates = recommender.recommend(["7", 3, "nobody", 3], k=5, seed=0)
    assert list(slates) == ["user_id", "position", "item_id", "score", "propensity"]
    assert slates.user_id.tolist() == ["7"] * 5 + [3] * 5 + ["nobody"] * 5 + [3] * 5
    assert slates.position.tolist() == [1, 2, 3, 4, 5] * 4
    assert all(len(set(slate)) == 5 for slate in np.reshape(slates.item_id.tolist(), (4, 5)))
    assert set(slates.item_id) <= set(ALL_ITEMS)
    assert slates.equals(recommender.recommend(["7", 3, "nobody", 3], k=5, seed=0))
    assert recommender.recommend([]).empty


def test_a_slates_scores_are_those_of_score(recommender):
    slates = recommender.recommend([1, 2, "nobody"], seed=0)
    np.testing.assert_allclose(slates.score, recommender.score(slates), atol=1e-4)


@pytest.mark.parametrize("candidates", [None, ALL_ITEMS[:7]])
def test_propensities_are_the_frequencies_of_the_draws(recommender, candidates):
    slates = recommender.recommend([5] * 4000, k=1, seed=0, candidates=candidates)
    drawn = slates.groupby("item_id").propensity.agg(["size", "mean"])
    np.testing.assert_allclose(drawn["size"] / 4000, drawn["mean"], atol=0.03)


def test_candidates_and_seen_items_limit_the_slate(recommender, log):
    seen = set(log[0].item_id[log[0].user_id == 4])
    for sample in (True, False):
        slates = recommender.recommend([4], k=ITEMS, exclude_seen=True, sample=sample)
        assert sorted(slates.item_id) == sorted(set(ALL_ITEMS) - seen)
        slates = recommender.recommend(
            [4], k=ITEMS, exclude_seen=True, candidates=ALL_ITEMS[9:40], sample=sample
        )
        assert sorted(slates.item_id) == sorted(set(ALL_ITEMS[9:40]) - seen)


def test_a_new_user_is_learned_from_observed_events(recommender, log):
    events = log[0][log[0].user_id < 30]
    recommender.observe(events.assign(user_id=events.user_id + 3000))
    assert share_liked(recommender.recommend(np.arange(3000, 3030), k=4, sample=False)) > 0.85


def test_order_and_repeats_of_observed_events_do_not_matter(run, log):
    own = log[0][log[0].user_id == 2]
    later = own.assign(timestamp=own.timestamp + 13 * DAY)
    tidy, messy = morec.Recommender(run), morec.Recommender(run)
    tidy.observe(later)
    for part in (later[9:], own, later[:12].sample(frac=1, random_state=0), later):
        messy.observe(part)
    np.testing.assert_array_equal(tidy.score(pairs(2)), messy.score(pairs(2)))
    assert not np.allclose(tidy.score(pairs(2)), morec.Recommender(run).score(pairs(2)))


def test_events_at_or_after_a_time_do_not_count(recommender):
    at = START + 20 * DAY
    before = recommender.score(pairs(2, timestamp=at))
    recommender.observe(pairs(2, timestamp=at, click=1))
    np.testing.assert_array_equal(recommender.score(pairs(2, timestamp=at)), before)


def test_served_and_training_states_are_equal(run, recommender):
    policy = load_policy(run)
    users, events = run.split.training.load_shard(0)
    moments = moments_of_steps(events, cut_steps(events, 4), False)
    states = policy.states(
        run.builder.build(events, moments, users, run.dataset.users.tokens[users])
    )
    trained = policy.scores(states, np.arange(len(states.user)), events.item[moments.end], 0.0)
    asked = {
        "user_id": run.dataset.users.ids[users[moments.user]],
        "item_id": run.dataset.items.ids[events.item[moments.end]],
        "timestamp": moments.time_ms // 1000,
    }
    np.testing.assert_allclose(recommender.score(pd.DataFrame(asked), 0), trained, atol=1e-4)


def test_explain_lists_past_items_by_weight(run, recommender, log, monkeypatch):
    with pytest.raises(morec.InputError, match="rl_rec"):
        recommender.explain([1])

    def by_item_number(self, obs, rows, catalog):
        return (obs.history + 1.0) / ITEMS

    monkeypatch.setattr(type(run.config), "attention", True, raising=False)
    model_class = get_model_class(run.config.model)
    monkeypatch.setattr(model_class, "compute_attention", by_item_number, raising=False)
    explained = recommender.explain([4, "nobody", 2])
    assert explained.user_id.tolist() == [4] * 8 + [2] * 8
    latest = log[0][log[0].user_id == 2].sort_values("timestamp").item_id.to_numpy()[::-1]
    own = explained[8:]
    assert own.item_id.tolist() == latest[own.events_ago - 1].tolist() == sorted(latest[:8])[::-1]
    np.testing.assert_allclose(own.weight, (own.item_id.astype(int) + 1) / ITEMS, rtol=1e-6)


def test_items_are_added_and_retired_without_retraining(run, recommender):
    new = pd.DataFrame({"item_id": [60, 61, 62, "007"], "category": ["t0", "t1", "t2", "t2"]})
    seen = pd.DataFrame({"user_id": 2, "item_id": [61], "timestamp": START + 20 * DAY, "click": 1})
    in_order = morec.Recommender(run)
    in_order.add_items(new)
    in_order.observe(seen)
    recommender.observe(seen)
    recommender.add_items(new)
    np.testing.assert_array_equal(recommender.score(pairs(2)), in_order.score(pairs(2)))
    slates = recommender.recommend(range(30), k=1, sample=False, candidates=[60, 61, 62])
    assert share_liked(slates) > 0.8
    recommender.retire_items(["007", 60])
    offered = recommender.recommend([1], k=100, exclude_seen=False).item_id
    assert set(offered) == {*ALL_ITEMS, "61", "62"} - {"007"}
    assert len(run.dataset.items) == ITEMS


def test_a_moved_run_recommends_the_same(run, recommender, tmp_path):
    moved = morec.Recommender.load(shutil.copytree(run.path, tmp_path / "a b"))
    assert moved.recommend([1, 2], seed=3).equals(recommender.recommend([1, 2], seed=3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k must be between 1 and 1000"),
        ({"retention_weight": 1.5}, "retention_weight must be between 0 and 1"),
        ({"retention_weight": float("nan")}, "retention_weight must be"),
        ({"candidates": ["007", "7"]}, "such as 7"),
        ({"candidates": []}, "candidates is empty"),
        ({"at": [START] * 3}, "3 times for 2 users"),
        ({"at": "soon"}, "soon"),
        ({"user_ids": [1, None]}, "missing"),
    ],
)
def test_bad_requests_are_named(recommender, arguments, message):
    with pytest.raises(morec.InputError, match=message):
        recommender.recommend(**{"user_ids": [1, 2], **arguments})


def test_popular_counts_training_rows_only(log, tmp_path):
    events = log[0].sort_values("timestamp")
    counts = events.item_id[: len(events) * 2 // 3].value_counts()
    run = morec.train(events, model="popular", out=tmp_path, evaluate=False, refit=False)
    slates = morec.Recommender(run).recommend([1], k=5, exclude_seen=False)
    assert slates.score.tolist() == counts[slates.item_id].tolist() == counts[:5].tolist()
