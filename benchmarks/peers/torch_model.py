"""The default model's losses in PyTorch, on parameters with the same names and shapes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from morec_jax.config import DRLMorecConfig
from morec_jax.models import drl_morec
from morec_jax.models.layers.actor_critic import ALPHA_STEP_SCALE, STATE_VALUE_WEIGHT, TOPIC_SPEED
from morec_jax.models.layers.hybrid_encoder import HALF_LIFE

Tree = dict[str, Any]


def _dense(p: Tree, x: Tensor) -> Tensor:
    if p["kernel"].dim() == 3:  # twins
        return torch.baddbmm(p["bias"][:, None], x.expand(2, -1, -1), p["kernel"])
    return F.linear(x, p["kernel"].T, p["bias"])


def _mlp(p: Tree, x: Tensor) -> Tensor:
    for number in range(len(p)):
        x = _dense(p[f"Dense_{number}"], F.relu(x) if number else x)
    return x


def _attend(p: Tree, queries: Tensor, x: Tensor, bias: Tensor) -> Tensor:
    """A standard layer, on PyTorch's fused attention."""
    heads, width, _ = p["query"].shape
    weights = {name: w.transpose(0, 1).reshape(width, width) for name, w in p.items()}
    q, k, v = (
        (source @ weights[name]).unflatten(-1, (heads, -1)).transpose(1, 2)
        for name, source in (("query", queries), ("key", x), ("value", x))
    )
    attended = F.scaled_dot_product_attention(q, k, v, bias[:, None, None])
    return queries + attended.transpose(1, 2).flatten(2) @ weights["output"].T


def _standard_attention(lower: Tree, top: Tree, x: Tensor, bias: Tensor) -> Tensor:
    x = _attend(lower, x, x, bias)
    return _attend(top, x[:, -1:], x, bias)[:, 0]


def _folded_attention(lower: Tree, top: Tree, x: Tensor, bias: Tensor) -> Tensor:
    """The algebra of `morec_jax.models.layers.transformer.last_position`."""
    batch, length, width = x.shape

    def fold(p: Tree) -> tuple[Tensor, Tensor]:
        probes = (p["query"] @ p["key"].mT).transpose(0, 1).flatten(1)
        return probes * p["key"].shape[-1] ** -0.5, (p["value"] @ p["output"].mT).flatten(0, 1)

    (probes, carriers), (top_probes, top_carriers) = fold(lower), fold(top)
    attention = torch.baddbmm(bias[:, None], (x @ probes).view(batch, -1, width), x.mT).softmax(-1)
    stay = torch.eye(length, device=x.device).expand(batch, -1, -1)
    routes = torch.cat([stay, attention.view(batch, length, -1)], -1)
    carriers = torch.cat([torch.eye(width, device=x.device), carriers])

    def read(weights: Tensor) -> Tensor:
        return (weights.reshape(batch, -1, length) @ x).view(batch, weights.shape[1], -1) @ carriers

    last = read(routes[:, -1:])[:, 0]
    probed = (last @ top_probes).view(batch, -1, width) @ carriers.T
    along = (probed.view(batch, -1, width) @ x.mT).view(batch, probed.shape[1], -1)
    weights = torch.baddbmm(bias[:, None], along, routes.mT).softmax(-1)
    return last + read(weights @ routes).flatten(1) @ top_carriers


ATTENTION = {"standard": _standard_attention, "folded": _folded_attention}


def _encode(p: Tree, obs: Tree, rows: Tree, attention: str) -> tuple[Tensor, Tensor]:
    s, feedback = p["sequence"], obs["feedback"]
    x = rows["history"] * (1 + feedback @ s["feedback_gain"]) + feedback @ s["feedback_shift"]
    bias = (obs["history"] < 0) * -1e4
    last = ATTENTION[attention](
        s["SelfAttention_0"], s["SelfAttention_1"], x + s["positions"], bias
    )
    norm = s["LayerNorm_0"]
    short = F.layer_norm(_mlp(s["MLP_0"], last), last.shape[1:], norm["scale"], norm["bias"], 1e-3)

    known = obs["neighbours"] >= 0
    share = (known / known.sum(1, keepdim=True).clamp(min=1))[:, None]
    co_users = rows["co_users"] / (obs["co_users"] >= 0).sum(-1, keepdim=True).clamp(min=1)
    messages = F.relu(_dense(p["graph"]["Dense_0"], rows["neighbours"] + co_users))
    pooled = F.relu(_dense(p["graph"]["Dense_1"], (share @ messages)[:, 0]))
    long = (share @ rows["neighbours"])[:, 0] + 0.3 * known.any(1, keepdim=True) * pooled
    long = F.rms_norm(long, long.shape[1:], p["graph_norm"]["scale"], 1e-3)

    gate = _dense(p["fuse"], torch.cat([short, long], -1)).sigmoid()
    static = torch.cat([rows["profile"], F.relu(_dense(p["context"], obs["context"]))], -1)
    clicked = feedback[..., 0]
    recency = 0.5 ** (torch.arange(x.shape[1] - 1, -1, -1, device=x.device) / HALF_LIFE)
    weights = torch.stack([recency.expand_as(clicked), clicked * recency, clicked], 1)
    recent = (weights @ obs["history_topics"]).mT
    topics = torch.cat([obs["topics"], recent.log1p(), recent[..., 2:].clamp(max=1)], -1)
    return torch.lerp(long, short, gate) + _dense(p["static"], static), topics


