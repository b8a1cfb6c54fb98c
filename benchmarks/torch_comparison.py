"""Times the PyTorch update on our batches, after checking that it computes what ours does."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measure import peak_extra_mb, time_calls
from benchmarks.peers.torch_graph import DEVICE, capture_graph
from benchmarks.peers.torch_update import CapturableTorchUpdate, TorchUpdate, to_torch
from benchmarks.workload import Workload
from morec_jax.models.base import Model
from morec_jax.models.layers.hybrid_encoder import topic_shares
from morec_jax.ops.embeddings import adagrad_rows, gather, gradients_by_table
from morec_jax.training.update import init_train_state
from morec_jax.types import Batch, TrainState

BATCHES = 10
TF32_TOLERANCE = 0.02  # relative error in the Euclidean norm


def _for_torch(model: Model, batch: Batch) -> dict[str, Any]:
    shares = partial(topic_shares, catalog=batch.catalog, count=model.spec.topic_count)
    inputs = {k: v for k, v in batch._asdict().items() if k not in ("catalog", "keys", "step")}
    for name in ("obs", "next_obs"):
        inputs[name] = inputs[name]._asdict() | {"history_topics": shares(inputs[name].history)}
    inputs |= {"slate_topics": shares(batch.slate), "candidate_topics": shares(batch.candidates)}
    return {
        "inputs": inputs | {"dial": jax.vmap(jax.random.uniform)(batch.keys)},
        "lookups": model.get_lookups(batch),
        "next_lookups": model.get_state_lookups(batch.next_obs, batch.catalog),
    }


@partial(jax.jit, static_argnums=0)
def _compute_reference(model: Model, state: TrainState, batch: Batch) -> Any:
    """Our loss terms, network gradients and table changes for one update."""
    targets, lookups = (
        model.bind(state.target).compute_targets(batch, state.tables),
        model.get_lookups(batch),
    )

    def compute_loss(params: Any, rows: Any) -> Any:
        terms, _ = model.bind(params).compute_losses(batch, rows, targets)
        return sum(terms.values()), terms

    (gradients, row_gradients), terms = jax.grad(compute_loss, (0, 1), has_aux=True)(
        state.params, gather(state.tables, lookups)
    )
    row_gradients = jax.tree.map(lambda rows: rows * len(batch.slate), row_gradients)
    changes, rate = {}, model.config.table_learning_rate
    for name, touched in gradients_by_table(lookups, row_gradients).items():
        table, accumulator = jnp.asarray(state.tables[name]), jnp.asarray(state.accumulators[name])
        slots = jnp.zeros(len(table), jnp.int32)
        changes[name] = adagrad_rows(table, accumulator, slots, touched, rate)[0] - table
    return terms, gradients["params"], changes


def _build_inputs(workload: Workload) -> tuple[TrainState, list[Any], Any]:
    """The initial state, PyTorch's batches, and the float32 reference for the first batch.

    They are computed on the CPU, which compiles faster than a GPU.
    """
    model, (shard, order) = workload.model, workload.pipeline.build_shard(0)
    with jax.default_device(jax.devices("cpu")[0]):
        state = init_train_state(model, 0, shard)
        gather_batch, convert = jax.jit(model.gather_batch), jax.jit(partial(_for_torch, model))
        batches = [gather_batch(shard, order[i], jax.random.key(i), i) for i in range(BATCHES)]
        reference = jax.device_get(_compute_reference(model, state, batches[0]))
        return state, [to_torch(convert(batch)) for batch in batches], reference


def compile_updates(workload: Workload, attention: str) -> Callable[[], Any]:
    """A call that runs `BATCHES` updates as one CUDA graph.

    Raises if the first update's losses, gradients or table changes differ from ours.
    """
    state, batches, reference = _build_inputs(workload)
    update = CapturableTorchUpdate(state, workload.model.config, attention)
    terms = update.run_step(batches[0])
    gradients = jax.tree.map(lambda leaf: leaf.grad, update.params)
    changes = {name: update.tables[name] - to_torch(state.tables[name]) for name in state.tables}
    results = {"losses": terms, "gradients": gradients, "table changes": changes}
    for (name, result), expected_tree in zip(results.items(), reference, strict=True):
        actual = np.concatenate([leaf.cpu().numpy().ravel() for leaf in jax.tree.leaves(result)])
        expected = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(expected_tree)])
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        if not error <= TF32_TOLERANCE:
            raise AssertionError(f"PyTorch's {name} have error {error:.3g} > {TF32_TOLERANCE}.")
    return capture_graph(lambda: [update.run_step(batch) for batch in batches])


def measure(log: Path, variants: list[tuple[str, bool]], seconds: float) -> list[dict[str, Any]]:
    """A row for each (attention, compiled). Raises if a loss or a gradient differs from ours.

    There are no rows on a GPU, where `benchmarks.gpu` times `compile_updates` instead.
    """
    if DEVICE == "cuda":
        return []
    workload = Workload.of(log)
    model = workload.model
    state, batches, reference = _build_inputs(workload)
    expected = reference[:2]

    rows = []
    for attention, compiled in variants:
        update = TorchUpdate(state, model.config, attention, compiled)
        first = time_calls(partial(update.backward, batches[0]), seconds=0, at_least=1)
        mode = "compiled" if compiled else "eager"
        found = update.backward(batches[0]), jax.tree.map(lambda leaf: leaf.grad, update.params)
        for theirs, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            tolerance = 1e-5 + 0.01 * np.abs(wanted).max()
            np.testing.assert_allclose(theirs.detach().cpu().numpy(), wanted, atol=tolerance)
        timing, peak = peak_extra_mb(
            partial(time_calls, partial(update.run, batches), seconds=seconds)
        )
        rows.append(
            {
                "implementation": f"torch {mode}, {attention} attention",
                "compile_s": first.compile_seconds,
                "ms": 1e3 * timing.seconds / BATCHES,
                "transitions_per_s": model.config.batch_size * BATCHES / timing.seconds,
                "peak_extra_mb": peak,
            }
        )
    return rows
