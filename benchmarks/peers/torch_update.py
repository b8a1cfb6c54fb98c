"""The default model's update in PyTorch. Its batches are ready on the device, at no cost."""

from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.peers.torch_graph import DEVICE
from benchmarks.peers.torch_model import Tree, losses
from morec_jax.config import DRLMorecConfig
from morec_jax.types import TrainState

DENSE_ROWS = 20_000  # a table up to this size is faster under fused dense Adam than SparseAdam


def to_torch(tree: Any) -> Any:
    def convert(array: Any) -> torch.Tensor:
        tensor = torch.tensor(np.asarray(array), device=DEVICE)
        return tensor if tensor.is_floating_point() else tensor.long()

    return jax.tree.map(convert, tree)


class TorchUpdate:
    """For a CPU: fused Adam for networks and small tables, SparseAdam for large ones."""

    def __init__(
        self, state: TrainState, settings: DRLMorecConfig, attention: str, compiled: bool
    ) -> None:
        self._settings = settings
        self.params, self._target = (
            to_torch(state.params["params"]),
            to_torch(state.target["params"]),
        )
        # Row 0 is the padding.
        self._tables = to_torch({k: np.pad(v, ((1, 0), (0, 0))) for k, v in state.tables.items()})
        self._leaves, self._target_leaves = (
            jax.tree.leaves(self.params),
            jax.tree.leaves(self._target),
        )
        for tensor in (*self._leaves, *self._tables.values()):
            tensor.requires_grad_()
        small = [table for table in self._tables.values() if len(table) <= DENSE_ROWS]
        large = [table for table in self._tables.values() if len(table) > DENSE_ROWS]
        self._optimisers: list[Any] = [torch.optim.Adam([*self._leaves, *small], fused=True)]
        self._optimisers += [torch.optim.SparseAdam(large)] if large else []
        self._losses: Any = partial(losses, settings=settings, attention=attention)
        if compiled:
            self._losses = torch.compile(self._losses)

    def _gather(self, lookups: Tree) -> Tree:
        """One embedding call per table, since each call's backward makes a gradient of its own."""
        rows: Tree = {}
        for name, table in self._tables.items():
            bags = {key: ids[name] for key, ids in lookups.items() if name in ids}
            ids = torch.cat([bag.flatten(0, -2) for bag in bags.values()]) + 1
            sparse = len(table) > DENSE_ROWS
            if ids.shape[1] == 1:
                summed = F.embedding(ids[:, 0], table, padding_idx=0, sparse=sparse)
            else:
                summed = F.embedding_bag(ids, table, mode="sum", padding_idx=0, sparse=sparse)
            parts = summed.split([bag.shape[:-1].numel() for bag in bags.values()])
            for (key, bag), part in zip(bags.items(), parts, strict=True):
                part = part.view(*bag.shape[:-1], -1)
                rows[key] = rows[key] + part if key in rows else part
        return rows

    def backward(self, batch: Tree) -> Tree:
        with torch.no_grad():
            next_rows = self._gather(batch["next_lookups"])
        rows = self._gather(batch["lookups"]) | {"next": next_rows}
        terms = self._losses(self.params, self._target, batch["inputs"], rows)
        for optimiser in self._optimisers:
            optimiser.zero_grad()
        torch.stack(list(terms.values())).sum().backward()
        return terms

    def run(self, batches: list[Tree]) -> None:
        for batch in batches:
            self.backward(batch)
            for optimiser in self._optimisers:
                optimiser.step()
            with torch.no_grad():
                torch._foreach_lerp_(
                    self._target_leaves, self._leaves, 1 - self._settings.target_decay
                )


def _gather_rows(tables: Tree, lookups: Tree) -> Tree:
    """As `morec_jax.ops.tables.gather`."""
    return {
        key: sum(
            (tables[name][ids.clamp(min=0)] * (ids >= 0)[..., None]).sum(-2)
            for name, ids in bags.items()
        )
        for key, bags in lookups.items()
    }


