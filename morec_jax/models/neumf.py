"""NeuMF: matrix factorisation retrieves items, and an MLP on user and item reranks them."""

from typing import ClassVar

import flax.linen as nn
import jax

from morec_jax.models.base import State
from morec_jax.models.layers import next_item
from morec_jax.models.layers.common import MLP
from morec_jax.models.mf import MF
from morec_jax.types import Array, Batch, Metrics, Rows

MLP_NEGATIVE_COUNT = 64


class NeuMF(MF):
    rerank_count: ClassVar[int] = 64

    def setup(self) -> None:
        super().setup()
        width = self.config.width
        self.deep_user, self.deep_item = nn.Dense(width), nn.Dense(width)
        self.deep = MLP((width // 2, 1), output_scale=0.1)

    def _apply_mlp(self, user: Array, items: Array) -> jax.Array:
        """user [B, D], items [B or 1, S, D] -> [B, S]."""
        return self.deep(nn.relu(self.deep_user(user)[:, None] + self.deep_item(items)))[..., 0]

    def score_items(self, state: State, coefficient: Array, items: Array) -> jax.Array:
        return super().score_items(state, coefficient, items) + self._apply_mlp(state.user, items)

    def compute_losses(self, batch: Batch, rows: Rows, targets: None) -> tuple[Metrics, Metrics]:
        user = self.embed_user(rows, batch.keys)
        logged, sampled = next_item.compute_logits(self, user, batch, rows)
        subset = slice(None, None, -(-sampled.shape[1] // MLP_NEGATIVE_COUNT))
        negatives = self.embed_batch_items(batch, rows, "candidates")[None, subset]
        reranked = (
            logged + self._apply_mlp(user, self.embed_batch_items(batch, rows, "slate")),
            sampled[:, subset] + self._apply_mlp(user, negatives),
        )
        return {
            "retrieval": next_item.compute_cross_entropy(logged, sampled, batch),
            "ranking": next_item.compute_cross_entropy(*reranked, batch),
        }, {}
