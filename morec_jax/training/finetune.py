"""`morec finetune`: rounds of updates on served feedback, each checked before it is published."""

import logging
import math
import os
import time
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from filelock import FileLock, Timeout

from morec_jax.config import TrainingConfig
from morec_jax.data.splits import EventRange
from morec_jax.data.store.database import StorageError
from morec_jax.data.store.event_store import (
    ONLINE_DIRECTORY,
    EventStore,
    link_run_store,
    open_run_store,
)
from morec_jax.errors import InputError
from morec_jax.evaluation.evaluation_set import EvaluationSet, sample_users
from morec_jax.evaluation.metrics import concordance, summarise
from morec_jax.evaluation.validation import MAX_VALIDATION_EVENTS
from morec_jax.features.catalog import append_items
from morec_jax.features.observations import ObservationBuilder
from morec_jax.features.stored_histories import StoreView
from morec_jax.features.transitions import Shard
from morec_jax.inference.policy import Policy
from morec_jax.models.base import DataSpec, build_model
from morec_jax.ops.embeddings import ADAGRAD_START
from morec_jax.ops.padding import pad_rows, rounded_up
from morec_jax.options import FinetuneOptions
from morec_jax.runs.manifest import Run
from morec_jax.runs.published import Models, Progress, Rollback
from morec_jax.runtime import enable_compilation_cache, split_cpu
from morec_jax.training import parallel
from morec_jax.training.input_pipeline import CHUNK_UPDATES
from morec_jax.training.labeler import Labeler, load_labeler
from morec_jax.training.loop import describe_divergence
from morec_jax.training.replay import Replay
from morec_jax.training.update import restore_train_state, split_train_state
from morec_jax.types import Tables, TrainState

logger = logging.getLogger("morec_jax")


REPLAYS = 4  # served steps drawn in a round, for each new one; half of the draws are of new ones
FEWEST_USERS = 5  # held out, with feedback that tells items apart
TOO_FEW_USERS = "Too few users have given feedback to check a new model on."
# The model that is checked and served is the target network. Offline it averages 200 updates, which
# here would be several rounds: it would show what a round learned, or broke, only rounds later.
TARGET_DECAY = 0.98


class _Refusal(Exception):
    """Why a round publishes nothing."""


def finetune(run_directory: str | os.PathLike[str], options: FinetuneOptions) -> None:
    enable_compilation_cache()
    split_cpu()
    run = Run.open(run_directory)
    (run.path / ONLINE_DIRECTORY).mkdir(mode=0o700, exist_ok=True)
    with open_run_store(run.path, options, create=not options.store) as store:
        try:
            with FileLock(run.path / ONLINE_DIRECTORY / ".trainer.lock", timeout=0):
                _repeat(Trainer(run, store, options), options)
        except Timeout:
            raise InputError(f"Another `morec finetune` is running on {run_directory}.") from None


def _repeat(trainer: "Trainer", options: FinetuneOptions) -> None:
    while not options.once:
        due = time.monotonic() + options.every
        try:
            logger.info(trainer.round())
        except (StorageError, OSError) as error:
            logger.warning("This round failed, and the next will try again: %s", error)
        time.sleep(max(due - time.monotonic(), 0))
    logger.info(trainer.round())


