"""Modules and losses that the slate actor-critic models share.

A model calls `nn.share_scope` on these modules, so their parameters lie at the top of its tree.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from morec_jax.config import ActorCriticConfig
from morec_jax.models.base import Model, State
from morec_jax.models.layers.hybrid_encoder import StateEncoder, topic_features, topic_shares
from morec_jax.models.layers.item_critic import ItemCritic, ItemHeads, ItemValues
from morec_jax.ops import losses
from morec_jax.types import (
    CLICK,
    ENGAGEMENT,
    WATCH_RATIO,
    Array,
    Batch,
    CatalogArrays,
    Metrics,
    Obs,
    Rows,
)

ALPHA_STEP_SCALE = 20.0  # log alpha is stored divided by this, which scales its Adam step
STATE_VALUE_WEIGHT = 0.01  # returns vary far more than one item's reward, and say less about items


def compute_future_return(batch: Batch, next_value: Array) -> jax.Array:
    """Eq. 18 beyond step t [B, 2], given the value of step t+n [R, 2]."""
    bootstrap = batch.discount[:, None] * next_value
    return jnp.asarray(batch.future).at[: len(bootstrap)].add(bootstrap)


class Backbone(nn.Module):
    """The hybrid state encoder, and the supervised head that regularises it."""

    config: ActorCriticConfig

    def setup(self) -> None:
        self.encoder = StateEncoder(self.config)
        self.response = ItemHeads(heads=2, scalars=1, hidden=())

    def __call__(self, obs: Obs, rows: Rows, catalog: CatalogArrays) -> tuple[State, Metrics]:
        user, metrics = self.encoder(obs, rows)
        return State(user, topic_features(obs, catalog)), metrics

    def compute_response_loss(self, state: State, rows: Rows, batch: Batch) -> jax.Array:
        """Cross-entropy of each shown item's click and watch ratio."""
        shares = topic_shares(batch.slate, batch.catalog, state.topics.shape[1])
        slate = jnp.concatenate([rows["slate"], shares], -1)
        queries, offsets = self.response(*state)
        logits = (jnp.einsum("bhe,bke->bhk", queries, slate) + offsets).swapaxes(1, 2)
        labels = batch.feedback[..., CLICK : WATCH_RATIO + 1]
        errors = optax.sigmoid_binary_cross_entropy(logits, labels).sum(-1)
        return jnp.sum(errors * (batch.slate >= 0), -1).mean()


class SlateCritic(nn.Module):
    """The twin per-item critics, with their TD target and losses."""

    config: ActorCriticConfig

    def setup(self) -> None:
        self.critic = ItemCritic()
        self.topic_hint = self.param("topic_hint", nn.initializers.zeros, (2, 1))
        self.position = self.param("position", nn.initializers.zeros, (2, self.config.slate_size))

    def __call__(self, state: State) -> ItemValues:
        return self.critic(*state)

    def compute_td_target(
        self, values: ItemValues, mean_item: Array, bonus: Array, batch: Batch
    ) -> jax.Array:
        """Eq. 18 beyond step t [B, 2], given the mean vector [R, E] of the items that the policy
        would show next, and its entropy bonus per item [R, 1]."""
        per_item = values.of_items(mean_item[:, None])[..., 0]
        size = batch.next_size[:, None]
        value = jnp.min(values.state + size[..., None] * per_item, 1) + size * bonus
        return compute_future_return(batch, value)

    def compute_losses(
        self, model: Model, values: ItemValues, batch: Batch, rows: Rows, future: Array
    ) -> tuple[Metrics, Metrics]:
        """Eq. 13, 19 and 20 for the `values` of the batch's states, and metrics."""
        slate, is_shown = model.embed_batch_items(batch, rows, "slate"), batch.slate >= 0
        earlier, others = batch.repeats[:, None, None, :, 0], batch.repeats[:, None, None, :, 1]
        logged = values.of_items(slate) - values.repeat_cost[..., None] * earlier
        td_target = losses.item_targets(
            batch.rewards, is_shown, future, stop_gradient(values.state.mean(1))
        )
        # Two nuisance terms explain rewards but are no part of an item's value: its position, and
        # its topic's count in the slate, which reveals what the logging policy knew of the user.
        position = self.position - self.position.mean(-1, keepdims=True)
        residuals = logged + position + self.topic_hint * others - td_target.swapaxes(1, 2)[:, None]
        terms = {
            "critic": jnp.sum(residuals**2 * batch.weight[:, None, None], (2, 3)).mean(),
            "state_value": STATE_VALUE_WEIGHT * jnp.mean((values.state - future[:, None]) ** 2),
        }
        # Where all rows are positives, only the penalty on unseen items can rank anything.
        if cql_weight := max(self.config.cql_weight, 0 if model.spec.has_negatives else 1):
            query = values.query[:, :, ENGAGEMENT]
            gap = losses.conservative_gap(
                jnp.einsum("btd,bkd->btk", query, slate),
                query @ model.embed_batch_items(batch, rows, "candidates").T,
            )
            terms["cql"] = cql_weight * jnp.sum(gap * is_shown[:, None], -1).mean()
        slate_value = values.state + jnp.sum(logged * is_shown[:, None, None], -1)
        return terms, {
            "q": slate_value[..., ENGAGEMENT].mean(),
            "effective_sample_share": losses.effective_sample_share(batch.weight, is_shown),
        }
