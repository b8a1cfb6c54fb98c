"""The training loop: chunks of updates, with validation, checkpoints and a guard between them."""

import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import jax
from tensorboard.summary import Writer
from tqdm import tqdm

from morec_jax.config import RunConfig
from morec_jax.errors import DivergenceError
from morec_jax.features.transitions import Shard
from morec_jax.interrupts import Saved, stop_signals
from morec_jax.models.base import Model
from morec_jax.runs.checkpoints import Checkpoints
from morec_jax.runs.manifest import Run
from morec_jax.training import hosts, parallel
from morec_jax.training.input_pipeline import CHUNK_UPDATES, InputPipeline
from morec_jax.training.update import init_train_state, restore_train_state, split_train_state
from morec_jax.types import Metrics, Params, Tables, TrainState

logger = logging.getLogger("morec_jax")


Q_LIMIT_FACTOR = 100  # times the return of a session that pays a typical reward for ever
POLL_UPDATES = 4 * CHUNK_UPDATES  # several hosts ask each other about signals this often
UNVALIDATED_MERIT = -4  # below any of `Schedule.merit`, so that a signal never changes the best


MIN_UPDATES, MAX_UPDATES = 1000, 100_000  # when `steps` is 0
VALIDATIONS = 10  # per run
MAX_INTERVAL = 2500  # updates between checkpoints
EARLY_STOP_VALIDATIONS = 3  # validations without a new best before an automatic run stops
LATER_IS_BETTER = 0.006  # of validation, added over a run so that noise picks no early step
WARMUP_UPDATES = 300  # validation cannot see alpha or the retention head, which need this long


@dataclass(frozen=True)
class Schedule:
    updates: int
    interval: int  # between validations, a whole number of chunks
    stops_early: bool
    warmup_updates: int = WARMUP_UPDATES  # no earlier checkpoint is the best

    @classmethod
    def plan(cls, model: Model, transitions: int, update_count: int = 0) -> Self:
        config, steps = model.config, update_count or model.config.steps
        by_size = config.epochs * transitions // config.batch_size
        min_updates, warmup_updates = MIN_UPDATES, WARMUP_UPDATES
        if not model.needs_warmup:  # such models overfit a small log early
            min_updates, warmup_updates = MIN_UPDATES // 2, 0
        updates = steps or min(max(by_size, min_updates), MAX_UPDATES)
        chunks = math.ceil(min(updates / VALIDATIONS, MAX_INTERVAL) / CHUNK_UPDATES)
        return cls(updates, max(chunks, 2) * CHUNK_UPDATES, not steps, warmup_updates)

    def merit(self, step: int, validation: float) -> float:
        """The checkpoint with the most is served. Without validation, that is the latest."""
        if math.isnan(validation) or step < min(self.warmup_updates, self.updates):
            return step / self.updates - 2
        return validation + max(validation, 0.01) * LATER_IS_BETTER * step / self.updates

    def is_over(self, latest: int, best: int) -> bool:
        stalled = self.stops_early and latest - best >= EARLY_STOP_VALIDATIONS * self.interval
        return latest >= self.updates or stalled


