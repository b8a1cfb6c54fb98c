from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from training_setup import TrainingSetup

from morec_jax import InputError, prepare
from morec_jax.config import RunConfig
from morec_jax.data.ranges import search_ranges, spread
from morec_jax.data.rewards import RewardConfig
from morec_jax.data.splits import split_dataset
from morec_jax.data.steps import cut_steps
from morec_jax.features.graph import Adjacency
from morec_jax.features.observations import moments_of_steps
from morec_jax.inference.item_index import Layout


def build_dataset(**columns):
    count = len(columns["timestamp"])
    frame = pd.DataFrame({"user_id": 1, "item_id": range(count), **columns})
    return prepare(frame.assign(timestamp=frame.timestamp + 1_700_000_000))


def events_of(**columns):
    return build_dataset(**columns).events


def test_ranges_match_numpy():
    random = np.random.default_rng(0)
    values = np.sort(random.integers(30, size=100))
    starts, ends = np.sort(random.integers(101, size=(2, 200)), 0)
    wanted = random.integers(-2, 33, 200)
    expected = [
        s + np.searchsorted(values[s:e], w) for s, e, w in zip(starts, ends, wanted, strict=True)
    ]
    assert search_ranges(values, starts, ends, wanted).tolist() == expected
    assert spread(np.array([5, 0, 2]), np.array([7, 0, 3])).tolist() == [5, 6, 2]


def test_a_feed_is_cut_into_slates_within_sessions():
    steps = cut_steps(events_of(timestamp=[0, 1, 2, 3, 4, 5000, 5001]), slate_size=2)
    assert steps.offsets.tolist() == [0, 2, 4, 5, 7]
    assert steps.steps_left.tolist() == [2, 1, 0, 0]
    assert steps.session_events.tolist() == [0, 5, 7]


def test_requests_are_slates():
    events = events_of(timestamp=[0, 9, 9, 9, 20], request_id=list("abbbc"))
    assert cut_steps(events, slate_size=10).size.tolist() == [1, 3, 1]


def test_the_time_split_has_the_papers_proportions_and_no_overlap(dataset):
    events = dataset.events
    split = split_dataset(dataset, RunConfig())
    times = [events.time_ms[spread(part.start, part.end)] for part in split]
    np.testing.assert_allclose(
        [len(t) / len(events) for t in times], [2 / 3, 1 / 6, 1 / 6], atol=1e-3
    )
    assert times[0].max() < times[1].min() and times[1].max() < times[2].min()


def test_zero_shares_train_on_everything(dataset):
    split = split_dataset(dataset, RunConfig(validation_share=0, test_share=0))
    assert (split.training.end == dataset.events.user_offsets[1:]).all()


def test_leave_one_out_spares_short_histories():
    dataset = build_dataset(timestamp=[0, 1, 2, 3, 0, 1], user_id=[1, 1, 1, 1, 2, 2])
    split = split_dataset(dataset, RunConfig(split="leave_one_out"))
    assert (split.validation.start.tolist(), split.test.start.tolist()) == ([2, 6], [3, 6])


def test_a_log_with_one_time_says_why_it_cannot_be_split():
    with pytest.raises(InputError, match="too few distinct times"):
        split_dataset(build_dataset(timestamp=[0, 0, 0]), RunConfig())


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({}, [0.3, 0.3]),
        ({"click": [1, 0]}, [0.3, 0]),
        ({"rating": [5, 2]}, [1, 0.7 / 4]),
        ({"watch_seconds": [8, 2], "duration_seconds": 10}, [0.3 + 0.56, 0.14]),
    ],
)
def test_reward_from_each_kind_of_feedback(columns, expected):
    rule = RewardConfig(tuple(columns), rating_range=(1, 5), min_positive_rating=2.5)
    feedback = rule.compute_feedback(events_of(timestamp=[0, 1], **columns))
    np.testing.assert_allclose(feedback.reward, expected, rtol=1e-6)


def test_neighbours_come_evenly_from_the_window_and_never_twice():
    edges = np.arange(40)
    graph = Adjacency.from_edges(np.ones(40, int), edges[::-1], 10 * edges[::-1], num_nodes=3)

    def draw(node, before, seed=0):
        return graph.sample(np.array([node]), np.array([before]), 230, 5, seed)[0]

    draws = np.array([draw(1, 300, seed) for seed in range(2000)])
    assert all(len(set(row)) == 5 for row in draws)
    counts = np.bincount(draws.ravel(), minlength=40)
    assert not counts[:7].any() and not counts[30:].any()
    np.testing.assert_allclose(counts[7:30] / 2000, 5 / 23, atol=0.04)
    assert draw(1, 20).tolist() == [0, 1, -1, -1, -1]
    assert draw(0, 300).tolist() == draw(2, 300).tolist() == [-1] * 5


def test_topic_memory_counts_each_range_alone():
    dataset = build_dataset(timestamp=[0, 1, 2])
    items = replace(dataset.items, tags=np.array([[5, -1], [2, 5], [-1, -1]]))
    builder = TrainingSetup(replace(dataset, items=items)).builder
    assert builder.catalog.topics.tolist() == [[0, -1], [1, 0], [-1, -1]]
    item, liked = np.array([0, 1, 2, -1, 1, 1]), np.array([1, 0, 1, 1, 1, 1], bool)
    memory = builder._summarize_topics(item, liked, np.array([0, 4]), np.array([4, 4]))
    expected = [[5 / 4.5, 3 / (2 / 3 + 2)], [4 / 4.5, 2 / (1 / 3 + 2)]]
    np.testing.assert_allclose(np.exp(memory[0]), expected, rtol=2e-3)
    assert not memory[1].any()


@pytest.mark.parametrize("count", [1, 17, 5000, 70_001])
def test_a_layout_holds_each_item_once_in_a_run_of_its_topic(count):
    random = np.random.default_rng(count)
    items, topic = random.permutation(2 * count)[:count], random.integers(-1, 7, 2 * count)
    layout = Layout.of(items, topic[items], num_topics=7, shards=3)
    rows, run = layout.rows_of(items), len(layout.item_of_row) // len(layout.topic_of_run)
    assert (layout.item_of_row[rows] == items).all() and np.sum(layout.item_of_row >= 0) == count
    assert (layout.topic_of_run[rows // run] == topic[items]).all()
    assert len(layout.topic_of_run) % 3 == 0
    assert (layout.rows_of(np.setdiff1d(np.arange(-1, 2 * count + 1), items)) == -1).all()


def test_no_part_of_a_long_request_sees_its_feedback():
    events = events_of(timestamp=[0, 9, 9, 9, 9, 9], request_id=list("abbbbb"))
    steps = cut_steps(events, slate_size=2)
    assert steps.start.tolist() == [0, 1, 3, 5]
    assert moments_of_steps(events, steps, has_requests=True).end.tolist() == [0, 1, 1, 1]


def test_tied_events_are_not_left_in_item_order():
    events = events_of(timestamp=np.arange(600) // 3 * 86_400)
    assert 0.35 < np.mean(np.diff(events.item.reshape(-1, 3)) > 0) < 0.65
