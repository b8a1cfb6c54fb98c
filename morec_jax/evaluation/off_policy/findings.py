"""The off-policy results of one evaluation: estimates, calibration and segments."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats

from morec_jax.data.log import PAD
from morec_jax.evaluation.metrics import Estimate, by_user, summarise, within_range
from morec_jax.evaluation.off_policy.evaluator import Judgement, OffPolicyEvaluation
from morec_jax.evaluation.off_policy.timeline import Timeline
from morec_jax.evaluation.off_policy.weights import Contender
from morec_jax.inference.policy import Policy
from morec_jax.ops.diversity import HEAD_SHARE

BINS = 10


class Calibration(NamedTuple):
    """Outcomes against their predictions."""

    bins: pd.DataFrame  # predicted, value, low, high: one row for each tenth of the predictions
    rank_correlation: float

    @classmethod
    def of(cls, metric: str, predicted: np.ndarray, realised: np.ndarray, user: np.ndarray) -> Self:
        edges = np.quantile(predicted, np.linspace(0, 1, BINS + 1)[1:-1])
        number = np.searchsorted(edges, predicted)
        masks = (number == one for one in np.unique(number))
        rows = [
            (predicted[m].mean(), *within_range(metric, summarise(by_user(realised[m], user[m]))))
            for m in masks
        ]
        varies = np.ptp(predicted) > 0 and np.ptp(realised) > 0
        correlation = stats.spearmanr(predicted, realised).statistic if varies else np.nan
        return cls(pd.DataFrame(rows, columns=["predicted", *Estimate._fields]), correlation)


class Segment(NamedTuple):
    name: str
    logged_share: float  # of impressions
    policy_share: float
    logged: Estimate | None  # reward per impression
    estimated: Estimate | None


def compute_calibrations(
    evaluation: OffPolicyEvaluation, contender: Contender
) -> dict[str, Calibration]:
    """The policy's `own_q` and the `judge_q` of logged slates, and the judge's `retention`."""
    timeline, found = evaluation.timeline, {}
    if sessions := evaluation.sessions:
        user, size = timeline.steps.user[timeline.slates], timeline.steps.size[timeline.slates]
        own = timeline.by_slate(contender.scores()) / size
        found["own_q"] = Calibration.of("session_return", own, sessions.realised / size, user)
        if np.isfinite(sessions.logged_q).all():
            found["judge_q"] = Calibration.of(
                "session_return", sessions.logged_q, sessions.realised, user
            )
    if retention := evaluation.retention:
        steps, labels = timeline.steps, retention.labels
        user = steps.user[steps.session_offsets[labels.session]]
        found["retention"] = Calibration.of("active", retention.predicted, labels.share, user)
    return found


def compute_segments(evaluation: OffPolicyEvaluation, judgement: Judgement) -> list[Segment]:
    """Reward by the user's activity before the period, and by the item's popularity."""
    timeline, items = evaluation.timeline, judgement.choices.items
    is_head = popularity_percentiles(timeline) < 100 * HEAD_SHARE
    logged_head = is_head[timeline.events.item[timeline.rows]]
    parts = {name: (rows, rows & (items != PAD)) for name, rows in _by_activity(timeline).items()}
    parts[f"The {HEAD_SHARE:.0%} most shown items"] = logged_head, is_head[items] & (items != PAD)
    parts["The other items"] = ~logged_head, ~is_head[items] & (items != PAD)
    return [
        Segment(name, rows.mean(), chosen.mean(), *evaluation.within(judgement, rows, chosen))
        for name, (rows, chosen) in parts.items()
    ]


def popularity_percentiles(timeline: Timeline) -> np.ndarray:
    """[items]: from 0 for the one most shown in training, to just under 100."""
    shown = timeline.statistics.items.impressions
    return 100 * (stats.rankdata(-shown, "ordinal") - 1) / len(shown)


def _by_activity(timeline: Timeline) -> dict[str, np.ndarray]:
    """Masks [rows]: new users, and about a third of the other rows each."""
    earlier = (timeline.start - timeline.events.user_offsets[:-1])[timeline.user[timeline.rows]]
    edges = np.quantile(earlier[earlier > 0], [1 / 3, 2 / 3]) if earlier.any() else np.zeros(0)
    number = np.searchsorted([0, *edges], earlier)
    groups = {}
    for one in np.unique(number):
        counts = earlier[number == one]
        name = f"Users with {counts.min():,} to {counts.max():,} earlier events"
        groups[name if one else "New users"] = number == one
    return groups


RESULT_COLUMNS = ["model", "kind", "metric", "estimator", "value", "low", "high"]
LOGGING = "logging"  # the policy that made the log, as results name it
DRAWS = 3  # of slates in each state, for the run's own policy
DIAL = (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclass
class Findings:
    """Off-policy estimates for a run's policy, which comes first, and for its references."""

    evaluation: OffPolicyEvaluation
    judgements: dict[str, Judgement]
    segments: list[Segment]
    calibrations: dict[str, Calibration]
    front: dict[float, Judgement] = field(default_factory=dict)  # by retention_weight

    @classmethod
    def of(
        cls,
        evaluation: OffPolicyEvaluation,
        policies: dict[str, Policy],
        weight: float,
    ) -> Self:
        model, *references = policies
        contender = evaluation.contender(policies[model])
        own = evaluation.judge(contender.choose(weight, DRAWS))
        judgements = {model: own} | {
            name: evaluation.judge(evaluation.contender(policies[name]).choose(0.0, draws=1))
            for name in references
        }
        segments = [] if own.support.refusal() else compute_segments(evaluation, own)
        findings = cls(
            evaluation, judgements, segments, compute_calibrations(evaluation, contender)
        )
        if (
            policies[model].calibration.max_coefficient
            and policies[model].model.reads_retention_coefficient
        ):
            nearest = np.argmin(np.abs(np.subtract(DIAL, weight)))
            for number, dial in enumerate(DIAL):
                if number == nearest:
                    findings.front[weight] = own
                else:
                    findings.front[dial] = evaluation.judge(contender.choose(dial, 1))
        return findings

    def results(self) -> pd.DataFrame:
        rows = [
            (LOGGING, "logged", metric, "", *estimate)
            for metric, estimate in self.evaluation.logged.items()
        ]
        for model, judgement in self.judgements.items():
            support = {(name, ""): Estimate(x) for name, x in judgement.support._asdict().items()}
            rows += [
                (model, "estimated", metric, estimator, *estimate)
                for (metric, estimator), estimate in (judgement.figures | support).items()
            ]
        return pd.DataFrame(rows, columns=RESULT_COLUMNS)

    def caveats(self) -> list[str]:
        """Each estimate that is missing, and why."""
        lines = [f"No estimate of {name}: {why}." for name, why in self.evaluation.refusals.items()]
        for model, judgement in self.judgements.items():
            if judgement.support.refusal():
                lines.append(f"No estimates for {model}: {judgement.support.refusal()}.")
            lines += [
                f"No estimate of {name} for {model}: {why}."
                for name, why in judgement.refusals.items()
            ]
        return lines
