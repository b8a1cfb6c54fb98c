"""HybridStateNet (section 3.2): a pure function from gathered rows to the state."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph

from morec_jax.config import HybridEncoderConfig
from morec_jax.models.layers.transformer import SequenceEncoder
from morec_jax.ops.embeddings import take_rows
from morec_jax.types import CLICK, Array, CatalogArrays, Metrics, Obs, Rows

CONTEXT_WIDTH = 16


class StateEncoder(nn.Module):
    config: HybridEncoderConfig

    @nn.compact
    def __call__(self, obs: Obs, rows: Rows) -> tuple[jax.Array, Metrics]:
        """The gated interests (Eq. 7-8) plus the projected profile and context (Eq. 1): [B, D]."""
        config, metrics = self.config, {}
        interest = SequenceEncoder(config.layers, config.heads, name="sequence")(
            rows["history"], obs.feedback, obs.history >= 0
        )
        if config.graph:
            co_users = jnp.maximum(jnp.sum(obs.co_users >= 0, -1, keepdims=True), 1)
            long_term = GraphSAGE(name="graph")(
                rows["neighbours"], rows["co_users"] / co_users, obs.neighbours >= 0
            )
            long_term = nn.RMSNorm(epsilon=1e-3, name="graph_norm")(long_term)
            fused = nn.Dense(config.width, name="fuse")(jnp.concatenate([interest, long_term], -1))
            if config.gate:
                gate = nn.sigmoid(fused)
                fused = gate * interest + (1 - gate) * long_term
                metrics["gate"] = gate.mean()
            interest = fused
        context = nn.relu(nn.Dense(CONTEXT_WIDTH, name="context")(obs.context))
        static = jnp.concatenate([rows["profile"], context], -1)
        return interest + nn.Dense(config.width, name="static")(static), metrics


class GraphSAGE(nn.Module):
    """Each user is a node, and each sampled item an edge into it that carries the item's state."""

    @nn.compact
    def __call__(self, items: Array, co_user_means: Array, mask: Array) -> jax.Array:
        """items and their users' mean [B, n, D], mask [B, n] -> [B, D]; 0 without neighbours."""
        batch, fan_out, width = items.shape
        item_layer, user_layer = nn.Dense(width), nn.Dense(width)
        degree = mask.sum(-1, keepdims=True)
        share = (mask / jnp.maximum(degree, 1)).reshape(-1, 1)
        receivers = jnp.repeat(jnp.arange(batch), fan_out)
        graph = jraph.GraphsTuple(
            nodes=degree > 0,
            edges=(items + co_user_means).reshape(-1, width),
            senders=receivers,
            receivers=receivers,
            globals=None,
            n_node=jnp.array([batch]),
            n_edge=jnp.array([batch * fan_out]),
        )
        network = jraph.GraphNetwork(
            update_edge_fn=lambda edges, *_: nn.relu(item_layer(edges)),
            # Every node has `fan_out` edges in a row, so the mean needs no scatter.
            aggregate_edges_for_nodes_fn=lambda edges, *_: (
                (edges * share).reshape(batch, fan_out, width).sum(1)
            ),
            update_node_fn=lambda has_edges, _, mean, __: has_edges * nn.relu(user_layer(mean)),
        )
        # The residual path keeps the result in the items' own space.
        return jnp.sum(items * share.reshape(batch, fan_out, 1), 1) + 0.3 * network(graph).nodes


HALF_LIFE = 7  # events


def topic_shares(items: Array, catalog: CatalogArrays, count: int) -> jax.Array:
    """Items [...] -> [..., count], adding up to 1 for an item that has a topic."""
    topics = take_rows(catalog.topics, items, -1)
    members = sum(topics[..., tag, None] == jnp.arange(count) for tag in range(topics.shape[-1]))
    return members / jnp.maximum(jnp.sum(topics >= 0, -1, keepdims=True), 1)


def topic_features(obs: Obs, catalog: CatalogArrays) -> jax.Array:
    """[B, C, 6]: the long memory of each topic, and how much it was lately shown and clicked."""
    length = obs.history.shape[1]
    recency = 0.5 ** (jnp.arange(length)[::-1] / HALF_LIFE)
    clicked = obs.feedback[..., CLICK]
    weights = jnp.stack([jnp.broadcast_to(recency, clicked.shape), clicked * recency, clicked], 1)
    recent = (weights @ topic_shares(obs.history, catalog, obs.topics.shape[1])).swapaxes(1, 2)
    return jnp.concatenate([obs.topics, jnp.log1p(recent), jnp.minimum(recent[..., 2:], 1)], -1)
