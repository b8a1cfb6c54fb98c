"""`train`: from a log to a run directory."""

import logging
import math
import os
import shutil
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from morec_jax.config import RunConfig, TrainingConfig, parse_reward_weights, take_fields
from morec_jax.data.log import Dataset
from morec_jax.data.options import DataOptions
from morec_jax.data.prepare import prepare
from morec_jax.data.prepared import load_dataset
from morec_jax.data.rewards import check_reward, fit_reward
from morec_jax.errors import InputError, parse_path
from morec_jax.evaluation.calibration import select_retention_weight
from morec_jax.evaluation.evaluate import evaluate as evaluate_run
from morec_jax.evaluation.validation import Validation
from morec_jax.features.observations import ObservationBuilder
from morec_jax.features.statistics import fit_statistics
from morec_jax.inference.policy import Policy, load_policy
from morec_jax.models.base import DataSpec, build_model
from morec_jax.registry import create_config, describe_unread_settings, get_model_class
from morec_jax.runs.claim import PROVISIONAL, claimed
from morec_jax.runs.fitted import save_tree
from morec_jax.runs.manifest import MANIFEST, RetentionCalibration, Run
from morec_jax.runtime import enable_compilation_cache, split_cpu
from morec_jax.simulation.logs import simulate
from morec_jax.training import hosts
from morec_jax.training.input_pipeline import InputPipeline
from morec_jax.training.interactive import InteractivePipeline
from morec_jax.training.labeler import Labeler, fit_labeler, load_labeler
from morec_jax.training.loop import Schedule, train_model
from morec_jax.training.memory import check_memory
from morec_jax.training.word2vec import fit_word_vectors
from morec_jax.types import Params, Tables

logger = logging.getLogger("morec_jax")


def train(
    data: Any = None,
    items: Any = None,
    users: Any = None,
    *,
    out: str | os.PathLike[str],
    evaluate: bool = True,
    profile: bool = False,
    **options: Any,
) -> Run:
    """Trains a model on a log, or on a built-in simulated one, into the run directory `out`.

    `options` are the model's settings and the fields of `DataOptions`. The same call again resumes.
    `profile` writes a JAX trace of some updates into the directory.
    """
    enable_compilation_cache()
    split_cpu()
    reading = take_fields(options, DataOptions)
    config = create_config(**options)
    if note := describe_unread_settings(config, options):
        logger.warning("%s", note)
    path = parse_path(out, "out").absolute()
    if data is None and (items is not None or users is not None):
        raise InputError("--items and --users need a log: give --data too.")
    with ExitStack() as stack:
        with hosts.wait_for_primary():
            if hosts.is_first():
                stack.enter_context(claimed(path, path / MANIFEST, data))
                _check_same_run(path, config)
                if data is None:
                    logger.info("No --data: using a simulated log.")
                    data, items, users = simulate()
                reward_names = tuple(parse_reward_weights(config.reward))
                _store_log(path, data, items, users, reading | {"reward_names": reward_names})
        run = _fit(path, config, profile)
        if evaluate and hosts.is_first():
            evaluate_run(run)
    return run


def _store_log(path: Path, data: Any, items: Any, users: Any, reading: dict[str, Any]) -> None:
    """A run that has lost its copy of the log takes back only the same log."""
    was_there = (path / "data").exists()
    fingerprint = prepare(data, items, users, out=path / "data", **reading).fingerprint
    if (path / MANIFEST).exists() and Run.open(path).data_fingerprint != fingerprint:
        if not was_there:
            shutil.rmtree(path / "data")
        raise InputError(f"{path} holds a run on a different log. Choose another --out.")


def _check_same_run(path: Path, config: RunConfig) -> None:
    if not (path / MANIFEST).exists():
        return
    old, new = asdict(Run.open(path).config), asdict(config)
    changed = [name for name in new if name != "refit" and old.get(name, new[name]) != new[name]]
    changes = [f"{name} was {old[name]}, not {new[name]}" for name in changed]
    if changes:
        raise InputError(
            f"{path} holds a different run: {'; '.join(changes)}. Choose another --out."
        )


