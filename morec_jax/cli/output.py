"""What commands print."""

import sys
from typing import Any

from morec_jax.data.csv_output import escape_formula


def print_results(results: Any) -> None:
    """One row per metric and one column per model, from a frame like results.csv."""
    if len(logged := results[(results.kind == "logged") & ~_is_as_logged(results)]):
        print("Metrics of the holdout model, which never trained on the evaluated events:")
        table = logged.pivot_table("value", "metric", "model", sort=False)
        table = table.rename_axis(index=None, columns="(logged)")
        print(table.to_string(float_format="{:.4f}".format, na_rep="-"))
    _print_estimates(results)


def _is_as_logged(results: Any) -> Any:
    return (results.model == "logging") & (results.kind == "logged")


def _print_estimates(results: Any) -> None:
    is_change = results.metric.str.endswith("_difference")
    is_main = results.estimator.isin(["dr", "fqe"]) | (results.metric == "retention_effect")
    if (is_main := is_main & ~is_change).any():
        rows = results[is_main | _is_as_logged(results)]
        cells = [
            f"{row.value:.3g}"
            + ("" if row.kind == "logged" else f" ({row.low:.3g}, {row.high:.3g})")
            for row in rows.itertuples()
        ]
        table = rows.assign(cell=cells).pivot_table("cell", "metric", "model", "first", sort=False)
        table = table.rename(columns={"logging": "as logged"})
        print(f"\n{table.rename_axis(index=None, columns='(estimated)').to_string(na_rep='-')}")


def print_comparison(results: Any) -> None:
    """For each world, one row per arm."""
    measured = results[(results.kind != "estimated") & ~_is_as_logged(results)]
    for number, (world, rows) in enumerate(measured.groupby("world", sort=False)):
        table = rows.pivot_table("value", "model", "metric", sort=False)
        table = table.rename_axis(index=None, columns=f"{world} ({rows.kind.iloc[0]})")
        digits = "{:.4f}" if rows.kind.iloc[0] == "logged" else "{:.3f}"
        print("\n" * (number > 0) + table.to_string(float_format=digits.format, na_rep="-"))
    _print_estimates(results)


def print_csv(frame: Any) -> None:
    text_columns = [name for name in frame if frame[name].dtype.kind in "OU"]
    frame = frame.assign(**{name: frame[name].map(escape_formula) for name in text_columns})
    frame.to_csv(sys.stdout, index=False, float_format="%.6g", lineterminator="\n")
