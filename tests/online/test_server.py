import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import jax
import numpy as np
import pandas as pd
import pytest
import uvicorn
from fastapi.testclient import TestClient
from planted import DAY, ITEMS, START
from pydantic import ValidationError

import morec_jax as morec
from morec_jax.cli import main
from morec_jax.data.store.database import StorageError
from morec_jax.online import app, messages
from morec_jax.online.engine import UNUSUAL, USUAL, Engine
from morec_jax.online.messages import MAX_BODY_BYTES, SlateRequest
from morec_jax.online.served import ServedRecommender
from morec_jax.online.server import HeaderTimeoutProtocol
from morec_jax.online.service import Service

LATER = START + 13 * DAY
TOKEN = "a-long-enough-secret"


def post(client, route, **body):
    response = client.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def served(client, user_id, **body):
    return pd.DataFrame(post(client, "/recommend", user_id=user_id, **body)["items"])


def event(**changes):
    return {"user_id": 1, "item_id": "001", "timestamp": LATER, "click": 0} | changes


def test_a_slate_has_the_documented_fields(client, own_run):
    slate = post(client, "/recommend", user_id="nobody")
    assert list(slate) == ["request_id", "items", "model_step"]
    assert [list(item) for item in slate["items"]] == [
        ["item_id", "score", "propensity", "explored"]
    ] * 10
    assert slate["model_step"] == client.get("/health").json()["model_step"] > 0
    assert slate["model_step"] == own_run.select_stage("holdout").find_step("best")
    assert 'morec_request_seconds_count{route="/recommend",status="200"} 1' in (
        client.get("/metrics").text
    )
    assert {"/recommend", "/feedback"} < set(client.get("/openapi.json").json()["paths"])


def test_served_and_offline_states_are_equal(client, log, own_run, store, tmp_path):
    """Whether the history came over HTTP, out of order and twice, or was in the prepared log."""
    own = log[0][log[0].user_id.isin([2, 5])]
    later = own.assign(timestamp=own.timestamp + 13 * DAY, user_id=own.user_id.replace(5, 777))
    for part in (later[9:], own, later[:12].sample(frac=1, random_state=0), later):
        post(client, "/feedback", events=part.to_dict("records"))
    assert f"morec_feedback_events {len(later) + len(own)}.0" in client.get("/metrics").text

    observing = morec.Recommender(own_run)
    observing.observe(later)
    prepared = morec.prepare(pd.concat([log[0], later]), log[1])
    restarted = Service(own_run, store, 0.1)
    for user in (2, 777):
        at = int(later.timestamp[later.user_id == user].max()) + 5
        wanted = observing.recommend([user], at=at, sample=False)
        slate = served(client, user, at=at, sample=False)
        assert slate.item_id.tolist() == wanted.item_id.tolist()
        np.testing.assert_allclose(slate.score, wanted.score, atol=1e-5)
        row = np.flatnonzero(prepared.users.ids == user)[0]
        rows = slice(*prepared.events.user_offsets[row : row + 2])
        history = restarted.engine.histories.events_of([user])
        for name in ("item", "time_ms", "boundary", "click", "watch_seconds", "duration_seconds"):
            np.testing.assert_array_equal(
                getattr(history, name), getattr(prepared.events, name)[rows], name
            )


def test_tied_events_are_ordered_alike_when_served_and_when_observed(client, own_run, store):
    rows = [{"user_id": 40, "item_id": item, "timestamp": 1.75e9, "click": 1} for item in range(8)]
    post(client, "/feedback", events=rows)
    observing = morec.Recommender(own_run)
    observing.observe(pd.DataFrame(rows))
    ours, theirs = Service(own_run, store, 0.1).engine.histories, observing._histories
    np.testing.assert_array_equal(ours.events_of([40]).item, theirs.events_of([40]).item)


def test_feedback_counts_at_once_even_from_a_clock_that_runs_ahead(client):
    first = served(client, "new", k=3, sample=False).item_id.tolist()
    rows = [event(user_id="new", item_id=item, timestamp=time.time() + DAY / 2) for item in first]
    post(client, "/feedback", events=rows)
    assert not set(first) & set(served(client, "new", k=57, exclude_seen=True).item_id)


def test_a_far_future_event_moves_no_clock(client, service, own_run):
    post(client, "/feedback", events=[event(), event(timestamp="2100-01-01")])
    now_ms = 1000 * (LATER + 60)
    assert service.engine.validate_request(SlateRequest(user_id=1), now_ms).time_ms == now_ms
    assert ServedRecommender.load(own_run.path)._histories.now_ms == 1000 * LATER