def train_model(
    model: Model,
    pipeline: InputPipeline,
    validate: Callable[[Params, Tables], dict[str, float]],
    run: Run,
    schedule: Schedule,
    profile: bool = False,
) -> int:
    """Trains, or resumes, the stage of `run`. `validate` gives metrics; "validation" is maximised.

    Returns the best step.
    """
    config, directory = model.config, run.model_directory
    with ExitStack() as stack:
        checkpoints = stack.enter_context(
            Checkpoints(run.checkpoint_directory, read_only=not hosts.is_first())
        )
        start = step = checkpoints.latest or 0
        if schedule.is_over(step, checkpoints.best or 0):
            return hosts.highest(checkpoints.best or 0)
        chunks = stack.enter_context(closing(pipeline.iterate_chunks(step, schedule.updates)))
        report = stack.enter_context(
            closing(ProgressReporter(directory, step, schedule.updates, config.batch_size))
        )
        signals = stack.enter_context(stop_signals(deferred=True))
        unread: deque[tuple[int, Metrics]] = deque()
        stop = 0
        for shard, indices, count in chunks:
            if step == start:
                state = _load_initial_state(model, shard, checkpoints)
            is_traced = profile and step == start + CHUNK_UPDATES  # the first chunk compiles
            with jax.profiler.trace(directory / "profile") if is_traced else nullcontext():
                state, metrics = parallel.run_updates(model, state, shard, indices, count)
                if is_traced:
                    jax.block_until_ready(metrics)
            step += count
            unread.append((step, metrics))
            is_due = step % schedule.interval == 0 or step == schedule.updates
            if jax.process_count() == 1:
                stop = max(signals, default=0)
            elif is_due or step % POLL_UPDATES == 0:
                # Hosts that start two collectives at once may order them differently, and hang.
                jax.block_until_ready((state, metrics))
                stop = hosts.highest(max(signals, default=0))
            # Metrics are read one chunk late, so that the device always has work waiting.
            while len(unread) > (0 if is_due or stop or step == start + count else 1):
                reached, pending = unread.popleft()
                values = {name: float(value) for name, value in parallel.to_host(pending).items()}
                _check_health(values, config, reached, checkpoints.latest)
                report.record(reached, values)
            if not is_due and not stop:
                continue
            with hosts.together():
                if hosts.is_first():
                    snapshot = parallel.to_host(state)
                    merit = UNVALIDATED_MERIT + step / schedule.updates
                    if is_due:
                        validation = validate(snapshot.target, snapshot.tables)
                        report.record_validation(step, validation)
                        merit = schedule.merit(step, validation["validation"])
                    checkpoints.save(step, split_train_state(snapshot), merit)
                    del snapshot  # or it would hold a copy of the tables until the next one
            if stop or hosts.as_first_says(schedule.is_over(step, checkpoints.best or 0)):
                break
        best = hosts.highest((checkpoints.best or 0) * hosts.is_first())
        with hosts.together():
            checkpoints.wait()
        stop = hosts.highest(max(signals, default=0))
    if stop:
        raise Saved(stop, f"stopped and saved at step {step}. The same command again resumes.")
    return best


def _load_initial_state(model: Model, shard: Shard, checkpoints: Checkpoints) -> TrainState:
    """Replicated, as `shard` is."""
    if checkpoints.latest is not None:
        logger.info("Resuming from step %d.", checkpoints.latest)
        return parallel.replicate(restore_train_state(checkpoints, checkpoints.latest))
    state = init_train_state(model, model.config.seed, parallel.to_host(shard))
    return parallel.replicate(hosts.as_first_has(state))  # initial scales depend on a host's shard


def describe_divergence(metrics: dict[str, float], config: RunConfig) -> str:
    """What is wrong with the metrics of some updates, or "" if nothing is."""
    if non_finite := [name for name, value in metrics.items() if not math.isfinite(value)]:
        return f"{', '.join(non_finite)} became non-finite"
    q_limit = Q_LIMIT_FACTOR * config.slate_size / (1 - config.gamma)
    if abs(metrics.get("q", 0)) > q_limit:
        return f"mean Q value {metrics['q']:.3g} exceeds the limit {q_limit:.3g}"
    return ""


def _check_health(
    metrics: dict[str, float], config: RunConfig, step: int, saved: int | None
) -> None:
    if not (cause := describe_divergence(metrics, config)):
        return
    kept = f"The checkpoint of step {saved} is kept." if saved else "No checkpoint was made yet."
    raise DivergenceError(
        f"Training stopped at step {step}: {cause}. {kept} "
        "Try a lower --learning_rate or --table_learning_rate in a new run directory."
    )


class ProgressReporter:
    """Only the first host reports. The bar shows when the package's logger would show progress."""

    def __init__(self, directory: Path, step: int, updates: int, batch_size: int) -> None:
        self._batch_size = batch_size
        self._board = Writer(str(directory / "tensorboard")) if hosts.is_first() else None
        is_shown = hosts.is_first() and logging.getLogger("morec_jax").isEnabledFor(logging.INFO)
        self._bar = tqdm(
            desc="Training",
            initial=step * batch_size,
            total=updates * batch_size,
            unit=" transitions",
            unit_scale=True,
            mininterval=1,
            disable=not is_shown,
        )

    def record(self, step: int, metrics: dict[str, float]) -> None:
        self._bar.update(step * self._batch_size - self._bar.n)
        if self._board:
            for name, value in metrics.items():
                self._board.add_scalar(name, value, step)

    def record_validation(self, step: int, metrics: dict[str, float]) -> None:
        if not math.isnan(metrics["validation"]):
            self._bar.set_postfix(validation=f"{metrics['validation']:.4f}", refresh=False)
            self.record(step, metrics)

    def close(self) -> None:
        self._bar.close()
        if self._board:
            self._board.close()
