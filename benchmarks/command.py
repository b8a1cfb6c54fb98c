"""Runs `morec` as a user would, and measures it."""

import os
import subprocess
import sys
import time

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from morec_jax.config import TrainingConfig


def morec(*arguments: str) -> dict[str, float]:
    """Wall and CPU seconds, and peak resident memory, which counts mapped files too."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "morec_jax", *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"Failed: morec {' '.join(arguments)}")
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
    }


def training(
    data: object, out: object, steps: int, batch_size: int = TrainingConfig.batch_size
) -> dict[str, float]:
    """`morec train`, timed by its TensorBoard log, whose first entry follows 25 updates."""
    started = time.time()
    flags = f"--steps={steps}", f"--batch_size={batch_size}", "--noevaluate", "--norefit"
    usage = morec("train", f"--data={data}", f"--out={out}", *flags)
    board = EventAccumulator(f"{out}/tensorboard", {"tensors": 0}).Reload()
    first, *_, last = board.Tensors("loss/critic")
    rate = (last.step - first.step) * batch_size / (last.wall_time - first.wall_time)
    return {
        "first_update_s": round(first.wall_time - started, 1),
        "transitions_per_s": round(rate),
        "updates": last.step,
        **usage,
    }