def _apply_row_adagrad(
    tables: Tree, accumulators: Tree, lookups: Tree, gradients: Tree, scale: int, rate: float
) -> None:
    """As `morec_jax.ops.tables.adagrad_rows`, in place, for `scale` times each gradient."""
    for name, table in tables.items():
        parts = []
        for key in (key for key, bags in lookups.items() if name in bags):
            ids = lookups[key][name].flatten(0, -2)
            values = scale * gradients[key].flatten(0, -2)[:, None] * (ids >= 0)[..., None]
            # Padding adds zeros to distinct rows, because atomic adds to one row would serialize.
            spread = torch.arange(ids.numel(), device=ids.device).view_as(ids) % len(table)
            parts.append((torch.where(ids >= 0, ids, spread).flatten(), values.flatten(0, 1)))
        ids, accumulator = torch.cat([part_ids for part_ids, _ in parts]), accumulators[name]
        if len(table) <= len(ids):
            summed = torch.zeros_like(table)
            for part_ids, values in parts:
                summed.index_add_(0, part_ids, values)
            accumulator += summed.square().mean(-1)
            table -= rate * summed * accumulator.rsqrt()[:, None]
            continue
        slots = ids.new_zeros(len(table))
        slots[ids] = torch.arange(len(ids), device=ids.device)
        summed = table.new_zeros(len(ids), table.shape[1])
        for part_ids, values in parts:
            summed.index_add_(0, slots[part_ids], values)
        accumulator.index_add_(0, ids, summed.square().mean(-1))
        table.index_add_(0, ids, -rate * summed * accumulator[ids].rsqrt()[:, None])


class CapturableTorchUpdate:
    """An update without host synchronization, so that one CUDA graph can hold all of it.

    The lookups, the loss with its backward pass, and row-wise Adagrad are compiled without graph
    breaks. The networks use fused Adam. Matrix products are TF32, which is JAX's default on a GPU.
    """

    def __init__(self, state: TrainState, settings: DRLMorecConfig, attention: str) -> None:
        torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
        self._settings = settings
        self.params, self._target, self.tables, self._accumulators = to_torch(
            (state.params["params"], state.target["params"], state.tables, state.accumulators)
        )
        self._leaves = [leaf.requires_grad_() for leaf in jax.tree.leaves(self.params)]
        self._optimizer = torch.optim.Adam(
            self._leaves, settings.learning_rate, fused=True, capturable=DEVICE == "cuda"
        )

        def gather_batch(batch: Tree) -> tuple[Tree, Tree]:
            rows = _gather_rows(self.tables, batch["lookups"])
            return rows, _gather_rows(self.tables, batch["next_lookups"])

        def compute_loss(inputs: Tree, rows: Tree) -> tuple[torch.Tensor, Tree]:
            terms = losses(self.params, self._target, inputs, rows, settings, attention)
            return torch.stack(list(terms.values())).sum(), {
                name: term.detach() for name, term in terms.items()
            }

        compile_graph = partial(torch.compile, fullgraph=True, dynamic=False)
        self._gather_batch = compile_graph(gather_batch)
        self._compute_loss = compile_graph(compute_loss)
        self._apply_row_adagrad = compile_graph(_apply_row_adagrad)

    def run_step(self, batch: Tree) -> Tree:
        """Applies one update and returns its loss terms. The gradients stay in `params`."""
        rows, next_rows = self._gather_batch(batch)
        rows = {key: value.requires_grad_() for key, value in rows.items()}
        total, terms = self._compute_loss(batch["inputs"], rows | {"next": next_rows})
        self._optimizer.zero_grad()
        total.backward()
        self._optimizer.step()
        with torch.no_grad():
            self._apply_row_adagrad(
                self.tables,
                self._accumulators,
                batch["lookups"],
                {key: value.grad for key, value in rows.items()},
                len(batch["inputs"]["slate"]),
                self._settings.table_learning_rate,
            )
            weight = 1 - self._settings.target_decay
            torch._foreach_lerp_(jax.tree.leaves(self._target), self._leaves, weight)
        return terms