def test_no_request_compiles_and_each_is_obeyed(own_run, store, warm, monkeypatch, caplog):
    monkeypatch.setattr(Engine, "_warm", warm)
    service = Service(own_run, store, epsilon=0.1)
    random, names = np.random.default_rng(0), [f"{n:03}" for n in range(ITEMS)]
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for size in (1, 2, 3, 17, 32):
            requests = [
                SlateRequest(
                    user_id=int(random.integers(200)),
                    k=int(random.choice([1, 10, 20, 21, 100])),
                    candidates=names[: random.integers(1, 50)] if random.random() < 0.3 else None,
                    exclude=names[random.integers(ITEMS) :] * int(random.choice([1, 80])),
                    exclude_seen=False,
                    sample=random.random() < 0.7,
                    retention_weight=random.random(),
                )
                for _ in range(size)
            ]
            for request, slate in zip(requests, service.recommend(requests), strict=True):
                allowed = set(request.candidates or names) - set(request.exclude)
                items = [item["item_id"] for item in slate["items"]]
                assert len(set(items) & allowed) == len(items) == min(request.k, len(allowed))
                assert all(0 < item["propensity"] <= 1 for item in slate["items"])
    assert not caplog.records


def test_a_tenth_of_slates_explore_in_their_last_fifth(service):
    slates = service.recommend([SlateRequest(user_id=n % 150) for n in range(1500)])
    explored = np.array([[item["explored"] for item in slate["items"]] for slate in slates])
    assert not explored[:, :8].any()
    np.testing.assert_allclose(explored[:, 8:].mean(0), 0.1, atol=0.04)


def test_items_are_added_and_retired_for_good(client, own_run, store):
    new = [{"item_id": f"new{n}", "category": f"t{n}"} for n in range(3)]
    assert post(client, "/items", items=new)["items"] == ITEMS + 3
    names = [item["item_id"] for item in new]
    best = [served(client, u, k=1, candidates=names, sample=False).item_id[0] for u in range(30)]
    assert np.mean(np.array(best) == np.resize(names, 30)) > 0.8
    post(client, "/items/retire", item_ids=["new0", "007"])
    offered = set(served(client, 1, k=100, exclude_seen=False).item_id)
    assert len(offered) == ITEMS + 1
    assert not offered & {"new0", "007"}
    assert served(client, 1, candidates=["007"]).empty
    assert len(Service(own_run, store, 0.1).engine.policy.offered) == ITEMS + 1
    assert post(client, "/items", items=[{"item_id": "007"}])["items"] == ITEMS + 2
    post(client, "/users", users=[{"user_id": "x", "age": 30}])
    post(client, "/items/retire", item_ids=["008"])
    offline = morec.Recommender.load(own_run.path).recommend([1], k=100, exclude_seen=False)
    assert {f"{n:03}" for n in range(ITEMS)} - set(offline.item_id) == {"008"}


def test_reposted_item_replaces_its_features_unless_it_has_none(client):
    post(
        client,
        "/items",
        items=[{"item_id": "a", "category": "t1"}, {"item_id": "b", "category": "t0"}],
    )
    for row in ({"item_id": "b", "category": "t1"}, {"item_id": "b"}):
        post(client, "/items", items=[row])
        scores = served(client, 1, candidates=["a", "b"], sample=False).score
        assert scores[0] == pytest.approx(scores[1])


def test_exclude_seen_covers_events_beyond_the_state(client, monkeypatch, service):
    monkeypatch.setattr(service.engine.histories, "_max_events", 3)
    monkeypatch.setattr("morec_jax.online.engine.USUAL", USUAL._replace(exclusions=2))
    monkeypatch.setattr("morec_jax.online.engine.UNUSUAL", UNUSUAL._replace(exclusions=4))
    rows = [event(user_id="new", item_id=f"{n:03}", timestamp=LATER + n) for n in range(10)]
    post(client, "/feedback", events=rows)
    slate = served(client, "new", k=100, exclude_seen=True)
    assert sorted(slate.item_id) == [f"{n:03}" for n in range(10, ITEMS)]


@pytest.mark.parametrize(
    ("message_class", "body"),
    [
        (messages.Items, {"items": [{"item_id": "a", "category": [None] * 4000}] * 100}),
        (messages.Feedback, {"events": [{}] * 10_000}),
        (messages.SlateRequest, {"user_id": 1, "candidates": [None] * 5000, "exclude": [[]] * 99}),
        (messages.SlateRequest, dict.fromkeys(map(str, range(10_000)))),
    ],
)
def test_invalid_body_allocates_few_errors(message_class, body):
    with pytest.raises(ValidationError) as error:
        message_class.model_validate(body)
    assert error.value.error_count() <= 3


