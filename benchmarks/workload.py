"""A generated log of any catalog size, and a model set up to train on it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from morec_jax import prepare
from morec_jax.data.prepared import is_prepared
from morec_jax.data.rewards import fit_reward
from morec_jax.data.splits import split_dataset
from morec_jax.features.observations import ObservationBuilder
from morec_jax.features.statistics import fit_statistics
from morec_jax.models.base import DataSpec, Model, build_model
from morec_jax.registry import create_config
from morec_jax.runtime import split_cpu
from morec_jax.training import parallel
from morec_jax.training.input_pipeline import CHUNK_UPDATES, InputPipeline
from morec_jax.training.labeler import MAX_COEFFICIENT, fit_labeler
from morec_jax.training.update import init_train_state

CATALOGS = (10_000, 1_000_000)
USERS, SESSIONS, DAYS, SLATE = 10_000, 60_000, 60, 10
SLATES_PER_SESSION = 2.5  # the paper's sessions average 25 items


def generated_log(items: int, folder: Path) -> Path:
    """A prepared log of about 1.5M rows with skewed popularity, made once in `folder`."""
    path = folder / f"log-{items}"
    if is_prepared(path):
        return path
    random = np.random.default_rng(0)
    length = SLATE * random.geometric(1 / SLATES_PER_SESSION, SESSIONS)
    session = np.repeat(np.arange(SESSIONS), length)
    place = np.arange(len(session)) - np.repeat(np.cumsum(length) - length, length)
    item = random.permutation(items)[(items * random.random(len(session)) ** 3).astype(int)]
    click = random.random(len(item)) < random.beta(2, 8, items)[item]
    opening = 1_700_000_000 + random.integers(DAYS * 86_400, size=SESSIONS)
    events = {
        "user_id": random.integers(USERS, size=SESSIONS)[session],
        "item_id": item,
        "timestamp": opening[session] + 60 * (place // SLATE),
        "request_id": np.arange(len(session)) // SLATE,
        "position": place % SLATE,
        "click": click,
        "watch_seconds": click * random.exponential(20, len(item)),
    }
    catalog = {
        "item_id": np.arange(items),
        "category": random.integers(20, size=items).astype(str),
        "author": random.integers(items // 20, size=items).astype(str),
        "duration_seconds": random.integers(5, 120, items),
    }
    profiles = {"user_id": np.arange(USERS)} | {
        name: random.integers(count, size=USERS).astype(str)
        for name, count in {"age": 7, "gender": 2, "device": 30}.items()
    }
    prepare(pd.DataFrame(events), pd.DataFrame(catalog), pd.DataFrame(profiles), out=path)
    return path


@dataclass
class Workload:
    """The model and the input pipeline that `morec train` would build for a log."""

    model: Model
    pipeline: InputPipeline

    @classmethod
    def of(cls, log: Path, model_name: str = "drl_morec", **settings: Any) -> Self:
        split_cpu()
        # The fitted rewards and weights change an update's numbers, but not its work.
        config = create_config(model_name, retention_credit="none", ips=False, **settings)
        dataset = prepare(log)
        training = split_dataset(dataset, config).training
        statistics = fit_statistics(training, fit_reward(training, config), config.graph)
        builder = ObservationBuilder.create(config, dataset, statistics)
        labeler = fit_labeler(training, builder)
        pipeline = InputPipeline(training, builder, labeler, MAX_COEFFICIENT)
        model = build_model(config, DataSpec.from_dataset(dataset, builder.statistics))
        return cls(model.clone(bootstrap_share=pipeline.bootstrap_share), pipeline)


class Stepper:
    """Each call runs one chunk of updates on the first shard."""

    updates = CHUNK_UPDATES

    def __init__(self, workload: Workload) -> None:
        self._model = workload.model
        shard, order = workload.pipeline.build_shard(0)
        self._state = parallel.replicate(init_train_state(self._model, 0, shard))
        self._shard, self._calls = parallel.replicate(shard), 0
        self._chunks = order.reshape(-1, CHUNK_UPDATES, order.shape[1])

    def __call__(self) -> Any:
        indices = self._chunks[self._calls % len(self._chunks)]
        self._calls += 1
        self._state, metrics = parallel.run_updates(
            self._model, self._state, self._shard, indices, CHUNK_UPDATES
        )
        return metrics

    def lowered(self) -> Any:
        return parallel.trace_updates(
            self._model, self._state, self._shard, self._chunks[0]
        ).lower()

    def flops(self) -> float:
        """XLA's count for one update, on all devices; it counts a loop's body once."""
        return (self.lowered().cost_analysis() or {}).get("flops", np.nan) * jax.device_count()
