"""The city, date and k-core filters."""

import logging

import pandas as pd
import pytest

from morec_jax.data.prepare import prepare
from morec_jax.errors import InputError

T = 1_700_000_000


@pytest.fixture(autouse=True)
def _capture_info(caplog):
    caplog.set_level(logging.INFO, "morec_jax")


def log_of(pairs, times=T):
    users, items = zip(*pairs.split(), strict=True)
    return pd.DataFrame({"user_id": users, "item_id": items, "timestamp": times})


def test_k_core_repeats_and_counts_no_duplicates(caplog):
    # The chain from e unravels link by link; f has one event, twice.
    log = log_of("a1 a2 b1 b2 c2 c3 d3 d4 e4 f1 f1")
    items = pd.DataFrame({"item_id": list("4219"), "category": list("wxyz")})
    data = prepare(log, items, pd.DataFrame({"user_id": list("ac")}), k_core=2)
    assert data.users.ids.tolist() == ["a", "b"]
    assert data.items.ids.tolist() == ["1", "2"]
    assert [data.items.tag_names[tag] for tag in data.items.tags[:, 0]] == ["y", "x"]
    assert data.events.user_offsets.tolist() == [0, 2, 4]
    assert "--k_core=2 dropped 7 of 11 row(s)" in caplog.text
    assert "Left out 2 listed item(s)" in caplog.text


def test_dates_are_whole_local_days(caplog):
    times = ["03-29 23:59:59.999", "03-30 00:00", "03-31 23:59:59.999", "04-01 00:00"]
    log = log_of("a1 a2 a3 a4", [f"2024-{time}" for time in times])
    data = prepare(log, timezone="Europe/Paris", start_date="2024-03-30", end_date="2024-03-31")
    assert data.items.ids.tolist() == ["2", "3"]
    assert "--start_date=2024-03-30 dropped 1 of 4" in caplog.text
    assert "--end_date=2024-03-31 dropped 1 of 3" in caplog.text


def test_city_comes_before_the_core(caplog):
    items = pd.DataFrame({"item_id": list("123"), "city": ["O'Fallon", " o'fallon", "Reno"]})
    data = prepare(log_of("a1 a2 b1 b2 a3 c1 c3 c4"), items, city="O'FALLON", k_core=2)
    assert data.users.ids.tolist() == ["a", "b"]
    assert data.items.ids.tolist() == ["1", "2"]
    assert "--city=O'FALLON dropped 3 of 8" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"city": "Reno"}, "needs an item table with a city"),
        ({"k_core": 2}, "--k_core=2 leaves none of 2"),
        ({"start_date": "01/02/2024"}, "must be a day such as"),
        ({"start_date": "2024-01-02", "end_date": "2024-01-01"}, "is after"),
    ],
)
def test_bad_filters(options, message):
    with pytest.raises(InputError, match=message):
        prepare(log_of("a1 a2"), **options)


@pytest.mark.parametrize(
    ("dates", "flag", "remedy"),
    [
        (["1970-01-01"], "start_date", {"start_date": "2024-02-29"}),
        (["2023-10-01"], "start_date", {"start_date": "2024-02-29"}),
        (["2099-01-01", "2031-05-05"], "end_date", {"end_date": "2024-03-06"}),
    ],
)
def test_rows_dated_far_from_all_others_are_refused(dates, flag, remedy):
    times = [*pd.date_range("2024-03-01", "2024-03-05", 300).astype(str), *dates]
    events = pd.DataFrame({"user_id": 1, "item_id": range(len(times)), "timestamp": times})
    with pytest.raises(InputError, match=f"item_id '300' on {dates[0]}.*--{flag}={remedy[flag]}"):
        prepare(events)
    assert len(prepare(events, **remedy).events) == 300
    assert len(prepare(events, **{flag: dates[0]}).events) == len(events)


def test_sparse_early_years_are_no_outliers():
    times = ["2004-01-01", *pd.date_range("2008-01-01", "2014-01-01", 300).astype(str)]
    events = pd.DataFrame({"user_id": 1, "item_id": range(len(times)), "timestamp": times})
    assert len(prepare(events).events) == 301
