"""GRU4Rec: a recurrent encoder trained by sampled softmax."""

from typing import Any, ClassVar

import flax.linen as nn

from morec_jax.config import GRUConfig
from morec_jax.models.base import Model, State, get_item_lookup
from morec_jax.models.layers import next_item
from morec_jax.models.layers.attention_gru import HistoryEncoder
from morec_jax.types import Array, Batch, CatalogArrays, Lookups, Metrics, Obs, Rows


class GRU4Rec(Model):
    config: GRUConfig
    needs_warmup: ClassVar[bool] = False
    init_tables, embed_items = next_item.init_tables, next_item.embed_items

    def setup(self) -> None:
        self.history_encoder = HistoryEncoder(self.config)
        nn.share_scope(self, self.history_encoder)

    @nn.nowrap
    def get_state_lookups(self, obs: Obs, catalog: CatalogArrays) -> Lookups:
        return {"history": get_item_lookup(obs.history, catalog)}

    def encode_state(self, obs: Obs, rows: Rows, catalog: CatalogArrays) -> State:
        return State(self.history_encoder(obs, rows)[0], obs.topics[:, :0])

    def compute_attention(self, obs: Obs, rows: Rows, catalog: CatalogArrays) -> Array:
        """The weight of each event of the history [B, L]."""
        return self.history_encoder(obs, rows)[1]

    def compute_losses(self, batch: Batch, rows: Rows, targets: Any) -> tuple[Metrics, Metrics]:
        query, _ = self.history_encoder(batch.obs, rows, batch.keys)
        logits = next_item.compute_logits(self, query, batch, rows)
        return {"ranking": next_item.compute_cross_entropy(*logits, batch)}, {}
