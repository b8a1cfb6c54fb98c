"""report.html for a comparison, simulated or on real logs."""

from pathlib import Path

import pandas as pd

from morec_jax.evaluation.metrics import Estimate
from morec_jax.evaluation.off_policy.findings import LOGGING
from morec_jax.evaluation.report.charts import Bars, Plot, Series
from morec_jax.evaluation.report.page import (
    Block,
    Section,
    Verdict,
    metric_name,
    metrics_table,
    tone_of,
    write_page,
)

# The verdict speaks of the first two of these that a comparison has.
HEADLINE_METRICS = ("active_days", "view_seconds", "gauc", "ndcg@10", "concordance")
TOP_INTERESTS = 3
CAUTIONS = {
    "simulated": "These figures are simulated. They show how a method handles a mechanism, not "
    "what it would gain on a real platform.",
    "logged": "Logged figures measure agreement with what users did under another policy, not "
    "what serving a model would achieve.",
}
ESTIMATES_NOTE = (
    "Per impression, and doubly robust; logging is what happened. An interval holds every seed's."
)
ESTIMATES_CAUTION = (
    "Estimates use the log's propensities, and estimated ones where it has none. Evaluate an "
    "arm's run, in the work folder, to see how far its estimates can be trusted."
)


def write_comparison_report(
    path: Path,
    results: pd.DataFrame,
    differences: pd.DataFrame,
    curves: pd.DataFrame | None = None,
    categories: pd.DataFrame | None = None,
    dials: dict[str, float] | None = None,
) -> None:
    """Each frame has a `world` column. `curves` run over `day` (the share of users active) or over
    `step` (reward). `dials` gives the retention_weight of the arms that form a front."""
    kind = results.kind.iloc[0]
    is_estimate = (results.kind == "estimated") | ((results.model == LOGGING) & (kind == "logged"))
    results, estimates = results[~is_estimate], results[is_estimate]
    sections = []
    for world, rows in results.groupby("world", sort=False):
        blocks: list[Block] = [metrics_table(f"{kind.capitalize()} results", rows)]
        if len(estimated := _of_world(estimates, world)):
            blocks.insert(0, metrics_table("Estimated outcomes", estimated, note=ESTIMATES_NOTE))
        if len(changes := _of_world(differences, world)):
            title = f"{changes.model.iloc[0]} minus each other arm"
            note = "Paired. Green is clearly higher and red clearly lower."
            blocks.append(metrics_table(title, changes, "minus", note, is_change=True))
        if {"view_seconds", "active_days"} <= set(rows.metric):
            blocks.append(_front(rows, dials or {}))
        if len(curve := _of_world(curves, world)):
            # Arms keep the colours that they have on the front, where the dial's come last.
            is_dial = curve.model.isin(list(dials or ()))
            blocks.append(_curves(pd.concat([curve[~is_dial], curve[is_dial]])))
        if len(shares := _of_world(categories, world)):
            blocks.append(_interests(shares))
        sections.append(Section(str(world), blocks))
    subtitle = f"{', '.join(results.model.unique())}. Intervals are 95%."
    verdict = _verdict(results, differences, kind)
    if len(estimates):
        verdict.sentences += _estimated(estimates, list(results.model.unique()))
        verdict.cautions.append(ESTIMATES_CAUTION)
    write_page(path, "Comparison", subtitle, verdict, sections)


def _estimated(estimates: pd.DataFrame, arms: list[str]) -> list[str]:
    clicks = estimates[estimates.metric == "ctr"].set_index("model").value
    sentences, logged = [], clicks.pop(LOGGING)
    if len(clicks):
        rates = ", ".join(f"{arm} {value:.3g}" for arm, value in clicks.items())
        sentences.append(f"Estimated click rates, against {logged:.3g} logged: {rates}.")
    if missing := [arm for arm in arms if arm not in clicks]:
        sentences.append(
            f"The log shows too few of the choices of {', '.join(missing)} for an estimate."
        )
    return sentences


def _of_world(table: pd.DataFrame | None, world: object) -> pd.DataFrame:
    return pd.DataFrame() if table is None or table.empty else table[table.world == world]


def _verdict(results: pd.DataFrame, differences: pd.DataFrame, kind: str) -> Verdict:
    cautions = [CAUTIONS[kind]]
    known = differences.dropna(subset="value") if len(differences) else differences
    if known.empty:
        return Verdict(
            f"{results.model.iloc[0]} has nothing to be compared with.", "", [], cautions
        )
    focus, present = known.model.iloc[0], list(known.metric.unique())
    metrics = [name for name in HEADLINE_METRICS if name in present][:2] or present[:1]
    sentences, tones = [], []
    for world, of_world in known.groupby("world", sort=False):
        for metric in metrics:
            rows = of_world[of_world.metric == metric]
            tone = pd.Series([tone_of(Estimate(*x)) for x in rows[["value", "low", "high"]].values])
            words = {"good": "ahead of", "bad": "behind", "": "not clearly apart from"}
            parts = [
                f"{text} {', '.join(rows.minus[(tone == key).to_numpy()])}"
                for key, text in words.items()
                if key in tone.values
            ]
            if parts:
                sentences.append(f"{world}, {_in_sentence(metric)}: {'; '.join(parts)}.")
            tones += list(tone) if metric == metrics[0] else []
    ahead, behind = tones.count("good"), tones.count("bad")
    headline = (
        f"On {_in_sentence(metrics[0])}, {focus} is clearly ahead in {ahead} of "
        f"{len(tones)} {kind} comparison(s), and clearly behind in {behind}."
    )
    overall = "good" if ahead == len(tones) else "bad" if behind == len(tones) else ""
    return Verdict(headline, overall, sentences, cautions)


def _in_sentence(metric: str) -> str:
    name = metric_name(metric)
    return name[0].lower() + name[1:]


def _front(results: pd.DataFrame, dials: dict[str, float]) -> Plot:
    x, y = (
        results[results.metric == name].set_index("model")
        for name in ("view_seconds", "active_days")
    )

    def series(name: str, arms: list[str], labels: list[str]) -> Series:
        across, up = x.loc[arms], y.loc[arms]
        return Series(
            name, across.value, up.value, up.low, up.high, across.low, across.high, labels
        )

    line = sorted(dials, key=dials.__getitem__)
    joined = [series("retention_weight", line, [f"{dials[arm]:g}" for arm in line])] if line else []
    points = [series(arm, [arm], []) for arm in x.index if arm not in dials]
    title = "Engagement against retention"
    return Plot(title, "seconds viewed per impression", "active days per user", points + joined)


def _curves(curves: pd.DataFrame) -> Plot:
    if "day" in curves:  # everyone visits on day 1
        title, x, y, curves = "Retention", "day", "share of users active", curves[curves.day > 1]
    else:
        title, x, y = "Validation reward in training", "step", "cumulative reward"
    series = [
        Series(str(arm), curve[x], curve.value, curve.low, curve.high, has_dots=False)
        for arm, curve in curves.groupby("model", sort=False)
    ]
    return Plot(title, x, y, series)


def _interests(categories: pd.DataFrame) -> Bars:
    means = categories.pivot_table("share", "model", "interest_rank", sort=False)
    means = means.sort_index(axis=1).iloc[:, :TOP_INTERESTS]
    names = [f"interest no. {rank}" for rank in means.columns]
    shares = {str(arm): list(row) for arm, row in means.iterrows()}
    return Bars("Impressions by true interest", names, shares, "Each user's favourite categories.")
