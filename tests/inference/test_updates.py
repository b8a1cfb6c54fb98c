"""What `observe` and `add_items` accept, and how a `Recommender` is shared and copied."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from planted import DAY, ITEMS, START

import morec_jax as morec
from morec_jax.features.catalog import append_items, read_new_items
from morec_jax.features.histories import Histories
from morec_jax.inference.policy import Shape, _map_by_exclusion_width

LATER = START + 20 * DAY
PAIRS = pd.DataFrame({"user_id": 2, "item_id": [f"{number:03}" for number in range(ITEMS)]})


@pytest.fixture
def recommender(run):
    return morec.Recommender.load(run)


def test_observe_needs_a_feedback_column(recommender):
    before = recommender.score(PAIRS)
    with pytest.raises(morec.InputError, match="needs the column click or watch_seconds"):
        recommender.observe(PAIRS.assign(timestamp=LATER, clicked=1))
    recommender.observe([])
    recommender.observe(PAIRS[:0])
    np.testing.assert_array_equal(recommender.score(PAIRS), before)


def test_blank_click_is_not_a_click(run):
    scores = []
    for click in (np.nan, 0, 1):
        recommender = morec.Recommender(run)
        recommender.observe(PAIRS[:3].assign(timestamp=LATER, click=click))
        scores.append(recommender.score(PAIRS))
    np.testing.assert_array_equal(scores[0], scores[1])
    assert not np.allclose(scores[0], scores[2])


def test_copies_and_skipped_rows_follow_the_reward(tmp_path):
    events = pd.DataFrame({"user_id": 1, "item_id": range(12), "event_type": "buy", "price": 5.0})
    events["timestamp"] = START + np.arange(12)
    events.loc[11, ["event_type", "price"]] = "view", np.nan  # the training range has no view
    options = {"model": "popular", "reward": "buy=1,view=0,price=1", "refit": False}
    run = morec.train(events, out=tmp_path, evaluate=False, **options)
    histories = Histories(run.dataset, run.builder.statistics)
    new = pd.DataFrame({"event_type": ["buy", "buy", "buy", "view"], "price": [1, 2, 2, None]})
    for _ in range(2):
        histories.add(new.assign(user_id="new", item_id=3, timestamp=LATER, click=0))
    assert sorted(histories.events_of(["new"]).values[:, 0]) == [1, 2]
    with pytest.raises(morec.InputError, match="event_type or price"):
        histories.add(events.drop(columns=["event_type", "price"]))


@pytest.mark.parametrize(
    ("misdated_users", "timestamp"), [(["a"], LATER + 365 * DAY), (list("abcde"), 4_070_908_800)]
)
def test_misdated_events_move_only_their_users_default_time(run, misdated_users, timestamp):
    histories = Histories(run.dataset, run.builder.statistics)
    events = pd.DataFrame({"user_id": [*range(5), *misdated_users], "item_id": "001", "click": 1})
    histories.add(
        events.assign(timestamp=[*range(LATER, LATER + 5), *[timestamp] * (len(events) - 5)])
    )
    times = histories.get_default_times([0, 99, "a"])
    assert times.tolist() == [1000 * (LATER + 4) + 1] * 2 + [1000 * timestamp + 1]


def test_last_row_with_features_replaces_those_of_an_item(dataset):
    table = pd.DataFrame(
        {
            "item_id": ["000", "new", "new", "new", "001"],
            "category": ["t1", "t0", "t2", None, None],
        }
    )
    updated = dataset
    for rows in (table, table[["item_id"]]):
        updated = append_items(updated, read_new_items(rows, updated))
    assert updated.items.ids.tolist() == [*dataset.items.ids, "new"]
    np.testing.assert_array_equal(updated.items.tags, dataset.items.tags[[1, *range(1, ITEMS), 2]])
    categories = [updated.items.vocabulary[token] for token in updated.items.tokens[[0, 1, -1], 0]]
    assert categories == [("category", "t1"), ("category", "t1"), ("category", "t2")]
    np.testing.assert_array_equal(updated.item_duration_seconds, [30] * ITEMS + [np.nan])


def test_updated_category_changes_the_score(recommender):
    before = recommender.score(PAIRS)
    recommender.add_items(pd.DataFrame({"item_id": ["000"], "category": "t2"}))
    assert recommender.score(PAIRS)[0] > before[0]  # user 2 likes t2


def test_concurrent_calls_lose_no_event(recommender):
    users = np.arange(1000, 1256)
    events = pd.DataFrame({"user_id": users, "item_id": "007", "timestamp": LATER, "click": 1})

    def observe_and_recommend(index):
        recommender.observe(events[index::16])
        return recommender.recommend(users[index::16], k=4, exclude_seen=True, candidates=["007"])

    switch_interval = sys.getswitchinterval()
    observe_and_recommend(0)  # compiles
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert [len(slates) for slates in pool.map(observe_and_recommend, range(16))] == [
                0
            ] * 16
    finally:
        sys.setswitchinterval(switch_interval)
    assert np.diff(recommender._histories.events_of(users).user_offsets).tolist() == [1] * 256


def test_pickle_keeps_observed_events_and_retired_items(recommender):
    recommender.observe(PAIRS[:5].assign(timestamp=LATER, click=1))
    recommender.retire_items(recommender.recommend(2, k=1, sample=False))
    restored = pickle.loads(pickle.dumps(recommender))
    assert restored.recommend(2, k=4, seed=0).equals(recommender.recommend(2, k=4, seed=0))


def test_long_history_does_not_widen_other_rows():
    counts, batches = np.r_[[5] * 300, 100_000, 200_000, 70_000, [9] * 209], []

    def record_batch(rows):
        batches.append((len(rows), counts[rows].max()))
        return rows

    assert _map_by_exclusion_width(record_batch, counts, Shape()).tolist() == list(range(512))
    assert batches == [(512, 9), (1, 100_000), (1, 200_000), (1, 70_000)]


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_tables_and_columns_of_other_libraries(recommender, library):
    module = pytest.importorskip(library)
    pairs = pd.DataFrame({"user_id": [3, 5], "item_id": ["001", "002"]})
    pairs["timestamp"] = pd.Timestamp(START + 5 * DAY, unit="s", tz="Asia/Tokyo")
    create_table = module.table if library == "pyarrow" else module.DataFrame
    table = create_table({name: column.tolist() for name, column in pairs.items()})
    np.testing.assert_array_equal(recommender.score(table), recommender.score(pairs))
    expected = recommender.recommend([3, 5], 4, START + 5 * DAY, False, candidates=["001", "002"])
    for users, items in ((table, table), (table["user_id"], table["item_id"])):
        actual = recommender.recommend(users, 4, table["timestamp"], False, candidates=items)
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


def test_invalid_arguments_are_input_errors(recommender):
    with pytest.raises(morec.InputError, match="run must be a path"):
        morec.Recommender.load(None)
    with pytest.raises(morec.InputError, match="needs the column user_id"):
        recommender.recommend(pd.DataFrame({"user": [1]}))
    with pytest.raises(morec.InputError, match="one-dimensional"):
        recommender.recommend(np.ones((2, 2)))
