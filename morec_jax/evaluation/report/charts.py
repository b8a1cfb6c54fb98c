"""A report's charts. Matplotlib draws the plots; legends and bars are HTML in the templates."""

__lazy_modules__ = ["matplotlib", "matplotlib.axes", "matplotlib.figure"]

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, ClassVar

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MAX_POINTS = 200  # per series; a longer one is subsampled
COLORS = (
    *("#2478c8", "#e08214", "#1b9e77", "#c9479a", "#8a6fd1", "#8c8c8c"),
    *("#d6403a", "#a6761d", "#22b5cf", "#8fa81e", "#5a6fa8", "#e39a9a"),
)
GRAY = "#737f8e"  # legible on both the light and the dark page
STYLE = {
    "svg.fonttype": "none",  # text elements, not glyph outlines
    "svg.hashsalt": "morec",  # deterministic element ids
    "text.parse_math": False,  # `$` is literal
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    **dict.fromkeys(["axes.edgecolor", "axes.labelcolor", "grid.color"], GRAY),
    **dict.fromkeys(["xtick.color", "ytick.color"], GRAY),
}


@dataclass(frozen=True)
class Series:
    """Points in order. `low` and `high` bound y; `left` and `right` bound x."""

    name: str
    x: Any
    y: Any
    low: Any = None
    high: Any = None
    left: Any = None
    right: Any = None
    labels: Sequence[str] = ()
    has_dots: bool = True  # and error bars; otherwise a plain line in a band


@dataclass(frozen=True)
class Plot:
    kind: ClassVar[str] = "plot"
    colors: ClassVar[Sequence[str]] = COLORS
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    note: str = ""
    has_diagonal: bool = False

    def render_svg(self) -> str:
        """Returns an `<svg>` element to inline in HTML. Matplotlib escapes its text."""
        with style.context(["default", STYLE]), io.StringIO() as output:
            figure = Figure(figsize=(4.2, 2.9), layout="constrained")
            axes = figure.add_subplot(xlabel=self.x_label, ylabel=self.y_label)
            axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
            for series, color in zip(self.series, cycle(COLORS)):
                _draw_series(axes, series, color)
            if self.has_diagonal:
                limits = np.sort([*axes.get_xlim(), *axes.get_ylim()])[[0, -1]]
                axes.set(xlim=limits, ylim=limits)
                axes.plot(limits, limits, "--", color=GRAY, linewidth=1)
            metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            figure.savefig(output, format="svg", transparent=True, metadata=metadata)
            return "<svg" + output.getvalue().partition("<svg")[2]


def _draw_series(axes: Axes, series: Series, color: str) -> None:
    """Skips points that are not finite. A missing bound collapses to its point."""
    x, y = np.asarray(series.x, float), np.asarray(series.y, float)
    rows = np.flatnonzero(np.isfinite(x + y))
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), MAX_POINTS)).round().astype(int)]

    def select_bound(values: Any, center: np.ndarray) -> np.ndarray:
        bound = np.asarray(values, float)  # None becomes NaN
        return np.where(np.isfinite(bound), bound, center)[rows]

    low, high = select_bound(series.low, y), select_bound(series.high, y)
    axes.plot(x[rows], y[rows], "o-" if series.has_dots else "-", color=color, markersize=4)
    if not series.has_dots:
        axes.fill_between(x[rows], low, high, color=color, alpha=0.15, linewidth=0)
        return
    left, right = select_bound(series.left, x), select_bound(series.right, x)
    axes.vlines(x[rows], low, high, color=color, alpha=0.45, linewidth=1)
    axes.hlines(y[rows], left, right, color=color, alpha=0.45, linewidth=1)
    for row in rows if series.labels else ():
        point = x[row], y[row]
        axes.annotate(series.labels[row], point, (4, 4), textcoords="offset points", color=color)


@dataclass(frozen=True)
class Bars:
    """Shares: for each label, one bar per name."""

    kind: ClassVar[str] = "bars"
    colors: ClassVar[Sequence[str]] = COLORS
    title: str
    names: Sequence[str]
    shares: Mapping[str, Any]
    note: str = ""

    @property
    def longest(self) -> float:
        return max((max(shares) for shares in self.shares.values()), default=0) or 1
