"""How much an item repeats the topics that its user has just seen."""

from typing import Any

import numpy as np

from morec_jax.data.log import EventLog
from morec_jax.data.ranges import owners_of


def topic_repeats(
    events: EventLog, items: np.ndarray, item_tags: np.ndarray, clicked: np.ndarray, lags: range
) -> tuple[np.ndarray, np.ndarray]:
    """For `items` [events] in each event's place: the share of the events `lags` earlier that have
    a tag in common with it, and the same for those that were also clicked."""
    tags = item_tags[:, :TOPIC_TAGS].T
    own, earlier = tags[:, items].T, tags[:, events.item].T
    own, earlier = np.asfortranarray(own), np.asfortranarray(earlier)
    age = np.arange(len(events)) - events.user_offsets[owners_of(events.user_offsets)]
    age = np.minimum(age, lags.stop).astype(np.int16)
    shown, liked = np.zeros((2, len(events)), np.int16)
    for lag in lags:
        repeats = share_a_tag(own[lag:], earlier[:-lag]) & (age[lag:] >= lag)
        shown[lag:] += repeats
        liked[lag:] += repeats & clicked[:-lag]
    return shown / np.float32(len(lags)), liked / np.float32(len(lags))


TOPIC_TAGS = 3  # an item's first tags stand for its topic


def share_a_tag(left: Any, right: Any) -> Any:
    """Tags [..., T] padded with -1, broadcast against each other -> bool [...]."""
    shared = False
    for i in range(min(left.shape[-1], TOPIC_TAGS)):
        for j in range(min(right.shape[-1], TOPIC_TAGS)):
            shared = shared | ((left[..., i] == right[..., j]) & (left[..., i] >= 0))
    return shared
