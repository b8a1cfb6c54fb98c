"""RL-Rec and its baselines."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from planted import ITEMS, SMALL, review_log, share_liked
from scipy.special import expit, logsumexp, softmax
from training_setup import TrainingSetup

import morec_jax as morec
from morec_jax.cli.main import run as command
from morec_jax.evaluation.evaluation_set import EvaluationSet
from morec_jax.evaluation.report.run_report import read_scalars
from morec_jax.inference.policy import load_policy
from morec_jax.models import rl_rec
from morec_jax.models.layers.attention_gru import AttentionGRU
from morec_jax.models.layers.common import dropout
from morec_jax.ops.embeddings import gather
from morec_jax.training.update import init_train_state

SETTINGS = SMALL | {"split": "leave_one_out", "history_length": 4, "learning_rate": 0.005}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("rl_rec")
    settings = SETTINGS | {"steps": 400, "interactive": True, "evaluate": False}
    return morec.train(review_log(), out=out, model="rl_rec", **settings)


def jostled(params):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: np.float32(x + random.normal(0, 0.3, x.shape)), params)


@pytest.mark.parametrize("recurrence", [True, False])
@pytest.mark.parametrize("attention", [True, False])
def test_the_encoder_matches_the_papers_equations(recurrence, attention):
    x = np.random.default_rng(0).normal(size=(5, 3, 4)).astype(np.float32)
    lengths = [5, 2, 0]
    mask = np.arange(5)[:, None] >= 5 - np.array(lengths)
    net = AttentionGRU(recurrence, attention)
    params = jostled(
        jax.tree.map(
            lambda s: np.zeros(s.shape), jax.eval_shape(net.init, jax.random.key(0), x, mask)
        )
    )
    with jax.default_matmul_precision("highest"):
        states, weights = jax.jit(net.apply)(params, x, mask)
    p = params.get("params")
    assert not states[2].any() and not weights[2].any()
    for user, length in enumerate(lengths[:2]):
        h, past = np.zeros(4), []
        for event in x[-length:, user]:
            if recurrence:
                gru = p["GRU_0"]
                (x_r, h_r), (x_z, h_z), (x_n, h_n) = (
                    (event @ gru[f"{g}_input"]["kernel"] + gru[f"{g}_input"]["bias"], h @ gru[g])
                    for g in ("reset", "update", "new")
                )
                z = expit(x_z + h_z)
                h = (1 - z) * h + z * np.tanh(x_n + expit(x_r + h_r) * h_n)
            past.append(event + h)
        if attention:
            alpha = softmax(past @ (past[-1] @ p["W_a"]["kernel"]) / 16 + p["recency"][-length:])
        else:
            alpha = np.eye(length)[-1] if recurrence else np.full(length, 1 / length)
        np.testing.assert_allclose(weights[user, -length:], alpha, atol=1e-5)
        np.testing.assert_allclose(states[user], alpha @ past, atol=1e-5)


def test_dropout_keeps_the_mean():
    kept = dropout(np.ones((7, 400, 9)), 0.25, jax.random.split(jax.random.key(0), 400), axis=1)
    assert np.mean(kept == 0) == pytest.approx(0.25, abs=0.01)
    assert kept.mean() == pytest.approx(1, abs=0.02)


def test_the_losses_match_double_q_learning_and_cql_in_numpy():
    setup = TrainingSetup(morec.prepare(review_log()), "rl_rec", **SETTINGS)
    model, (shard, order) = setup.model, setup.create_pipeline().build_shard(0)
    start = init_train_state(model, 0, shard)
    online, target, tables = jostled(start.params), jostled(jostled(start.params)), start.tables

    @jax.jit
    def computed(shard, step):
        batch = model.gather_batch(shard, order[0], jax.random.key(0), step)
        rows, net = gather(tables, model.get_lookups(batch)), model.bind(online)
        ahead = gather(tables, model.get_state_lookups(batch.next_obs, batch.catalog))
        states = [
            bound.history_encoder(batch.next_obs, ahead)[0] for bound in (net, model.bind(target))
        ]
        items = [model.embed_batch_items(batch, rows, name) for name in ("slate", "candidates")]
        terms = net.compute_losses(batch, rows, model.bind(target).compute_targets(batch, tables))[
            0
        ]
        return (
            batch._replace(keys=None),
            net.history_encoder(batch.obs, rows, batch.keys)[0],
            states,
            items,
            terms,
        )

    def q(params, state, items):
        value = params["params"]["value"]
        return (
            state @ value["kernel"] + value["bias"]
        ) / 0.1 + rl_rec.ADVANTAGE_SCALE * items @ state

    with jax.default_matmul_precision("highest"):
        turns = [jax.device_get(computed(shard, step)) for step in range(rl_rec.TD_PARTS)]
    assert (
        sum(np.sum(batch.discount == 0) for batch, *_ in turns)
        == np.sum(shard.outcomes.discount[order[0]] == 0)
        > 0
    )
    batch, state, (next_online, next_target), (slate, candidates), terms = turns[1]
    errors = []
    for b, discount in enumerate(batch.discount):
        best = q(online, next_online[b], candidates).argmax()
        reward = batch.rewards[b, 0, 0] / np.exp(online["params"]["log_reward_scale"])
        wanted = reward + discount * q(target, next_target[b], candidates)[best]
        errors.append(abs(q(online, state[b], slate[b])[0] - wanted))
    huber = np.where(np.array(errors) < 1, np.square(errors) / 2, np.array(errors) - 0.5)
    assert terms["critic"] == pytest.approx(huber.mean(), rel=1e-3)
    gaps = []
    for b, item in enumerate(batch.slate[:, 0]):
        is_other = batch.candidates != item
        logits = np.r_[slate[b], candidates[is_other]] @ state[b]
        logits[1:] += np.log(ITEMS / len(candidates))
        gaps.append(logsumexp(logits) - logits[0])
    assert terms["cql"] == pytest.approx(np.mean(gaps), rel=1e-3)


def test_the_hybrid_reward_mixes_the_rating_with_the_signals_that_exist():
    log = review_log().iloc[:3].assign(rating=[1, 3, 5], text=["bad one", "two words", None])
    dataset = morec.prepare(log)
    setup = TrainingSetup(dataset, "rl_rec", validation_share=0, test_share=0)
    rewards = setup.statistics.reward.compute_training_reward(dataset.events)
    np.testing.assert_allclose(rewards, [0, (2 + np.log(3) / np.log(501)) / 4, 1], rtol=1e-6)


def test_the_text_and_rating_of_an_event_reach_only_later_states(trained):
    """In training's shards, in evaluation and in serving."""
    log = review_log()
    changed = log.copy()
    row = 3  # the first user's fourth review, in the training period
    changed.loc[row, ["rating", "text"]] = log.loc[row + 1, ["rating", "text"]].to_numpy()
    policy, vectors = load_policy(trained), trained.builder.statistics.word_vectors

    def states(events):
        dataset = morec.prepare(events)
        indices = [trained.dataset.words.index(word) + 1 for word in dataset.words]
        setup = TrainingSetup(
            dataset, vectors=vectors[[0, *indices]], **trained.config.get_settings()
        )
        shard = setup.create_pipeline().build_shard(0)[0]
        all_events = dataclasses.replace(setup.split.training, end=setup.split.test.end)
        evaluation_set = EvaluationSet(all_events, setup.builder, all_events.users)
        evaluated = evaluation_set.observe_before(evaluation_set.rows)
        return [policy.states(seen).user[: row + 2] for seen in (shard.observations, evaluated)]

    before = states(log)
    for column in ("rating", "text"):
        for old, new in zip(before, states(log.assign(**{column: changed[column]})), strict=True):
            np.testing.assert_allclose(old[: row + 1], new[: row + 1], atol=1e-6)
            assert np.abs(old[row + 1] - new[row + 1]).max() > 1e-4

    recommender = morec.Recommender(trained)
    for name, events in (("a", log), ("b", changed)):
        recommender.observe(events[events.user_id == 0].assign(user_id=name))
    for turn, is_same in ((row, True), (row + 1, False)):
        pairs = pd.DataFrame(
            {"user_id": [0, "a", "b"], "item_id": 1, "timestamp": log.timestamp[turn]}
        )
        logged, copied, other = recommender.score(pairs)
        assert logged == pytest.approx(copied, abs=1e-5)
        assert (other == pytest.approx(copied, abs=1e-5)) == is_same


