"""DeepFM (section 4.1): a factorisation machine plus a deep network, trained on clicks."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from morec_jax.config import SlateConfig
from morec_jax.models.base import Model, State
from morec_jax.models.layers.common import MLP
from morec_jax.models.layers.hybrid_encoder import topic_features
from morec_jax.types import CLICK, Array, Batch, CatalogArrays, Metrics, Obs, Rows


class DeepFM(Model):
    """The user's fields are liked history, skipped history, profile and context; the item's id and
    features are summed into one. The factorisation machine alone is a dot product, so it
    retrieves a pool from the catalog, and the whole model ranks the pool."""

    config: SlateConfig
    rerank_count: ClassVar[int] = 64

    def setup(self) -> None:
        width = self.config.width
        small = nn.initializers.normal(0.02)
        self.profile = nn.Dense(width, kernel_init=small)
        self.context = nn.Dense(width, kernel_init=small)
        self.linear = self.param("linear", nn.initializers.normal(width**-0.5), (width,))
        self.topic_linear = nn.Dense(1, kernel_init=small)
        self.user_linear = nn.Dense(1)
        self.deep_user, self.deep_item = nn.Dense(2 * width), nn.Dense(2 * width)
        self.deep = MLP((width, 1), output_scale=0.3)

    def encode_state(self, obs: Obs, rows: Rows, catalog: CatalogArrays) -> State:
        """The user is four fields: [B, 4, D]."""
        clicked = obs.feedback[..., CLICK]
        groups = jnp.stack([clicked, (obs.history >= 0) - clicked], 1)
        pooled = groups @ rows["history"] / jnp.sqrt(jnp.maximum(groups.sum(-1, keepdims=True), 1))
        others = jnp.stack([self.profile(rows["profile"]), self.context(obs.context)], 1)
        return State(jnp.concatenate([pooled, others], 1), topic_features(obs, catalog))

    def compute_queries(self, state: State, coefficient: Array, keys: Array | None) -> jax.Array:
        signs = jnp.array([1.0, -0.5, 1.0, 1.0])[:, None]  # a skip counts against similar items
        crosses = self.topic_linear(state.topics)[..., 0]
        return jnp.concatenate([jnp.sum(state.user * signs, 1) + self.linear, crosses], -1)[:, None]

    def _compute_logits(self, state: State, items: Array) -> tuple[jax.Array, jax.Array]:
        """The factorisation machine's logits [B, C], and the whole model's."""
        fields = state.user
        flat = fields.reshape(len(fields), -1)
        user_pairs = 0.5 * jnp.sum(fields.sum(1) ** 2 - jnp.sum(fields**2, 1), -1, keepdims=True)
        products = self.compute_queries(state, flat, None) * items
        machine = products.sum(-1) + user_pairs + self.user_linear(flat)
        hidden = nn.relu(self.deep_user(flat)[:, None] + self.deep_item(items))
        return machine, machine + self.deep(hidden)[..., 0]

    def score_items(self, state: State, coefficient: Array, items: Array) -> jax.Array:
        return self._compute_logits(state, items)[1]

    def compute_losses(self, batch: Batch, rows: Rows, targets: None) -> tuple[Metrics, Metrics]:
        items, labels, mask = (
            self.embed_batch_items(batch, rows, "slate"),
            batch.feedback[..., CLICK],
            batch.slate >= 0,
        )
        if not self.spec.has_negatives:
            picks = jax.vmap(
                lambda key: jax.random.randint(key, mask.shape[1:], 0, len(batch.candidates))
            )(batch.keys)
            items = jnp.concatenate(
                [items, self.embed_batch_items(batch, rows, "candidates")[picks]], 1
            )
            labels, mask = jnp.concatenate([labels, 0 * labels], 1), jnp.tile(mask, 2)
        logits = self._compute_logits(self.encode_state(batch.obs, rows, batch.catalog), items)
        errors = optax.sigmoid_binary_cross_entropy(jnp.stack(logits), labels)
        retrieval, click = jnp.sum(errors * mask, -1).mean(-1)
        return {"retrieval": retrieval, "click": click}, {}
