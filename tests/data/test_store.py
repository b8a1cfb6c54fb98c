"""Prepared folders: round trips, refusals and damage."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from morec_jax.data import prepared as store
from morec_jax.data.prepare import prepare
from morec_jax.errors import InputError

VERSION_1 = Path(__file__).parent / "prepared_v1"  # must always open; never write it again
VERSION_2 = VERSION_1.with_name("prepared_v2")  # likewise
LOG = pd.DataFrame(
    {"user_id": ["é", "007"], "item_id": [5, 6], "timestamp": 10**9, "click": [1, 0]}
)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "log")


def test_version_1_opens():
    data = store.load_dataset(VERSION_1)
    assert data.users.ids.tolist() == ["007", "é"]
    assert data.items.ids[data.events.item].tolist() == [6, 5]
    assert data.events.click.tolist() == [0, 1]
    assert data.items.tag_names == ("a", "b")
    assert (data.utc_offset_ms, data.session_gap_ms) == (28_800_000, 600_000)
    assert store.fingerprint(data) == data.fingerprint


def test_version_2_opens():
    data = store.load_dataset(VERSION_2)
    assert (data.event_types, data.value_names) == (("like", "view"), ("revenue",))
    assert data.events.event_type.tolist() == [0, -1, 1]
    np.testing.assert_array_equal(data.events.values, [[2.5], [np.nan], [0]])
    assert store.fingerprint(data) == data.fingerprint


def test_round_trip(tmp_path):
    data = prepare(LOG, out=tmp_path / "a" / "log")
    assert isinstance(data.events.item, np.memmap)
    assert data.events.rating.strides == (0,)
    assert store.fingerprint(data) == data.fingerprint == prepare(LOG).fingerprint
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["log"]


def test_a_log_without_events_round_trips(tmp_path):
    data = store.load_dataset(VERSION_1)
    columns = {name: column[:0] for name, column in vars(data.events).items()}
    events = replace(data.events, **columns | {"user_offsets": np.zeros(3, np.int64)})
    store.save_dataset(replace(data, events=events), tmp_path / "log")
    assert len(store.load_dataset(tmp_path / "log").events) == 0


def test_never_overwrites(folder, tmp_path):
    store.save_dataset(store.load_dataset(VERSION_1), folder)
    with pytest.raises(InputError, match="different prepared log"):
        prepare(LOG, out=folder)
    with pytest.raises(InputError, match="not a prepared log"):
        prepare(LOG, out=tmp_path)
    assert store.load_dataset(folder).fingerprint == store.load_dataset(VERSION_1).fingerprint


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store.os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        prepare(LOG, out=tmp_path / "log")
    assert not any(tmp_path.iterdir())


def test_a_prepared_folder_refuses_other_settings(folder):
    prepare(folder, session_gap_minutes=10, timezone="+08:00", memory_gb=1, format="events")
    with pytest.raises(InputError, match=r"--session_gap_minutes=10\.0, not 5"):
        prepare(folder, session_gap_minutes=5)
    with pytest.raises(InputError, match="takes no --items"):
        prepare(folder, items=LOG)


@pytest.mark.parametrize("name", ["events.item.npy", "texts.json", "prepared.json"])
@pytest.mark.parametrize("damage", [lambda b: b[:-4], lambda b: b[:-1] + b"\x7f", lambda b: b"[]"])
def test_damage_is_named(folder, name, damage):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(InputError, match=f"{name} is damaged"):
        store.load_dataset(folder)


def test_missing_file_and_newer_version(folder):
    (folder / "events.click.npy").unlink()
    with pytest.raises(InputError, match=r"events\.click\.npy is damaged"):
        store.load_dataset(folder)
    (folder / store.MANIFEST).write_text(json.dumps({"format_version": 3}))
    with pytest.raises(InputError, match="upgrade morec-jax"):
        store.load_dataset(folder)