class Trainer:
    """Each round starts from the current published model, also after a crash or a rollback."""

    def __init__(self, run: Run, store: EventStore, options: FinetuneOptions) -> None:
        self._run, self._options, self._models = run, options, Models(run, store)
        if not isinstance(config := run.config, TrainingConfig):
            raise InputError(f"{config.model} learns nothing, so it cannot be fine-tuned.")
        if not run.is_finished:
            raise InputError(f"{run.path} has not finished training. Run `morec train` again.")
        self._config = replace(config, target_decay=min(config.target_decay, TARGET_DECAY))
        spec = DataSpec.from_dataset(run.dataset, run.builder.statistics)
        self._model = build_model(self._config, spec)
        self._models.progress(self._models.current)  # refuses a model of another run or store
        link_run_store(run.path, store)
        # The trainer's own index does not advance during a round.
        self._index = store.index.open_replica(
            run.path / ONLINE_DIRECTORY / f"trainer-{store.id}.sqlite"
        )
        self._view = StoreView(self._index, run.dataset, self._models.snapshot)
        self._label_models = load_labeler(run).models
        self._shapes: list[tuple[int, ...]] = []
        self._tried = (0, 0, 0)  # the last round's model, and its numbers of events and of changes

    def round(self) -> str:
        """Trains a candidate if there is new feedback, and says what became of it."""
        index, models = self._index, self._models
        index.catch_up()
        parent, event_count = models.current, index.event_count
        progress, rollbacks = models.progress(parent), models.list_rollbacks()
        if rollbacks:  # nothing that the store held at the last rollback is new
            progress = replace(
                progress,
                offset=max(progress.offset, rollbacks[-1].offset),
                events=max(progress.events, rollbacks[-1].end_count),
            )
        changed = index.list_changed_events(progress.offset, progress.events)
        new = max(event_count - progress.events, 0) + len(changed)
        attempt = parent, event_count, index.change_count
        if not new or self._tried == attempt:
            return "No new feedback."
        try:
            outcome = self._improve(parent, progress, changed, rollbacks)
        except _Refusal as refusal:
            outcome = f"nothing published. {refusal}"
        except (InputError, OSError):
            if models.current == parent:
                raise
            outcome = f"nothing published. Step {parent} was rolled back while it was being read."
        self._tried = attempt
        return f"{new:,} new events: {outcome}"

    def _improve(
        self, parent: int, progress: Progress, changed: dict[int, str], rollbacks: list[Rollback]
    ) -> str:
        index, run, statistics = self._index, self._run, self._run.builder.statistics
        dataset = append_items(run.dataset, self._view.read_items())
        builder = ObservationBuilder.create(run.config, dataset, statistics)
        random = np.random.default_rng([run.config.seed, parent, index.event_count])
        window, catalog = self._options.window, builder.catalog.arrays
        replay = Replay(
            dataset, builder, self._view, progress.events, changed, window, random, rollbacks
        )
        if not replay.holds_out:
            raise _Refusal(TOO_FEW_USERS)
        if statistics.has_negatives and replay.new_responses.all():
            raise _Refusal("All are positive, unlike the log's: report the ignored items too.")
        indices = self._deal(*replay.steps(), random)
        # The labeler's statistics cover the added items, and the days up to the latest event.
        end_ms = max(statistics.end_ms, replay.now_ms)
        extended = replace(statistics.pad_items(len(dataset.items)), end_ms=end_ms)
        labeler = Labeler(replace(builder, statistics=extended), self._label_models)
        shard = replay.build_shard(labeler, run.calibration.max_coefficient)

        users = rounded_up(replay.num_users)  # few sizes, since each costs a compilation
        progress = Progress(index.offset, index.event_count, len(catalog.topics), users)
        with self._models.open_checkpoint(parent) as checkpoint:
            start = _grown(restore_train_state(*checkpoint), progress)
        self._forget_other_shapes(start, shard)
        gate = Gate(replay.split.validation, builder, random)
        before = gate.figures(Policy(self._model, start.target, start.tables, catalog))
        if len(before) < FEWEST_USERS:
            raise _Refusal(TOO_FEW_USERS)

        # Blank rows were drawn as negatives, and the next items to be added must not inherit that.
        state = _grown(self._train(start, shard, indices), progress, len(dataset.items))
        after = gate.figures(Policy(self._model, state.target, state.tables, catalog))
        figures = f"Held-out concordance: {before.mean():.4f} before, {after.mean():.4f} after."
        if is_clearly_worse(after, before):
            raise _Refusal(f"The candidate is clearly worse. {figures}")
        step = self._models.highest + len(indices)
        if not self._models.publish(step, split_train_state(state), progress, parent):
            raise _Refusal(f"Step {parent} was rolled back meanwhile.")
        return f"published step {step}. {figures}"

    def _deal(
        self,
        new: np.ndarray,
        replayed: np.ndarray,
        offline: np.ndarray,
        random: np.random.Generator,
    ) -> np.ndarray:
        """The steps of each update [updates, batch]."""
        if not len(new):
            raise _Refusal("They are too few, dated in the future, or on items that the run lacks.")
        batch = parallel.local_batch_size(self._config.batch_size)
        served = batch - int(self._options.offline_share * batch) * bool(len(offline))
        updates = min(math.ceil(REPLAYS * len(new) / served), self._options.max_updates)
        shares = (new, served - served // 2), (replayed, served // 2), (offline, batch - served)
        parts = [np.resize(random.permutation(steps), (updates, size)) for steps, size in shares]
        return np.concatenate(parts, 1, dtype=np.int32)

    def _train(self, start: TrainState, shard: Shard, indices: np.ndarray) -> TrainState:
        state, data = parallel.replicate((start, shard))
        for first in range(0, len(indices), CHUNK_UPDATES):
            rows = indices[first : first + CHUNK_UPDATES]
            state, figures = parallel.run_updates(
                self._model, state, data, pad_rows(rows, CHUNK_UPDATES), len(rows)
            )
            metrics = {name: float(value) for name, value in parallel.to_host(figures).items()}
            if cause := describe_divergence(metrics, self._config):
                raise _Refusal(f"The candidate diverged: {cause}.")
        trained = parallel.to_host(state)
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(trained)):
            raise _Refusal("The candidate diverged: a weight became non-finite.")
        return trained

    def _forget_other_shapes(self, *arrays: Any) -> None:
        """Compiled code would otherwise pile up as the tables and the shard grow."""
        shapes = [np.shape(array) for array in jax.tree.leaves(arrays)]
        if self._shapes and shapes != self._shapes:
            jax.clear_caches()
        self._shapes = shapes


