"""The default model on logs with one known mechanism each."""

import numpy as np
import pytest
import synthetic_logs
from planted import SMALL
from synthetic_logs import GROUP_SIZE

import morec_jax as morec

USER_IDS = np.arange(200)


def train_recommender(output_directory, events, items=None, **settings):
    run = morec.train(events, items, out=output_directory, evaluate=False, **SMALL | settings)
    return morec.Recommender.load(run)


def compute_group_a_share(recommender, **options):
    slates = recommender.recommend(USER_IDS, k=4, sample=False, exclude_seen=False, **options)
    return np.mean(slates.item_id < GROUP_SIZE)


def expect_failure(reason):
    return pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason)


def test_retention_weight_moves_slates_to_items_that_retain(tmp_path):
    recommender = train_recommender(tmp_path, *synthetic_logs.generate_retention_log())
    assert compute_group_a_share(recommender, retention_weight=0) < 0.4
    assert compute_group_a_share(recommender, retention_weight=1) > 0.8


@expect_failure("The state holds only the latest events and per-category counts.")
@pytest.mark.slow
def test_latent_preferences_are_learned(tmp_path):
    events, probabilities = synthetic_logs.generate_latent_preference_log()
    slates = train_recommender(tmp_path, events).recommend(
        USER_IDS, k=4, sample=False, exclude_seen=False
    )
    optimal_rate = np.sort(probabilities[USER_IDS])[:, -4:].mean()
    assert probabilities[slates.user_id, slates.item_id].mean() > 0.6 * optimal_rate


@expect_failure("No model reads an item's recent click count.")
@pytest.mark.slow
def test_trending_items_are_ranked_first(tmp_path):
    events, trending = synthetic_logs.generate_trend_log()
    is_last_day = events.timestamp >= synthetic_logs.START + 23 * synthetic_logs.DAY
    recommender = train_recommender(tmp_path, events[~is_last_day])
    recommender.observe(events[is_last_day & (events.user_id >= 100)])
    slates = recommender.recommend(USER_IDS[:100], k=4, sample=False, exclude_seen=False)
    assert np.isin(slates.item_id, trending[-1]).mean() > 0.7


@expect_failure("Returns end with the session.")
@pytest.mark.slow
def test_reward_in_the_next_session_changes_the_slate(tmp_path):
    recommender = train_recommender(tmp_path, *synthetic_logs.generate_delayed_reward_log())
    assert compute_group_a_share(recommender, retention_weight=0) > 0.7
