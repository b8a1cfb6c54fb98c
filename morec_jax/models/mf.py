"""Matrix factorisation: a vector for each user, independent of event order."""

from typing import ClassVar

import flax.linen as nn
import jax
import numpy as np

from morec_jax.config import NextItemConfig
from morec_jax.features.transitions import Shard
from morec_jax.models.base import Model, State
from morec_jax.models.layers import next_item
from morec_jax.models.layers.common import dropout
from morec_jax.types import Array, Batch, CatalogArrays, Lookups, Metrics, Obs, Rows, Tables


class MF(Model):
    """A vector that all users share acts as an item bias, and serves unknown users."""

    config: NextItemConfig
    needs_warmup: ClassVar[bool] = False
    embed_items = next_item.embed_items

    def setup(self) -> None:
        self.shared_user = self.param("everyone", nn.initializers.normal(0.1), (self.config.width,))

    @nn.nowrap
    def init_tables(self, rng: np.random.Generator, data: Shard) -> Tables:
        users = np.zeros((self.spec.user_count, self.config.width), np.float32)
        return next_item.init_tables(self, rng, data) | {"user": users}

    @nn.nowrap
    def get_state_lookups(self, obs: Obs, catalog: CatalogArrays) -> Lookups:
        return {"user": {"user": obs.user[:, None]}}

    def embed_user(self, rows: Rows, keys: Array | None = None) -> jax.Array:
        return dropout(rows["user"], self.config.dropout, keys) + self.shared_user

    def encode_state(self, obs: Obs, rows: Rows, catalog: CatalogArrays) -> State:
        return State(self.embed_user(rows), obs.topics[:, :0])

    def compute_losses(self, batch: Batch, rows: Rows, targets: None) -> tuple[Metrics, Metrics]:
        logits = next_item.compute_logits(self, self.embed_user(rows, batch.keys), batch, rows)
        return {"ranking": next_item.compute_cross_entropy(*logits, batch)}, {}
