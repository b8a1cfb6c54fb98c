import os
import subprocess
import sys
import time
from contextlib import nullcontext
from unittest.mock import MagicMock

import httpx2
import numpy as np
import pytest
from confluent_kafka import KafkaError, KafkaException

from benchmarks.processes import Command, mock_kafka
from morec_jax import EventStore
from morec_jax.cli import main
from morec_jax.data.store import kafka
from morec_jax.data.store.database import StorageError
from morec_jax.errors import InputError, MorecError

# Appends event n, applies it, and acknowledges it, from the given n on.
WRITER = """
import itertools, sys
from morec_jax import EventStore
store = EventStore(sys.argv[1])
for n in itertools.count(int(sys.argv[2])):
    row = {"user_id": "u", "item_id": "i", "time_ms": n}
    store.write([{"kind": "feedback", "rows": [row]}])
    print(n, flush=True)
"""


@pytest.fixture(params=["", "kafka"])
def brokers(request):
    with mock_kafka() if request.param else nullcontext("") as address:
        yield address


def test_kills_lose_nothing_and_count_nothing_twice(tmp_path, brokers):
    random, acknowledged = np.random.default_rng(0), 0
    with EventStore(tmp_path, kafka=brokers) as store:
        replica = store.index.open_replica(tmp_path / "replica.sqlite")
        for _ in range(2):
            resent = str(max(acknowledged - 2, 0))
            command = [sys.executable, "-c", WRITER, str(tmp_path), resent]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
                lines = [writer.stdout.readline() for _ in range(5)]
                time.sleep(random.uniform(0, 0.1))
                writer.kill()
                acknowledged = int([*lines, *writer.stdout][-1]) + 1
        for index in (store.index, replica):
            index.catch_up()
            times = [time_ms for (time_ms,) in index.query("SELECT time_ms FROM events")]
            assert sorted(times) in (list(range(acknowledged)), list(range(acknowledged + 1)))
            assert index.offset == store.stream.end() > index.event_count == len(times)


def test_a_killed_server_on_kafka_still_knows_its_feedback(own_run):
    event = {"user_id": "new", "item_id": "001", "timestamp": "2024-05-01T10:00:00Z", "click": 1}
    with mock_kafka() as brokers:
        with Command("serve", f"--run={own_run.path}", "--port=0", f"--kafka={brokers}") as server:
            slate = httpx2.post(f"{server.url}/recommend", json={"user_id": "new"}).json()
            event |= {"item_id": slate["items"][0]["item_id"], "request_id": slate["request_id"]}
            httpx2.post(f"{server.url}/feedback", json={"events": [event]}).raise_for_status()
        for path in own_run.path.glob("online/server.sqlite*"):
            path.unlink()
        EventStore(own_run.path / "online").close()  # rebuilds the index from the topic
    index = EventStore(own_run.path / "online").index  # reading needs no broker
    joined = index.query("SELECT item_id, position, propensity FROM events")
    assert joined == [(event["item_id"], 1, slate["items"][0]["propensity"])]


@pytest.mark.parametrize("order", [1, -1])
def test_two_reports_merge_alike_in_either_order(tmp_path, order):
    event = {"user_id": "u", "item_id": "i", "request_id": "r"}
    shown = event | {"time_ms": 2, "rating": 5, "position": 3, "propensity": 0.5, "session": -7}
    shown |= {"session_id": "-7", "values": {"revenue": 1, "shares": 2}}
    rated = event | {"time_ms": 9, "rating": 2, "values": {"revenue": 0}}
    store = EventStore(tmp_path)
    store.write([{"kind": "feedback", "rows": [shown, rated][::order]}])
    columns = "time_ms, rating, position, propensity, session, session_id, value_json"
    merged = store.index.query(f"SELECT {columns} FROM events")
    assert merged == [(2, 2, 3, 0.5, -7, "-7", '{"revenue":0,"shares":2}')]


def test_a_reader_is_given_only_what_a_power_cut_would_keep(tmp_path, monkeypatch):
    stream, synced = EventStore(tmp_path).stream, []
    stream.append([{"kind": "slate"}], durable=False)
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))
    assert stream.read(0) == ([{"format_version": 2, "kind": "slate"}], 1)
    assert synced == [(tmp_path / "stream.sqlite-wal").stat().st_ino]


def test_store_keeps_its_stream(tmp_path):
    EventStore(tmp_path).retire_items(["a"])
    with mock_kafka() as brokers, pytest.raises(InputError, match="is in a file"):
        EventStore(tmp_path, kafka=brokers)
    for path in tmp_path.glob("stream.sqlite*"):
        path.unlink()
    with pytest.raises(InputError, match="deleted or replaced"):
        EventStore(tmp_path)


def test_kafka_group_id_is_only_a_default(monkeypatch):
    monkeypatch.setattr(kafka, "Consumer", consumer := MagicMock())
    with mock_kafka() as brokers:
        for config in ({}, {"group.id": "allowed"}):
            kafka.KafkaStream(brokers, "events", config).close()
    assert [call.args[0]["group.id"] for call in consumer.call_args_list] == ["morec", "allowed"]


def test_kafka_producer_is_replaced_after_a_fatal_error(tmp_path):
    with mock_kafka() as brokers, EventStore(tmp_path, kafka=brokers) as store:
        store.stream._producer = MagicMock()
        store.stream._producer.produce.side_effect = KafkaException(KafkaError(KafkaError._FATAL))
        with pytest.raises(StorageError, match="Fatal"):
            store.retire_items(["a"])
        store.retire_items(["b"])
    assert store.index.query("SELECT item_id FROM retired") == [("b",)]


def test_forbidden_kafka_topic_is_not_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(kafka, "Producer", producer := MagicMock())
    metadata = MagicMock(error=KafkaError(KafkaError.TOPIC_AUTHORIZATION_FAILED))
    producer().list_topics().topics = {"events": metadata}
    with mock_kafka() as brokers, pytest.raises(InputError, match="authorization failed"):
        EventStore(tmp_path, kafka=brokers, topic="events")
    assert not (tmp_path / "online.json").exists()


def test_kafka_error_names_the_tls_handshake(monkeypatch):
    monkeypatch.setattr(kafka, "TIMEOUT_SECONDS", 2)
    with mock_kafka() as brokers, pytest.raises(StorageError, match="SSL"):
        kafka.KafkaStream(brokers, "events", {"security.protocol": "ssl"})


def test_feedback_is_not_acknowledged_without_a_broker(tmp_path, monkeypatch):
    monkeypatch.setitem(kafka._PRODUCER, "message.timeout.ms", 100)
    with mock_kafka() as brokers:
        stream = EventStore(tmp_path, kafka=brokers).stream
    stream.append([{"kind": "slate"}], durable=False)
    with pytest.raises(MorecError, match="timed out"):
        stream.append([{"kind": "feedback", "rows": []}], durable=True)
    stream.close()


@pytest.mark.parametrize(
    ("extra", "library", "module"),
    [("kafka", "confluent_kafka", "data.store.kafka"), ("serve", "uvicorn", "online.server")],
)
def test_a_missing_extra_gets_its_install_command(own_run, monkeypatch, extra, library, module):
    monkeypatch.delitem(sys.modules, f"morec_jax.{module}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(MorecError, match=rf'{library}.*pip install "\.\[{extra}\]"'):
        main.run(["serve", f"--run={own_run.path}", "--port=0", "--kafka=127.0.0.1:0"])
