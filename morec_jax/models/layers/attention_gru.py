"""RL-Rec's state (its section 3.2): a GRU over the history, and attention over the GRU's states."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from morec_jax.config import GRUConfig
from morec_jax.models.layers.common import ColumnDense, dropout
from morec_jax.models.layers.transformer import MASKED
from morec_jax.types import CLICK, Array, Obs, Rows

START_RECENCY = 0.15  # what an event's attention logit first loses for each later event
W_A_SPEED = 0.25  # any faster, and it overfits short histories
STATE_DROPOUT, EVENT_DROPOUT = 0.22, 0.12  # the latest event is never dropped
NEGATIVE_EVENT_SCALE = -0.3  # an item that was shown and not taken counts against similar ones


class GRU(nn.Module):
    """The inputs of all steps are projected at once, which leaves one matrix product a step."""

    @nn.compact
    def __call__(self, x: Array, mask: Array) -> jax.Array:
        """x [L, B, D], mask [L, B] -> h [L, B, D]. A masked step keeps the state."""
        width = x.shape[-1]
        # A matrix for each gate: on a CPU, slices of one large product are not vectorised.
        gates = ("reset", "update", "new")
        recurrent = [
            self.param(gate, nn.initializers.orthogonal(), (width, width)) for gate in gates
        ]
        flat = x.reshape(-1, width)
        projected = [nn.Dense(width, name=f"{gate}_input")(flat).reshape(x.shape) for gate in gates]

        def step(h: jax.Array, inputs: tuple[Array, ...]) -> tuple[jax.Array, jax.Array]:
            x_r, x_z, x_n, is_event = inputs
            h_r, h_z, h_n = (h @ matrix for matrix in recurrent)
            proposal = jnp.tanh(x_n + nn.sigmoid(x_r + h_r) * h_n)
            h += is_event[:, None] * nn.sigmoid(x_z + h_z) * (proposal - h)
            return h, h

        return jax.lax.scan(step, jnp.zeros_like(x[0]), (*projected, mask.astype(x.dtype)))[1]


class AttentionGRU(nn.Module):
    """With neither recurrence nor attention, it is the history's mean."""

    recurrence: bool
    attention: bool

    @nn.compact
    def __call__(self, x: Array, mask: Array) -> tuple[jax.Array, jax.Array]:
        """x [L, B, D], mask [L, B] -> s_t [B, D] and the weights alpha [B, L]."""
        length, _, width = x.shape
        # The residual path keeps each state near its item, so "more of this" needs no learning.
        h = x + GRU()(x, mask) if self.recurrence else x
        last = h[-1] * mask[-1, :, None]
        if self.recurrence and not self.attention:
            return last, jnp.zeros(mask.T.shape).at[:, -1].set(mask[-1])
        h, logits = h.swapaxes(0, 1), jnp.zeros(())
        if self.attention:
            probe = nn.Dense(width, use_bias=False, kernel_init=nn.initializers.zeros, name="W_a")
            recency = self.param("recency", lambda _: -START_RECENCY * jnp.arange(length)[::-1])
            logits = jnp.einsum("bld,bd->bl", h, probe(last)) * W_A_SPEED / width + recency
        weights = jax.nn.softmax(jnp.where(mask.T, logits, MASKED)) * mask.T
        return jnp.einsum("bl,bld->bd", weights, h), weights


def _derive_keys(keys: Array | None) -> jax.Array | None:
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, 1)


class HistoryEncoder(nn.Module):
    """From a history's items, feedback and text to the state. A model shares its scope."""

    config: GRUConfig

    def setup(self) -> None:
        self.encoder = AttentionGRU(self.config.recurrence, self.config.attention)
        self.input_norm, self.state_norm = nn.LayerNorm(), nn.LayerNorm()
        self.event_input = ColumnDense(self.config.width)
        self.context = nn.Dense(self.config.width, kernel_init=nn.initializers.zeros)

    def __call__(self, obs: Obs, rows: Rows, keys: Array | None = None) -> tuple[Array, Array]:
        """The state [B, D] and the attention weights [B, L]. `keys` [B] enable dropout."""
        x = self.input_norm(rows["history"].swapaxes(0, 1))
        x *= jnp.where(obs.feedback[..., CLICK].T > 0, 1, NEGATIVE_EVENT_SCALE)[..., None]
        if self.config.inputs != "ids":
            signals = 2 * jnp.concatenate([obs.feedback, obs.details], -1).T - 1
            x += self.event_input(signals.reshape(len(signals), -1)).reshape(x.shape)
        mask = obs.history >= 0
        if keys is not None:
            mask &= (dropout(mask, EVENT_DROPOUT, _derive_keys(keys)) > 0).at[:, -1].set(True)
        state, weights = self.encoder(dropout(x, self.config.dropout, keys, axis=1), mask.T)
        if self.config.inputs != "ids":
            state += self.context(obs.context)
        state_keys = _derive_keys(_derive_keys(keys))
        return dropout(self.state_norm(state), STATE_DROPOUT, state_keys), weights
