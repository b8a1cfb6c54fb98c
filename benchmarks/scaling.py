"""Data parallelism: the rate by number of devices, and the bytes that they exchange."""

import math
import re
from pathlib import Path

import jax

from benchmarks.measure import Row, in_subprocess, time_calls
from benchmarks.workload import CATALOGS, Stepper, Workload, generated_log
from morec_jax.runtime import usable_cores

COLLECTIVE = re.compile(
    r"stablehlo\.(?:all_gather|all_reduce)\b.*?-> tensor<([\dx]*)[a-z]+(\d+)>", re.S
)


def _measure(log: Path, is_timed: bool) -> Row:
    stepper = Stepper(Workload.of(log))
    # The loop's body appears once in the program, so this is what one update exchanges.
    results = COLLECTIVE.findall(stepper.lowered().as_text())
    sizes = (
        math.prod(map(int, filter(None, shape.split("x")))) * int(bits) // 8
        for shape, bits in results
    )
    row: Row = {"devices": jax.device_count(), "exchanged_bytes": sum(sizes)}
    if is_timed:
        seconds = time_calls(stepper, seconds=2).seconds / stepper.updates
        row["transitions_per_s"] = 256 / seconds
    return row


def run(folder: Path) -> list[Row]:
    """A batch of 256 over all devices. More CPU devices than cores are counted but not timed."""
    small, large = CATALOGS
    if in_subprocess(jax.default_backend) == "cpu":
        cases = [
            (items, {"JAX_NUM_CPU_DEVICES": str(count)}, count <= len(usable_cores()))
            for items, count in ((small, 1), (small, 2), (small, 4), (large, 4))
        ]
    else:
        available = in_subprocess(jax.local_device_count)
        counts = [count for count in (1, 2, 4, 8) if count <= available]
        visible = [",".join(map(str, range(count))) for count in counts]
        cases = [(small, {"JAX_CUDA_VISIBLE_DEVICES": devices}, True) for devices in visible]
        cases.append((large, {}, False))
    return [
        {"items": items}
        | in_subprocess(_measure, generated_log(items, folder), is_timed, environment=environment)
        for items, environment, is_timed in cases
    ]
