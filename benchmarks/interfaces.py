"""Every command and public function with every model, on a small and a large simulated log.

python -m benchmarks.interfaces [--models=drl_morec,mf] [--users=400,37000] [--folder=...]

Cold is with an empty compilation cache, and warm the same again. Training makes 50 updates, so
its time is all that surrounds them. Rows are added to times.csv in the folder.
"""

import json
import os
import shutil
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from absl import app, flags

from benchmarks.command import morec
from benchmarks.measure import Row, in_subprocess
from benchmarks.processes import Command
from morec_jax import Recommender
from morec_jax.registry import list_models

MODELS = flags.DEFINE_list("models", list_models(), "Models to time.")
USERS = flags.DEFINE_list(
    "users", ["400", "37000"], "Users in each log; the default log has 3,700."
)
FOLDER = flags.DEFINE_string("folder", "runs/interfaces", "Keeps the logs and times.csv.")
WARM = flags.DEFINE_bool("warm", True, "Repeat each command with its code cached.")
ONLINE = flags.DEFINE_bool("online", True, "Time serve, finetune and export too.")


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _functions(run: Path) -> Row:
    """Each twice in one process, for 400 users or 4,000 rows."""
    started = time.perf_counter()
    recommender = Recommender.load(run)
    times = {"load": time.perf_counter() - started}
    dataset = recommender.run.dataset
    users = dataset.users.ids[:400]
    pairs = pd.DataFrame(
        {"user_id": users.repeat(10), "item_id": dataset.items.ids[:10].tolist() * 400}
    )
    calls: dict[str, Callable[[], object]] = {
        "recommend 1": partial(recommender.recommend, users[0]),
        "recommend 400": partial(recommender.recommend, users),
        "score": partial(recommender.score, pairs),
        "observe": lambda: recommender.observe(pairs.assign(timestamp=time.time(), click=1)),
    }
    for name, call in calls.items():
        times |= {f"{name}() first": _seconds(call), f"{name}() again": _seconds(call)}
    return times


def _post(url: str, body: Any) -> Any:
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def _online(run: Path, is_trained: bool) -> Row:
    started = time.perf_counter()
    with Command("serve", f"--run={run}", "--port=0") as server:
        url = server.url
        times = {"serve": time.perf_counter() - started}
        for user in range(50):
            slate = _post(f"{url}/recommend", {"user_id": user})
            row = {"user_id": user, "timestamp": time.time(), "request_id": slate["request_id"]}
            events = [
                row | {"item_id": item["item_id"], "click": place % 2}
                for place, item in enumerate(slate["items"])
            ]
            _post(f"{url}/feedback", {"events": events})
    if is_trained:
        times["finetune"] = morec("finetune", f"--run={run}", "--once")["seconds"]
    return times | {"export": morec("export", f"--run={run}", f"--out={run}/served.csv")["seconds"]}


def _model(log: Path, model: str, run: Path) -> Row:
    times: Row = {}
    for kind in ("cold", "warm") if WARM.value else ("cold",):
        shutil.rmtree(run, ignore_errors=True)
        commands = {
            "train": [
                f"--data={log}",
                f"--out={run}",
                f"--model={model}",
                "--steps=50",
                "--noevaluate",
                "--norefit",
            ],
            "recommend": [f"--run={run}", "--user_ids=1", "--k=1"],
            "evaluate": [f"--run={run}"],
        }
        for name, arguments in commands.items():
            times[f"{name} {kind}"] = morec(name, *arguments)["seconds"]
    times |= in_subprocess(_functions, run)
    return times | (_online(run, (run / "checkpoints").exists()) if ONLINE.value else {})


def main(_: list[str]) -> None:
    folder = Path(FOLDER.value)
    folder.mkdir(parents=True, exist_ok=True)

    def record(users: str, model: str, times: Row) -> None:
        rows = [(users, model, name, round(seconds, 3)) for name, seconds in times.items()]
        pd.DataFrame(rows).to_csv(folder / "times.csv", mode="a", header=False, index=False)

    for users in USERS.value:
        files, log = folder / f"files-{users}", folder / f"log-{users}"
        if not log.exists():
            tables = [
                f"--data={files}/events.csv",
                f"--items={files}/items.csv",
                f"--users={files}/users.csv",
            ]
            made = morec("simulate", f"--users={users}", f"--out={files}")["seconds"]
            prepared = morec("prepare", *tables, f"--out={log}")["seconds"]
            record(users, "", {"simulate": made, "prepare": prepared})
        for model in MODELS.value:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch}/cache"
                record(users, model, _model(log, model, Path(scratch, "run")))
    table = pd.read_csv(folder / "times.csv", names=["users", "model", "call", "seconds"]).fillna(
        ""
    )
    print(table.pivot_table("seconds", ["users", "call"], "model", "last", sort=False).to_string())


if __name__ == "__main__":
    app.run(main)
