"""report.html for one run."""

from pathlib import Path

import numpy as np
import pandas as pd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from morec_jax.data.log import PAD, Entities
from morec_jax.data.summary import describe
from morec_jax.evaluation.off_policy.findings import LOGGING, Findings, popularity_percentiles
from morec_jax.evaluation.off_policy.timeline import Timeline
from morec_jax.evaluation.report import estimates
from morec_jax.evaluation.report.charts import Bars, Plot, Series
from morec_jax.evaluation.report.page import (
    Block,
    Lines,
    Section,
    Table,
    Verdict,
    metrics_table,
    write_page,
)
from morec_jax.runs.manifest import Run


def write_run_report(
    path: Path,
    run: Run,
    step: int | None,
    verdict: Verdict,
    logged: pd.DataFrame,
    findings: Findings | None,
    exposure: list[Block],
    notes: list[str],
) -> None:
    """`logged` holds the ranking metrics, and `notes` say which rows were judged."""
    ranking = []
    if len(logged):
        note = "A hit needs an item that the log showed, so hit rates reward copying the log."
        ranking = [metrics_table("Logged metrics", logged, note=note)]
    sections = [
        Section("Ranking and diversity", ranking),
        Section("Learning", learning_curves(run.path, step)),
        Section("Exposure", exposure),
        Section(
            "Data",
            [Lines("Judged here", notes), Lines("The run's log", describe(run.dataset))],
        ),
    ]
    if findings:
        sections.insert(0, estimates.estimates_section(findings))
        sections[3:3] = estimates.front_section(findings), estimates.diagnostics_section(findings)
    facts = [f"Run {run.path.name}."]
    if step is not None:
        best, *others = run.list_steps()
        kept = ", ".join([f"{best} (best on validation)", *map(str, others)])
        facts.append(f"Step {step}, of those kept: {kept}.")
    if findings and findings.front:
        facts.append(f"Served at retention_weight {run.calibration.default_weight:g}.")
    write_page(path, f"Evaluation of {run.config.model}", " ".join(facts), verdict, sections)


def describe_period(timeline: Timeline) -> str:
    """Which rows the estimates and the exposure figures are of."""
    rows, total = timeline.rows, timeline.split.test.event_count
    times = timeline.events.time_ms[rows] + timeline.dataset.utc_offset_ms
    first, last = (pd.Timestamp(ms, unit="ms").date() for ms in (times.min(), times.max()))
    users = len(set(timeline.steps.user[timeline.slates].tolist()))
    sample = f", an even sample of the period's {total:,} rows" if len(rows) < total else ""
    return f"{len(rows):,} rows of {users:,} users from {first} to {last}{sample}."


CURVES = {
    "validation": ("Validation", "The best step is chosen by this figure alone."),
    "loss": ("Training loss", "The sum of its terms."),
    "q": ("Mean Q of logged slates", "It should level off, not climb without end."),
}


def learning_curves(run: Path, step: int | None) -> list[Plot]:
    """`step` is marked."""
    scalars = {name: dict(points.tolist()) for name, points in read_scalars(run).items()}
    table, plots = pd.DataFrame(scalars).sort_index(), []
    for name, (title, note) in CURVES.items():
        parts = [tag for tag in table if tag.partition("/")[0] == name]
        curve = table[parts].sum(axis=1, min_count=1).dropna()
        if len(curve):
            series = [Series(name, curve.index, curve, has_dots=len(curve) == 1)]
            if step in curve.index:
                series.append(Series("the step judged here", [step], [curve[step]]))
            plots.append(Plot(title, "updates", name, series, note))
    return plots


SHOWN_CATEGORIES = 10
SAMPLE_USERS, SAMPLE_ITEMS, SAMPLE_CLICKS = 5, 10, 5
LONGEST_NAME = 60
POPULARITY_EDGES = (0, 1, 5, 20, 50, 100)


