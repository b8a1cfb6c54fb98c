"""The paper's model: a Gaussian actor, and twin critics on the pooled slate (Eq. 9-15, 18-20)."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from morec_jax.config import ActorCriticConfig
from morec_jax.models.base import Model, State
from morec_jax.models.layers.actor_critic import ALPHA_STEP_SCALE, Backbone, compute_future_return
from morec_jax.models.layers.common import MLP, twin
from morec_jax.ops import losses
from morec_jax.types import Array, Batch, CatalogArrays, Metrics, Obs, Rows, Tables

GUMBEL_TEMPERATURE = 0.5
SATURATION_WEIGHT = 0.02  # without it the softmax saturates on a few items before Q is learned
UNIFORM_SLATES = 4  # in CQL's log-sum-exp, beside the policy's slate and the logged one
INITIAL_LOG_ALPHA, MIN_LOG_ALPHA = -10.0, -20.0
INITIAL_LOG_VARIANCE = -4.8  # an entropy of -1 per dimension, the target
QUERY_SCALE = 10.0  # item vectors are short, so a useful query is long


def _compute_q(critic: nn.Module, state: Array, slates: Array) -> jax.Array:
    """States [B, D] and pooled slates [B, S, D] -> [2, B, S]."""
    states = jnp.broadcast_to(state[:, None], slates.shape)
    slates = QUERY_SCALE * slates
    return critic(jnp.concatenate([states, slates, states * slates], -1))[..., 0]


class SlateSAC(Model):
    config: ActorCriticConfig
    is_stochastic: ClassVar[bool] = True

    def setup(self) -> None:
        self.backbone = Backbone(self.config)
        nn.share_scope(self, self.backbone)
        width = self.config.width
        self.topic_input = nn.Dense(width)
        self.mean = MLP((width,) * 3, output_scale=0.1)
        self.log_variance = MLP((width,) * 3, output_scale=0.1)
        self.critic = twin(MLP)((width, width, width, 1))
        self.alpha = self.param("alpha", nn.initializers.zeros, ())

    def encode_state(self, obs: Obs, rows: Rows, catalog: CatalogArrays) -> State:
        return self._encode_with_metrics(obs, rows, catalog)[0]

    def _encode_with_metrics(
        self, obs: Obs, rows: Rows, catalog: CatalogArrays
    ) -> tuple[State, Metrics]:
        """This model's networks read one vector, so the topic features are projected into it."""
        (user, topics), metrics = self.backbone(obs, rows, catalog)
        return State(user + self.topic_input(topics.reshape(len(user), -1)), topics), metrics

    def _sample_queries(self, state: Array, keys: Array, slots: int) -> tuple[Array, Array]:
        """Eq. 9-10: a query per slot [B, K, D] and its log-density [B, K]."""
        noise = jax.vmap(lambda key: jax.random.normal(key, (slots, state.shape[-1])))(keys)
        log_variance = INITIAL_LOG_VARIANCE + 4 * jnp.tanh(self.log_variance(state) / 4)
        return losses.gaussian_sample(QUERY_SCALE * self.mean(state), log_variance, noise)

    @nn.nowrap
    def embed_items(self, items: Array, embeddings: Array, catalog: CatalogArrays) -> jax.Array:
        """The paper's items are their embeddings alone."""
        return jnp.asarray(embeddings)

    def compute_queries(self, state: State, coefficient: Array, keys: Array | None) -> jax.Array:
        if keys is None:
            return QUERY_SCALE * self.mean(state.user)[:, None]
        return jnp.asarray(self._sample_queries(state.user, keys, 1)[0])

    def _sample_slate(
        self, state: Array, candidates: Array, size: Array, keys: Array
    ) -> tuple[jax.Array, jax.Array]:
        """Eq. 11: a pooled slate of `size` real items [B, D], and the log-density per slot [B]."""
        slots = self.config.slate_size
        noise_keys, gumbel_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        queries, log_density = self._sample_queries(state, noise_keys, slots)
        gumbel = jax.vmap(lambda key: jax.random.gumbel(key, (slots, len(candidates))))(gumbel_keys)
        choices = losses.gumbel_softmax(queries @ candidates.T, gumbel, GUMBEL_TEMPERATURE)
        filled = jnp.arange(slots) < size[:, None]
        return jnp.sum(choices * filled[..., None], 1) @ candidates / slots, jnp.mean(
            log_density, 1
        )

    def _compute_log_alpha(self) -> jax.Array:
        return jnp.maximum(INITIAL_LOG_ALPHA + ALPHA_STEP_SCALE * self.alpha, MIN_LOG_ALPHA)

    def compute_targets(self, batch: Batch, tables: Tables) -> jax.Array:
        """Eq. 18 with Eq. 12's entropy term: [B]."""
        (state, _), candidates = self.encode_next_state(batch, tables)
        keys = jax.vmap(jax.random.fold_in, (0, None))(batch.keys[: len(state)], 1)
        slate, log_density = self._sample_slate(state, candidates, batch.next_size, keys)
        value = _compute_q(self.critic, state, slate[:, None])[..., 0].min(0)
        soft_value = value - jnp.exp(self._compute_log_alpha()) * log_density
        future = compute_future_return(batch, soft_value[:, None] * jnp.array([1, 0]))
        return jnp.sum(batch.rewards.sum(1) + future, -1)

    def compute_losses(self, batch: Batch, rows: Rows, targets: Array) -> tuple[Metrics, Metrics]:
        config = self.config
        full_state, metrics = self._encode_with_metrics(batch.obs, rows, batch.catalog)
        state = full_state.user
        shown, candidates = batch.slate >= 0, rows["candidates"]
        size = shown.sum(-1)
        chosen, log_density = self._sample_slate(
            stop_gradient(state), stop_gradient(candidates), size, batch.keys
        )
        shape = (UNIFORM_SLATES, config.slate_size)
        picks = jax.vmap(lambda key: jax.random.randint(key, shape, 0, len(candidates)))(batch.keys)
        uniform = jnp.sum(candidates[picks] * shown[:, None, :, None], 2) / config.slate_size
        logged = rows["slate"].mean(1, keepdims=True)
        slates = jnp.concatenate([logged, stop_gradient(chosen)[:, None], uniform], 1)
        values = _compute_q(self.critic, state, slates)

        critic, variables = self.critic.unbind()
        fixed_critic = critic.bind(stop_gradient(variables))
        chosen_value = _compute_q(fixed_critic, stop_gradient(state), chosen[:, None])[..., 0].min(
            0
        )
        alpha = stop_gradient(jnp.exp(self._compute_log_alpha()))
        gap = losses.conservative_gap(values[..., :1], values[..., 1:])
        logits = QUERY_SCALE * self.mean(stop_gradient(state)) @ stop_gradient(candidates).T
        terms = {
            "critic": jnp.mean(batch.weight.sum(-1) / size * (values[..., 0] - targets) ** 2),
            "cql": config.cql_weight * gap.mean(),
            "response": self.backbone.compute_response_loss(full_state, rows, batch),
            "actor": jnp.mean(alpha * log_density - chosen_value),
            "saturation": SATURATION_WEIGHT * jnp.var(logits, -1).mean(),
            "alpha": losses.temperature_loss(
                self._compute_log_alpha(), -log_density, -config.width
            ),
        }
        return terms, metrics | {
            "q": values[..., 0].mean(),
            "effective_sample_share": losses.effective_sample_share(batch.weight, shown),
            "alpha": alpha,
            "entropy": -log_density.mean(),
        }
