"""Runs the benchmarks, prints their tables, and writes them as JSON with the hardware and versions.

python -m benchmarks [--only=updates,sampler] [--out=runs/benchmarks] [--profile]
"""

import json
import platform
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import pandas as pd
from absl import app, flags

from benchmarks import epoch, heads, loop, sampler, scaling, updates
from benchmarks.measure import Row, device_kind, in_subprocess
from morec_jax.runtime import usable_cores

NAMES = ("updates", "loop", "input", "heads", "epoch", "sampler", "scaling")
PACKAGES = ("jax", "flax", "numpy", "torch", "faiss-cpu", "d3rlpy", "recbole")

ONLY = flags.DEFINE_list("only", list(NAMES), f"Any of {', '.join(NAMES)}.")
OUT = flags.DEFINE_string("out", "runs/benchmarks", "Folder for results.json, which is replaced.")
PROFILE = flags.DEFINE_bool("profile", False, "Write a JAX trace of the default update there too.")
flags.register_validator("only", lambda names: set(names) <= set(NAMES), f"Choose from {NAMES}.")


def main(_: list[str]) -> None:
    out = Path(OUT.value)
    out.mkdir(parents=True, exist_ok=True)
    installed = {package.name: package.version for package in metadata.distributions()}
    machine: Row = {
        "platform": platform.platform(),
        "cores": len(usable_cores()),
        "device": in_subprocess(device_kind),
        "python": platform.python_version(),
    } | {name: installed.get(name) for name in PACKAGES}
    print(machine, flush=True)
    results: Row = {"machine": machine}
    with tempfile.TemporaryDirectory() as scratch:
        logs = Path(scratch)
        suites: dict[str, Callable[[], list[Row]]] = {
            "updates": lambda: updates.run(logs, out / "profile" if PROFILE.value else None),
            "loop": lambda: loop.run(logs),
            "input": lambda: updates.run_input(logs),
            "heads": lambda: heads.run(logs),
            "epoch": lambda: epoch.run(logs),
            "sampler": sampler.run,
            "scaling": lambda: scaling.run(logs),
        }
        for name in ONLY.value:
            results[name] = suites[name]()
            table = pd.DataFrame(results[name]).dropna(axis=1, how="all").round(2)
            print(f"\n{name}\n{table.to_string(index=False, na_rep='')}", flush=True)
            (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    app.run(main)
