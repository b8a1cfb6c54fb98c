"""TD3 (section 4.1): a deterministic actor on the twin per-item critics."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from morec_jax.config import ActorCriticConfig
from morec_jax.models.base import Model, State
from morec_jax.models.layers.actor_critic import Backbone, SlateCritic
from morec_jax.models.layers.item_critic import ItemHeads
from morec_jax.types import ENGAGEMENT, Array, Batch, CatalogArrays, Metrics, Obs, Rows, Tables

LOGIT_STD = 4.0  # of the softmax that relaxes the choice of the best item
SMOOTHING_NOISE, SMOOTHING_CLIP = 0.2, 0.5
POLICY_DELAY = 2


def _select_soft_item(action: Array, candidates: Array) -> jax.Array:
    """The critics see only real items: an action [B, E] selects a convex combination of them."""
    logits = LOGIT_STD * jax.nn.standardize(action @ candidates.T, epsilon=1e-8)
    return jax.nn.softmax(logits) @ candidates


class TD3(Model):
    config: ActorCriticConfig

    def setup(self) -> None:
        self.backbone, self.slate_critic = Backbone(self.config), SlateCritic(self.config)
        nn.share_scope(self, self.backbone)
        nn.share_scope(self, self.slate_critic)
        self.actor = ItemHeads(heads=1, scalars=0, hidden=(self.config.width,) * 2)

    def encode_state(self, obs: Obs, rows: Rows, catalog: CatalogArrays) -> State:
        return self.backbone(obs, rows, catalog)[0]

    def _compute_action(self, state: State) -> jax.Array:
        return jnp.tanh(self.actor(*state)[0][:, 0])

    def compute_queries(self, state: State, coefficient: Array, keys: Array | None) -> jax.Array:
        return self._compute_action(state)[:, None]

    def compute_targets(self, batch: Batch, tables: Tables) -> jax.Array:
        state, candidates = self.encode_next_state(batch, tables)
        action = self._compute_action(state)
        keys = batch.keys[: len(action)]
        noise = jax.vmap(lambda key: jax.random.normal(key, action.shape[1:]))(keys)
        noise = jnp.clip(SMOOTHING_NOISE * noise, -SMOOTHING_CLIP, SMOOTHING_CLIP)
        item = _select_soft_item(action + noise * action.std(-1, keepdims=True), candidates)
        values = self.slate_critic(state)
        return self.slate_critic.compute_td_target(values, item, jnp.zeros(()), batch)

    def compute_losses(self, batch: Batch, rows: Rows, targets: Array) -> tuple[Metrics, Metrics]:
        state, encoder_metrics = self.backbone(batch.obs, rows, batch.catalog)
        values = self.slate_critic(state)
        terms, metrics = self.slate_critic.compute_losses(self, values, batch, rows, targets)
        terms["response"] = self.backbone.compute_response_loss(state, rows, batch)
        candidates = stop_gradient(self.embed_batch_items(batch, rows, "candidates"))
        item = _select_soft_item(self._compute_action(stop_gradient(state)), candidates)
        value = jnp.sum(stop_gradient(values.query[:, 0, ENGAGEMENT]) * item, -1)
        terms["actor"] = -value.mean() * (batch.step % POLICY_DELAY == 0)
        return terms, encoder_metrics | metrics
