"""From the outcomes of cells to means, paired differences and retention curves."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from morec_jax.evaluation.metrics import within_range
from morec_jax.evaluation.off_policy.findings import LOGGING, RESULT_COLUMNS
from morec_jax.training.comparison.cells import Cell

Outcomes = dict[Cell, dict[str, np.ndarray]]
INTERVAL = ("value", "low", "high")


def _by_arm(outcomes: Outcomes) -> dict[tuple[str, str], list[dict[str, np.ndarray]]]:
    """(world, arm) -> its outcome for each seed."""
    grouped: dict[tuple[str, str], list[dict[str, np.ndarray]]] = {}
    for cell, outcome in outcomes.items():
        grouped.setdefault((cell.world, cell.arm.name), []).append(outcome)
    return grouped


def _samples(seeds: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Each metric's values [seeds, users]."""
    return {
        key.removeprefix("users/"): np.array([seed[key] for seed in seeds], float)
        for key in seeds[0]
        if key.startswith("users/")
    }


def mean_with_interval(values: np.ndarray, kind: str = "simulated") -> dict[str, Any]:
    """Student's 95% interval and test against zero, for values [seeds, users].

    A simulated seed draws its own users, so seeds alone cover the luck of log, training and users.
    Logged seeds share their users, whose luck is added. A single seed has only that.
    """
    mean, by_seed, by_user = float(values.mean()), values.mean(1), values.mean(0)
    sources = [by_seed, by_user] if kind == "logged" or len(values) == 1 else [by_seed]
    sources = [units for units in sources if len(units) > 1]
    if not sources:
        return {"value": mean, "low": np.nan, "high": np.nan, "p_value": np.nan}
    variances = np.array([units.var(ddof=1) / len(units) for units in sources])
    error = np.sqrt(variances.sum())
    if not error:
        return {"value": mean, "low": mean, "high": mean, "p_value": float(mean == 0)}
    freedom = 1 / np.sum((variances / error**2) ** 2 / [len(units) - 1 for units in sources])
    margin, p_value = (
        stats.t.ppf(0.975, freedom) * error,
        2 * stats.t.sf(abs(mean) / error, freedom),
    )
    return {"value": mean, "low": mean - margin, "high": mean + margin, "p_value": p_value}


def _level(metric: str, values: np.ndarray, kind: str = "simulated") -> dict[str, float]:
    found = mean_with_interval(values, kind)
    return within_range(metric, (found[bound] for bound in INTERVAL))._asdict()


def results(outcomes: Outcomes, kind: str) -> pd.DataFrame:
    """The columns of a run's results.csv, and the world."""
    rows = [
        {"model": arm, "kind": kind, "metric": metric, "estimator": ""}
        | _level(metric, values, kind)
        | {"world": world}
        for (world, arm), seeds in _by_arm(outcomes).items()
        for metric, values in _samples(seeds).items()
    ]
    return pd.DataFrame([*rows, *_estimates(outcomes)])


def _estimates(outcomes: Outcomes) -> list[dict[str, Any]]:
    """The logged means, then each arm's mean estimates in intervals that hold every seed's.

    An arm has none unless all its seeds do, since dropping some could flatter it.
    """
    rows = {}
    for (world, arm), seeds in _by_arm(outcomes).items():
        for key in (key for key in seeds[0] if all(key in seed for seed in seeds)):
            source, _, metric = key.partition("/")
            if source in (LOGGING, "dr"):
                value, low, high = np.transpose([seed[key] for seed in seeds])
                names = (
                    (arm, "estimated", metric, source)
                    if source == "dr"
                    else (source, "logged", metric, "")
                )
                rows[names] = (*names, value.mean(), low.min(), high.max(), world)
    return [dict(zip([*RESULT_COLUMNS, "world"], row, strict=True)) for row in rows.values()]


def per_seed(outcomes: Outcomes) -> pd.DataFrame:
    return pd.DataFrame(
        {"world": cell.world, "model": cell.arm.name, "seed": cell.seed}
        | {metric: values.mean() for metric, values in _samples([outcome]).items()}
        | {name: float(value) for name, value in outcome.items() if not value.ndim}
        for cell, outcome in outcomes.items()
    )


def differences(outcomes: Outcomes, kind: str, focus: str) -> pd.DataFrame:
    """The arm `focus` minus each other arm, paired: they share logs, users and noise."""
    samples = {key: _samples(seeds) for key, seeds in _by_arm(outcomes).items()}
    rows = [
        {"world": world, "model": focus, "minus": arm, "metric": metric}
        | mean_with_interval(ours - theirs[metric], kind)
        for (world, arm), theirs in samples.items()
        if arm != focus
        for metric, ours in samples[world, focus].items()
    ]
    return pd.DataFrame(rows, columns=["world", "model", "minus", "metric", *INTERVAL, "p_value"])


def retention_curves(outcomes: Outcomes) -> pd.DataFrame:
    """The share of users active on each day."""
    rows = [
        {"world": world, "model": arm, "day": day} | _level("active", active)
        for (world, arm), seeds in _by_arm(outcomes).items()
        for day, active in enumerate(np.stack([seed["active"].T for seed in seeds], 1), start=1)
    ]
    return pd.DataFrame(rows)


def reward_curves(outcomes: Outcomes) -> pd.DataFrame:
    """RL-Rec's Figure 2: cumulative reward on validation, for as long as every seed trained."""
    rows = [
        {"world": world, "model": arm, "step": int(points[0][0])}
        | _level("cumulative_reward", np.array(points)[:, 1:])
        for (world, arm), seeds in _by_arm(outcomes).items()
        for points in zip(*(seed["curve"] for seed in seeds), strict=False)
    ]
    return pd.DataFrame(rows, columns=["world", "model", "step", *INTERVAL])


def category_shares(outcomes: Outcomes) -> pd.DataFrame:
    """The case study: each user's share of impressions by the rank of the category among that
    user's true interests, for the first users of the first seed."""
    rows = []
    for (world, arm), seeds in _by_arm(outcomes).items():
        order = np.argsort(-seeds[0]["interests"], 1)
        counts = np.take_along_axis(seeds[0]["category_counts"], order, 1)
        shares = counts / counts.sum(1, keepdims=True)
        rows += [
            (world, arm, user, rank + 1, share) for (user, rank), share in np.ndenumerate(shares)
        ]
    return pd.DataFrame(rows, columns=["world", "model", "user", "interest_rank", "share"])
