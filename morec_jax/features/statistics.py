"""Values that are fitted once on a range of events, and are then constant."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from morec_jax.data.log import DAY_MS, PAD, STARTS_REQUEST
from morec_jax.data.ranges import owners_of
from morec_jax.data.rewards import RewardConfig
from morec_jax.data.splits import EventRange
from morec_jax.features.graph import Adjacency
from morec_jax.features.repetition import TOPIC_TAGS
from morec_jax.types import CLICK

MAX_TOPICS = 32
# Below this share of repeated rows, seen items are excluded. A log of choices has the higher one:
# a model trained on it scores a user's own items highly even if few of them are chosen again.
RARE_IMPRESSION_REPEATS, RARE_CHOICE_REPEATS = 0.05, 0.25
MAX_SEEN_WINDOW = 256  # events, in a log where repeats are common but get fewer clicks
PRIOR_EVENTS = 10  # an item's rates are smoothed by this many events at the log's mean


@dataclass(frozen=True)
class ItemStatistics:
    """All arrays are [items]."""

    impressions: np.ndarray
    clicks: np.ndarray
    depth_sums: np.ndarray  # of the clicks' watch ratios or ratings
    reward_sums: np.ndarray

    @cached_property
    def click_rate(self) -> np.ndarray:
        return _smooth_rate(self.clicks, self.impressions)

    @cached_property
    def depth(self) -> np.ndarray:
        return _smooth_rate(self.depth_sums, self.clicks)


@dataclass(frozen=True)
class DatasetStatistics:
    reward: RewardConfig
    items: ItemStatistics
    topic_of_tag: np.ndarray  # int8 [tags + 1]: the most frequent tags, numbered; the last is PAD
    item_users: Adjacency  # the users with a positive event on each item; empty without a graph
    word_vectors: np.ndarray  # [words + 1, width]; the width is 0 where text is not read
    has_requests: bool
    has_negatives: bool  # whether the log has impressions that users ignored
    seen_window: int  # by default, the items of this many latest events are not recommended
    start_ms: int
    end_ms: int
    utc_offset_ms: int

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        parts = {"reward": RewardConfig, "items": ItemStatistics, "item_users": Adjacency}
        return cls(**tree | {name: kind(**tree[name]) for name, kind in parts.items()})

    @property
    def topic_count(self) -> int:
        return int(self.topic_of_tag.max()) + 1

    def get_local_day[T: (int, np.ndarray)](self, time_ms: T) -> T:
        return (time_ms + self.utc_offset_ms) // DAY_MS

    def pad_items(self, item_count: int) -> Self:
        """The same statistics for a catalog that has grown by items without events."""
        items = self.items
        totals = items.impressions, items.clicks, items.depth_sums, items.reward_sums
        padded = (np.pad(total, (0, item_count - len(total))) for total in totals)
        return replace(self, items=ItemStatistics(*padded))


def fit_statistics(
    events: EventRange,
    reward: RewardConfig,
    has_graph: bool,
    word_vectors: np.ndarray | None = None,
) -> DatasetStatistics:
    dataset, has_requests, has_negatives = events.dataset, False, False
    totals = np.zeros((4, len(dataset.items)))
    edges = [(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, np.int64))]
    for users, shard in events.iterate_shards():
        feedback = reward.compute_feedback(shard)
        liked, positive = feedback.features[:, CLICK], feedback.is_positive
        columns = None, liked, liked * feedback.depth, feedback.reward
        for total, weights in zip(totals, columns, strict=True):
            total += np.bincount(shard.item, weights, len(total))
        has_requests |= STARTS_REQUEST in shard.boundary
        has_negatives |= not feedback.has_response.all()
        if has_graph:
            user = users.astype(np.int32)[owners_of(shard.user_offsets)]
            edges.append((shard.item[positive], user[positive], shard.time_ms[positive]))
    item, user, time_ms = (np.concatenate(column) for column in zip(*edges, strict=True))
    items = ItemStatistics(*totals)
    return DatasetStatistics(
        reward=reward,
        items=items,
        topic_of_tag=_select_topics(dataset.items.tags),
        item_users=Adjacency.from_edges(item, user, time_ms, len(dataset.items)),
        word_vectors=np.zeros((1, 0), np.float32) if word_vectors is None else word_vectors,
        has_requests=has_requests and not dataset.has_sparse_request_ids,
        has_negatives=has_negatives,
        seen_window=_select_seen_window(events, reward, items, has_negatives),
        start_ms=int(dataset.events.time_ms[events.start[events.users]].min()),
        end_ms=int(dataset.events.time_ms[events.end[events.users] - 1].max()),
        utc_offset_ms=dataset.utc_offset_ms,
    )


def _select_topics(item_tags: np.ndarray) -> np.ndarray:
    tags = np.asarray(item_tags[:, :TOPIC_TAGS])
    item_counts = np.bincount(tags[tags != PAD], minlength=1)
    topic_count = min(MAX_TOPICS, max(int(np.count_nonzero(item_counts)), 1))
    topic_of_tag = np.full(len(item_counts) + 1, PAD, np.int8)
    topic_of_tag[np.argsort(-item_counts, kind="stable")[:topic_count]] = np.arange(topic_count)
    return topic_of_tag


def _select_seen_window(
    events: EventRange, reward: RewardConfig, items: ItemStatistics, has_negatives: bool
) -> int:
    """Half the catalog if the log seldom repeats an item; 0 if repeats do as well as others."""
    _, shard = events.load_shard(0)
    item_count = len(items.impressions)
    pairs = owners_of(shard.user_offsets) * np.int64(item_count) + shard.item
    pairs = (
        pairs * (len(events.dataset.event_types) + 1) + shard.event_type
    )  # a like repeats no view
    is_repeat = np.ones(len(shard), bool)
    is_repeat[np.unique(pairs, return_index=True)[1]] = False
    if is_repeat.mean() < (RARE_IMPRESSION_REPEATS if has_negatives else RARE_CHOICE_REPEATS):
        return item_count // 2
    lift = reward.compute_feedback(shard).features[:, CLICK] - items.click_rate[shard.item]
    is_worse = has_negatives and lift[is_repeat].mean() < lift[~is_repeat].mean()
    return min(MAX_SEEN_WINDOW, item_count // 8) if is_worse else 0


def _smooth_rate(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return (total + PRIOR_EVENTS * total.sum() / max(count.sum(), 1)) / (count + PRIOR_EVENTS)
