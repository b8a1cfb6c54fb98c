"""A run's findings in plain words."""

import numpy as np

from morec_jax.evaluation.logged import TOP_K
from morec_jax.evaluation.metrics import summarise
from morec_jax.evaluation.off_policy.evaluator import Judgement
from morec_jax.evaluation.off_policy.findings import Findings
from morec_jax.evaluation.off_policy.retention_effect import SIGNIFICANCE
from morec_jax.evaluation.report.page import Verdict, metric_name, tone_of

THIN_SAMPLE, THINLY_CHECKED = 300, 0.3
COMPARED_METRICS = (f"hr@{TOP_K}", f"new_hr@{TOP_K}", f"ndcg@{TOP_K}", "gauc", "concordance")

type Samples = dict[str, dict[str, np.ndarray]]  # model -> metric -> one value per user


def no_verdict(model: str, reason: str) -> Verdict:
    return Verdict(
        f"This log cannot say whether {model} is better than the policy that made it.",
        sentences=[f"No estimate is given, because {reason}."],
    )


def verdict_of(findings: Findings) -> Verdict:
    model, judgement = next(iter(findings.judgements.items()))
    if judgement.support.refusal():
        verdict = no_verdict(model, judgement.support.refusal())
        verdict.sentences.append(
            "A longer log, or one that shows more of this policy's items, would support one."
        )
        return verdict
    objective = findings.evaluation.timeline.objective
    engagement = tone_of(judgement.figures[f"{objective}_difference", "dr"])
    effect = judgement.figures.get(("retention_effect", "dm"))
    retention = tone_of(effect) if effect else ""
    headline = {
        "good": f"{model} is estimated to engage users more than the logging policy",
        "bad": f"{model} is estimated to engage users less than the logging policy",
        "": f"{model} shows no clear difference in engagement from the logging policy",
    }[engagement]
    viewing = judgement.figures.get(("view_seconds_difference", "dr"))
    is_mixed = viewing and {engagement, tone_of(viewing)} == {"good", "bad"}
    if is_mixed:
        headline += f" by {metric_name(objective).lower()}, though not by time viewed"
    if retention:
        often = "more" if retention == "good" else "less"
        joint = "and" if retention == engagement else "but"
        headline += f", {joint} users would come back {often} often"
    tones, support = {engagement, retention} - {""}, judgement.support
    if support.effective_sample_size < THIN_SAMPLE or support.checked_share < THINLY_CHECKED:
        headline, tones = f"On thin evidence, {headline}", set()
    return Verdict(
        f"{headline}.",
        tones.pop() if len(tones) == 1 and not is_mixed else "",
        [*_changes(findings, judgement), _retention(findings, judgement)],
        _cautions(findings, judgement),
    )


def describe_better_baselines(samples: Samples, findings: Findings | None) -> list[str]:
    """A sentence for each baseline that is significantly better than the first model: on a logged
    metric, paired by user, or on an estimate whose interval is wholly above the model's."""
    model, *baselines = samples
    own, sentences = samples[model], []
    for baseline in baselines:
        values: dict[str, tuple[float, float]] = {
            metric: (users.mean(), own[metric].mean())
            for metric, users in samples[baseline].items()
            if metric in COMPARED_METRICS and summarise(users - own[metric]).low > 0
        }
        if findings:
            ours, theirs = (findings.judgements[name].figures for name in (model, baseline))
            for metric in findings.evaluation.timeline.outcomes:
                key = metric, "dr"
                if ours and theirs and theirs[key].low > ours[key].high:
                    values[f"estimated {metric}"] = theirs[key].value, ours[key].value
        if values:
            parts = (f"{name} ({a:.3g} against {b:.3g})" for name, (a, b) in values.items())
            sentences.append(f"The {baseline} baseline beats {model} on {', '.join(parts)}.")
    return sentences


def describe_repeats(samples: dict[str, np.ndarray], repeat_share: float) -> list[str]:
    """The hit rates on repeated and on new items, if at least 1% of the positives are repeats."""
    rates = [
        f"{samples[metric].mean():.3g} on {label}"
        for group, label in (("repeat", "repeats"), ("new", "new items"))
        if (metric := f"{group}_hr@{TOP_K}") in samples
    ]
    sentence = (
        f"{repeat_share:.0%} of the positives repeat an item of the user's history. "
        f"hr@{TOP_K} is {' and '.join(rates)}."
    )
    return [sentence] if repeat_share >= 0.01 else []


def _changes(findings: Findings, judgement: Judgement) -> list[str]:
    sentences, timeline = [], findings.evaluation.timeline
    for metric in timeline.outcomes:
        logged = findings.evaluation.logged[metric].value
        change = judgement.figures[f"{metric}_difference", "dr"]
        if timeline.is_signed(metric):  # a percentage of its mean is meaningless
            value, low, high = (f"{bound:+.3g}" for bound in change)
        elif logged:
            value, low, high = (f"{max(bound / logged, -1):+.0%}" for bound in change)
        else:
            continue
        sentences.append(
            f"{metric_name(metric)}: {judgement.figures[metric, 'dr'].value:.3g} against "
            f"{logged:.3g} logged, a change of {value} ({low} to {high})."
        )
    return sentences


def _retention(findings: Findings, judgement: Judgement) -> str:
    model = findings.evaluation.retention
    if model is None:
        return "Retention: the log cannot support an estimate."
    value, low, high = (100 * x for x in judgement.figures["retention_effect", "dm"])
    if model.p_value >= SIGNIFICANCE:
        return "Retention: the log holds no clear evidence that the items shown affect return."
    return (
        f"Retention: one session of it changes the chance of a visit on each of the next days by "
        f"{value:+.1f} points ({low:+.1f} to {high:+.1f})."
    )


def _cautions(findings: Findings, judgement: Judgement) -> list[str]:
    evaluation, support = findings.evaluation, judgement.support
    cautions = [
        "These are estimates, with 95% intervals, for the situations that the log's users were in. "
        "Served for weeks, a policy uses up its best items and creates other situations, so gains "
        "are usually smaller. Confirm them in an A/B test."
    ]
    if evaluation.estimated_share:
        cautions.append(
            f"{evaluation.estimated_share:.0%} of the rows have no propensity, so theirs were "
            "estimated. If the logging policy knew things about users that the log does not hold, "
            "other policies look better than they are, perhaps by more than the intervals allow."
        )
    if support.effective_sample_size < THIN_SAMPLE:
        cautions.append(
            f"The evidence is thin: the equivalent of {support.effective_sample_size:.0f} "
            "impressions."
        )
    if support.checked_share < THINLY_CHECKED:
        cautions.append(
            f"The log can check only {support.checked_share:.0%} of what this policy would show. "
            "The rest of the estimate relies on a model."
        )
    if evaluation.sessions or evaluation.retention:
        cautions.append(
            "Trust the direction of the session return and the retention effect more than their "
            "size: in simulation, large changes in them are overstated."
        )
    if evaluation.retention:
        cautions.append(
            "The retention effect is observational: it assumes that what a user clicks causes the "
            "later visits that go with it."
        )
    return cautions + findings.caveats()