def _heads(p: Tree, user: Tensor, topics: Tensor) -> tuple[Tensor, Tensor]:
    """Queries and scalars with one axis for all twins and heads: [B, heads, ...]."""
    (batch, width), features = user.shape, topics.shape[-1]
    direct, shared = p["direct"].view(-1, width), p["topic"].view(-1, features)
    outputs = _mlp(p["MLP_0"], user).movedim(-2, 0).reshape(batch, len(direct), -1)
    query, weights, scalars = outputs.tensor_split([width, width + features], -1)
    by_topic = (0.3 * weights + TOPIC_SPEED * shared) @ topics.mT
    return torch.cat([query + direct * user[:, None], by_topic], -1), scalars


def _along_dial(knots: Tensor, mix: Tensor) -> Tensor:
    places = torch.arange(len(knots), device=mix.device)
    return F.relu(1 - (mix[:, None] * (len(knots) - 1) - places).abs()) @ knots


def _policy(
    p: Tree, query: Tensor, mix: Tensor, candidates: Tensor, share: float
) -> tuple[Tensor, ...]:
    """The policy's mean item, its entropy above target, and log alpha."""
    log_alpha = drl_morec.INITIAL_LOG_ALPHA + ALPHA_STEP_SCALE * _along_dial(p["alpha"], mix)
    with torch.no_grad():
        engagement, retention = query.unflatten(1, (2, 2)).mean(1).unbind(1)
        blended = torch.lerp(engagement, retention, mix[:, None])
        log_p = (blended * (-log_alpha[:, None]).exp() @ candidates.T).log_softmax(-1)
        law = log_p.exp()
        surplus = -(law * log_p).sum(-1) - share * math.log(len(candidates))
        return law @ candidates, surplus, log_alpha


def losses(
    params: Tree, target: Tree, batch: Tree, rows: Tree, settings: DRLMorecConfig, attention: str
) -> Tree:
    """As `ItemSAC.targets` and `ItemSAC.loss`."""
    slate = torch.cat([rows["slate"], batch["slate_topics"]], -1)
    candidates = torch.cat([rows["candidates"], batch["candidate_topics"]], -1)
    with torch.no_grad():
        ahead = _encode(target["encoder"], batch["next_obs"], rows["next"], attention)
        query, scalars = _heads(target["critic"]["VmapItemHeads_0"], *ahead)
        mix = (
            torch.ones_like(batch["discount"])
            * settings.retention_weight
            * batch["max_coefficient"]
        )
        item, surplus, log_alpha = _policy(target, query, mix, candidates, settings.entropy_share)
        size = batch["next_size"][:, None]
        value = scalars[..., 2] + size * ((query @ item[..., None])[..., 0] + scalars[..., 0])
        value = value.view(-1, 2, 2).amin(1) + size * (log_alpha.exp() * surplus)[:, None]
        future = batch["future"] + F.pad(
            batch["discount"][:, None] * value, (0, 0, 0, len(slate) - len(value))
        )

    state = _encode(params["encoder"], batch["obs"], rows, attention)
    query, scalars = _heads(params["critic"]["VmapItemHeads_0"], *state)
    offset, cost, state_value = scalars.unflatten(1, (2, 2)).unbind(-1)
    shown = batch["slate"] >= 0
    count = shown.sum(1, keepdim=True)
    affinity = (query @ slate.mT).unflatten(1, (2, 2))
    before, beside = batch["repeats"][:, None, None].unbind(-1)
    logged = affinity + offset[..., None] - 0.1 * F.softplus(4 * cost - 1)[..., None] * before
    position = params["position"] - params["position"].mean(-1, keepdim=True)
    wanted = batch["rewards"].mT + ((future - state_value.detach().mean(1)) / count)[..., None]
    errors = (logged + position + params["topic_hint"] * beside - wanted[:, None]) ** 2

    response_query, response_offset = _heads(params["response"], *state)
    logits = torch.baddbmm(response_offset, response_query, slate.mT)
    response = F.binary_cross_entropy_with_logits(
        logits, batch["feedback"][..., :2].mT, reduction="none"
    )
    others = (query[:, ::2] @ candidates.T).logsumexp(-1, keepdim=True)
    gap = F.softplus(others - affinity[:, :, 0])

    mix = batch["max_coefficient"] * batch["dial"]
    item, surplus, log_alpha = _policy(params, query, mix, candidates, settings.entropy_share)
    lift = 1 + drl_morec.LIFT_STEP_SCALE * _along_dial(params["lift"], mix)
    with torch.no_grad():
        chosen = ((query[:, ::2] @ item[..., None])[..., 0] + offset[..., 0]).mean(1)
        excess = lift * batch["rewards"][..., 0].sum(1) / count[:, 0] - chosen
    return {
        "critic": (errors * batch["weight"][:, None, None]).sum((2, 3)).mean(),
        "state_value": STATE_VALUE_WEIGHT * ((state_value - future[:, None]) ** 2).mean(),
        "response": (response * shown[:, None]).sum((1, 2)).mean(),
        "cql": settings.cql_weight * (gap * shown[:, None]).sum(-1).mean(),
        "lift": (lift * excess).mean(),
        "alpha": (log_alpha * surplus).mean(),
    }
