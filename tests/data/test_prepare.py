"""What `prepare` makes of a log: order, ids, boundaries, dropped rows and the summary."""

import logging
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from training_setup import TrainingSetup

from morec_jax.data import prepared as store
from morec_jax.data.log import DAY_MS, HOUR_MS, PAD
from morec_jax.data.options import DataOptions
from morec_jax.data.prepare import prepare
from morec_jax.data.readers import sorting
from morec_jax.data.steps import cut_steps, mark_boundaries
from morec_jax.data.summary import describe
from morec_jax.errors import InputError
from morec_jax.training.retention import Visits

T = 1_700_000_000
NAN = np.nan


@pytest.fixture(autouse=True)
def _capture_info(caplog):
    caplog.set_level(logging.INFO, "morec_jax")


def random_log(seed, rows):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user_id": np.minimum(rng.geometric(0.05, rows), 80),
            "item_id": rng.integers(0, 6, rows),
            "timestamp": T + 1000 * rng.integers(0, 60, rows),
            "request_id": rng.integers(0, 12, rows) // 4 * 5,
            "click": rng.integers(0, 2, rows),
        }
    )


def test_columns_hold_the_right_values():
    log = pd.DataFrame(
        {
            "user_id": ["b", "a", "a"],
            "item_id": [30, 10, 9],
            "timestamp": [T, T + 5, T + 1],
            "click": [True, False, None],
            "watch_seconds": [1.5, 0, NAN],
            "duration_seconds": [0, 20, NAN],
            "position": [2, NAN, 0],
            "propensity": [1, 0.25, NAN],
        }
    )
    data = prepare(log, items=pd.DataFrame({"item_id": [9, 77], "duration_seconds": [8, 3]}))
    events = data.events
    assert data.users.ids.tolist() == ["a", "b"]
    assert data.items.ids.tolist() == [9, 10, 30, 77]
    assert data.feedback == ("click", "watch_seconds")
    expected = {
        "user_offsets": np.array([0, 2, 3], np.int64),
        "item": np.array([0, 1, 2], np.int32),
        "time_ms": np.array([T + 1, T + 5, T], np.int64) * 1000,
        "boundary": np.array([2, 0, 2], np.int8),
        "click": np.array([NAN, 0, 1], np.float32),
        "watch_seconds": np.array([NAN, 0, 1.5], np.float32),
        "duration_seconds": np.array([8, 20, NAN], np.float32),
        "rating": np.full(3, NAN, np.float32),
        "position": np.array([0, PAD, 2], np.int16),
        "propensity": np.array([NAN, 0.25, 1], np.float32),
    }
    for name, values in expected.items():
        assert_array_equal(getattr(events, name), values, name, strict=True)
    assert events.rating.strides == (0,)
    assert_array_equal(data.item_duration_seconds, np.array([8, 20, NAN, 3], np.float32))


@pytest.mark.parametrize("seed", range(2))
def test_matches_pandas_across_batches_in_any_row_order(seed, monkeypatch, caplog):
    log = random_log(seed, 9000)
    whole = prepare(log, min_user_events=20)
    monkeypatch.setattr(sorting, "VECTORS_PER_FETCH", 1)
    monkeypatch.setattr(sorting, "_LOADED_EVENTS", 0)
    monkeypatch.setattr(store, "CHUNK", 1000)
    data = prepare(log.sample(frac=1, random_state=seed), min_user_events=20)
    assert data.fingerprint == whole.fingerprint

    distinct = log.drop_duplicates()
    kept = distinct[distinct.groupby("user_id").click.transform("size") >= 20]
    kept = kept.sort_values(["user_id", "timestamp", "request_id", "item_id", "click"])
    assert_array_equal(np.repeat(data.users.ids, np.diff(data.events.user_offsets)), kept.user_id)
    assert_array_equal(data.users.ids, kept.user_id.unique())
    tie = kept.groupby(["user_id", "timestamp", "request_id"]).ngroup()  # ties are shuffled
    item = data.items.ids[data.events.item]
    order = np.lexsort((data.events.click, item, tie))
    assert_array_equal(item[order], kept.item_id)
    assert_array_equal(data.events.click[order], kept.click)
    step = kept.diff()
    boundary = np.where((step.user_id != 0) | (step.timestamp > 1800), 2, step.request_id != 0)
    assert_array_equal(data.events.boundary, boundary)
    assert f"Dropped {len(log) - len(distinct)} exact duplicate" in caplog.text
    assert f"Dropped {len(distinct) - len(kept)} row(s) of" in caplog.text


def test_ties_follow_request_and_then_position():
    log = pd.DataFrame({"item_id": [1, 2, 3, 4], "request_id": [10, 9, 9, 10]})
    data = prepare(log.assign(user_id=1, timestamp=T, position=[2, 2, 1, 1]))
    assert data.items.ids[data.events.item].tolist() == [3, 2, 4, 1]
    assert data.events.boundary.tolist() == [2, 0, 1, 0]


def test_rows_that_differ_in_an_unused_column_are_not_duplicates():
    log = pd.DataFrame({"user_id": 1, "item_id": 1, "timestamp": T, "event": ["x", "y", "x"]})
    assert len(prepare(log).events) == 2


