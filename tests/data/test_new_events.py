"""Events and times that arrive later are read by the rules of the prepared log."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from morec_jax.data.log import HOUR_MS, Dataset
from morec_jax.data.prepare import prepare
from morec_jax.data.readers.incremental import parse_times, read_new_events
from morec_jax.errors import InputError

LOG = pd.DataFrame(
    {
        "uid": [1, 1, 2],
        "item_id": ["007", "a", "7"],
        "timestamp": ["01/01/2024 01:00", "01/07/2024 02:00", "02/01/2024 01:00"],
        "click": [1, None, 0],
        "position": [0, 1, None],
        "request_id": ["r", "0", None],
    }
)
NEW_YEAR = 1_704_067_200_000


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    options = {
        "columns": "user_id=uid",
        "timezone": "Europe/Paris",
        "time_format": "%d/%m/%Y %H:%M",
    }
    return prepare(LOG, out=tmp_path_factory.mktemp("log"), **options)


def test_agrees_with_prepare(dataset, tmp_path):
    LOG.to_csv(tmp_path / "new.csv", index=False)
    for events in (LOG, tmp_path / "new.csv"):
        new = read_new_events(events, dataset)
        assert new["user_id"].tolist() == ["1", "1", "2"]
        assert new["item_id"].tolist() == ["007", "a", "7"]
        for name in ("time_ms", "click", "position", "rating", "watch_seconds", "propensity"):
            assert_array_equal(new[name], getattr(dataset.events, name), name)
            assert new[name].dtype == getattr(dataset.events, name).dtype
        assert (new["request"] != 0).tolist() == [True, True, False]
        assert new["session"].tolist() == [0, 0, 0]


def test_takes_the_standard_schema_in_input_order_from_any_thread(dataset):
    def read(user):
        frame = pd.DataFrame({"user_id": [user, 0], "item_id": 1.0, "timestamp": [9, 3]})
        return read_new_events(frame.assign(request_id=[5, "5"]), dataset)

    with ThreadPoolExecutor(3) as pool:
        for user, new in enumerate(pool.map(read, range(6))):
            assert new["user_id"].tolist() == [str(user), "0"]
            assert new["time_ms"].tolist() == [9000, 3000]
            assert new["request"][0] == new["request"][1]


def test_empty_and_bad_frames(dataset):
    assert {len(column) for column in read_new_events(LOG[:0], dataset).values()} == {0}
    with pytest.raises(InputError, match="row 2: watch_seconds '-1' must be"):
        read_new_events(LOG.assign(watch_seconds=[1, 1, -1]), dataset)
    with pytest.raises(InputError, match="no column timestamp"):
        read_new_events(LOG.drop(columns="timestamp"), dataset)


def test_times(dataset):
    same = [
        "2024-01-01 01:00",
        "2024-01-01T00:00:00Z",
        datetime(2024, 1, 1, 1),
        datetime(2024, 1, 1, tzinfo=UTC),
        pd.Timestamp("2024-01-01 09:00", tz="Asia/Tokyo"),
        np.datetime64("2024-01-01T01:00"),
        NEW_YEAR,
        NEW_YEAR / 1000,
    ]
    assert parse_times(same, dataset).tolist() == [NEW_YEAR] * len(same)
    assert [parse_times(time, dataset).tolist() for time in same] == [NEW_YEAR] * len(same)
    assert parse_times(np.array(["2024-01-01T01"], "M8[s]"), dataset).tolist() == [NEW_YEAR]
    assert parse_times(date(2024, 1, 1), dataset) == NEW_YEAR - HOUR_MS
    assert parse_times([], dataset).shape == (0,)
    with pytest.raises(InputError, match="'soon' is not a time"):
        parse_times("soon", dataset)


def test_a_dataset_built_by_hand_uses_its_offset(dataset):
    plain = Dataset(**{field.name: getattr(dataset, field.name) for field in fields(Dataset)})
    assert parse_times("2024-01-01 01:00", plain) == NEW_YEAR
