"""The sampler, the update and `morec train` on one GPU, beside compiled PyTorch.

python -m benchmarks.gpu [--only=sampler,update,loop,first_command] [--out=runs/benchmarks]

Every job compiles in its own process, all at once. They are then timed one at a time, and each
result is appended to gpu.jsonl. A job that fails or times out gets a row with an `error`.
"""

import contextlib
import functools
import importlib.util
import json
import multiprocessing
import os
import platform
import signal
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import datetime
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from scipy import special

from benchmarks import command
from benchmarks.measure import Row, device_kind
from benchmarks.workload import Stepper, Workload, generated_log
from morec_jax.ops import hopper
from morec_jax.ops.sampler import Groups, fill_slates

SUITES = ("sampler", "update", "loop", "first_command")
TOTAL_TIMEOUT_SECONDS, COMPILE_TIMEOUT_SECONDS = 470, 240
SLATE_SIZE, RUN_ITEMS, GROUP_COUNT = 10, 512, 32
SAMPLER_ITEMS = 1954 * RUN_ITEMS  # 1,000,448
LOOP_STEPS = {256: 20_000, 16_384: 2_500}  # by batch size

# A job compiles when called, and returns the function that measures.
type Measure = Callable[[], list[Row]]


class SamplerCase(NamedTuple):
    batch: int = 256
    dim: int = 97  # the default model with 32 topics; `rl_rec` has 129
    queries_per_slate: int = 1
    exclusions: int = 256
    is_greedy: bool = False
    has_groups: bool = False


SAMPLER_CASES = (
    SamplerCase(),
    SamplerCase(is_greedy=True),
    SamplerCase(exclusions=4096),
    SamplerCase(dim=64, queries_per_slate=SLATE_SIZE),
    SamplerCase(batch=1),
    SamplerCase(batch=16),
    SamplerCase(batch=512, has_groups=True),
    SamplerCase(batch=512, dim=129, is_greedy=True),
)


def measure_median_ms(call: Callable[[], object], call_count: int) -> float:
    """Wall time from dispatch to completion, after two warm-up calls."""
    durations = []
    for _ in range(2 + call_count):
        start = time.perf_counter()
        jax.block_until_ready(call())
        durations.append(time.perf_counter() - start)
    return 1e3 * float(np.median(durations[2:]))


def compile_samplers(case: SamplerCase) -> Measure:
    """`deviation` is the last slate's largest error against float64 NumPy, in log-probability or,
    if greedy, in score."""
    hopper.FUSES_EXCLUSIONS = True
    random = np.random.default_rng(0)
    table = random.random((SAMPLER_ITEMS, case.dim), np.float32) - 0.5
    queries = random.standard_normal((case.batch, case.queries_per_slate, case.dim), np.float32)
    exclude = random.integers(SAMPLER_ITEMS, size=(case.batch, case.exclusions), dtype=np.int32)
    scores = queries[-1].astype(np.float64) @ table.T
    exclude[-1, :SLATE_SIZE] = np.argsort(-scores[0])[:SLATE_SIZE]
    scores[:, exclude[-1]] = -np.inf
    item_groups = np.arange(SAMPLER_ITEMS) // RUN_ITEMS % GROUP_COUNT
    penalty = np.full(case.batch, case.has_groups, np.float32)
    run_groups = jnp.array(item_groups[::RUN_ITEMS])
    groups = Groups(run_groups, jnp.array(penalty)) if case.has_groups else None
    key = None if case.is_greedy else jax.random.key(0)
    arguments = jax.device_put((key, queries, table, exclude))

    def compile_morec() -> Callable[[], Any]:
        # A new function, because JAX would reuse the tiling that it traced for the last one.
        fill = jax.jit(functools.partial(fill_slates, k=SLATE_SIZE))
        jax.block_until_ready(fill(*arguments, groups=groups))
        return lambda: fill(*arguments, groups=groups)

    def compute_error(items: list[int], log_probs: list[float]) -> float:
        errors, offsets = [], np.zeros(SAMPLER_ITEMS)
        for slot, item in enumerate(items):
            logits = scores[slot % len(scores)] + offsets
            normalizer = logits.max() if case.is_greedy else special.logsumexp(logits)
            errors.append(logits[item] - normalizer - (0 if case.is_greedy else log_probs[slot]))
            offsets -= penalty[-1] * (item_groups == item_groups[item])
            offsets[item] = -np.inf
        return float(np.abs(errors).max())

    calls = {"morec": compile_morec()}
    with mock.patch.object(hopper, "is_available", return_value=False):
        calls["morec, XLA only"] = compile_morec()
    if importlib.util.find_spec("torch") and not case.has_groups:
        from benchmarks.peers.torch_sampler import compile_sampler

        for name, use_tf32 in (("torch, float32", False), ("torch, TF32", True)):
            calls[name] = compile_sampler(
                queries, table, exclude, SLATE_SIZE, case.is_greedy, use_tf32
            )
    errors = {}
    for name, call in calls.items():
        errors[name] = compute_error(*(part[-1].tolist() for part in call()))
        tolerance = 2e-2 if name.endswith("TF32") else 5e-4
        if not errors[name] <= tolerance:
            raise AssertionError(f"{name} deviates from NumPy by {errors[name]} > {tolerance}.")
    return lambda: [
        {"implementation": name, "ms": measure_median_ms(call, 20), "deviation": errors[name]}
        for name, call in calls.items()
    ]


