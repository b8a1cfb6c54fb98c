"""`evaluate`: from a run folder to its results and its report."""

import logging
import os
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from morec_jax.config import checked
from morec_jax.data.csv_output import escape_formula
from morec_jax.errors import InputError, parse_path
from morec_jax.evaluation.logged import LoggedEvaluation
from morec_jax.evaluation.metrics import summarise, within_range
from morec_jax.evaluation.newer_log import EvaluatedLog, read_newer_log
from morec_jax.evaluation.off_policy import evaluator
from morec_jax.evaluation.off_policy.findings import RESULT_COLUMNS, Findings
from morec_jax.evaluation.off_policy.timeline import Timeline
from morec_jax.evaluation.report import run_report
from morec_jax.evaluation.report.page import Block, Verdict
from morec_jax.evaluation.report.verdict import (
    Samples,
    describe_better_baselines,
    describe_repeats,
    no_verdict,
    verdict_of,
)
from morec_jax.features.observations import seen_items
from morec_jax.inference.policy import Policy, create_baseline_policy, load_policy
from morec_jax.registry import create_config
from morec_jax.runs.manifest import Run
from morec_jax.runtime import enable_compilation_cache

logger = logging.getLogger("morec_jax")

NEWER_LOG_DIRECTORY = "newer_log"  # in the run, so that the test period's results are kept
REWARD_METRICS = ("concordance", "cumulative_reward")


def evaluate(
    run: str | os.PathLike[str],
    data: Any = None,
    users: Any = None,
    *,
    step: str | int = "best",
    retention_weight: float | None = None,
    out: str | os.PathLike[str] | None = None,
    items: Any = None,
    **options: Any,
) -> pd.DataFrame:
    """Evaluates a run's holdout model, `popular` and `random`; writes results.csv and report.html.

    It reads the run's test period, or the newer log `data` with its new `users` and `items` and
    the `options` of `prepare`. `step` is best, latest or a kept number. `out` defaults to the run
    directory or, with `data`, to its subdirectory newer_log.
    """
    enable_compilation_cache()
    run = Run.open(run).select_stage("holdout")
    if retention_weight is not None:
        weight = checked("retention_weight", retention_weight, float, high=1)
        run = run.with_calibration(replace(run.calibration, default_weight=weight))
    tables = {name for name, table in (("users", users), ("items", items)) if table is not None}
    if data is None and (given := {*options, *tables}):
        raise InputError(f"--{min(given)} needs a newer log: give --data too.")
    default_directory = run.path if data is None else run.path / NEWER_LOG_DIRECTORY
    directory = default_directory if out is None else parse_path(out, "out")
    number = run.find_step(step)
    policies = _policies(run, step if number is None else number)
    log = EvaluatedLog(run.split, run.builder, ["The run's test period."])
    if data is not None:
        log = read_newer_log(run, data, users, items, **options)
        logger.info("%s", " ".join(log.notes))
        offered = np.arange(log.offered_count)
        catalog = log.builder.catalog.arrays
        policies = {name: policy.offering(catalog, offered) for name, policy in policies.items()}

    model, weight = run.config.model, run.calibration.default_weight
    evaluation = LoggedEvaluation(log.split.test, log.builder)
    samples = {} if evaluation.is_empty else _compute_samples(evaluation, policies, log)
    logged, notes = _summarize_samples(samples), log.notes
    findings, exposure, warnings = None, list[Block](), list[str]()
    if evaluation.is_empty:
        verdict = no_verdict(model, "the test period is empty")
    else:
        timeline = Timeline(log.split, log.builder, has_reward=not log.missing_columns)
        notes.append(run_report.describe_period(timeline))
        notes.append(run_report.describe_protocol(evaluation.keeps_tie_order))
        if reason := evaluator.refusal(timeline):
            verdict = no_verdict(model, reason)
            policy, observations = policies[model], timeline.observations
            excluded = seen_items(observations, log.builder.statistics.seen_window)
            states, size = policy.states(observations), timeline.slate_size
            slates = policy.slates(states, size, weight, seed=0, excluded=excluded).items
        else:
            findings = Findings.of(evaluator.OffPolicyEvaluation(timeline), policies, weight)
            verdict, slates = verdict_of(findings), findings.judgements[model].choices.slates[0]
        exposure = run_report.exposure_blocks(timeline, model, slates)
        warnings = describe_better_baselines(samples, findings)
        if warnings and verdict.tone == "good":
            verdict.tone = ""
        warnings += describe_repeats(samples[model], evaluation.repeat_share)
        if evaluation.keeps_tie_order:
            warnings.append(notes[-1])
    if log.missing_columns:
        warnings.append(
            f"No metric of the reward is given: the log has no {' or '.join(log.missing_columns)}."
        )
    results = pd.concat([logged, findings.results()], ignore_index=True) if findings else logged

    logger.info("%s", run_report.describe_stages(run))
    _log_verdict(verdict, findings, warnings)
    verdict.sentences += warnings
    try:
        directory.mkdir(parents=True, exist_ok=True)
        results.map(escape_formula).to_csv(directory / "results.csv", index=False)
        path = directory / "report.html"
        run_report.write_run_report(path, run, number, verdict, logged, findings, exposure, notes)
        logger.info("The report is %s", path)
    except OSError as error:
        logger.warning("Could not write into %s: %s. Choose an --out.", directory, error.strerror)
    return results


def _policies(run: Run, step: str | int) -> dict[str, Policy]:
    """The run's own comes first."""
    policies = {run.config.model: load_policy(run, step)}
    for name in sorted({"popular", "random"} - policies.keys()):
        config = create_config(name, seed=run.config.seed)
        policies[name] = create_baseline_policy(config, run.dataset, run.builder)
    return policies


def _compute_samples(
    evaluation: LoggedEvaluation, policies: dict[str, Policy], log: EvaluatedLog
) -> Samples:
    withheld = REWARD_METRICS if log.missing_columns else ()
    return {
        name: {
            metric: users
            for metric, users in evaluation.samples(policy, None).items()
            if metric not in withheld
        }
        for name, policy in policies.items()
    }


def _summarize_samples(samples: Samples) -> pd.DataFrame:
    rows = [
        (name, "logged", metric, "", *within_range(metric, summarise(users)))
        for name, metrics in samples.items()
        for metric, users in metrics.items()
    ]
    return pd.DataFrame(rows, columns=RESULT_COLUMNS)


def _log_verdict(verdict: Verdict, findings: Findings | None, warnings: list[str]) -> None:
    logger.info("%s", verdict.headline)
    if findings and findings.evaluation.estimated_share:
        logger.info("The log lacks propensities, so they were estimated.")
    for line in warnings + (findings.caveats() if findings else verdict.sentences):
        logger.warning("%s", line)
