"""`compare`: trains several arms, and tests each on a log or in simulated A/B trials."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from morec_jax.config import RunConfig, take_fields
from morec_jax.data.csv_output import escape_formula
from morec_jax.data.options import DataOptions
from morec_jax.errors import DivergenceError, InputError, MorecError, parse_path
from morec_jax.evaluation.report.comparison_report import write_comparison_report
from morec_jax.options import SIMULATION_OPTIONS, CompareOptions
from morec_jax.runs.manifest import MANIFEST
from morec_jax.runtime import disable_gpu_preallocation, usable_cores
from morec_jax.simulation.references import REFERENCES
from morec_jax.training.comparison import tables
from morec_jax.training.comparison.cells import Arm, Cell, logged_cells, parse_arm, simulated_cells

logger = logging.getLogger("morec_jax")


def compare(
    arms: Sequence[str],
    data: Any = None,
    items: Any = None,
    users: Any = None,
    *,
    out: str | os.PathLike[str],
    **options: Any,
) -> pd.DataFrame:
    """Writes tables and a report to `out`, and returns the means. The same call again resumes.

    Without `data`, the arms meet in simulated worlds. `options` are the fields of `CompareOptions`
    and `DataOptions`, and any settings that all arms share. Differences are from the first arm.
    """
    if options.get("workers", 1) != 1:  # the workers share the GPU
        disable_gpu_preallocation()
    planning, reading = take_fields(options, CompareOptions), take_fields(options, DataOptions)
    plan, folder = CompareOptions(**planning), parse_path(out, "out")
    if "seed" in options:
        raise InputError("A comparison sets its own seeds: use --seeds and --first_seed.")
    parsed = [parse_arm(text, tuple(REFERENCES) if data is None else (), options) for text in arms]
    if not parsed or len({arm.name for arm in parsed}) < len(parsed):
        raise InputError("Give at least one --arm, and each a name of its own.")
    read_names = {name for arm in parsed if arm.config for name in arm.config.get_settings()}
    if unread := sorted(options.keys() - read_names):
        logger.warning("No arm uses %s.", ", ".join(unread))
    if (folder / MANIFEST).exists():
        raise InputError(f"{folder} is a run folder. Choose another --out.")
    work = parse_path(plan.work, "work") if plan.work else folder / "work"
    cells: Sequence[Cell]
    if data is None:
        if reading or items is not None or users is not None:
            raise InputError("The flags for reading a log need one: give --data too.")
        cells = simulated_cells(parsed, plan)
    elif unused := planning.keys() & SIMULATION_OPTIONS:
        raise InputError(f"--{min(unused)} is for simulated worlds, and not for --data.")
    else:
        click_weight = options.get("click_weight", RunConfig.click_weight)
        cells = logged_cells(
            parsed, plan, click_weight, folder / "data", data, items, users, **reading
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _complete(
            [cell for cell in cells if not cell.outcome_path(work).exists()], work, plan.workers
        )
        diverged = {cell.arm.name for cell in cells if not cell.outcome_path(work).exists()}
        if diverged:  # dropping only the bad seeds would flatter these arms
            raise DivergenceError(
                f"Training diverged in {', '.join(sorted(diverged))}. All else is done and kept: "
                "run again without these arms, or with other settings for them."
            )
        return _report(
            {cell: dict(np.load(cell.outcome_path(work))) for cell in cells}, parsed, folder
        )
    except OSError as error:
        raise InputError(f"Cannot write the comparison: {error}") from error


def _complete(cells: list[Cell], work: Path, workers: int) -> None:
    jobs: dict[str, list[Cell]] = {}  # the cells that share a run are one job
    for cell in cells:
        jobs.setdefault(cell.run_name, []).append(cell)
    if workers == 1:
        for number, job in enumerate(jobs.values(), start=1):
            logger.info("[%d/%d] %s", number, len(jobs), job[0])
            _run_job(job, work)
        return
    context = multiprocessing.get_context("spawn")
    numbers = context.Queue()
    for number in range(workers):
        numbers.put(number)
    pool = ProcessPoolExecutor(workers, context, _take_cores, (numbers, workers))
    try:
        names = {pool.submit(_run_job, job, work): job[0] for job in jobs.values()}
        for number, future in enumerate(as_completed(names), start=1):
            future.result()
            logger.info("[%d/%d] %s is done.", number, len(jobs), names[future])
    except BrokenProcessPool:
        raise MorecError("A worker was killed. The same command again resumes.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _take_cores(numbers: Any, workers: int) -> None:
    """Small updates use several cores poorly, so workers do best on cores of their own."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C would only skip to the next job
    if hasattr(os, "sched_setaffinity"):
        cores = usable_cores()
        os.sched_setaffinity(0, cores[numbers.get() % len(cores) :: workers])


def _run_job(cells: list[Cell], work: Path) -> None:
    try:
        for cell in cells:
            cell.complete(work)
    except DivergenceError as error:
        logger.warning("%s diverged. %s", cells[0], error)


def _report(outcomes: tables.Outcomes, arms: list[Arm], folder: Path) -> pd.DataFrame:
    kind = next(iter(outcomes)).kind
    written = {
        "results": tables.results(outcomes, kind),
        "seeds": tables.per_seed(outcomes),
        "differences": tables.differences(outcomes, kind, arms[0].name),
    }
    if kind == "logged":
        written["curves"] = tables.reward_curves(outcomes)
    else:
        written["curves"] = tables.retention_curves(outcomes)
        written["categories"] = tables.category_shares(outcomes)
    for name, table in written.items():
        table.map(escape_formula).to_csv(folder / f"{name}.csv", index=False, float_format="%.6g")
    write_comparison_report(
        folder / "report.html",
        written["results"],
        written["differences"],
        written["curves"],
        written.get("categories"),
        {arm.name: arm.dial for arm in arms if arm.dial is not None},
    )
    return written["results"]
