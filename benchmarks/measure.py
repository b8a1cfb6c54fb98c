"""Timing and memory measurements shared by the benchmarks."""

import ctypes
import dataclasses
import functools
import multiprocessing
import os
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Timing:
    """The fastest of several calls, and how much longer the first one took."""

    seconds: float
    compile_seconds: float


def time_calls(call: Callable[[], object], *, seconds: float = 1.0, at_least: int = 2) -> Timing:
    """Calls once to compile, then `at_least` times and until `seconds` have passed."""

    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - start

    first = once()
    deadline = time.perf_counter() + seconds
    times = [once() for _ in range(at_least)]
    while time.perf_counter() < deadline:
        times.append(once())
    return Timing(seconds=min(times), compile_seconds=max(first - min(times), 0.0))


def peak_extra_mb[T](call: Callable[[], T]) -> tuple[T, float | None]:
    """The call's result, and how far resident memory rose during it (None without glibc)."""
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Or reuse of freed memory would go unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = _status_mb("VmRSS")
    except OSError:
        return call(), None
    result = jax.block_until_ready(call())
    return result, _status_mb("VmHWM") - before


def in_subprocess[T](
    function: Callable[..., T], *args: Any, environment: dict[str, str] | None = None
) -> T:
    """Runs a module-level function in a fresh interpreter, with its own heap and thread pools."""
    # Without preallocation, JAX leaves a GPU's memory to a peer in the same process.
    changes = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **(environment or {})}
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, changes), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def machine_rates() -> tuple[float, float]:
    """Float32 operations and bytes read, per second."""
    side = 1024 if jax.default_backend() == "cpu" else 8192
    square, table = jnp.ones((side, side)), jnp.ones((2_000_000, 64))
    multiply = jax.jit(functools.partial(jnp.matmul, precision="highest"))
    matmul = time_calls(lambda: multiply(square, square), seconds=0.5)
    read = time_calls(table.sum, seconds=0.5)
    return 2 * side**3 / matmul.seconds, table.nbytes / read.seconds


def device_kind() -> str:
    """The accelerators, or else the processor."""
    if jax.default_backend() != "cpu":
        return f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"
    described = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", described.read_text()) if described.exists() else []
    return names[0] if names else platform.processor()


def _status_mb(field: str) -> float:
    kibibytes = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]
    return int(kibibytes) * 1024 / 1e6
