"""Arms, and cells: one arm with one seed on one log, trained, tested and cached on disk."""

import hashlib
import json
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from absl import flags
from filelock import FileLock

from morec_jax.config import VERSION, RunConfig, checked, parse_reward_weights
from morec_jax.data.prepare import prepare
from morec_jax.data.prepared import is_prepared
from morec_jax.data.readers.sources import is_in_memory_table
from morec_jax.data.splits import split_dataset
from morec_jax.errors import InputError
from morec_jax.evaluation.logged import LoggedEvaluation
from morec_jax.evaluation.off_policy.evaluator import OffPolicyEvaluation, refusal
from morec_jax.evaluation.off_policy.findings import DRAWS, LOGGING
from morec_jax.evaluation.off_policy.timeline import Timeline
from morec_jax.evaluation.report.run_report import read_scalars
from morec_jax.inference.policy import Policy, load_policy
from morec_jax.inference.recommender import Recommender
from morec_jax.options import CompareOptions
from morec_jax.registry import create_config, describe_unread_settings, get_setting_fields
from morec_jax.runs.manifest import Run
from morec_jax.runtime import enable_compilation_cache, split_cpu
from morec_jax.simulation.logs import simulate
from morec_jax.simulation.trial import run_trial
from morec_jax.simulation.worlds import find_world
from morec_jax.training.train import train

_PARSERS: dict[Any, Any] = {
    bool: flags.BooleanParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    str: flags.ArgumentParser(),
}


@dataclass(frozen=True)
class Arm:
    """A model with its settings, or one of the simulator's reference policies."""

    name: str
    config: RunConfig | None = None
    dial: float | None = None  # the retention_weight to serve at; it needs no training of its own


def parse_arm(text: str, references: tuple[str, ...], shared: dict[str, Any]) -> Arm:
    """The name is the model too, unless `model=` gives one. `shared` settings apply to all arms."""
    name, _, rest = text.partition(":")
    if name in references and not rest:
        return Arm(name)
    kinds = {key: spec.type for key, spec in get_setting_fields().items() if key != "seed"}
    kinds["dial"] = float
    changes: dict[str, Any] = {"model": name}
    for pair in filter(None, rest.split(",")):
        key, _, value = (part.strip() for part in pair.partition("="))
        if key not in kinds:
            raise InputError(f"--arm={text}: {key!r} is not a setting of an arm.")
        try:
            changes[key] = _PARSERS[kinds[key]].parse(value)
        except ValueError:
            raise InputError(f"--arm={text}: {value!r} is not a valid {key}.") from None
    dial = changes.pop("dial", None)
    dial = dial if dial is None else checked("dial", dial, float, high=1)
    config = create_config(**dict[str, Any](refit=False) | shared | changes)
    if note := describe_unread_settings(config, changes):  # it would be an ablation of nothing
        raise InputError(f"--arm={text}: {note}")
    if dial is not None and "retention_weight" not in config.get_settings():
        raise InputError(f"--arm={text}: {config.model} does not use dial.")
    return Arm(name, config, dial)


FORMAT_VERSION = 3  # outcomes are a cache: those of another version are worked out again


@dataclass(frozen=True)
class Cell:
    kind: ClassVar[str]
    arm: Arm
    world: str
    seed: int

    def __str__(self) -> str:
        return f"{self.arm.name} on {self.world}, seed {self.seed}"

    def get_cache_keys(self) -> tuple[str, str]:
        """Names of the training log and of the test."""
        raise NotImplementedError

    def outcome(self, work: Path) -> dict[str, np.ndarray]:
        """Arrays to keep. One named "users/x" holds the metric x for each user."""
        raise NotImplementedError

    @property
    def run_name(self) -> str:
        """Named by settings and version, so that an equal comparison reuses the run."""
        prefix = f"{self.get_cache_keys()[0]}-{self.seed}-{VERSION}"
        if self.arm.config is None:
            return f"{prefix}-{self.arm.name}"
        digest = hashlib.sha256(json.dumps(self.arm.config.get_settings()).encode()).hexdigest()
        return f"{prefix}-{self.arm.config.model}-{digest[:10]}"

    def outcome_path(self, work: Path) -> Path:
        test, dial = self.get_cache_keys()[1], "default" if self.arm.dial is None else self.arm.dial
        return work / "trials" / f"{self.run_name}-{test}-{dial}-v{FORMAT_VERSION}.npz"

    def trained(self, log: Path, work: Path) -> Run:
        """An interrupted training resumes."""
        assert self.arm.config
        settings = replace(self.arm.config, seed=self.seed).get_settings()
        return train(log, out=work / "runs" / self.run_name, evaluate=False, **settings)

    def complete(self, work: Path) -> None:
        enable_compilation_cache()
        split_cpu()
        outcome: dict[str, Any] = self.outcome(work)
        path = self.outcome_path(work)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".tmp.npz")
        np.savez_compressed(draft, **outcome)
        draft.replace(path)


