"""What RL-Rec and its baselines share: a sampled softmax for the next item that a user takes."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from morec_jax.features.transitions import Shard
from morec_jax.models.base import Model
from morec_jax.models.layers.transformer import MASKED
from morec_jax.ops import losses
from morec_jax.types import CLICK, Array, Batch, CatalogArrays, Rows, Tables

ID_SCALE, FEATURE_SCALE = 0.2, 0.8  # initial standard deviations
ITEM_NORM = 0.62  # of every item's vector, so that no rare item can overfit by growing


@nn.nowrap
def embed_items(model: Model, items: Array, embeddings: Array, catalog: CatalogArrays) -> jax.Array:
    squared_norm = jnp.sum(embeddings**2, -1, keepdims=True)
    return ITEM_NORM * jax.lax.rsqrt(squared_norm + 1e-2) * embeddings


@nn.nowrap
def init_tables(model: Model, rng: np.random.Generator, data: Shard) -> Tables:
    def draw_table(row_count: int, scale: float) -> np.ndarray:
        return scale * rng.standard_normal((max(row_count, 1), model.config.width), np.float32)

    return {
        "item": draw_table(model.spec.item_count, ID_SCALE),
        "item_feature": draw_table(model.spec.item_token_count, FEATURE_SCALE),
    }


def compute_logits(model: Model, query: Array, batch: Batch, rows: Rows) -> tuple[Array, Array]:
    """Of the logged item [B, 1], and of the sampled ones that differ from it [B, M]."""
    logged = jnp.einsum("bd,bkd->bk", query, model.embed_batch_items(batch, rows, "slate"))
    candidates = model.embed_batch_items(batch, rows, "candidates")
    # The barrier stops XLA from transposing the [B, M] gradient instead, which is slow.
    sampled = query @ jax.lax.optimization_barrier(candidates.T)
    return logged, jnp.where(batch.candidates == batch.slate, MASKED, sampled)


def compute_cross_entropy(logged: Array, sampled: Array, batch: Batch) -> jax.Array:
    """Softmax cross-entropy of the positives; on Q values it is discrete CQL."""
    log_sampling_ratio = math.log(len(batch.catalog.topics) / sampled.shape[-1])
    gap = losses.conservative_gap(logged, sampled + log_sampling_ratio)
    return jnp.mean(gap * batch.feedback[..., CLICK])
