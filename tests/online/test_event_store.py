import pickle
import time

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from planted import DAY, START

import morec_jax as morec
from morec_jax.cli import main
from morec_jax.data.ids import id_texts
from morec_jax.evaluation.newer_log import read_newer_log
from morec_jax.online.app import make_app
from morec_jax.online.served import ServedRecommender
from morec_jax.online.service import Service
from morec_jax.runs.published import Models

LATER = START + 13 * DAY
POPULAR = {"model": "popular", "evaluate": False}


def describe_entities(entities):
    """id -> its feature labels."""
    return {
        name: [entities.vocabulary[token] for token in tokens if token >= 0]
        for name, tokens in zip(id_texts(entities.ids), entities.tokens, strict=True)
    }


def create_events(user_id, item_ids, timestamp=LATER, **columns):
    times = timestamp + np.arange(len(item_ids))
    return pd.DataFrame({"user_id": user_id, "item_id": item_ids, "timestamp": times, **columns})


def test_ingested_tables_prepare_as_the_files_do(log, tmp_path, capsys):
    events = log[0].assign(revenue=np.arange(len(log[0])) % 3, device="phone")
    items = log[1].assign(price=np.arange(len(log[1])) * 1.5)
    users = pd.DataFrame({"user_id": range(40), "zip_code": ["007", "010"] * 20})
    paths = {name: tmp_path / f"{name}.csv" for name in ("data", "items", "users")}
    for path, table in zip(paths.values(), (events, items, users), strict=True):
        table.rename(columns={"user_id": "uid"}).to_csv(path, index=False, sep=";", decimal=",")
    options = {"columns": "user_id=uid", "decimal": ","}
    flags = [f"--{name}={value}" for name, value in (paths | options).items()]
    for new_count in (len(events), 0):
        main.run(["ingest", f"--store={tmp_path / 'store'}", *flags])
        assert f"Added {new_count:,} new" in capsys.readouterr().out
    expected = morec.prepare(**paths, **options, value_columns="revenue")
    actual = morec.prepare(tmp_path / "store", value_columns="revenue")
    for name in ("item", "time_ms", "boundary", "click", "watch_seconds", "values"):
        np.testing.assert_array_equal(getattr(actual.events, name), getattr(expected.events, name))
    assert describe_entities(actual.items) == describe_entities(expected.items)
    assert describe_entities(actual.users) == describe_entities(expected.users)


def test_invalid_input_stores_nothing(log, tmp_path):
    store = morec.EventStore(tmp_path / "store")
    with pytest.raises(morec.InputError, match="row 1: click"):
        store.append(create_events(1, [1, 2], click=[1, 2]), log[1])
    with pytest.raises(morec.InputError, match="Unknown option k_core"):
        store.append(log[0], k_core=5)
    assert store.stream.end() == 0
    with pytest.raises(morec.InputError, match="has no events"):
        morec.prepare(store)
    with pytest.raises(morec.InputError, match="neither an event store"):
        morec.EventStore(tmp_path)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"watch_seconds": ["1,5", "1.500"]}, {}, "--decimal"),
        ({"timestamp": [2024013118, 2024020118]}, {}, "--time_format=%Y%m%d%H"),
        ({"timestamp": [45300.5, 45301.5]}, {}, "--time_format=excel"),
        ({"user_id": ["1", "null"]}, {}, "missing id"),
        ({"item_id": ["1.0", "2.0"]}, {"items": pd.DataFrame({"item_id": [1]})}, "does not match"),
        ({}, {"items": pd.DataFrame({"item_id": 1, "size": [1, 2]})}, "listed again"),
        ({"clicked": 0}, {"columns": "click=clickd"}, "no such column"),
        ({"revenue": 1}, {"value_columns": "revenu"}, "no column revenu"),
    ],
)
def test_append_refuses_what_prepare_refuses(columns, options, message, tmp_path):
    store = morec.EventStore(tmp_path)
    with pytest.raises(morec.InputError, match=message):
        store.append(create_events(1, [1, 2]).assign(**columns), **options)
    assert store.stream.end() == 0


def test_append_reports_a_numeric_column_that_it_drops(tmp_path, caplog):
    morec.EventStore(tmp_path).append(create_events(1, [1, 2], revenue=["3", "1,234"], os="x"))
    assert "revenue is not stored" in caplog.text
    assert "os is not stored" not in caplog.text