def _fit(path: Path, config: RunConfig, profile: bool) -> Run:
    if (path / MANIFEST).exists():
        run = Run.open(path)
        if run.is_finished and _has_models(run):
            logger.info("This run has already finished.")
            if config.refit != run.config.refit:
                message = "refit=%s is ignored: it serves its %s model. Choose another --out."
                logger.warning(message, config.refit, run.stage)
            return run
        run = run.select_stage("holdout")
        calibrations = {"holdout": run.calibration}
        run = replace(run, config=config, calibrations=calibrations, is_finished=False)
    else:
        run = Run(path, config, load_dataset(path / "data").fingerprint, {})
        check_reward(run.dataset, config)
        _report_unread_features(run.dataset, config)
    run, best_step = _train_stage(run, profile=profile)
    training_share = run.split.training.event_count / len(run.dataset.events)
    if config.refit and training_share < 1:
        # The same number of passes over the whole log as validation selected on a part of it.
        logger.info("Refitting on the whole log. Metrics are those of the holdout model.")
        run, _ = _train_stage(run.select_stage("refit"), math.ceil(best_step / training_share))
    run = replace(run, is_finished=True)
    _record(run)
    return run


def _has_models(run: Run) -> bool:
    """False if a finished run has lost files that training writes again."""
    if run.stage == "refit" and not run.fitted_path.exists():
        return False
    stages = run, run.select_stage("holdout")
    return not isinstance(run.config, TrainingConfig) or all(map(Run.list_steps, stages))


def _report_unread_features(dataset: Dataset, config: RunConfig) -> None:
    if isinstance(config, TrainingConfig):
        if dataset.users.vocabulary and not get_model_class(config.model).reads_user_features:
            logger.warning("%s does not use user features (--users).", config.model)
        if dataset.items.vocabulary and config.inputs == "ids":
            logger.warning("%s does not use item features, unless --inputs=features.", config.model)


def _fit_inputs(run: Run) -> tuple[ObservationBuilder, Labeler | None]:
    """Fits and stores all that a stage needs besides its weights, or loads it when resuming."""
    config, training = run.config, run.split.training
    is_trained = isinstance(config, TrainingConfig)
    is_started = (run.path / MANIFEST if run.stage == "holdout" else run.fitted_path).exists()
    if hosts.as_first_says(is_started):
        return run.builder, load_labeler(run) if is_trained else None
    word_vectors = fit_word_vectors(training, config)
    reward = fit_reward(training, config, has_negative_ratings=run.seen_window_v1 is None)
    statistics = fit_statistics(training, reward, config.graph, word_vectors)
    builder = ObservationBuilder.create(config, run.dataset, statistics)
    if is_trained:
        check_memory(build_model(config, DataSpec.from_dataset(run.dataset, statistics)))
    labeler = fit_labeler(training, builder) if is_trained else None
    if hosts.is_first():
        run.model_directory.mkdir(exist_ok=True)
        tree = {"statistics": statistics, "label_models": labeler.models if labeler else None}
        save_tree(run.fitted_path, tree)
    return builder, labeler


def _train_stage(run: Run, update_count: int = 0, profile: bool = False) -> tuple[Run, int]:
    """The calibrated run and its best step. `update_count` overrides the configured schedule."""
    config, training = run.config, run.split.training
    builder, labeler = _fit_inputs(run)
    calibration = RetentionCalibration(
        labeler.max_coefficient if labeler else 0.0, config.retention_weight
    )
    run = run.with_calibration(calibration)
    if run.stage == "holdout":
        _record(run)
    if labeler is None:
        return run, 0
    pipeline_class = InteractivePipeline if config.interactive else InputPipeline
    pipeline = pipeline_class(training, builder, labeler, labeler.max_coefficient)
    model = build_model(config, DataSpec.from_dataset(run.dataset, builder.statistics))
    validation = Validation(run.split.validation, builder)

    def validate(params: Params, tables: Tables) -> dict[str, float]:
        if not isinstance(pipeline, InteractivePipeline) and not run.split.validation.event_count:
            return {"validation": math.nan}
        policy = Policy(model, params, tables, builder.catalog.arrays)
        if isinstance(pipeline, InteractivePipeline):
            return {"episode_reward": pipeline.play(policy)} | validation(policy)
        return validation(policy)

    schedule = Schedule.plan(model, pipeline.transition_count, update_count)
    learner = model.clone(bootstrap_share=pipeline.bootstrap_share)
    best_step = train_model(learner, pipeline, validate, run, schedule, profile)
    with hosts.wait_for_primary():
        if hosts.is_first():
            logger.info("The %s model is that of step %d.", run.stage, best_step)
            if calibration.max_coefficient and model.reads_retention_coefficient:
                weight = select_retention_weight(training, builder, load_policy(run))
                logger.info("Its default retention_weight is %.2f.", weight)
                run = run.with_calibration(replace(calibration, default_weight=weight))
    if run.stage == "holdout":
        _record(run)
    return run, best_step


def _record(run: Run) -> None:
    if hosts.is_first():
        run.write_manifest()
        (run.path / PROVISIONAL).unlink(missing_ok=True)
