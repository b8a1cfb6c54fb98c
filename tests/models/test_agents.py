"""One suite for every model that learns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from planted import SMALL
from scipy.special import logsumexp, softmax
from training_setup import TrainingSetup

from morec_jax.ops.embeddings import gather
from morec_jax.training.update import init_train_state

STATE = {"encoder", "history", "profile"}
GRAPH = {"neighbours", "co_users"}
MOVED = {
    "drl_morec": {
        "critic": {"critic", "position", "topic_hint", "slate", *STATE, *GRAPH},
        "state_value": {"critic", *STATE, *GRAPH},
        "cql": {"critic", "slate", "candidates", *STATE, *GRAPH},
        "response": {"response", "slate", *STATE, *GRAPH},
        "lift": {"lift"},
        "alpha": {"alpha"},
    },
    "drl_morec_paper": {
        "critic": {"critic", "slate", "topic_input", *STATE, *GRAPH},
        "cql": {"critic", "slate", "candidates", "topic_input", *STATE, *GRAPH},
        "response": {"response", "slate", "topic_input", *STATE, *GRAPH},
        "actor": {"mean", "log_variance"},
        "saturation": {"mean"},
        "alpha": {"alpha"},
    },
    "td3": {
        "critic": {"critic", "position", "topic_hint", "slate", *STATE},
        "state_value": {"critic", *STATE},
        "response": {"response", "slate", *STATE},
        "actor": {"actor"},
    },
}


def build_batch_and_state(dataset, name):
    """A batch, and a state whose parameters are all away from zero."""
    settings = SMALL | {"n_step": 2, "ips": False, "retention_credit": "none"}
    setup = TrainingSetup(dataset, name, **settings)
    model, (shard, order) = setup.model, setup.create_pipeline(0.9).build_shard(0)
    state = init_train_state(model, 0, shard)
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.float32(x + random.normal(0, 0.02, x.shape)), state.params)
    batch = jax.jit(model.gather_batch)(shard, order[0], jax.random.key(0), 0)
    return model, batch._replace(repeats=batch.repeats + 1), params, state.tables


@pytest.mark.parametrize("model_name", MOVED)
def test_each_loss_moves_only_what_it_should(dataset, model_name):
    model, batch, params, tables = build_batch_and_state(dataset, model_name)
    names = sorted(MOVED[model_name])

    @jax.jit
    def gradients(chosen):
        def loss(params, rows):
            targets = jax.lax.stop_gradient(
                model.apply(params, batch, tables, method="compute_targets")
            )
            terms, _ = model.apply(params, batch, rows, targets, method="compute_losses")
            assert sorted(terms) == names
            return jnp.stack([terms[name] for name in names]) @ chosen

        of_params, of_rows = jax.grad(loss, (0, 1))(
            params, gather(tables, model.get_lookups(batch))
        )
        return of_params["params"] | of_rows

    for name, chosen in zip(names, np.eye(len(names)), strict=True):
        moved = {
            k
            for k, tree in gradients(chosen).items()
            if any(np.any(x) for x in jax.tree.leaves(tree))
        }
        assert moved == MOVED[model_name][name], name


def test_the_default_agents_targets_and_losses_match_numpy(dataset):
    model, batch, params, tables = build_batch_and_state(dataset, "drl_morec")
    batch = batch._replace(weight=batch.weight * np.linspace(0.5, 2, 4, dtype=np.float32))
    rows = gather(tables, model.get_lookups(batch))

    def pieces(bound):
        next_state, candidates = bound.encode_next_state(batch, tables)
        state = bound.encode_state(batch.obs, rows, batch.catalog)
        default, drawn = jnp.full(64, 0.8 * 0.9), 0.9 * jax.vmap(jax.random.uniform)(batch.keys)
        targets = bound.compute_targets(batch, tables)
        return (
            (bound.slate_critic(next_state), default, bound.compute_log_alpha(default)),
            (bound.slate_critic(state), drawn, bound.compute_log_alpha(drawn)),
            (
                candidates,
                bound.embed_batch_items(batch, rows, "slate"),
                bound.compute_queries(state, drawn, None),
            ),
            (targets, bound.compute_losses(batch, rows, targets)[0]),
        )

    with jax.default_matmul_precision("highest"):
        computed = jax.device_get(jax.jit(lambda p: model.apply(p, method=pieces))(params))
    ahead, now, (candidates, slate, queries), (targets, terms) = computed
    batch, p = jax.device_get(batch), params["params"]
    size = np.sum(batch.slate >= 0, 1)
    target_entropy = model.config.entropy_share * np.log(len(candidates))

    def soft_policy(values, coefficient, log_alpha, b):
        """Eq. 14's minimiser; an item's expected value [twin, head]; the entropy above target."""
        q = values.query[b] @ candidates.T + values.offset[b][..., None]
        law = softmax([1 - coefficient[b], coefficient[b]] @ q.mean(0) / np.exp(log_alpha[b]))
        return law, q @ law, -law @ np.log(law + 1e-30) - target_entropy

    assert 0 < np.count_nonzero(batch.discount) < len(size)
    expected = dict.fromkeys(("critic", "cql", "alpha"), 0.0)
    position = p["position"] - p["position"].mean(1, keepdims=True)
    for b, count in enumerate(size):
        _, item, surplus = soft_policy(*ahead, b)
        value = np.min(ahead[0].state[b] + batch.next_size[b] * item, 0)
        value += batch.next_size[b] * np.exp(ahead[2][b]) * surplus  # Eq. 12
        np.testing.assert_allclose(
            targets[b], batch.future[b] + batch.discount[b] * value, atol=2e-3
        )  # Eq. 18

        values = now[0]
        for k in range(count):
            before, beside = batch.repeats[b, k]
            q = values.query[b] @ slate[b, k] + values.offset[b] - values.repeat_cost[b] * before
            q += position[:, k] + p["topic_hint"][:, 0] * beside
            y = batch.rewards[b, k] + (targets[b] - values.state[b].mean(0)) / count
            expected["critic"] += batch.weight[b, k] * np.sum((q - y) ** 2) / 2  # Eq. 13, 20
            logits = values.query[b, :, 0] @ np.vstack([slate[b, k], candidates]).T
            expected["cql"] += model.config.cql_weight * np.mean(
                logsumexp(logits, 1) - logits[:, 0]
            )  # Eq. 19
        law, _, surplus = soft_policy(*now, b)
        np.testing.assert_allclose(softmax(candidates @ queries[b, 0]), law, atol=1e-3)
        expected["alpha"] += now[2][b] * surplus  # Eq. 15
    for name, total in expected.items():
        np.testing.assert_allclose(terms[name], total / len(size), rtol=2e-3, err_msg=name)


def test_the_papers_target_and_losses_match_numpy(dataset):
    model, batch, params, tables = build_batch_and_state(dataset, "drl_morec_paper")
    rows = gather(tables, model.get_lookups(batch))

    def pieces(bound):
        ahead, candidates = bound.encode_next_state(batch, tables)
        state = bound.encode_state(batch.obs, rows, batch.catalog).user
        keys = jax.vmap(jax.random.fold_in, (0, None))(batch.keys, 1)
        targets = bound.compute_targets(batch, tables)
        return (
            (ahead.user, *bound._sample_slate(ahead.user, candidates, batch.next_size, keys)),
            (
                state,
                *bound._sample_slate(state, candidates, jnp.sum(batch.slate >= 0, 1), batch.keys),
            ),
            (
                jnp.exp(bound._compute_log_alpha()),
                targets,
                bound.compute_losses(batch, rows, targets)[0],
            ),
        )

    with jax.default_matmul_precision("highest"):
        ahead, now, (alpha, targets, terms) = jax.device_get(
            jax.jit(lambda p: model.apply(p, method=pieces))(params)
        )

    def twins(state, pooled):
        x = np.c_[state, 10 * pooled, state * 10 * pooled]
        for number, layer in enumerate(params["params"]["critic"].values()):
            x = (np.maximum(x, 0) if number else x) @ layer["kernel"] + layer["bias"][:, None]
        return x[..., 0]

    soft_value = twins(*ahead[:2]).min(0) - alpha * ahead[2]
    y = np.sum(batch.rewards, (1, 2)) + np.sum(batch.future, 1) + batch.discount * soft_value
    np.testing.assert_allclose(targets, y, atol=1e-3)  # Eq. 12, 18
    errors = twins(now[0], np.mean(rows["slate"], 1)) - y
    np.testing.assert_allclose(terms["critic"], np.mean(errors**2), rtol=1e-3)  # Eq. 13
    np.testing.assert_allclose(
        terms["actor"], np.mean(alpha * now[2] - twins(*now[:2]).min(0)), atol=1e-4
    )  # Eq. 14
    np.testing.assert_allclose(
        terms["alpha"], np.log(alpha) * np.mean(16 - now[2]), rtol=1e-4
    )  # Eq. 15