def test_distinct_rows_stay_distinct_events(tmp_path):
    events = pd.DataFrame(
        {
            "user_id": 1,
            "item_id": 1,
            "timestamp": START + DAY * np.array([0, 0, 0, 0, 1, 2]),
            "request_id": [None] * 4 + ["page1"] * 2,
            "revenue": [10, 20, 20, 20, 1, 2],
            "shop": list("aabbaa"),
        }
    )
    run = morec.train(events, out=tmp_path, value_columns="revenue", **POPULAR)
    store = morec.EventStore(run.path / "online")
    assert [store.append(events), store.append(events[::-1]), store.index.change_count] == [5, 0, 0]
    for dataset in (morec.prepare(store, value_columns="revenue"), morec.prepare(run.path)):
        assert sorted(dataset.events.values[:, 0]) == [1, 2, 10, 20, 20]


def test_one_served_slate_does_not_turn_logged_sessions_into_slates(log, tmp_path):
    run = morec.train(*log, out=tmp_path / "first", **POPULAR)
    ServedRecommender.load(run).observe(
        create_events(1, [1, 2], click=1, request_id="served", position=[0, 1])
    )
    for name in ("second", "third"):
        run = morec.train(run.path, out=tmp_path / name, **POPULAR)
        assert len(run.dataset.events) == len(log[0]) + 2
        assert run.dataset.has_sparse_request_ids and not run.dataset.has_request_ids
        assert not run.builder.statistics.has_requests


def test_retraining_leaves_out_misdated_events_and_placeholder_ids(tmp_path):
    purchases = create_events(1, [1, 2, 3], START, event_type="buy")
    served = ServedRecommender.load(morec.train(purchases, out=tmp_path, **POPULAR))
    served.observe([])
    served.observe(create_events(1, [1], click=0))
    served.observe(create_events("null", [1]))
    served.observe(create_events(1, [2], int(time.time()) + 9 * DAY))
    assert morec.prepare(tmp_path).events.click.tolist() == [1, 1, 1, 0]
    assert len(morec.prepare(tmp_path, end_date="2199-01-01").events) == 5
    with pytest.raises(TypeError, match=r"ServedRecommender\.load"):
        pickle.dumps(served)


@pytest.mark.parametrize("filters", [{}, {"min_user_events": 3, "end_date": "2024-01-03"}])
def test_run_serves_on_its_training_store_with_every_event_once(filters, tmp_path):
    start = pd.Timestamp("2024-01-01").timestamp()
    store = morec.EventStore(tmp_path / "store")
    for day in range(5):
        # `prepare` moves the rows of these slates to their first time.
        slate = {"request_id": day, "position": [3, 1, 2], "click": [0, 1, 0]}
        store.append(create_events("a", [1, 2, 3], start + day * DAY, **slate))
    store.append(create_events("rare", [1], start, click=1))
    run = morec.train(store, out=tmp_path / "run", **POPULAR, **filters)
    assert Models(run, store).progress(0).events == 16

    served = ServedRecommender.load(run, store=store)
    served.observe(create_events("a", [3], start + 9 * DAY, click=1, request_id=0))  # a late click
    served.observe(create_events("a", [2], start + 9 * DAY, click=1))
    events = served._histories.events_of(["a", "rare"])
    assert np.diff(events.user_offsets).tolist() == [16, 1]
    assert events.click.sum() == 5 + 1 + 1 + 1


def test_retraining_on_a_run_keeps_its_log_and_all_served_data(log, tmp_path):
    users = pd.DataFrame(
        {"user_id": range(40), "region": ["north", "south"] * 20, "age": range(40)}
    )
    first = morec.train(*log, users, out=tmp_path / "first", **POPULAR)
    store = morec.EventStore(tmp_path / "store")
    Service(first, store, 0.1)  # links the run to the store
    served = ServedRecommender.load(first)
    served.add_items(pd.DataFrame({"item_id": ["new", "newer"], "category": "unseen"}))
    served.retire_items(["007"])
    profile = pd.DataFrame({"user_id": ["x"], "region": "south"})
    served.observe(pd.concat([log[0][:9], create_events("x", ["new", "001"], click=1)]), profile)

    second = morec.train(first.path, out=tmp_path / "second", **POPULAR)
    assert len(second.dataset.events) == len(log[0]) + 2
    assert describe_entities(second.dataset.items)["new"] == [("category", "unseen")]
    expected_users = describe_entities(first.dataset.users) | {"x": [("region", "south")]}
    assert describe_entities(second.dataset.users) == expected_users
    offered = set(morec.Recommender.load(second).recommend([1], 100, exclude_seen=False).item_id)
    assert offered == {*log[1].item_id, "new", "newer"} - {"007"}

    Service(second, store, 0.1)
    served = ServedRecommender.load(second)
    served.observe(create_events("x", ["002"], LATER + 9, click=0))
    assert len(served._histories.events_of(second.dataset.users.ids)) == len(log[0]) + 3
    assert len(morec.prepare(second.path).events) == len(log[0]) + 3


