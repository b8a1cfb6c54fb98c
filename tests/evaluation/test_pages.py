from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from morec_jax.evaluation.report.charts import Plot, Series
from morec_jax.evaluation.report.comparison_report import write_comparison_report
from morec_jax.evaluation.report.page import Figure, Section, Verdict, figure, write_page


def bounded(rows, *columns):
    table = pd.DataFrame(rows, columns=[*columns, "value"]).assign(world="<null>")
    return table.assign(low=table.value - 0.5, high=table.value + 0.5)


def test_figures_keep_three_digits_and_mark_clear_changes():
    assert figure((0.12345, 0.1, 0.15)) == Figure("0.123", "0.100 to 0.150")
    assert figure((1234.5, np.nan, np.nan)) == Figure("1,234")
    assert figure((2.0, 1.0, 3.0), is_change=True) == Figure("+2.00", "+1.00 to +3.00", "good")
    assert figure((-1.0, -3.0, 1.0), is_change=True).tone == ""
    assert figure((np.nan,) * 3) is None


@pytest.mark.parametrize("values", [[0.0], [5, 5], [np.nan], [-1e-4, 3e-4], [0, 1e6], [0.3, 0.31]])
def test_degenerate_series_render_finite_coordinates(values):
    svg = Plot("", "", "", [Series("a", values, values)], has_diagonal=True).render_svg()
    assert ElementTree.fromstring(svg).tag.endswith("svg") and "nan" not in svg


def test_long_series_with_gaps_is_subsampled():
    y = np.where(np.arange(50_000) % 7, np.random.default_rng(0).random(50_000), np.nan)
    series = Series("a", np.arange(len(y)), y, y * np.nan, y + 1, has_dots=False)
    svg = Plot("", "", "", [series]).render_svg()
    assert len(svg) < 40_000 and "nan" not in svg


def test_labels_are_literal_text_and_output_is_deterministic(tmp_path):
    labels = ["$5 to $\\x", "_private", "<b>&"]
    series = [Series(label, [index], [1], labels=[label]) for index, label in enumerate(labels)]
    plot = Plot("", "", "", series)
    svg = plot.render_svg()
    assert set(labels) <= set(ElementTree.fromstring(svg).itertext())
    write_page(tmp_path / "page.html", "", "", Verdict(""), [Section("", [plot])])
    html = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert svg in html and "</i>_private</span>" in html and "<b>" not in html


def test_a_simulated_comparison_opens_with_who_is_ahead(tmp_path):
    arms, metrics = ["ours", "<i>", "tied"], ["view_seconds", "active_days"]
    results = bounded([(a, m, 3.0) for a in arms for m in metrics], "model", "metric")
    changes = [("ours", "<i>", m, 1.0) for m in metrics] + [("ours", "tied", "active_days", 0.1)]
    write_comparison_report(
        tmp_path / "report.html",
        results.assign(kind="simulated"),
        bounded(changes, "model", "minus", "metric"),
        bounded([(arm, day, 0.5) for arm in arms for day in (1, 2, 3)], "model", "day"),
        bounded([("ours", 1, 0.5)], "model", "interest_rank").assign(share=0.5),
        {"ours": 0.0, "tied": 1.0},
    )
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "ours is clearly ahead in 1 of 2 simulated" in html
    assert "&lt;null&gt;, active days: ahead of &lt;i&gt;; not clearly apart from tied." in html
    assert html.count("<svg") == 2 and "<i>" not in html and "50.0%" in html


def test_a_logged_comparison_needs_no_differences(tmp_path):
    results = bounded([("mf", "ndcg@10", 0.2)], "model", "metric").assign(kind="logged")
    curves = bounded([("mf", 1, 1.0), ("mf", 2, 2.0)], "model", "step")
    write_comparison_report(tmp_path / "report.html", results, pd.DataFrame(), curves)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Logged figures measure" in html and "cumulative reward" in html