def test_health_fails_until_the_store_can_be_written(client, service, monkeypatch):
    def fail(*_, **__):
        raise StorageError("disk full")

    with monkeypatch.context() as patch:
        patch.setattr(service.store.stream, "append", fail)
        assert client.post("/feedback", json={"events": [event()]}).status_code == 503
        service.refresh()
        health = client.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "write_failed")
    service.refresh()
    assert client.get("/health").json()["status"] == "ok"


def test_docs_are_self_contained_and_declare_the_token(service):
    client = TestClient(app.make_app(service, TOKEN))
    page, paths = client.get("/docs").text, client.get("/openapi.json").json()["paths"]
    assert "POST /recommend" in page and "//" not in page
    assert paths["/recommend"]["post"]["security"] == [{"token": []}]
    assert "security" not in paths["/health"]["get"]


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (b"", b""),
        (b"POST /feedback HTTP/1.1\r\n", b""),
        (
            b"POST /feedback HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
            b"Content-Type: application/json\r\n\r\n{",
            b"HTTP/1.1 408",
        ),
    ],
    ids=["silent", "headers", "body"],
)
def test_incomplete_request_is_closed(sent, expected, monkeypatch):
    monkeypatch.setattr(messages, "REQUEST_TIMEOUT_SECONDS", 0.05)
    config = uvicorn.Config(
        app.make_app(MagicMock()), http=HeaderTimeoutProtocol, lifespan="off", log_config=None
    )
    server = uvicorn.Server(config)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), 30) as connection,
        ThreadPoolExecutor(1) as pool,
    ):
        connection.sendall(sent)
        pool.submit(server.run, [listener])
        try:
            with connection.makefile("rb") as response:
                assert response.read()[:12] == expected
        finally:
            server.should_exit = True


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/recommend", {}, "user_id: Field required"),
        ("/recommend", {"user_id": ""}, "an id is"),
        ("/recommend", {"user_id": " "}, "an id is"),
        ("/recommend", {"user_id": True}, "an id is"),
        ("/recommend", {"user_id": 1, "k": 101}, "k: Input should be less than or equal to 100"),
        ("/recommend", {"user_id": 1, "retention_weight": 2}, "retention_weight"),
        ("/recommend", {"user_id": 1, "candidates": ["7"]}, "such as 7"),
        ("/recommend", {"user_id": 1, "candidates": []}, "candidates is empty"),
        ("/recommend", {"user_id": 1, "kk": 3}, "kk"),
        ("/recommend", {"user_id": 1, "at": "soon"}, "at:"),
        ("/recommend", {"user_id": 1, "at": "9999-01-01T00:00:00Z"}, "between 1900 and 2200"),
        ("/feedback", {"events": [event(), event(click=2)]}, "row 1: click"),
        ("/feedback", {"events": [event(), event(click=None, clicked=0)]}, "needs click or watch"),
        ("/feedback", {"events": [event(event_type="dislike")]}, "'dislike' is unknown"),
        ("/feedback", {"events": [event(**{f"x{n}": 1 for n in range(65)})]}, "more than 64"),
        ("/items", {"items": [{"item_id": "a", "category": [1] * 5000}]}, "at most 4096"),
        ("/feedback", {"events": [event(timestamp="noon")]}, "noon"),
        ("/feedback", {"events": [{"user_id": 1, "item_id": 1}]}, "events.0.timestamp"),
        ("/items", {"items": [{"item_id": "a", "duration_seconds": -1}]}, "duration_seconds"),
        ("/items", {"items": [{"item_id": "a", "category": {"a": 1}}]}, "category"),
        ("/items/retire", {"item_ids": ["nothing"]}, "such as nothing"),
        ("/rollback", {}, "none before it"),
    ],
)
def test_a_bad_request_is_named_and_changes_nothing(client, store, route, body, message):
    response = client.post(route, json=body)
    assert (response.status_code, store.stream.end()) == (422, 0)
    assert message in response.json()["detail"]


def test_bodies_that_are_not_usable_json(client):
    def status(content, kind="application/json"):
        return client.post(
            "/recommend", content=content, headers={"content-type": kind}
        ).status_code

    assert status(b"{") == status(b'{"user_id": "\\ud800"}') == 422
    assert status(b'{"user_id": 1, "retention_weight": NaN}') == 422
    assert status(b"[" * 100_000) == status(b"\xff\xfe\xfd") == 400
    assert status(b'{"user_id": 1}', "text/plain") == 415
    assert status(b"[" + b"{}," * messages.MAX_BRACKETS + b"0]") == 413
    assert status(b" " * (MAX_BODY_BYTES + 1)) == status(iter([b" " * MAX_BODY_BYTES] * 2)) == 413


