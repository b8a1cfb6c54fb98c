"""Sampled and greedy slates against PyTorch's dense Gumbel top-K and FAISS's flat search."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from benchmarks.measure import Row, in_subprocess, machine_rates, peak_extra_mb, time_calls
from morec_jax.ops.sampler import greedy_slates, sample_slates

DIM = 64
SLATE = 10
MODES = ("sampled", "greedy")
QUERIES = ("shared", "per_slot")
# Past these numbers of scores a call takes many seconds, or gigabytes.
MAX_SCORES = {"morec": 3e9, "faiss": 5e8, "torch": 3.3e8}  # on a CPU


class Case(NamedTuple):
    """`mode` is one of MODES and `queries` one of QUERIES."""

    mode: str
    queries: str
    batch: int
    items: int

    @property
    def slots(self) -> int:
        return 1 if self.queries == "shared" else SLATE

    @property
    def scores(self) -> int:
        return self.batch * self.slots * self.items


def run() -> list[Row]:
    """One row for each case and implementation. Raises if any of them gives a wrong slate.

    `floor_ms` is the longer of the matmul at this machine's best rate and one read of the table.
    `peak_extra_mb` is host memory beyond the table, the compiler's included.
    """
    batches = {10_000: (1, 32, 256), 1_000_000: (1, 32, 256), 10_000_000: (1, 32)}
    cases = [
        Case(mode, queries, batch, items)
        for items in batches
        for batch in batches[items]
        for mode in MODES
        for queries in QUERIES
    ]
    flops, bandwidth = in_subprocess(machine_rates)
    is_cpu = in_subprocess(jax.default_backend) == "cpu"
    rows = []
    # A process for each library: thread pools that spin while idle would slow one another.
    for name, modes in {"morec": MODES, "torch": ("sampled",), "faiss": ("greedy",)}.items():
        if name == "morec" or importlib.util.find_spec(name):
            most = MAX_SCORES[name if is_cpu else "morec"]
            chosen = [case for case in cases if case.mode in modes and case.scores <= most]
            rows += in_subprocess(_measure, name, chosen)
    for row in rows:
        case = Case(*(row[field] for field in Case._fields))
        floor = max(2 * DIM * case.scores / flops, 4 * DIM * case.items / bandwidth)
        row["floor_ms"] = 1e3 * floor
    return sorted(rows, key=lambda row: (row["mode"], row["queries"], row["items"], row["batch"]))


def _measure(name: str, cases: list[Case]) -> list[Row]:
    rows = []
    rng = np.random.default_rng(0)
    for items in sorted({case.items for case in cases}):
        table = rng.random((items, DIM), np.float32)
        table -= 0.5
        prepare = _implementation(name, table)
        for case in (case for case in cases if case.items == items):
            queries = rng.standard_normal((case.batch, case.slots, DIM), np.float32)
            call = prepare(case.mode, queries)
            timing, peak = peak_extra_mb(functools.partial(time_calls, call, seconds=0.3))
            _check(f"{name}, {case}", queries[0], table, jax.tree.map(lambda x: x[0], call()))
            measured = {"compile_s": timing.compile_seconds, "ms": 1e3 * timing.seconds}
            rows.append(
                {"implementation": name, **case._asdict(), **measured, "peak_extra_mb": peak}
            )
    return rows


def _implementation(name: str, table: np.ndarray) -> Callable[[str, np.ndarray], Callable[[], Any]]:
    """Loads the table once; the result maps a mode and queries to the call to time."""
    if name == "torch":
        from benchmarks.peers.torch_sampler import TorchSampler

        sampler: Any = TorchSampler(table)
        return lambda _, queries: functools.partial(sampler, queries, SLATE)
    if name == "faiss":
        from benchmarks.peers.faiss_search import FaissSearch

        search = FaissSearch(table)
        return lambda _, queries: functools.partial(search, queries, SLATE)
    on_device = jax.block_until_ready(jnp.asarray(table))
    by_mode: dict[str, Callable[..., Any]] = {
        "sampled": functools.partial(sample_slates, jax.random.key(0)),
        "greedy": greedy_slates,
    }
    return lambda mode, queries: lambda: jax.device_get(by_mode[mode](queries, on_device, k=SLATE))


def _check(label: str, queries: np.ndarray, table: np.ndarray, slate: Any) -> None:
    """Holds one slate to NumPy: its log-probabilities if sampled, its scores if greedy."""
    items, log_prob = slate if isinstance(slate, tuple) else (slate, None)
    by_query = queries @ table.T
    for slot, item in enumerate(items):
        scores = by_query[slot % len(queries)]
        scores[items[:slot]] = -np.inf
        if log_prob is None:
            got, expected = scores[item], scores.max()
        else:
            got, expected = log_prob[slot], special.log_softmax(scores)[item]
        np.testing.assert_allclose(got, expected, atol=1e-3, err_msg=label)
