"""Baselines without trainable parameters."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from morec_jax.features.statistics import DatasetStatistics
from morec_jax.models.base import Model, State
from morec_jax.types import Array, CatalogArrays, Lookups, Obs, Rows


class FixedModel(Model):
    """Gives every user the same scores, from a one-column item table."""

    @nn.nowrap
    def compute_item_scores(self, statistics: DatasetStatistics) -> np.ndarray:
        raise NotImplementedError

    @nn.nowrap
    def get_state_lookups(self, obs: Obs, catalog: CatalogArrays) -> Lookups:
        return {}

    @nn.nowrap
    def embed_items(self, items: Array, embeddings: Array, catalog: CatalogArrays) -> jax.Array:
        return jnp.asarray(embeddings)

    def encode_state(self, obs: Obs, rows: Rows, catalog: CatalogArrays) -> State:
        return State(jnp.ones((len(obs.history), 1)), obs.topics)


class Popular(FixedModel):
    """The items with the most rows in the training range."""

    @nn.nowrap
    def compute_item_scores(self, statistics: DatasetStatistics) -> np.ndarray:
        return statistics.items.impressions


class Random(FixedModel):
    """Uniform draws. The scores, too small to bias them, give rankings an arbitrary order."""

    is_stochastic: ClassVar[bool] = True

    @nn.nowrap
    def compute_item_scores(self, statistics: DatasetStatistics) -> np.ndarray:
        return 1e-9 * np.random.default_rng(self.config.seed).random(self.spec.item_count)