def test_evaluate_reads_a_store_with_its_items(run, log, tmp_path):
    store = morec.EventStore(tmp_path)
    events = log[0][:50].assign(timestamp=lambda frame: frame.timestamp + 13 * DAY, item_id="new")
    store.append(events, pd.DataFrame({"item_id": ["new"], "category": "t1"}))
    newer = read_newer_log(run, tmp_path)
    assert (newer.split.test.event_count, newer.offered_count) == (50, len(log[1]) + 1)


def test_review_text_is_encoded_for_each_run(tmp_path):
    reviews = create_events(1, [1, 2], START, rating=[5, 1], text=["good book", "bad book"])
    run = morec.train(reviews, out=tmp_path, **POPULAR)
    served = ServedRecommender.load(run)
    served.observe(pd.concat([reviews, create_events(1, [1], rating=4, text="good sequel")]))

    def decode_texts(events, words):
        return [" ".join(words[word - 1] for word in row if word) for row in events.words]

    history, retrained = served._histories.events_of([1]), morec.prepare(run.path)
    assert decode_texts(history, run.dataset.words) == ["good book", "bad book", "good"]
    assert decode_texts(retrained.events, retrained.words)[1:] == ["bad book", "good sequel"]
    assert retrained.feedback == ("rating",)


def test_interactions_stay_positive_beside_ignored_items(tmp_path):
    store = morec.EventStore(tmp_path / "store")
    store.append(create_events(1, [1, 2], START))
    served = ServedRecommender.load(
        morec.train(store, out=tmp_path / "run", **POPULAR), store=store
    )
    served.observe(create_events(1, [1]))
    assert morec.prepare(store).feedback == ()
    served.observe(create_events(1, [2], LATER + 9, click=0))
    assert morec.prepare(store).events.click.tolist() == [1, 1, 1, 0]


def test_event_types_and_values_reach_states_export_and_training(log, tmp_path):
    events = log[0][["user_id", "item_id", "timestamp"]].assign(
        event_type=np.resize(["view", "like", "dislike"], len(log[0])), revenue=0
    )
    reward = "view=0,like=3,dislike=-4,revenue=0.5"
    run = morec.train(events, out=tmp_path / "run", reward=reward, **POPULAR)
    service = Service(run, morec.EventStore(run.path / "online"), 0.1)
    with TestClient(make_app(service), base_url="http://localhost") as client:

        def post_events(*rows):
            shown = {"user_id": "x", "item_id": "001", "timestamp": LATER, "request_id": "r"}
            return client.post("/feedback", json={"events": [shown | row for row in rows]})

        assert "needs event_type or revenue" in post_events({"click": 1}).text
        assert "dislike, like, view" in post_events({"event_type": "share"}).text
        assert "finite number" in post_events({"revenue": "high"}).text
        rows = {"event_type": "view", "scroll": 0.5, "device": "tv"}, {"event_type": "dislike"}
        assert post_events(*rows, {"event_type": "like", "revenue": 10}, *rows).is_success
    history = service.engine.histories.events_of(["x"])
    assert sorted(run.builder.statistics.reward.compute_feedback(history).reward) == [-4, 0, 8]

    main.run(["export", f"--run={run.path}", f"--out={tmp_path / 'served.csv'}"])
    exported = pd.read_csv(tmp_path / "served.csv")[["event_type", "revenue", "scroll"]].fillna(0)
    assert exported.to_numpy().tolist() == [["view", 0, 0.5], ["dislike", 0, 0], ["like", 10, 0]]
    dataset = morec.prepare(run.path)
    assert (len(dataset.events), np.nansum(dataset.events.values)) == (len(events) + 3, 10)
