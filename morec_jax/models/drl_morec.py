"""The default model: soft actor-critic over items, trading engagement against retention."""

import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from morec_jax.config import DRLMorecConfig
from morec_jax.models.base import Model, State
from morec_jax.models.layers.actor_critic import ALPHA_STEP_SCALE, Backbone, SlateCritic
from morec_jax.models.layers.item_critic import ItemValues
from morec_jax.ops import losses
from morec_jax.types import ENGAGEMENT, Array, Batch, CatalogArrays, Metrics, Obs, Rows, Tables

KNOT_COUNT = 4  # log alpha and the lift are piecewise linear in the retention coefficient
LIFT_STEP_SCALE = 10.0
INITIAL_LOG_ALPHA, MIN_LOG_ALPHA = -4.0, -12.0


def _interpolate_knots(knots: Array, coefficient: Array) -> jax.Array:
    """As `jnp.interp`, whose gradient is a scatter that a GPU runs one example at a time."""
    distance = jnp.abs(coefficient[:, None] * (len(knots) - 1) - jnp.arange(len(knots)))
    return jnp.sum(nn.relu(1 - distance) * knots, -1)


class DRLMorec(Model):
    """A slot's value is linear in the item's vector, so the policy that minimises Eq. 14 is known:
    softmax(q / alpha) over the items left. The actor is that formula, and needs no network."""

    config: DRLMorecConfig
    is_stochastic: ClassVar[bool] = True
    reads_retention_coefficient: ClassVar[bool] = True

    def setup(self) -> None:
        self.backbone, self.slate_critic = Backbone(self.config), SlateCritic(self.config)
        nn.share_scope(self, self.backbone)
        nn.share_scope(self, self.slate_critic)
        self.alpha_knots = self.param("alpha", nn.initializers.zeros, (KNOT_COUNT,))
        self.lift_knots = self.param("lift", nn.initializers.zeros, (KNOT_COUNT,))

    def encode_state(self, obs: Obs, rows: Rows, catalog: CatalogArrays) -> State:
        return self.backbone(obs, rows, catalog)[0]

    def compute_log_alpha(self, coefficient: Array) -> jax.Array:
        learned = ALPHA_STEP_SCALE * _interpolate_knots(self.alpha_knots, coefficient)
        return jnp.maximum(INITIAL_LOG_ALPHA + learned, MIN_LOG_ALPHA)

    def _compute_lift(self, coefficient: Array) -> jax.Array:
        """The policy's mean reward over the log's."""
        return 1 + LIFT_STEP_SCALE * _interpolate_knots(self.lift_knots, coefficient)

    def compute_queries(self, state: State, coefficient: Array, keys: Array | None) -> jax.Array:
        query = self.slate_critic(state).blend(coefficient).query
        return (query * jnp.exp(-self.compute_log_alpha(coefficient))[:, None])[:, None]

    def compute_repeat_penalty(self, state: State, coefficient: Array) -> jax.Array:
        # A repeat costs when both items are consumed, and the policy's are more often consumed.
        lift = jnp.maximum(self._compute_lift(coefficient), 1)
        cost = self.slate_critic(state).blend(coefficient).repeat_cost
        return cost * lift**2 * jnp.exp(-self.compute_log_alpha(coefficient))

    def score_items(self, state: State, coefficient: Array, items: Array) -> jax.Array:
        blended = self.slate_critic(state).blend(coefficient)
        return jnp.einsum("be,bse->bs", blended.query, items) + blended.offset[:, None]

    def _compute_policy(
        self, values: ItemValues, coefficient: Array, candidates: Array
    ) -> tuple[Array, Array]:
        """One slot's probabilities over the candidates [B, M], and its entropy above target [B]."""
        inverse_alpha = jnp.exp(-self.compute_log_alpha(coefficient))[:, None]
        log_probs = jax.nn.log_softmax(
            values.blend(coefficient).query @ candidates.T * inverse_alpha
        )
        entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, -1)
        return jnp.exp(log_probs), entropy - self.config.entropy_share * math.log(len(candidates))

    def compute_targets(self, batch: Batch, tables: Tables) -> jax.Array:
        """Eq. 12 and 18 under the policy at the configured `retention_weight`."""
        state, candidates = self.encode_next_state(batch, tables)
        coefficient = jnp.full(
            len(state.user), self.config.retention_weight * batch.max_coefficient
        )
        values = self.slate_critic(state)
        probabilities, surplus = self._compute_policy(values, coefficient, candidates)
        # Measured from its target, the entropy bonus does not reward a session for its length.
        bonus = (jnp.exp(self.compute_log_alpha(coefficient)) * surplus)[:, None]
        return self.slate_critic.compute_td_target(values, probabilities @ candidates, bonus, batch)

    def compute_losses(self, batch: Batch, rows: Rows, targets: Array) -> tuple[Metrics, Metrics]:
        state, encoder_metrics = self.backbone(batch.obs, rows, batch.catalog)
        values = self.slate_critic(state)
        terms, metrics = self.slate_critic.compute_losses(self, values, batch, rows, targets)
        terms["response"] = self.backbone.compute_response_loss(state, rows, batch)

        coefficient = batch.max_coefficient * jax.vmap(jax.random.uniform)(batch.keys)
        log_alpha, lift = self.compute_log_alpha(coefficient), self._compute_lift(coefficient)
        values, candidates = stop_gradient(
            (values, self.embed_batch_items(batch, rows, "candidates"))
        )
        probabilities, surplus = stop_gradient(
            self._compute_policy(values, coefficient, candidates)
        )
        chosen = values.of_items((probabilities @ candidates)[:, None])[:, :, ENGAGEMENT]
        logged = jnp.sum(batch.rewards[..., ENGAGEMENT], -1) / jnp.sum(batch.slate >= 0, -1)
        # This gradient vanishes where lift = mean chosen reward / mean logged reward.
        terms["lift"] = jnp.mean(lift * stop_gradient(lift * logged - chosen.mean((1, 2))))
        terms["alpha"] = losses.temperature_loss(log_alpha, surplus, 0)
        entropy = jnp.mean(surplus) + self.config.entropy_share * math.log(len(batch.candidates))
        metrics |= {"alpha": jnp.exp(log_alpha).mean(), "entropy": entropy, "lift": lift.mean()}
        return terms, encoder_metrics | metrics
