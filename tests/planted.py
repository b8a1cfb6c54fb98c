"""Small logs with a known pattern, and small settings to train on them."""

import numpy as np
import pandas as pd

DAY = 86_400
START = 1_700_006_400  # a midnight, UTC
ITEMS, TOPICS = 60, 3
SMALL = {"width": 16, "history_length": 8, "batch_size": 64, "slate_size": 4, "candidates": 32}
SMALL |= {"refit": False}  # a refit compiles and trains a second time


def planted_log(users=150, days=12, seed=0):
    """User u likes the items whose number equals u modulo 3. Items are shown uniformly."""
    random = np.random.default_rng(seed)
    user, day = np.nonzero(random.random((users, days)) < 0.5)
    length = random.integers(3, 14, len(user))
    session = np.repeat(np.arange(len(user)), length)
    place = np.arange(len(session)) - np.repeat(np.cumsum(length) - length, length)
    opening = START + day * DAY + random.integers(0, DAY - 3600, len(user))
    user, item = user[session], random.integers(ITEMS, size=len(session))
    click = random.random(len(item)) < np.where(item % TOPICS == user % TOPICS, 0.8, 0.1)
    events = pd.DataFrame(
        {
            "user_id": user,
            "item_id": [f"{number:03}" for number in item],
            "timestamp": opening[session] + 30 * place,
            "click": click.astype(int),
            "watch_seconds": np.round(click * random.uniform(10, 40, len(item)), 1),
            "duration_seconds": 30.0,
        }
    )
    numbers = range(ITEMS)
    items = pd.DataFrame(
        {"item_id": [f"{n:03}" for n in numbers], "category": [f"t{n % TOPICS}" for n in numbers]}
    )
    return events, items


def share_liked(slates):
    return np.mean(slates.item_id.astype(int) % TOPICS == slates.user_id.astype(int) % TOPICS)


def review_log(users=120, seed=0):
    """Each user walks along the items. Even items get 5 stars and praise, odd ones 3 stars."""
    random = np.random.default_rng(seed)
    user, turn = np.divmod(np.arange(users * 8), 8)
    item = (random.integers(ITEMS, size=users)[user] + turn) % ITEMS
    words = np.array([["great", "tasty", "lovely", "warm"], ["awful", "bland", "rude", "cold"]])
    return pd.DataFrame(
        {
            "user_id": user,
            "item_id": item,
            "timestamp": START + DAY * (turn + user % 5),
            "rating": 5 - 2 * (item % 2),
            "text": [" ".join(random.choice(words[i % 2], random.integers(2, 9))) for i in item],
        }
    )