def compile_update(log: Path, batch_size: int, torch_attention: str | None) -> Measure:
    """Our update, or PyTorch's with the given attention."""
    workload = Workload.of(log, batch_size=batch_size)
    if torch_attention:
        from benchmarks import torch_comparison

        call = torch_comparison.compile_updates(workload, torch_attention)
        update_count = torch_comparison.BATCHES
    else:
        call, update_count = Stepper(workload), Stepper.updates
    jax.block_until_ready(call())

    def measure_update() -> list[Row]:
        milliseconds = measure_median_ms(call, 10) / update_count
        return [{"ms": milliseconds, "examples_per_s": round(1e3 * batch_size / milliseconds)}]

    return measure_update


@contextlib.contextmanager
def record_utilization() -> Iterator[list[tuple[float, float]]]:
    """On exit the list holds (Unix time, share of time in which a kernel ran), every 100 ms."""
    samples: list[tuple[float, float]] = []
    query = "--query-gpu=timestamp,utilization.gpu", "--format=csv,noheader,nounits"
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(
            ["nvidia-smi", "--id=0", *query, "-lms", "100"], stdout=output
        ) as tool:
            try:
                yield samples
            finally:
                tool.terminate()
        output.seek(0)
        for line in output.read().split("\n")[:-1]:
            timestamp, percent = line.split(", ")
            moment = datetime.strptime(timestamp, "%Y/%m/%d %H:%M:%S.%f")
            samples.append((moment.timestamp(), float(percent) / 100))


def compile_loop(log: Path, batch_size: int, directory: Path) -> Measure:
    """A short run fills the compilation cache for the run that is timed."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory / "cache")
    command.training(log, directory / "warmup", 50, batch_size)

    def measure_loop() -> list[Row]:
        with record_utilization() as samples:
            launch_time = time.time()
            row = command.training(log, directory / "run", LOOP_STEPS[batch_size], batch_size)
        start = launch_time + row["first_update_s"]
        end = start + (row["updates"] - Stepper.updates) * batch_size / row["transitions_per_s"]
        shares = [share for timestamp, share in samples if start <= timestamp <= end]
        return [row | {"device_busy_share": float(np.mean(shares))}]

    return measure_loop


def prepare_first_command(directory: Path, cache_state: str) -> Measure:
    """The README's first command. The `cold` job fills the cache that the `warm` job reads."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory / "cache")
    return lambda: [command.morec("train", f"--out={directory / cache_state}")]


def prepare_machine_description() -> Measure:
    installed = {package.name: package.version for package in metadata.distributions()}
    row = {"device": device_kind(), "cores": os.cpu_count(), "python": platform.python_version()}
    return lambda: [row | {name: installed.get(name) for name in ("jax", "torch")}]


