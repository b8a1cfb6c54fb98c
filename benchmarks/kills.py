"""Kills the server and the trainer at random moments, then audits the feedback."""

import shutil
import sqlite3
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
import pandas as pd
from absl import app, flags

import morec_jax as morec
from benchmarks.processes import Command, mock_kafka
from morec_jax.online.export import export
from morec_jax.options import StreamOptions
from morec_jax.runs.manifest import Run
from morec_jax.runs.published import Models

CLIENTS, USERS = 4, 100
PAUSE_SECONDS = 0.01
BURST_SECONDS = 1.5  # traffic comes in bursts around the kills: the mock cluster keeps little

KILLS = flags.DEFINE_integer("kills", 20, "For each back end.")
RUN = flags.DEFINE_string("run", "runs/benchmarks/kills", "Trained if absent.")


class Traffic:
    """Clients that send feedback late, out of order and twice, and retry until acknowledged."""

    def __init__(self, url: str) -> None:
        self.url, self.flowing, self.done = url, threading.Event(), threading.Event()
        self.acknowledged: set[tuple[str, str]] = set()
        self.failed_posts = 0

    def client(self, seed: int) -> None:
        random, held = np.random.default_rng(seed), list[list[dict[str, Any]]]()
        with httpx2.Client(timeout=60) as http:
            while not self.done.wait(PAUSE_SECONDS):
                user = int(random.integers(USERS))
                slate = self._post(http, "/recommend", {"user_id": user, "k": 5})
                row = {"user_id": user, "timestamp": time.time(), "request_id": slate["request_id"]}
                clicks = (random.random(5) < 0.3).tolist()
                items = zip(slate["items"], clicks, strict=True)
                held.append([row | {"item_id": i["item_id"], "click": c} for i, c in items])
                while len(held) > 3:
                    place = int(random.integers(len(held)))
                    events = held[place] if random.random() < 0.2 else held.pop(place)
                    self._post(http, "/feedback", {"events": events})
                    self.acknowledged.update((e["request_id"], str(e["item_id"])) for e in events)

    def stop(self) -> None:
        self.done.set()
        self.flowing.set()

    def _post(self, http: httpx2.Client, route: str, body: Any) -> Any:
        while self.flowing.wait():
            try:
                return http.post(self.url + route, json=body).raise_for_status().json()
            except httpx2.TransportError:
                if self.done.is_set():
                    raise
                self.failed_posts += route == "/feedback"
                time.sleep(0.2)


def audit(run: Path, kills: int, stream_flags: list[str], seed: int = 0) -> dict[str, int]:
    """Kills the trainer and the server in turn, under traffic."""
    random, shared = np.random.default_rng(seed), [f"--run={run}", *stream_flags]
    with ExitStack() as stack:
        server = stack.enter_context(Command("serve", "--port=0", *shared))
        trainer = stack.enter_context(
            Command("finetune", "--every=0.1", "--max_updates=5", *shared)
        )
        traffic = Traffic(server.url)
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        stack.callback(traffic.stop)
        clients = [pool.submit(traffic.client, number) for number in range(CLIENTS)]
        for _ in range(kills // 2):
            trainer.wait_for("new events|No new")  # it has compiled, and its rounds are now short
            traffic.flowing.set()
            for victim in (trainer, server):
                time.sleep(random.uniform(0.2, 1) * BURST_SECONDS)
                victim.restart()
            traffic.flowing.clear()
            traffic.url = server.url
        traffic.stop()
        for client in clients:
            client.result()
        trainer.restart()  # so that what it prints next comes after the last feedback
        trainer.wait_for("No new feedback")
    models = Models(Run.open(run))
    export(run, run / "served.csv", False, StreamOptions())
    rows = pd.read_csv(run / "served.csv", dtype=str)
    with closing(sqlite3.connect(run / "online" / "trainer.sqlite")) as ledger:
        read = ledger.execute("SELECT request_id, item_id FROM events").fetchall()
    copies = Counter(zip(rows.request_id, rows.item_id, strict=True)), Counter(read)
    return {
        "acknowledged": len(traffic.acknowledged),
        "posts_cut_off": traffic.failed_posts,
        "lost": sum(len(traffic.acknowledged - set(copy)) for copy in copies),
        "counted_twice": sum(copy.total() - len(copy) for copy in copies),
        "read_by_trainer": len(read),
        "in_last_model": models.progress(models.current).events,
    }


def main(_: list[str]) -> None:
    trained = Path(RUN.value)
    if not trained.exists():
        log = morec.simulate(users=USERS, days=10)
        morec.train(
            *log, out=trained, model="deepfm", steps=50, width=16, evaluate=False, refit=False
        )
    with tempfile.TemporaryDirectory() as scratch, mock_kafka() as brokers:
        for name, stream_flags in (("file", []), ("kafka", [f"--kafka={brokers}"])):
            run = shutil.copytree(trained, Path(scratch, name))
            print(name, audit(run, KILLS.value, stream_flags), flush=True)


if __name__ == "__main__":
    app.run(main)