def _grown(state: TrainState, progress: Progress, items: int | None = None) -> TrainState:
    """With rows for more items and users. A new id adds nothing to its features' embedding.

    Only the first `items` rows of the item table are kept as they are.
    """
    rows = {"item": progress.item_rows, "user": progress.user_rows}

    def grow(tables: Tables, start: float) -> Tables:
        grown = dict(tables)
        for name in rows.keys() & tables.keys():
            old = tables[name][: items if name == "item" else None]
            added = np.full((max(rows[name] - len(old), 0), *old.shape[1:]), start, old.dtype)
            grown[name] = np.concatenate([old, added])
        return grown

    return state._replace(
        tables=grow(state.tables, 0), accumulators=grow(state.accumulators, ADAGRAD_START)
    )


NEGATIVES = 10  # random items for each event, where the log has no negatives of its own
TOLERATED_LOSS = 0.01


class Gate:
    """Top-of-list metrics would not do: the current model chose these items, and ranks them top."""

    def __init__(
        self, held_out: EventRange, builder: ObservationBuilder, random: np.random.Generator
    ) -> None:
        self._set = events = EvaluationSet(
            held_out, builder, sample_users(held_out, MAX_VALIDATION_EVENTS)
        )
        user, item, reward = (
            column[events.rows] for column in (events.user, events.events.item, events.reward)
        )
        others = user[:0] if builder.statistics.has_negatives else np.repeat(user, NEGATIVES)
        self._user = np.r_[user, others]
        self._item = np.r_[item, random.integers(len(builder.catalog), size=len(others))]
        # A random item ranks below every event or, with --reward, as an event without a weight.
        random_item_reward = 0 if builder.statistics.reward.has_weights else -1
        self._reward = np.r_[reward, np.full(len(others), random_item_reward)]

    def figures(self, policy: Policy) -> np.ndarray:
        """For each user, how well scores agree with rewards; the same users for any policy."""
        scores = policy.scores(
            policy.states(self._set.initial_observations), self._user, self._item, 0.0
        )
        return concordance(self._user, scores, self._reward)


def is_clearly_worse(candidate: np.ndarray, current: np.ndarray) -> bool:
    change = summarise(candidate - current)
    return change.high < 0 and change.value < -TOLERATED_LOSS
