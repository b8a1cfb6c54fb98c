"""The whole `morec train` command with default flags: batching, validation and checkpoints too."""

import os
import tempfile
from pathlib import Path

import jax

from benchmarks.command import training
from benchmarks.measure import Row, in_subprocess
from benchmarks.workload import CATALOGS, generated_log


def _train(log: Path, cache: str, batch_size: int, steps: int) -> Row:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
    with tempfile.TemporaryDirectory() as out:
        return training(log, out, steps, batch_size)


def run(folder: Path) -> list[Row]:
    """A short run fills an empty compilation cache; the run that is timed then uses it."""
    cases: list[tuple[int, int, int]] = [(items, 256, 0) for items in CATALOGS]
    if in_subprocess(jax.default_backend) != "cpu":  # a default run would last a few seconds
        cases = [(CATALOGS[0], 4096, 12_500)]
    rows = []
    for items, batch_size, steps in cases:
        log = generated_log(items, folder)
        with tempfile.TemporaryDirectory() as cache:
            cold = in_subprocess(_train, log, cache, batch_size, 50)["first_update_s"]
            # From a fresh process, or it inherits our peak memory.
            warm = in_subprocess(_train, log, cache, batch_size, steps)
        rows.append({"items": items, "batch": batch_size, "cold_first_update_s": cold, **warm})
    return rows