def test_boundaries():
    time = np.array([0, 10, 21, 22, 99, 100, 101, 101])
    request = np.array([0, 0, 0, 5, 5, 5, 6, 6])
    session = np.array([0, 0, 0, 1, 1, 2, 0, 0])
    marked = mark_boundaries(np.array([0, 0, 7, 8, 8]), time, request, session, 10)
    assert_array_equal(marked, np.array([2, 0, 2, 1, 0, 2, 1, 2], np.int8), strict=True)
    assert len(mark_boundaries(np.array([0]), time[:0], request[:0], session[:0], 10)) == 0


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([2**63 - 1, -5], [-5, 2**63 - 1]),
        (np.array([2**64 - 1, 3], np.uint64), ["3", str(2**64 - 1)]),
        ([7.0, 8.0], [7, 8]),
        (["8", "7"], ["7", "8"]),
        (["007", 7], ["7", "007"]),
        (pd.Categorical([5, 4]), [4, 5]),
        (["NA", "用户'; --"], ["NA", "用户'; --"]),
    ],
)
def test_ids_of_a_frame_come_back_as_given(given, expected):
    data = prepare(pd.DataFrame({"user_id": given, "item_id": 1, "timestamp": T}))
    assert data.users.ids.tolist() == expected
    assert data.users.ids.dtype == (np.int64 if isinstance(expected[0], int) else object)


def test_tables_add_users_and_items_without_events():
    log = pd.DataFrame({"user_id": [2], "item_id": [5], "timestamp": T})
    users = pd.DataFrame({"user_id": ["3", "2", "1"]}).set_index("user_id")
    data = prepare(log, items=pd.DataFrame({"item_id": ["new", "5"]}), users=users)
    assert data.users.ids.tolist() == [1, 2, 3]
    assert data.events.user_offsets.tolist() == [0, 0, 1, 1]
    assert data.items.ids.tolist() == ["5", "new"]


@pytest.mark.parametrize(
    ("zone", "hours"), [("", 0), ("UTC+8", 8), ("-03:30", -3.5), ("Europe/Paris", 2)]
)
def test_timezone_places_local_times_and_days(zone, hours):
    times = ["2024-07-01 00:00", "2024-07-02T00:00:00Z"]
    data = prepare(pd.DataFrame({"user_id": 1, "item_id": 1, "timestamp": times}), timezone=zone)
    midnight = 1_719_792_000_000
    assert data.utc_offset_ms == hours * HOUR_MS
    assert data.events.time_ms.tolist() == [midnight - hours * HOUR_MS, midnight + DAY_MS]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"timestamp": [T, T + 1]}, ["covers one day", "every row counts as a positive"]),
        ({"user_id": [1, 2], "click": 0}, ["no user comes back", "Every click is 0"]),
        (
            {"click": [1, None]},
            [
                "can support a retention",
                "mean 0.5, missing in 1 row(s), which count as 0",
                "31 day",
            ],
        ),
        (
            {"timestamp": [T, T + 86400], "clicked": 1},
            ["2 days are too few", "--columns=click=clicked"],
        ),
    ],
)
def test_summary_of_degenerate_logs(columns, words, caplog):
    prepare(pd.DataFrame({"user_id": 1, "item_id": 1, "timestamp": [T, T + 30 * 86400]} | columns))
    assert [text for text in words if text not in caplog.text] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "csv"}, "Choose from events"),
        ({"colums": "a=b"}, "Unknown option colums"),
        ({"columns": "uid=user_id"}, "goes on the right"),
        ({"columns": "user_id"}, "takes pairs"),
        ({"columns": "click=nope"}, "no such column"),
        ({"timezone": "Mars/Base"}, "not a known zone"),
        ({"timezone": "UTC+25"}, "not a known zone"),
        ({"encoding": "rot13"}, "not a known encoding"),
        ({"time_format": "dd/mm"}, "--time_format must"),
        ({"time_format": "%Q"}, "%Q"),
        ({"session_gap_minutes": 0}, "above 0"),
        ({"session_gap_minutes": NAN}, "must be a number"),
        ({"min_user_events": 1.5}, "whole number"),
        ({"min_user_events": 5}, "No user has 5 events"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        prepare(pd.DataFrame({"user_id": [1], "item_id": 1, "timestamp": T}), **options)


def test_options_load_nothing_heavy():
    code = "import sys, morec_jax.data.options; print({'numpy', 'duckdb', 'jax'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert all(field.metadata["help"] for field in DataOptions.__dataclass_fields__.values())


def test_late_clicks_do_not_order_a_slate_by_its_outcomes():
    rows = [  # request, position, second, click
        *(("a", 2, 0, 0), ("a", 3, 0, 0), ("b", 1, 5, 0), ("a", 1, 9, 1), ("b", 2, 12, 1)),
        *(("c", 1, 20, 0), ("c", 2, 25, 1)),  # a feed in order keeps its times
        *(("d", 1, 30, 0), ("d", 2, 30, 0), ("d", 1, 40, 0)),  # the id is used again
        ("a", 4, 90_000, 0),
    ]
    frame = pd.DataFrame(rows, columns=["request_id", "position", "timestamp", "click"])
    frame = frame.assign(user_id=1, item_id=range(len(rows)), timestamp=frame.timestamp + 10**9)
    events = prepare(frame).events
    assert events.position.tolist() == [1, 2, 3, 1, 2, 1, 2, 1, 2, 1, 4]
    assert (events.time_ms // 1000 - 10**9).tolist() == [0, 0, 0, 5, 5, 20, 25, 30, 30, 40, 90_000]


@pytest.mark.parametrize(("days", "horizon"), [(6, 1), (12, 2), (30, 6)])
def test_the_retention_outlook_names_the_horizon_of_training(days, horizon):
    times = 86400 * (20_000 + np.arange(days)) + 3600 * np.arange(24)[:, None]
    dataset = prepare(pd.DataFrame({"user_id": 1, "item_id": 1, "timestamp": times.ravel()}))
    builder, events = TrainingSetup(dataset).builder, dataset.events
    assert Visits(builder, events, cut_steps(events, 1)).horizon == horizon
    assert f"about {horizon} day(s) ahead, not 7" in describe(dataset)[-1]
