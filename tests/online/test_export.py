import pandas as pd
import pytest

from morec_jax import prepare, train
from morec_jax.online.export import export
from morec_jax.online.served import ServedRecommender
from morec_jax.options import StoreOptions


@pytest.mark.parametrize(("name", "clicks"), [("rating", [1, 1, 0]), ("watch_seconds", [1, 0, 0])])
def test_a_run_without_clicks_exports_the_implied_ones(name, clicks, tmp_path):
    log = pd.DataFrame({"user_id": 1, "item_id": [1, 2], "timestamp": [10, 20], name: [5, 1]})
    items = pd.DataFrame({"item_id": [1, 2, 3], "duration_seconds": 8})
    recommender = ServedRecommender.load(
        train(log, items, out=tmp_path, model="popular", evaluate=False)
    )
    slate = {"kind": "slate", "request_id": "r", "user_id": "1", "time_ms": 30_000}
    slate |= {"item_id": ["1", "2", "3"], "propensity": [0.5] * 3, "weight": [1] * 3}
    recommender.store.write([slate])
    recommender.observe(log.assign(request_id="r"))

    export(tmp_path, tmp_path / "served.csv", True, StoreOptions())
    served = prepare(tmp_path / "served.csv")
    assert served.events.click.tolist() == clicks
    assert served.feedback == ("click", name)


def test_exported_formulas_are_escaped_and_read_back(own_run, store, tmp_path):
    ids = ["=1+1", "'=1+1", "''@A1", "-7", "'-7", "'plain", "-2+3", 'a,"b']
    events = pd.DataFrame({"user_id": ids, "item_id": ids, "request_id": ids, "timestamp": 1.7e9})
    store.append(events.assign(click=1, **{"=column": 1}))
    export(own_run.path, tmp_path / "served.csv", False, StoreOptions())
    cells = pd.read_csv(tmp_path / "served.csv", header=None, dtype=str).stack().dropna()
    assert set(cells[cells.str.match("[-+=@]")]) == {"-7"}
    dataset = prepare(tmp_path / "served.csv")
    assert set(dataset.users.ids) == set(dataset.items.ids) == set(ids)
    assert store.append(tmp_path / "served.csv") == 0
    assert not store.index.query("SELECT 1 FROM events WHERE value_json LIKE '%answered%'")
