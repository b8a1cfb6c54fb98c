"""One epoch of RL-Rec and of our GRU4Rec against RecBole's, on a log of Amazon Beauty's size."""

import importlib.util
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from benchmarks.measure import Row, in_subprocess
from benchmarks.workload import Workload
from morec_jax import prepare
from morec_jax.training import parallel
from morec_jax.training.update import init_train_state

USERS, ITEMS, CATEGORIES = 22_363, 12_101, 600


def _generated() -> tuple[pd.DataFrame, pd.DataFrame]:
    random = np.random.default_rng(0)
    user = np.repeat(np.arange(USERS), 4 + random.geometric(1 / 4.9, USERS))
    item = (ITEMS * random.random(len(user)) ** 2).astype(int)
    events = {"user_id": user, "item_id": item, "timestamp": 10**9 + 60 * np.arange(len(user))}
    categories = [",".join(row) for row in random.integers(CATEGORIES, size=(ITEMS, 4)).astype(str)]
    return pd.DataFrame(events), pd.DataFrame({"item_id": range(ITEMS), "category": categories})


def _ours(log: Path, model: str, changes: Row) -> Row:
    """Batching included, compilation not."""
    workload = Workload.of(log, model, split="leave_one_out", **changes)
    pipeline, learner = workload.pipeline, workload.model
    state = parallel.replicate(init_train_state(learner, 0, pipeline.build_shard(0)[0]))
    for updates in (1, pipeline.transition_count // learner.config.batch_size):
        started = time.perf_counter()
        for shard, rows, count in pipeline.iterate_chunks(0, updates):
            state, _ = parallel.run_updates(learner, state, shard, rows, count)
        jax.block_until_ready(state)
    return {"examples": pipeline.transition_count, "epoch_s": time.perf_counter() - started}


def _recbole(folder: Path) -> Row:
    from benchmarks.peers import recbole_gru4rec

    return recbole_gru4rec.measure(_generated()[0], folder)


def run(folder: Path) -> list[Row]:
    log = folder / "reviews"
    prepare(*_generated(), out=log)
    cases: dict[str, tuple[str, Row]] = {
        "rl_rec": ("rl_rec", {}),
        "gru4rec": ("gru4rec", {}),
        "gru4rec, softmax over all items": ("gru4rec", {"candidates": ITEMS}),
    }
    rows = [{"implementation": name} | in_subprocess(_ours, log, *cases[name]) for name in cases]
    if importlib.util.find_spec("recbole"):
        rows.append({"implementation": "RecBole GRU4Rec"} | in_subprocess(_recbole, folder))
    return rows