def test_one_bad_request_does_not_spoil_its_batch(service):
    good, bad = (app.messages.Event(**event(click=click)) for click in (1, 5))
    first, second = service.record_feedback([[good], [good, bad]])
    assert (first, type(second), service.store.event_count) == (1, morec.InputError, 1)


def test_who_may_call(client, service, own_run, monkeypatch):
    assert client.get("/metrics", headers={"host": "example.com"}).status_code == 403
    assert client.post("/rollback", headers={"origin": "http://example.com"}).status_code == 403
    guarded = TestClient(app.make_app(service, TOKEN))
    statuses = [
        guarded.get("/metrics", headers={"authorization": f"Bearer {token}"}).status_code
        for token in ("", TOKEN[:-1], TOKEN)
    ]
    assert (statuses, guarded.get("/health").status_code) == ([401, 401, 200], 200)
    monkeypatch.delenv("MOREC_TOKEN", raising=False)
    with pytest.raises(morec.InputError, match="set MOREC_TOKEN"):
        main.run(["serve", f"--run={own_run.path}", "--host=0.0.0.0"])


def test_waiting_requests_are_batched_and_the_excess_is_refused(service, monkeypatch):
    gate, sizes, recommend = threading.Event(), [], service.recommend

    def slow(requests):
        gate.wait(30)
        sizes.append(len(requests))
        return recommend(requests)

    def ask(user):
        status = client.post("/recommend", json={"user_id": user}).status_code
        gate.set()  # only a refusal can return first
        return status

    monkeypatch.setattr(service, "recommend", slow)
    monkeypatch.setattr(app, "WAITING_SLATES", 4)
    with (
        TestClient(app.make_app(service), base_url="http://localhost") as client,
        ThreadPoolExecutor(12) as pool,
    ):
        statuses = list(pool.map(ask, range(12)))
    assert set(statuses) == {200, 429}
    assert (max(sizes), sum(sizes)) == (4, statuses.count(200))


def test_reports_are_merged_joined_and_exported(client, own_run, tmp_path):
    slate = post(client, "/recommend", user_id="a,b", k=5, at=LATER)
    items = pd.DataFrame(slate["items"])
    shown = [
        event(user_id="a,b", item_id=item, request_id=slate["request_id"], timestamp=LATER + n)
        for n, item in enumerate(items.item_id[:4])
    ]
    watched = shown[1] | {"timestamp": LATER + 60, "click": 1, "watch_seconds": 9, "text": "=1+1"}
    for rows in ([watched], shown, [watched], shown, [event(click=1, position=7)]):
        post(client, "/feedback", events=rows)
    main.run(["export", f"--run={own_run.path}", f"--out={tmp_path / 'answered.csv'}"])
    assert pd.read_csv(tmp_path / "answered.csv").answered.tolist() == [1] * 5
    main.run(["export", f"--run={own_run.path}", f"--out={tmp_path / 'out.csv'}", "--unanswered"])

    rows = pd.read_csv(tmp_path / "out.csv", dtype={"item_id": str}).sort_values("position")
    assert rows.user_id.tolist() == ["a,b"] * 5 + ["1"]
    assert rows.item_id.tolist() == [*items.item_id, "001"]
    assert rows.click.tolist() == [0, 1, 0, 0, 0, 1]
    assert rows.answered.tolist() == [1, 1, 1, 1, 0, 1]
    assert rows.text.iloc[1] == "'=1+1"
    np.testing.assert_allclose(rows.propensity[:5], items.propensity)
    np.testing.assert_array_equal(rows.explored[:5], items.explored)
    seconds = pd.to_datetime(rows.timestamp).map(pd.Timestamp.timestamp) - LATER
    assert seconds.tolist() == [0, 1, 2, 3, 0, 0]
    assert morec.prepare(tmp_path / "out.csv").events.position.tolist() == [7, 1, 2, 3, 4, 5]
    with pytest.raises(morec.InputError, match="a new file"):
        main.run(["export", f"--run={own_run.path}", f"--out={tmp_path / 'out.csv'}"])


def test_a_model_that_learns_nothing_is_served_but_not_tuned(log, tmp_path):
    run = morec.train(*log, model="popular", out=tmp_path, evaluate=False)
    service = Service(run, morec.EventStore(run.path / "online"), epsilon=1.0)
    [slate] = service.recommend([SlateRequest(user_id=1, exclude_seen=False)])
    assert [item["explored"] for item in slate["items"]] == [False] * 8 + [True] * 2
    with pytest.raises(morec.InputError, match="learns nothing"):
        main.run(["finetune", f"--run={run.path}", "--once"])
