"""The sections of a run's report that hold off-policy estimates, and the checks on them."""

import numpy as np

from morec_jax.evaluation.metrics import Estimate
from morec_jax.evaluation.off_policy.evaluator import Judgement
from morec_jax.evaluation.off_policy.findings import LOGGING, Findings
from morec_jax.evaluation.off_policy.timeline import Timeline
from morec_jax.evaluation.report.charts import Plot, Series
from morec_jax.evaluation.report.page import (
    ESTIMATORS,
    Block,
    Figure,
    Section,
    Table,
    figure,
    metric_name,
)

# Each check's title, what is predicted, what is realised, and whether the two share a scale.
CHECKS = {
    "own_q": ("The policy's values", "mean score of a logged slate", "return per item", False),
    "judge_q": ("The judge's Q", "predicted return", "realised return", True),
    "retention": ("The retention judge", "predicted share of days", "days with a visit", True),
}


def estimates_section(findings: Findings) -> Section:
    judgements, logged = findings.judgements, findings.evaluation.logged
    model, own = next(iter(judgements.items()))
    estimators = {name: "fqe" if name == "session_return" else "dr" for name in logged}
    values = [
        [metric_name(name), figure(logged[name])]
        + [figure(one.figures.get((name, estimator))) for one in judgements.values()]
        for name, estimator in estimators.items()
    ]
    changes = {name: (f"{name}_difference", estimator) for name, estimator in estimators.items()}
    changes["retention_effect"] = ("retention_effect", "dm")
    differences = [
        [metric_name(name), *(figure(one.figures.get(key), True) for one in judgements.values())]
        for name, key in changes.items()
    ]
    by_estimator = [
        [metric_name(name), *(figure(own.figures.get((name, key))) for key in ESTIMATORS)]
        for name in findings.evaluation.timeline.outcomes
    ]
    support: list[list[str | Figure]] = [
        [name, Figure(f"{size:,.0f}"), *(Figure(f"{share:.0%}") for share in shares)]
        for name, (size, *shares) in ((name, one.support) for name, one in judgements.items())
    ]
    blocks: list[Block] = [
        Table(
            "Logged and estimated outcomes",
            ["", "As logged", *judgements],
            values,
            f"Per impression, and doubly robust. {_describe_reward(findings.evaluation.timeline)} "
            "Session return is a session's discounted reward, by fitted Q evaluation.",
        ),
        Table(
            "Estimated difference from the logging policy",
            ["", *judgements],
            differences,
            "Paired by user, and coloured where the interval excludes zero. The retention effect "
            "is the change in the share of the next 7 days with a visit, from one session.",
        ),
        Table(
            f"{model} by each estimator",
            ["", *ESTIMATORS.values()],
            by_estimator,
            "IPS and SNIPS reweigh logged outcomes. The direct method asks the judge, a model of "
            "users fitted apart from the policy. Doubly robust corrects the one by the other.",
        ),
        Table(
            "Support in the log",
            ["", "Effective sample size", "Clipped share", "Overlap", "Checked share"],
            support,
            "Overlap is the share of a policy's impressions that logged ones stand for. The "
            "checked share is the same after large weights are clipped; the rest is modelled.",
        ),
    ]
    if own.support.refusal():
        del blocks[2]
    if findings.segments:
        rows = [
            [name, Figure(f"{was:.0%}"), Figure(f"{now:.0%}"), figure(logged), figure(estimated)]
            for name, was, now, logged, estimated in findings.segments
        ]
        name = metric_name(findings.evaluation.timeline.objective).lower()
        header = ["", "Logged share", f"{model} share", f"Logged {name}", f"Estimated {name}"]
        blocks.append(Table("By user activity and item popularity", header, rows))
    how = "estimated" if findings.evaluation.estimated_share else "as logged"
    lead = f"What each policy would have achieved in the log's situations. Propensities are {how}."
    return Section("Estimates", blocks, lead)


def _describe_reward(timeline: Timeline) -> str:
    reward = timeline.statistics.reward
    if not reward.has_weights:
        weight = reward.click_weight
        return f"Reward is {weight:g} click + {1 - weight:g} watch ratio or rating."
    click = "" if "click" in reward.columns else " A click is a row with a positive reward."
    return f"Reward is the weighted sum {timeline.builder.config.reward}.{click}"


def front_section(findings: Findings) -> Section:
    def column(judgements: list[Judgement], key: tuple[str, str], scale: float) -> np.ndarray:
        missing = Estimate(np.nan)
        return scale * np.array([one.figures.get(key, missing) for one in judgements]).T

    supported = {dial: one for dial, one in findings.front.items() if not one.support.refusal()}
    if len(supported) < 2:
        return Section("The dial", [])
    labels, judgements = [f"{dial:g}" for dial in supported], list(supported.values())
    objective = findings.evaluation.timeline.objective
    axis_label = "reward per impression" if objective == "reward" else "click rate"
    logged = findings.evaluation.logged[objective].value
    reward, left, right = column(judgements, (objective, "dr"), 1)
    blocks: list[Block] = [
        Plot(
            "Engagement along the dial",
            "retention_weight",
            axis_label,
            [
                Series("estimated", list(supported), reward, left, right),
                Series(LOGGING, [0, 1], [logged, logged], has_dots=False),
            ],
        )
    ]
    if findings.evaluation.retention:
        effect, low, high = column(judgements, ("retention_effect", "dm"), 100)
        front = Series("retention_weight", reward, effect, low, high, left, right, labels)
        series = [front, Series(LOGGING, [logged], [0])]
        blocks.insert(0, Plot("The front", axis_label, "retention effect, points", series))
    lead = "What serving at another retention_weight is estimated to trade."
    return Section("The dial", blocks, lead)


def diagnostics_section(findings: Findings) -> Section:
    blocks = []
    for name, (bins, correlation) in findings.calibrations.items():
        title, predicted, realised, has_diagonal = CHECKS[name]
        note = f"Rank correlation {correlation:.2f}." if np.isfinite(correlation) else ""
        if name == "retention" and (retention := findings.evaluation.retention):
            value, low, high = retention.lift
            note += (
                f" On held-out users, knowing the items removes {value:.2%} ({low:.2%} to "
                f"{high:.2%}) of the squared error that habit alone leaves."
            )
        series = Series(title, bins.predicted, bins.value, bins.low, bins.high)
        blocks.append(Plot(title, predicted, realised, [series], note, has_diagonal))
    lead = "Predictions for logged slates and sessions, in tenths, against what then happened."
    return Section("Diagnostics", blocks, lead)