def exposure_blocks(timeline: Timeline, model: str, slates: np.ndarray) -> list[Block]:
    """For the policy's `slates` [slates, K] in the test period's states."""
    items, rows = timeline.dataset.items, timeline.rows
    shown = slates[timeline.slate_of_row, timeline.slot[rows]], timeline.events.item[rows]
    names = (model, LOGGING)
    counts = np.stack([np.bincount(one[one != PAD], minlength=len(items)) for one in shown])
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)

    catalog = np.linspace(0, 100, len(items) + 1)
    curves = [
        Series(name, catalog, 100 * np.r_[0, np.sort(one)[::-1].cumsum()], has_dots=False)
        for name, one in zip(names, shares, strict=True)
    ]
    band = np.searchsorted(POPULARITY_EDGES, popularity_percentiles(timeline), side="right")
    by_popularity = {
        f"{POPULARITY_EDGES[one - 1]} to {POPULARITY_EDGES[one]}%": shares[:, band == one].sum(1)
        for one in np.unique(band)
    }
    blocks: list[Block] = [
        Plot(
            "Concentration of exposure",
            "% of the catalog, most shown first",
            "% of impressions",
            curves,
            "The steeper the start, the fewer items take most of the impressions.",
        ),
        Bars(
            "Exposure by popularity",
            names,
            by_popularity,
            "Items by their rank in training; 0 to 1% are the most shown.",
        ),
    ]
    if items.tag_names:
        totals = np.stack([np.bincount(items.tags[:, 0] + 1, one) for one in shares])[:, 1:]
        largest = np.argsort(-totals.max(0), kind="stable")[:SHOWN_CATEGORIES]
        by_category = {items.tag_names[tag]: totals[:, tag] for tag in largest}
        blocks.append(Bars("Largest categories", names, by_category, "By main category."))
    return [*blocks, _samples(timeline, model, slates)]


def _samples(timeline: Timeline, model: str, slates: np.ndarray) -> Table:
    dataset, events, steps = timeline.dataset, timeline.events, timeline.steps
    last_of_user = np.flatnonzero(np.diff(steps.user[timeline.slates], append=-1))
    rows = []
    for slate in np.random.default_rng(0).permutation(last_of_user)[:SAMPLE_USERS]:
        step = timeline.slates[slate]
        before = slice(events.user_offsets[steps.user[step]], timeline.moments.end[step])
        clicked = events.item[before][timeline.click[before] > 0][::-1][:SAMPLE_CLICKS]
        logged = events.item[steps.offsets[step] : steps.offsets[step + 1]]
        user = dataset.users.ids[timeline.users[steps.user[step]]]
        lists = (_listed(dataset.items, one) for one in (clicked, slates[slate], logged))
        rows.append([_short(user), *lists])
    header = ["User", "Latest clicks", f"{model} would show", "The log showed"]
    return Table("Sample slates", header, rows, "Item ids, with their main category.")


def _listed(items: Entities, chosen: np.ndarray) -> str:
    def named(item: int) -> str:
        tag = items.tags[item, 0]
        return _short(items.ids[item]) + (
            "" if tag == PAD else f" ({_short(items.tag_names[tag])})"
        )

    return ", ".join(map(named, chosen[chosen != PAD][:SAMPLE_ITEMS])) or "none"


def _short(name: object) -> str:
    text = str(name)
    return text if len(text) <= LONGEST_NAME else f"{text[:LONGEST_NAME]}\N{HORIZONTAL ELLIPSIS}"


def read_scalars(run: Path) -> dict[str, np.ndarray]:
    """Each figure's steps and values [points, 2]. A step that a resumed run redid counts once."""
    if not (run / "tensorboard").is_dir():
        return {}
    board = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}).Reload()
    points = {
        name: {event.step: float(make_ndarray(event.tensor_proto)) for event in board.Tensors(name)}
        for name in board.Tags()["tensors"]
    }
    return {name: np.array(sorted(by_step.items())) for name, by_step in points.items()}
