"""RL-Rec and DQNRec: double deep Q-learning, with a conservative term that does the ranking."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from morec_jax.config import RLRecConfig
from morec_jax.features.transitions import Shard, gather_batch
from morec_jax.models.base import get_item_lookup
from morec_jax.models.gru4rec import GRU4Rec
from morec_jax.models.layers import next_item
from morec_jax.ops import losses
from morec_jax.ops.embeddings import gather
from morec_jax.types import ENGAGEMENT, Array, Batch, Metrics, Rows, Tables

ADVANTAGE_SCALE = 0.06  # reward for one unit of logit
NEXT_ACTION_COUNT = 256  # sampled items over which the next state's Q is maximised
TD_PARTS = 4  # one part of each batch gets the Bellman error, which takes two more encodings


class RLRec(GRU4Rec):
    """Q(s, i) = V(s) + ADVANTAGE_SCALE * f(s) . e_i, so that ranking by Q is one matmul."""

    config: RLRecConfig

    def setup(self) -> None:
        super().setup()
        self.value = nn.Dense(1, kernel_init=nn.initializers.zeros)
        self.log_reward_scale = self.param("log_reward_scale", nn.initializers.zeros, ())

    @nn.nowrap
    def gather_batch(self, data: Shard, index: jax.Array, key: jax.Array, step: Array) -> Batch:
        """Rotates the batch's parts through the leading rows, where next states are gathered."""
        index = jnp.roll(index, step % TD_PARTS * (len(index) // TD_PARTS))
        return gather_batch(data, index, key, step, self.config, 1 / TD_PARTS)

    def _compute_q(self, state: Array, logits: Array) -> jax.Array:
        # Stored per step, V is about as large as a reward for any gamma.
        return self.value(stop_gradient(state)) / (1 - self.config.gamma) + ADVANTAGE_SCALE * logits

    def _compute_next_q(self, batch: Batch, rows: Rows) -> jax.Array:
        """Q at step t+n for some of the candidates [R, NEXT_ACTION_COUNT]."""
        state, _ = self.history_encoder(batch.next_obs, rows)
        stride = -(-len(batch.candidates) // NEXT_ACTION_COUNT)
        candidates = self.embed_batch_items(batch, rows, "candidates")[::stride]
        return self._compute_q(state, state @ candidates.T)

    def compute_targets(self, batch: Batch, tables: Tables) -> tuple[Rows, jax.Array | None]:
        """The rows of the next state, and the target network's Q there."""
        if not self.config.gamma:
            return {}, None
        lookups = self.get_state_lookups(batch.next_obs, batch.catalog)
        lookups["candidates"] = get_item_lookup(batch.candidates, batch.catalog)
        rows = gather(tables, lookups)
        return rows, self._compute_next_q(batch, rows)

    def compute_losses(
        self, batch: Batch, rows: Rows, targets: tuple[Rows, Array | None]
    ) -> tuple[Metrics, Metrics]:
        state, _ = self.history_encoder(batch.obs, rows, batch.keys)
        logged, sampled = next_item.compute_logits(self, state, batch, rows)
        td_rows = slice(len(batch.discount))
        values = self._compute_q(state[td_rows], logged[td_rows])[:, 0]

        rewards, scale = batch.rewards[:, 0, ENGAGEMENT], jnp.exp(self.log_reward_scale)
        td_target = (rewards + batch.future[:, ENGAGEMENT])[td_rows] / scale
        next_rows, target_q = targets
        if target_q is not None:
            online_q = self._compute_next_q(batch, next_rows)
            td_target += batch.discount * losses.double_q(online_q, target_q)
        errors = optax.huber_loss(values, stop_gradient(td_target))
        terms = {
            "critic": jnp.mean(errors * batch.weight[td_rows, 0]),
            "cql": self.config.cql_weight * next_item.compute_cross_entropy(logged, sampled, batch),
            # Minimal where the scale is the rewards' root mean square, which it therefore tracks.
            "reward_scale": jnp.mean((rewards / scale) ** 2) / 2 + self.log_reward_scale,
        }
        return terms, {"q": values.mean()}
