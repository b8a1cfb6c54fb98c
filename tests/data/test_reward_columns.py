"""Event types and the numeric columns that a reward can name."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from morec_jax.data.log import PAD
from morec_jax.data.prepare import prepare
from morec_jax.data.ranges import take_events
from morec_jax.data.readers.incremental import read_new_events
from morec_jax.errors import InputError

LOG = pd.DataFrame(
    {
        "user_id": 1,
        "item_id": 7,
        "timestamp": [10, 10, 10, 20],
        "event_type": ["view", "it's liked", "view", None],
        "Net Revenue": [-1.5, None, -1.5, 4],
        "shares": [0, 1, 0, 2],
        "note": "text",
    }
)
BASE_COLUMNS = ["user_id", "item_id", "timestamp"]


def test_types_and_values_are_stored(tmp_path):
    LOG.rename(columns={"event_type": "eventType"}).to_csv(tmp_path / "log.csv", index=False)
    options = {"columns": "event_type=eventType", "value_columns": "shares, Net Revenue"}
    dataset = prepare(tmp_path / "log.csv", out=tmp_path / "prepared", **options)
    assert dataset.event_types == ("it's liked", "view")
    assert dataset.value_names == ("shares", "net_revenue")
    events = take_events(dataset.events, np.array([0]), np.array([3]))
    assert_array_equal(events.event_type, np.int16([0, 1, PAD]), strict=True)
    assert_array_equal(events.values, np.float32([[1, np.nan], [0, -1.5], [2, 4]]), strict=True)
    assert prepare(tmp_path / "prepared", value_columns="shares").fingerprint == dataset.fingerprint


def test_rows_that_differ_only_in_event_type_are_kept():
    assert len(prepare(LOG[[*BASE_COLUMNS, "event_type"]], k_core=3).events) == 3


def test_reward_names_keep_only_columns_outside_the_schema():
    dataset = prepare(LOG.assign(click=1), reward_names=("view", "click", "net revenue"))
    assert dataset.value_names == ("net_revenue",)
    assert dataset.options.value_columns == "net_revenue"


def test_absent_columns_take_no_memory():
    dataset = prepare(LOG[BASE_COLUMNS])
    events = take_events(dataset.events, np.array([0]), np.array([2]))
    assert (dataset.event_types, dataset.value_names) == ((), ())
    assert (events.event_type.strides, events.values.shape) == ((0,), (2, 0))
    new = read_new_events(LOG, dataset)
    assert (new["event_type"].tolist(), new["values"].shape) == ([PAD] * 4, (4, 0))


@pytest.mark.parametrize(
    ("value_columns", "message"),
    [
        ("price", "no column price for --value_columns; it has: user_id, .*shares"),
        ("note", "events frame, row 0: note 'text' must be a finite number"),
        ("click", "outside the event schema, not click"),
    ],
)
def test_bad_value_columns(value_columns, message):
    with pytest.raises(InputError, match=message):
        prepare(LOG, value_columns=value_columns)


def test_new_events_use_the_codes_of_the_dataset():
    dataset = prepare(LOG, value_columns="net_revenue,shares")
    new = read_new_events(LOG[2:].drop(columns="shares"), dataset)
    assert_array_equal(new["event_type"], np.int16([1, PAD]), strict=True)
    assert_array_equal(new["values"], np.float32([[-1.5, np.nan], [4, np.nan]]), strict=True)
    assert read_new_events(LOG[:0], dataset)["values"].shape == (0, 2)
    with pytest.raises(InputError, match="row 1: event_type 'buy' is not an event type"):
        read_new_events(LOG.assign(event_type=["view", "buy", "view", ""]), dataset)
