"""The encoder against the paper's equations, written out plainly in NumPy."""

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from morec_jax.config import HybridEncoderConfig
from morec_jax.models.layers.hybrid_encoder import StateEncoder
from morec_jax.types import Obs

B, L, D, N, M = 4, 5, 8, 3, 2


def dense(p, x):
    return x @ p["kernel"] + p["bias"]


def relu(x):
    return np.maximum(x, 0)


def sequence_reference(p, items, feedback, mask, layers):
    x = items * (1 + feedback @ p["feedback_gain"]) + feedback @ p["feedback_shift"]
    summary = x.sum(0) / max(mask.sum(), 1)
    if layers:
        x = x + p["positions"]
        for layer in range(layers):  # Eq. 4
            w, attended = p[f"SelfAttention_{layer}"], 0
            for query, key, value, output in zip(
                w["query"], w["key"], w["value"], w["output"], strict=True
            ):
                logits = (x @ query) @ (x @ key).T / np.sqrt(query.shape[1])
                attended += softmax(np.where(mask, logits, -1e9), 1) @ (x @ value) @ output.T
            x = x + attended
        summary = x[-1]
    y = dense(p["MLP_0"]["Dense_1"], relu(dense(p["MLP_0"]["Dense_0"], summary)))  # Eq. 5
    return (y - y.mean()) / np.sqrt(y.var() + 1e-3) * p["LayerNorm_0"]["scale"] + p["LayerNorm_0"][
        "bias"
    ]


def graph_reference(p, items, co_user_sums, neighbours, co_users):
    messages = [
        relu(dense(p["Dense_0"], item + total / max(np.sum(users >= 0), 1)))  # Eq. 6
        for item, total, id_, users in zip(items, co_user_sums, neighbours, co_users, strict=True)
        if id_ >= 0
    ]
    if not messages:
        return np.zeros(D)
    return items[neighbours >= 0].mean(0) + 0.3 * relu(dense(p["Dense_1"], np.mean(messages, 0)))


@pytest.mark.parametrize(("layers", "gate"), [(0, True), (1, True), (2, True), (3, False)])
def test_state_matches_equations_4_to_8(layers, gate):
    random = np.random.default_rng(layers)

    def normal(*shape):
        return random.normal(0, 0.5, shape).astype(np.float32)

    known = np.arange(L) >= np.array([0, 2, 4, L])[:, None]  # the last user has no history at all
    obs = Obs(
        history=np.where(known, 1, -1),
        feedback=normal(B, L, 3) * known[..., None],
        neighbours=np.where(np.arange(N) < np.array([3, 2, 1, 0])[:, None], 1, -1),
        co_users=random.integers(-1, 2, (B, N, M)),
        profile=np.zeros((B, 1), int),
        details=None,
        user=None,
        topics=None,
        context=normal(B, 6),
    )
    rows = {
        "history": normal(B, L, D) * known[..., None],
        "neighbours": normal(B, N, D),
        "co_users": normal(B, N, D),
        "profile": normal(B, 4),
    }
    encoder = StateEncoder(HybridEncoderConfig(width=D, layers=layers, gate=gate))
    shapes = jax.eval_shape(encoder.init, jax.random.key(0), obs, rows)
    variables = jax.tree.map(lambda leaf: normal(*leaf.shape), shapes)
    with jax.default_matmul_precision("highest"):
        states, _ = jax.jit(encoder.apply)(variables, obs, rows)

    p = variables["params"]
    for b in range(B):
        short = sequence_reference(
            p["sequence"], rows["history"][b], obs.feedback[b], known[b], layers
        )
        long = graph_reference(
            p["graph"],
            rows["neighbours"][b],
            rows["co_users"][b],
            obs.neighbours[b],
            obs.co_users[b],
        )
        long = long / np.sqrt(np.mean(long**2) + 1e-3) * p["graph_norm"]["scale"]
        fused = dense(p["fuse"], np.r_[short, long])
        if gate:
            fused = expit(fused) * short + (1 - expit(fused)) * long  # Eq. 7-8
        static = np.r_[rows["profile"][b], relu(dense(p["context"], obs.context[b]))]
        np.testing.assert_allclose(states[b], fused + dense(p["static"], static), atol=2e-4)
