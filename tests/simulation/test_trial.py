from functools import cache

import numpy as np
import pandas as pd
import pytest

from morec_jax.errors import InputError
from morec_jax.simulation.logs import simulate
from morec_jax.simulation.references import REFERENCES
from morec_jax.simulation.trial import run_trial

pytestmark = pytest.mark.usefixtures("optimized_compilation")


@cache
def means(world, policy):
    return run_trial(world, policy, users=400).per_user().mean()


class Recorder:
    """Shows items 0 to 9, after `spoil` has had its way with the frame."""

    def __init__(self, spoil=lambda frame: frame):
        self.spoil, self.observed, self.asked = spoil, [], []

    def observe(self, events, users=None):
        self.observed.append((events, users))

    def recommend(self, user_ids, k=10, at=None, seed=None):
        self.asked.append(pd.Series(at, index=user_ids))
        position = np.tile(np.arange(k), len(user_ids))
        frame = {"user_id": np.repeat(user_ids, k), "position": position, "item_id": position}
        return self.spoil(pd.DataFrame(frame))


@pytest.mark.parametrize(
    "world",
    ["quality", *(pytest.param(name, marks=pytest.mark.slow) for name in ("variety", "long_tail"))],
)
def test_engagement_trades_against_retention(world):
    logging, click, reward, oracle = (
        means(world, policy) for policy in ("logging", "greedy_click", "greedy_reward", "oracle")
    )
    assert click.ctr > reward.ctr > oracle.ctr > logging.ctr
    assert reward.reward > max(click.reward, oracle.reward)
    assert click.active_days < logging.active_days
    assert oracle.active_days > 1.1 * max(logging.active_days, reward.active_days)


def test_return_in_the_null_world_is_the_same_under_every_policy():
    trials = {name: run_trial("null", name, users=100, days=7) for name in REFERENCES}
    for trial in trials.values():
        np.testing.assert_array_equal(trial.active, trials["logging"].active)
        assert (np.diff(np.sort(trial.slates), axis=1) > 0).all()
    np.testing.assert_array_equal(trials["oracle"].slates, trials["greedy_reward"].slates)
    assert trials["popular"].per_user().long_tail_share.mean() == 0
    assert trials["random"].per_user().long_tail_share.mean() == pytest.approx(0.8, abs=0.03)


def test_arms_share_their_warm_up_and_do_not_disturb_it():
    first, again, other = Recorder(), Recorder(), Recorder()
    trial = run_trial("quality", first, users=50, days=3)
    run_trial("quality", "random", users=50, days=3)
    repeat = run_trial("quality", again, users=50, days=3)
    run_trial("quality", other, users=50, days=3, seed=1)
    pd.testing.assert_frame_equal(trial.per_user(), repeat.per_user())
    pd.testing.assert_frame_equal(first.observed[0][0], again.observed[0][0])
    assert not first.observed[0][0].equals(other.observed[0][0])


def test_a_policy_sees_fresh_users_and_each_round_in_order():
    policy, log = Recorder(), simulate(users=50, days=3)
    trial = run_trial("quality", policy, users=50, days=3)
    (warm_up, users), *rounds = policy.observed
    assert list(warm_up) == list(log.events) and list(users) == list(log.users)
    assert not users.drop(columns="user_id").equals(log.users.drop(columns="user_id"))
    assert warm_up.timestamp.min() > log.events.timestamp.max()
    for name in ("user_id", "session_id", "request_id"):
        assert not warm_up[name].isin(log.events[name]).any()
    assert trial.active[:, 0].all()
    for at, (events, _) in zip(policy.asked, rounds, strict=True):
        assert events.groupby("user_id").timestamp.min().to_dict() == at.to_dict()
    everything = pd.concat(events for events, _ in policy.observed)
    assert (everything.groupby("user_id").timestamp.diff().dropna() > 0).all()
    assert (everything.request_id.value_counts() == 10).all()


def test_metrics_agree_with_the_events():
    policy = Recorder()
    trial = run_trial("quality", policy, users=50, days=8)
    events = pd.concat(events for events, _ in policy.observed[1:])
    day = events.timestamp // 86_400 - events.timestamp.min() // 86_400 + 1
    ratio = events.watch_seconds / events.duration_seconds
    summary = trial.summary().set_index("metric")
    expected = {
        "ctr": events.click.mean(),
        "view_seconds": events.watch_seconds.mean(),
        "reward": (0.3 * events.click + 0.7 * ratio).mean(),
        "d7_retention": events.user_id[day == 7].nunique() / 50,
        "active_days": events.session_id.nunique() / 50,
        "coverage": 10 / 2000,
    }
    assert summary.value[list(expected)].to_dict() == pytest.approx(expected, rel=1e-5)
    assert summary.low.ctr < summary.value.ctr < summary.high.ctr
    assert trial.retention_curve().set_index("day").value[7] == expected["d7_retention"]
    np.testing.assert_array_equal(trial.category_counts.sum(axis=1), 10 * trial.slate_counts)
    np.testing.assert_allclose(trial.interests.sum(axis=1), 1, rtol=1e-5)


def test_a_short_trial_has_no_d7():
    assert "d7_retention" not in set(run_trial("null", "random", 1, 1).summary().metric)


def test_ids_may_come_back_as_text():
    trial = run_trial("quality", Recorder(lambda frame: frame.astype(str)), users=50, days=1)
    assert (trial.slates == np.arange(10)).all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: f.assign(item_id=f.item_id + 1995), "item 2000"),
        (lambda f: f.assign(item_id=f.item_id - 1), "item -1"),
        (lambda f: f.assign(item_id="cat"), "item cat"),
        (lambda f: f.assign(item_id=f.item_id // 2), "repeated"),
        (lambda f: f[f.position < 9], "10 rows per user"),
        (lambda f: f[::-1], "order"),
        (lambda f: f.drop(columns="item_id"), "DataFrame with"),
    ],
)
def test_bad_slates(spoil, message):
    with pytest.raises(InputError, match=message):
        run_trial("quality", Recorder(spoil), users=50, days=1)


@pytest.mark.parametrize("policy", ["best", object()])
def test_unknown_policy(policy):
    with pytest.raises(InputError, match="Choose from"):
        run_trial("quality", policy)
