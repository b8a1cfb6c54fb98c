"""Dense Gumbel top-K in PyTorch: the usual way to draw a slate without replacement."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.peers.torch_graph import DEVICE, capture_graph


class TorchSampler:
    """Draws from the law of `sample_slates`, on a GPU if there is one."""

    def __init__(self, table: np.ndarray) -> None:
        self._device = DEVICE
        self._table = torch.from_numpy(table).to(self._device)
        self._generator = torch.Generator(self._device).manual_seed(0)

    @torch.inference_mode()
    def __call__(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """queries [B, K, D] or [B, 1, D] -> items [B, K] and log-probabilities [B, K]."""
        on_device = torch.from_numpy(queries).to(self._device)
        shared = queries.shape[1] == 1
        items, log_prob = self._shared(on_device[:, 0], k) if shared else self._per_slot(on_device)
        return items.cpu().numpy(), log_prob.cpu().numpy()

    def _shared(self, queries: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        scores = queries @ self._table.T
        items = self._perturb(scores, torch.empty_like(scores)).topk(k).indices
        chosen = scores.gather(1, items)
        never_chosen = _logsumexp_(scores.scatter_(1, items, -torch.inf))
        return items, chosen - torch.logaddexp(never_chosen, chosen.flip(1).logcumsumexp(1).flip(1))

    def _per_slot(self, queries: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        batch, k, _ = queries.shape
        items = torch.empty((batch, k), dtype=torch.long, device=self._device)
        log_prob = queries.new_empty((batch, k))
        # One slot at a time in two reused buffers: [B, K, N] would not fit.
        scores, noisy = queries.new_empty((2, batch, len(self._table)))
        for slot in range(k):
            torch.mm(queries[:, slot], self._table.T, out=scores)
            scores.scatter_(1, items[:, :slot], -torch.inf)
            item = self._perturb(scores, noisy).argmax(1, keepdim=True)
            items[:, slot : slot + 1] = item
            log_prob[:, slot : slot + 1] = scores.gather(1, item) - _logsumexp_(scores)
        return items, log_prob

    def _perturb(self, scores: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        # On CPU, uniform_ and two logs are faster than exponential_ and one.
        out.uniform_(generator=self._generator).log_().neg_().log_()
        return torch.sub(scores, out, out=out)


def _logsumexp_(scores: torch.Tensor) -> torch.Tensor:
    """[B, 1]. Overwrites `scores`, where torch.logsumexp would allocate a copy."""
    peak = scores.amax(1, keepdim=True)
    return scores.sub_(peak).exp_().sum(1, keepdim=True).log_() + peak


def _select_dense(
    queries: torch.Tensor, table: torch.Tensor, exclude: torch.Tensor, k: int, is_greedy: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Items and log-probabilities [B, k] for queries [B, D], without the ids in exclude [B, X]."""
    rows = torch.arange(len(queries), device=queries.device)[:, None]
    scores = queries @ table.T
    offsets = torch.where(exclude >= 0, -torch.inf, 0.0)
    scores.index_put_((rows, exclude.clamp(min=0)), offsets, accumulate=True)
    if is_greedy:
        return scores.topk(k).indices, scores.new_zeros(len(scores), k)
    perturbed = scores - (-torch.rand_like(scores).log()).log()
    if k == 1:
        items = perturbed.argmax(1, keepdim=True)
        return items, scores.gather(1, items) - scores.logsumexp(1, keepdim=True)
    items = perturbed.topk(k).indices
    chosen = scores.gather(1, items)
    remainder = scores.scatter_(1, items, -torch.inf).logsumexp(1, keepdim=True)
    return items, chosen - torch.logaddexp(remainder, chosen.flip(1).logcumsumexp(1).flip(1))


def compile_sampler(
    queries: np.ndarray,
    table: np.ndarray,
    exclude: np.ndarray,
    k: int,
    is_greedy: bool,
    use_tf32: bool,
) -> Callable[[], tuple[torch.Tensor, torch.Tensor]]:
    """Gumbel top-K under `torch.compile`, as one CUDA graph on inputs that stay on the device."""
    torch.set_float32_matmul_precision("high" if use_tf32 else "highest")
    # cuBLAS needs aligned rows for its fastest kernels. This padding is not timed.
    padding = (0, -table.shape[1] % 8)
    vectors = torch.nn.functional.pad(torch.tensor(table, device=DEVICE), padding)
    slots = torch.nn.functional.pad(torch.tensor(queries, device=DEVICE), padding).unbind(1)
    slots = tuple(slot.contiguous() for slot in slots)
    excluded = torch.tensor(exclude, device=DEVICE).long()
    select = torch.compile(_select_dense, fullgraph=True, dynamic=False)

    def select_slates() -> tuple[torch.Tensor, torch.Tensor]:
        if len(slots) == 1:
            return select(slots[0], vectors, excluded, k, is_greedy)
        ids, log_probs = torch.nn.functional.pad(excluded, (0, k), value=-1), []
        for index, slot in enumerate(slots):
            item, log_prob = select(slot, vectors, ids, 1, is_greedy)
            ids[:, index - k] = item[:, 0]
            log_probs.append(log_prob)
        return ids[:, -k:], torch.cat(log_probs, 1)

    return capture_graph(select_slates)