def test_rl_rec_learns_the_walk_and_explains_itself(trained, capsys):
    results = morec.evaluate(trained).query("model == 'rl_rec'").set_index("metric").value
    assert results["mrr@10"] > 0.7 and results["sampled_hr@10"] > 0.9
    assert results["precision@10"] == pytest.approx(results["hr@10"] / 10)
    assert results["recall@10"] == pytest.approx(results["hr@10"])
    episodes = read_scalars(trained.path)["episode_reward"][:, 1]
    assert len(episodes) == 8 and episodes.min() > 0

    command(["recommend", f"--run={trained.path}", "--user_ids=0", "--k=1", "--explain"])
    slate, reasons = (
        pd.DataFrame([line.split(",") for line in part.split()[1:]])
        for part in capsys.readouterr().out.split("\n\n")
    )
    walk = review_log().item_id[:8].tolist()
    assert int(slate[2][0]) == (walk[-1] + 1) % ITEMS
    assert set(reasons[1].astype(int)) == set(walk[-4:])
    assert reasons[3].astype(float).sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("model", ["gru4rec", "neumf", "mf"])
def test_a_baseline_learns_a_planted_taste(log, model, tmp_path):
    run = morec.train(*log, out=tmp_path, model=model, steps=600, evaluate=False, **SMALL)
    slates = morec.Recommender(run).recommend(range(150), k=5, exclude_seen=False)
    assert share_liked(slates) > 0.5


def test_a_later_row_with_no_click_is_no_positive_in_a_log_of_ratings():
    dataset = morec.prepare(review_log(users=1))
    rule = TrainingSetup(dataset, "rl_rec").statistics.reward
    served = dataclasses.replace(dataset.events, click=np.tile([0, 1, np.nan, 0], 2))
    assert rule.compute_feedback(served).click.tolist() == [0, 1, 1, 0] * 2
