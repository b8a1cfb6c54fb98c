"""The update step of every model, the input pipeline alone, and PyTorch's version of the update."""

import importlib.util
import sys
from pathlib import Path

import jax

from benchmarks.measure import Row, in_subprocess, machine_rates, peak_extra_mb, time_calls
from benchmarks.workload import CATALOGS, Stepper, Workload, generated_log

OTHER_MODELS = ("drl_morec_paper", "sac_rec", "td3", "deepfm")
SECONDS = 2
LARGE_BATCHES = (4096, 16_384)  # on an accelerator


def measure(workload: Workload, trace: Path | None = None) -> Row:
    """`peak_extra_mb` is host memory for state, shard and compiler; see also `device_peak_mb`."""

    def start() -> tuple[Stepper, float, float]:
        stepper = Stepper(workload)
        timing = time_calls(stepper, seconds=SECONDS)
        return stepper, timing.seconds / stepper.updates, timing.compile_seconds

    (stepper, seconds, compile_seconds), peak = peak_extra_mb(start)
    if trace:
        with jax.profiler.trace(trace):
            jax.block_until_ready(stepper())
    device = jax.local_devices()[0].memory_stats()
    return {
        "compile_s": compile_seconds,
        "ms": 1e3 * seconds,
        "transitions_per_s": workload.model.config.batch_size / seconds,
        "peak_extra_mb": peak,
        "device_peak_mb": device["peak_bytes_in_use"] / 1e6 if device else None,
        "gflop": stepper.flops() / 1e9,
    }


def _ours(log: Path, model: str, changes: Row, trace: Path | None) -> Row:
    return measure(Workload.of(log, model, **changes), trace)


def _torch(log: Path, variants: list[tuple[str, bool]]) -> list[Row]:
    from benchmarks import torch_comparison

    return torch_comparison.measure(log, variants, seconds=SECONDS)


def run(folder: Path, trace: Path | None = None) -> list[Row]:
    """`floor_ms` is the update's arithmetic at this machine's best matmul rate."""
    flops, _ = in_subprocess(machine_rates)
    is_cpu = in_subprocess(jax.default_backend) == "cpu"
    rows = []
    for items in CATALOGS:
        log = generated_log(items, folder)
        cases: list[tuple[str, Row]] = [("drl_morec", {})]
        if items == CATALOGS[0]:
            cases += [(model, {}) for model in OTHER_MODELS]
            cases += [("drl_morec", {"bfloat16": True})]
            cases += [("drl_morec", {"batch_size": size}) for size in LARGE_BATCHES if not is_cpu]
        for model, changes in cases:
            is_default = (model, changes) == cases[0]
            row = in_subprocess(_ours, log, model, changes, trace if is_default else None)
            name = ", ".join([model, *(f"{key}={value}" for key, value in changes.items())])
            floor = 1e12 * row["gflop"] / flops
            rows.append({"implementation": name, "items": items, **row, "floor_ms": floor})
            print(f"{name}, {items:,} items: {row['ms']:.3f} ms", file=sys.stderr)
        if importlib.util.find_spec("torch"):
            variants = [("standard", False), ("folded", False), ("folded", True)]
            rows += [row | {"items": items} for row in in_subprocess(_torch, log, variants)]
    return rows


def _input_rate(log: Path) -> Row:
    pipeline = Workload.of(log).pipeline
    timing, peak = peak_extra_mb(lambda: time_calls(lambda: pipeline.build_shard(0)))
    return {
        "transitions_per_s": pipeline.build_shard(0)[1].size / timing.seconds,
        "peak_extra_mb": peak,
    }


def run_input(folder: Path) -> list[Row]:
    """Building shards on the host, neighbour sampling included."""
    return [
        {"items": items, **in_subprocess(_input_rate, generated_log(items, folder))}
        for items in CATALOGS
    ]