@dataclass(frozen=True)
class LoggedCell(Cell):
    """`world` is the log's name. The seed draws the training only."""

    kind: ClassVar[str] = "logged"
    log: Path
    fingerprint: str
    click_weight: float  # of the reward on which every arm is evaluated

    def get_cache_keys(self) -> tuple[str, str]:
        return self.fingerprint[:10], f"held-out-{self.click_weight:g}"

    def outcome(self, work: Path) -> dict[str, np.ndarray]:
        run = self.trained(self.log, work).select_stage("holdout")
        statistics = run.builder.statistics
        reward = replace(statistics.reward, click_weight=self.click_weight)
        builder = replace(run.builder, statistics=replace(statistics, reward=reward))
        policy, weight = load_policy(run), self.arm.dial
        samples = LoggedEvaluation(run.split.test, builder).samples(policy, weight)
        curve = read_scalars(run.path).get("cumulative_reward", np.zeros((0, 2)))
        outcome = {f"users/{name}": values for name, values in samples.items()}
        return outcome | {"curve": curve} | _estimates(Timeline(run.split, builder), policy, weight)


def _estimates(timeline: Timeline, policy: Policy, weight: float | None) -> dict[str, np.ndarray]:
    """Value, low and high of each outcome as logged and, if the log supports it, doubly robust."""
    if refusal(timeline):
        return {}
    evaluation = OffPolicyEvaluation(timeline)
    figures = evaluation.judge(evaluation.contender(policy).choose(weight, DRAWS)).figures
    found = {f"{LOGGING}/{name}": evaluation.logged[name] for name in timeline.outcomes}
    found |= {f"dr/{name}": figures[name, "dr"] for name in timeline.outcomes if figures}
    return {key: np.array(estimate) for key, estimate in found.items()}


def logged_cells(
    arms: list[Arm],
    plan: CompareOptions,
    click_weight: float,
    log: Path,
    data: Any,
    items: Any,
    users: Any,
    **reading: Any,
) -> list[LoggedCell]:
    """Prepares `data` into the folder `log`."""
    if any(arm.name == LOGGING for arm in arms):
        raise InputError(f"With --data, {LOGGING} names the log's own policy. Rename that arm.")
    settings = [arm.config for arm in arms if arm.config]
    if len({(s.split, s.validation_share, s.test_share) for s in settings}) > 1:
        raise InputError("The arms must share one split, or they would not meet the same test.")
    weights = [parse_reward_weights(config.reward) for config in settings]
    if any(other != weights[0] for other in weights):
        raise InputError("The arms must share the weights of --reward, which all are evaluated on.")
    dataset = prepare(data, items, users, out=log, reward_names=tuple(weights[0]), **reading)
    if not split_dataset(dataset, settings[0]).test.event_count:
        raise InputError("The test period is empty, so there is nothing to compare on.")
    name = "log" if is_in_memory_table(data) else Path(data).expanduser().resolve().name
    return [
        LoggedCell(arm, name, seed, log, dataset.fingerprint, click_weight)
        for seed in plan.each_seed
        for arm in arms
    ]


CASE_STUDY_USERS = 50


@dataclass(frozen=True)
class SimulatedCell(Cell):
    """The seed draws the log, the training and the trial's users; all arms share log and users."""

    kind: ClassVar[str] = "simulated"
    log_users: int
    trial_users: int
    trial_days: int

    def get_cache_keys(self) -> tuple[str, str]:
        return f"{self.world}-{self.log_users}", f"{self.trial_users}x{self.trial_days}"

    def outcome(self, work: Path) -> dict[str, np.ndarray]:
        policy = self._policy(work)
        started = time.perf_counter()
        trial = run_trial(self.world, policy, self.trial_users, self.trial_days, self.seed)
        metrics = dict(trial.per_user().items()) | {
            "last_day_active": trial.active[:, -1],
            "coverage": [trial.coverage],
        }
        return {
            "trial_seconds": np.array(time.perf_counter() - started),
            "active": trial.active,
            "category_counts": trial.category_counts[:CASE_STUDY_USERS],
            "interests": trial.interests[:CASE_STUDY_USERS],
            **{f"users/{name}": np.array(users, np.float32) for name, users in metrics.items()},
        }

    def _policy(self, work: Path) -> Any:
        if self.arm.config is None:
            return self.arm.name
        log = work / "logs" / f"{self.get_cache_keys()[0]}-{self.seed}-{VERSION}"
        with FileLock(f"{log}.lock"):
            if not is_prepared(log):
                prepare(*simulate(self.world, self.log_users, seed=self.seed), out=log)
        recommender = Recommender(self.trained(log, work))
        return SimpleNamespace(
            observe=recommender.observe,
            recommend=partial(recommender.recommend, retention_weight=self.arm.dial),
        )


def simulated_cells(arms: list[Arm], plan: CompareOptions) -> list[SimulatedCell]:
    worlds = list(dict.fromkeys(name.strip() for name in plan.worlds.split(",")))
    for world in worlds:
        find_world(world)
    return [
        SimulatedCell(arm, world, seed, plan.log_users, plan.trial_users, plan.trial_days)
        for world in worlds
        for seed in plan.each_seed
        for arm in arms
    ]
