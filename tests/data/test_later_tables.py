"""Items, profiles and events that come after training are read as the run's own were."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from training_setup import TrainingSetup

from morec_jax.data.prepare import prepare
from morec_jax.data.readers.incremental import read_new_events
from morec_jax.features.catalog import read_new_items
from morec_jax.features.histories import Histories

T = 1_700_000_000
LOG = pd.DataFrame({"user_id": [0, 1] * 6, "item_id": range(12), "timestamp": T + np.arange(12)})
ITEMS = pd.DataFrame(
    {"item_id": range(4), "genre": list("abab"), "duration_seconds": [9.5, 30, 70.5, 90]}
)
USERS = pd.DataFrame({"uid": range(4), "age": [20, 30, 40, 50]})


def create_histories(dataset):
    return Histories(dataset, TrainingSetup(dataset, "popular").statistics)


@pytest.fixture(scope="module")
def dataset():
    options = {"columns": "category=genre,user_id=uid", "decimal": ",", "encoding": "cp1252"}
    return prepare(LOG, ITEMS, USERS, long_video_minutes=1, **options)


def test_new_items_get_the_tokens_of_logged_ones(dataset, tmp_path):
    known = dataset.items
    assert ("long_video", "yes") in known.vocabulary
    ITEMS.assign(note="é").to_csv(tmp_path / "items.csv", decimal=",", encoding="cp1252")
    ours = ITEMS.rename(columns={"genre": "category"}).astype(object)
    for items in (ITEMS, ours, tmp_path / "items.csv"):
        new = read_new_items(items, dataset)
        assert_array_equal(new.tokens, known.tokens[:4])
        assert new.tags.tolist() == [[0], [1], [0], [1]]


@pytest.mark.parametrize("name", ["uid", "user_id"])
def test_profiles_take_either_name(dataset, name):
    histories = create_histories(dataset)
    histories.set_profiles(pd.DataFrame({name: ["new"], "age": [41]}))
    assert histories.users_of(np.array(["new"], object))[1].tolist() == [[2]]


@pytest.mark.parametrize(
    ("form", "name", "text"),
    [
        ("movielens", "u.data", f"1\t7\t4\t{T}\n1\t5\t3\t{T}\n"),
        (
            "recbole",
            "a.inter",
            f"user_id:token\titem_id:token\ttimestamp:float\n1\t7\t{T}\n1\t5\t{T}\n",
        ),
        ("sequences", "a.txt", "1 7 5\n"),
    ],
)
def test_events_come_in_the_runs_format_or_in_ours(form, name, text, tmp_path):
    (tmp_path / name).write_text(text)
    dataset = prepare(tmp_path, format=form)
    for events in (tmp_path / name, tmp_path):
        assert read_new_events(events, dataset)["item_id"].tolist() == ["7", "5"]
    LOG[:2].to_csv(tmp_path / "served.csv", index=False)
    assert read_new_events(tmp_path / "served.csv", dataset)["item_id"].tolist() == ["0", "1"]


def test_a_click_is_no_copy_of_its_impression(dataset):
    histories = create_histories(dataset)
    rows = pd.DataFrame({"user_id": "new", "item_id": 3, "timestamp": T, "click": [0, 1]})
    for events in (rows, rows, LOG):
        histories.add(events)
    events = histories.events_of(["new", 0])
    assert (events.user_offsets.tolist(), events.click[0]) == ([0, 1, 7], 1)


def test_copies_of_an_event_on_an_unknown_item_count_once(dataset):
    histories = create_histories(dataset)
    for items in (["x", "x"], ["x", "y"]):
        histories.add(pd.DataFrame({"user_id": "new", "item_id": items, "timestamp": T}))
    assert len(histories.events_of(["new"])) == 2


@pytest.mark.parametrize("form", ["events", "movielens"])
def test_observed_ties_are_ordered_as_logged_ones(form):
    tied = pd.DataFrame({"user_id": 1, "item_id": [9, 2, 7, 1, 8, 3], "timestamp": T + 500})
    histories = create_histories(prepare(LOG, format=form))
    histories.add(tied)
    order = histories.events_of([1]).item[-6:].tolist()
    assert order == prepare(pd.concat([LOG, tied]), format=form).events.item[-6:].tolist()
    assert order != sorted(order)
