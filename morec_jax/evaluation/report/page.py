"""A report as data, and its one self-contained HTML file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jinja2
import numpy as np
import pandas as pd

from morec_jax.evaluation.metrics import Estimate
from morec_jax.evaluation.report.charts import Bars, Plot


class Figure(NamedTuple):
    """A number and its interval, as they are written."""

    value: str
    interval: str = ""
    tone: str = ""  # "good" or "bad"


@dataclass(frozen=True)
class Table:
    """The first cell of each row names it. None is a figure that could not be given."""

    kind: ClassVar[str] = "table"
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Figure | None]]
    note: str = ""


@dataclass(frozen=True)
class Lines:
    kind: ClassVar[str] = "lines"
    title: str
    lines: Sequence[str]
    note: str = ""


Block = Table | Lines | Plot | Bars


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]
    lead: str = ""


@dataclass
class Verdict:
    headline: str
    tone: str = ""
    sentences: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)


def figure(estimate: Sequence[float] | None, is_change: bool = False) -> Figure | None:
    """Value, low and high to three digits. A change has a sign, and a tone if it is clear."""
    if estimate is None or not np.isfinite(estimate[0]):
        return None
    size = np.nanmax(np.abs(estimate))
    decimals = int(np.clip(2 - np.floor(np.log10(size)), 0, 5)) if size else 0
    value, low, high = (
        f"{x:{'+' * is_change},.{decimals}f}".replace("-", "\N{MINUS SIGN}") for x in estimate
    )
    interval = f"{low} to {high}" if np.isfinite(estimate[1]) else ""
    return Figure(value, interval, tone_of(Estimate(*estimate)) if is_change else "")


def tone_of(change: Estimate) -> str:
    return "good" if change.low > 0 else "bad" if change.high < 0 else ""


def write_page(
    path: Path, title: str, subtitle: str, verdict: Verdict, sections: Sequence[Section]
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filled = [section for section in sections if section.blocks]
    html = environment.get_template("page.html").render(
        title=title, subtitle=subtitle, verdict=verdict, sections=filled
    )
    path.write_text(html, encoding="utf-8", errors="replace")


METRICS = {
    "ctr": "Click rate",
    "view_seconds": "Seconds viewed",
    "reward": "Reward",
    "session_return": "Session return",
    "retention_effect": "Retention effect",
    "d7_retention": "Day-7 retention",
    "active_days": "Active days",
    "last_day_active": "Active on last day",
    "gauc": "Click AUC per user",
    "concordance": "Reward concordance",
    "cumulative_reward": "Cumulative reward",
    "coverage": "Catalog coverage",
    "long_tail_share": "Long-tail share",
    "ils": "Similarity in a slate",
    "ecc": "Category coverage",
}
ESTIMATORS = {"dr": "Doubly robust", "snips": "SNIPS", "ips": "IPS", "dm": "Direct method"}


def metric_name(metric: str) -> str:
    return METRICS.get(metric, metric)


def metrics_table(
    title: str, results: pd.DataFrame, by: str = "model", note: str = "", is_change: bool = False
) -> Table:
    """Each metric against each value of the column `by`, with the longer of the two as rows."""
    names, metrics = results[by].unique(), results.metric.unique()
    bounds = results[["value", "low", "high"]].to_numpy(float)
    cells = dict(zip(zip(results[by], results.metric, strict=True), bounds, strict=True))
    grid: list[Any] = [["", *map(metric_name, metrics)]] + [
        [name, *(figure(cells.get((name, metric)), is_change) for metric in metrics)]
        for name in names
    ]
    header, *rows = zip(*grid, strict=True) if len(metrics) > len(names) else grid
    return Table(title, header, rows, note)