def run_worker(connection: Connection, job: Callable[..., Measure], *args: Any) -> None:
    """Sends no rows once compiled, and its rows when asked. A string is a traceback."""
    os.setpgid(0, 0)  # so that a timeout also ends the job's subprocesses
    try:
        measure = job(*args)
        connection.send([])
        connection.recv()
        connection.send(measure())
    except Exception:
        connection.send(traceback.format_exc())


class Worker:
    """A job in its own process. `label` is copied into each of its rows."""

    def __init__(self, label: Row, job: Callable[..., Measure], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._label = label
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=run_worker, args=(child_connection, job, *args))
        self._process.start()
        child_connection.close()

    def receive_rows(self, deadline: float) -> list[Row]:
        """The next reply, or one row with an `error`. `deadline` is a `time.monotonic` value."""
        try:
            has_reply = self._connection.poll(max(deadline - time.monotonic(), 0))
            reply = self._connection.recv() if has_reply else "The job timed out."
        except (EOFError, ConnectionError):
            reply = "The job's process exited without a result."
        rows = [{"error": reply}] if isinstance(reply, str) else reply
        return [self._label | row for row in rows]

    def request_measurement(self) -> None:
        with contextlib.suppress(ConnectionError):  # reported by `receive_rows`
            self._connection.send(None)

    def close(self) -> None:
        if self._process.is_alive() and self._process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.join()


def start_workers(suites: list[str], directory: Path) -> Iterator[Worker]:
    yield Worker({"suite": "machine"}, prepare_machine_description)
    if "sampler" in suites:
        for case in SAMPLER_CASES:
            yield Worker({"suite": "sampler", **case._asdict()}, compile_samplers, case)
    attentions = ("folded", "standard") if importlib.util.find_spec("torch") else ()
    for item_count, batch_size in ((10_000, 256), (10_000, 16_384), (1_000_000, 256)):
        label = {"items": item_count, "batch": batch_size}
        if "update" in suites:
            log = generated_log(item_count, directory)
            for attention in (None, *attentions):
                name = f"torch, {attention} attention" if attention else "morec"
                update_label = {"suite": "update", **label, "implementation": name}
                yield Worker(update_label, compile_update, log, batch_size, attention)
        if "loop" in suites and item_count == 10_000:
            log, run_directory = generated_log(item_count, directory), directory / str(batch_size)
            yield Worker({"suite": "loop", **label}, compile_loop, log, batch_size, run_directory)
    if "first_command" in suites:
        for state in ("cold", "warm"):
            command_label = {"suite": "first_command", "cache": state}
            yield Worker(command_label, prepare_first_command, directory / "first_command", state)


def run_suites(suites: list[str], output_path: Path) -> bool:
    """Returns whether every job succeeded."""
    start, is_successful = time.monotonic(), True
    output_path.write_text("")

    def save_rows(rows: list[Row]) -> None:
        nonlocal is_successful
        for row in rows:
            is_successful &= "error" not in row
            line = json.dumps(row | {"elapsed_s": round(time.monotonic() - start)})
            print(line, flush=True)
            with output_path.open("a") as output:
                print(line, file=output)

    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(contextlib.closing(worker))
            for worker in start_workers(suites, Path(directory))
        ]
        for worker in workers.copy():
            if errors := worker.receive_rows(start + COMPILE_TIMEOUT_SECONDS):
                save_rows(errors)
                worker.close()
                workers.remove(worker)
        for worker in workers:
            worker.request_measurement()
            save_rows(worker.receive_rows(start + TOTAL_TIMEOUT_SECONDS))
            worker.close()
    return is_successful


def main(_: list[str]) -> int:
    # The processes share the GPU's memory and the host's cores.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "3"
    output_directory = Path(flags.FLAGS.out)
    output_directory.mkdir(parents=True, exist_ok=True)
    return 0 if run_suites(flags.FLAGS.only, output_directory / "gpu.jsonl") else 1


if __name__ == "__main__":
    flags.DEFINE_list("only", list(SUITES), f"Any of {', '.join(SUITES)}.")
    flags.DEFINE_string("out", "runs/benchmarks", "Directory for gpu.jsonl, which is replaced.")
    flags.register_validator("only", lambda names: set(names) <= set(SUITES), f"Use {SUITES}.")
    app.run(main)
