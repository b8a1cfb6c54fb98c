"""Impression logs that each contain one known mechanism. Items are shown uniformly at random."""

import numpy as np
import pandas as pd
from planted import DAY, START
from scipy.special import expit

ITEM_COUNT = 40
GROUP_SIZE = ITEM_COUNT // 2  # items below this index are group "a", the others group "b"


def build_item_table():
    item_ids = np.arange(ITEM_COUNT)
    return pd.DataFrame(
        {"item_id": item_ids, "category": np.where(item_ids < GROUP_SIZE, "a", "b")}
    )


def build_sessions(rng, user_ids, day, items, click_probability):
    """One session per user on `day`, of `items` [users, session length]."""
    start_times = START + day * DAY + rng.integers(DAY // 2, size=(len(user_ids), 1))
    return pd.DataFrame(
        {
            "user_id": np.repeat(user_ids, items.shape[1]),
            "item_id": items.ravel(),
            "timestamp": (start_times + 30 * np.arange(items.shape[1])).ravel(),
            "click": (rng.random(items.shape) < click_probability).astype(int).ravel(),
        }
    )


def generate_retention_log(user_count=300, day_count=24, seed=0):
    """Group "b" gets more clicks, but clicks on group "a" raise the visit rate of later days."""
    rng = np.random.default_rng(seed)
    satisfaction, days = np.zeros(user_count), []
    for day in range(day_count):
        user_ids = np.flatnonzero(rng.random(user_count) < expit(satisfaction))
        items = rng.integers(ITEM_COUNT, size=(len(user_ids), 4))
        is_group_a = items < GROUP_SIZE
        days.append(build_sessions(rng, user_ids, day, items, np.where(is_group_a, 0.4, 0.6)))
        clicks = days[-1].click.to_numpy().reshape(items.shape)
        satisfaction *= 0.8
        satisfaction[user_ids] += np.sum(clicks * np.where(is_group_a, 1.0, -0.6), 1)
    return pd.concat(days, ignore_index=True), build_item_table()


def generate_latent_preference_log(user_count=300, item_count=120, day_count=20, seed=0):
    """Clicks follow six latent factors that no column names.

    Also returns the true click probabilities [users, items].
    """
    rng = np.random.default_rng(seed)
    user_factors, item_factors = rng.normal(size=(user_count, 6)), rng.normal(size=(item_count, 6))
    probabilities, user_ids = (
        expit(0.7 * user_factors @ item_factors.T - 2.5),
        np.arange(user_count),
    )
    days = []
    for day in range(day_count):
        items = rng.integers(item_count, size=(user_count, 8))
        days.append(
            build_sessions(rng, user_ids, day, items, probabilities[user_ids[:, None], items])
        )
    return pd.concat(days, ignore_index=True), probabilities


def generate_trend_log(user_count=200, day_count=24, seed=0):
    """Each day, four random items have a high click rate for every user.

    Also returns those items [days, 4].
    """
    rng = np.random.default_rng(seed)
    trending = np.stack([rng.permutation(ITEM_COUNT)[:4] for _ in range(day_count)])
    days = []
    for day in range(day_count):
        items = rng.integers(ITEM_COUNT, size=(user_count, 8))
        probability = np.where(np.isin(items, trending[day]), 0.7, 0.1)
        days.append(build_sessions(rng, np.arange(user_count), day, items, probability))
    return pd.concat(days, ignore_index=True), trending


def generate_delayed_reward_log(user_count=400, day_count=24, seed=0):
    """Group "b" gets slightly more clicks now; group "a" raises the next session's click rate.

    Every user visits daily, so only a return across sessions can prefer group "a".
    """
    rng = np.random.default_rng(seed)
    previous_share, days = np.full((user_count, 1), 0.5), []
    for day in range(day_count):
        items = rng.integers(ITEM_COUNT, size=(user_count, 4))
        probability = 0.1 + 0.1 * (items >= GROUP_SIZE) + 0.7 * previous_share
        days.append(build_sessions(rng, np.arange(user_count), day, items, probability))
        previous_share = np.mean(items < GROUP_SIZE, 1, keepdims=True)
    return pd.concat(days, ignore_index=True), build_item_table()
