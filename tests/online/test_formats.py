"""`online_v1` is the online folder of `run_v1`, in format version 1. It must never be changed."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from morec_jax.data.store.directory import open_stream
from morec_jax.data.store.ledger import Ledger
from morec_jax.errors import InputError
from morec_jax.online.export import export
from morec_jax.online.served import ServedRecommender
from morec_jax.options import StreamOptions
from morec_jax.runs.published import Models, Progress

HERE = Path(__file__).parent


@pytest.fixture
def folder(tmp_path):
    run = shutil.copytree(HERE.parent / "training/run_v1", tmp_path / "run")
    shutil.copytree(HERE / "online_v1", run / "online")
    return run


@pytest.mark.parametrize("has_ledger", [True, False])
def test_format_version_1_still_opens(folder, has_ledger):
    if not has_ledger:
        (folder / "online/server.sqlite").unlink()
    served = ServedRecommender.load(folder)
    pairs = pd.DataFrame({"user_id": [1, 1, "new"], "item_id": ["001", "added", "003"]})
    np.testing.assert_allclose(served.score(pairs), [1.284, 1.291, 0.930], atol=3e-3)
    assert not len(served._allowed(["007"]))  # retired
    assert Models(served.run).progress(served.step) == Progress(15, 36, 61, 13)
    export(folder, folder / "served.csv", True, StreamOptions())
    rows = pd.read_csv(folder / "served.csv")
    assert (len(rows), rows.click.sum(), rows.propensity.between(0, 1).sum()) == (36, 18, 36)


@pytest.mark.parametrize("has_ledger", [True, False])
def test_a_ledger_of_version_1_notes_later_changes(folder, has_ledger):
    if not has_ledger:
        (folder / "online/server.sqlite").unlink()
    stream = open_stream(folder, StreamOptions())
    ledger = Ledger(folder / "online/server.sqlite", stream)
    ledger.catch_up()
    names = "arrival", "user_id", "item_id", "request_id", "time_ms"
    [row] = ledger.query(f"SELECT {', '.join(names)} FROM events WHERE NOT click LIMIT 1")
    clicked = dict(zip(names[1:], row[1:], strict=True)) | {"click": 1.0}
    offset = ledger.offset
    stream.append([{"kind": "feedback", "rows": [clicked]}] * 2, durable=True)
    ledger.catch_up()
    assert ledger.changed_since(offset, 36) == {row[0]: clicked["user_id"]}
    assert ledger.changed_since(offset + 1, 36) == ledger.changed_since(offset, row[0] - 1) == {}


@pytest.mark.parametrize(
    "name", ["online.json", "models/54/model.json", "stream.sqlite", "server.sqlite"]
)
def test_a_later_format_is_refused(folder, name):
    path = folder / "online" / name
    if path.suffix == ".json":
        path.write_text(json.dumps({"format_version": 2}))
    else:
        with closing(sqlite3.connect(path)) as file:
            file.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match=f"{name} has format version 2, .*; upgrade"):
        ServedRecommender.load(folder)
