import numpy as np
import pandas as pd
import pytest
from planted import DAY, START, TOPICS
from training_setup import TrainingSetup

from morec_jax import prepare
from morec_jax.data.log import PAD
from morec_jax.data.ranges import search_ranges
from morec_jax.data.splits import cut_dataset
from morec_jax.evaluation.off_policy.evaluator import OffPolicyEvaluation, refusal
from morec_jax.evaluation.off_policy.memory import Memory
from morec_jax.evaluation.off_policy.timeline import Timeline
from morec_jax.evaluation.off_policy.weights import Choices, estimate_propensities, inverse_exposure
from morec_jax.inference.policy import load_policy

ITEMS, SIZE = 12, 4
RATES = np.linspace(0.1, 0.8, ITEMS)
POPULARITY = np.linspace(5, 1, ITEMS)
ATTENTION = np.array([1.0, 0.8, 0.6, 0.5])


def slate_log(pull=0.0, users=900, days=24, seed=0):
    """One slate a visit, drawn by popularity without repeats. Each click on one of the last four
    items adds `pull` to the chance of a visit on the next days."""
    random, frames = np.random.default_rng(seed), []
    habit, mood = random.uniform(0.2, 0.5, users), np.zeros(users)
    for day in range(days):
        user = np.flatnonzero(random.random(users) < habit + mood)
        noisy = np.log(POPULARITY) + random.gumbel(size=(len(user), ITEMS))
        item = np.argsort(-noisy)[:, :SIZE]
        weight = POPULARITY[item]
        click = random.random(item.shape) < RATES[item] * ATTENTION
        mood *= 0.8
        mood[user] += pull * np.sum(click & (item >= ITEMS - SIZE), 1)
        columns = {
            "user_id": user[:, None],
            "item_id": item,
            "timestamp": START + day * DAY + 3600,
            "click": 1 * click,
            "request_id": day + 1,
            "position": np.arange(1, SIZE + 1),
            "propensity": weight / (POPULARITY.sum() - weight.cumsum(1) + weight),
        }
        frames.append({name: np.broadcast_to(x, item.shape).ravel() for name, x in columns.items()})
    return pd.concat(map(pd.DataFrame, frames))


def timeline_of(events, **settings):
    settings = {"test_share": 0.3, **settings}
    setup = TrainingSetup(prepare(events), **settings)
    return Timeline(setup.split, setup.builder)


def always(timeline, slate):
    """The choices of a policy with one fixed slate."""
    slate, slates = np.array(slate), len(timeline.slates)
    slate = np.pad(slate, (0, timeline.slate_size - SIZE), constant_values=PAD)
    chances = timeline.events.item[timeline.rows, None] == slate
    items = slate[timeline.slot[timeline.rows]]
    return Choices(np.tile(slate, (1, slates, 1)), items[None], chances)


@pytest.fixture(scope="module")
def events():
    return slate_log()


@pytest.fixture(scope="module")
def timeline(events):
    return timeline_of(events)


def test_inverse_exposure_counts_each_item_once_a_slate_even_in_a_small_catalog(timeline):
    weights = inverse_exposure(timeline, Memory(timeline))
    totals = np.bincount(timeline.events.item[timeline.rows], weights) / len(timeline.slates)
    np.testing.assert_allclose(totals, 1, atol=0.12)
    assert totals[:4].mean() == pytest.approx(1, abs=0.03)


def test_a_deterministic_log_fully_supports_its_own_policy(events):
    timeline = timeline_of(events.assign(item_id=events.position - 1, propensity=1.0))
    evaluation = OffPolicyEvaluation(timeline)
    judgement = evaluation.judge(always(timeline, range(SIZE)))
    assert judgement.support == pytest.approx((len(timeline.rows), 0, 1, 1))
    for estimator in ("ips", "snips", "dr"):
        assert judgement.figures["ctr_difference", estimator].value == pytest.approx(0, abs=1e-6)


def test_slots_after_certain_ones_answer_for_all_other_items(events):
    """As in the traffic of a greedy policy that explores in its last slots."""
    pinned = events[events.position <= 2].assign(item_id=lambda t: ITEMS + t.position, propensity=1)
    timeline = timeline_of(pd.concat([pinned, events.assign(position=events.position + 2)]))
    weights = inverse_exposure(timeline, Memory(timeline))
    totals = np.bincount(timeline.events.item[timeline.rows], weights) / len(timeline.slates)
    np.testing.assert_allclose(totals[:ITEMS], 1, atol=0.12)
    np.testing.assert_allclose(totals[ITEMS:], 1)


def test_a_fall_in_all_clicks_is_not_taken_for_a_difference(events, timeline):
    is_late = events.timestamp * 1000 >= timeline.events.time_ms[timeline.rows].min()
    is_lost = is_late & (np.random.default_rng(0).random(len(events)) < 0.6)
    timeline = timeline_of(events.assign(click=events.click * ~is_lost))
    slate = [11, 10, 6, 2]
    choices = always(timeline, slate)
    is_checked = timeline.user[timeline.rows, None] % 4 == 0  # the judge answers for the rest
    evaluation = OffPolicyEvaluation(timeline)
    figures = evaluation.judge(choices._replace(chances=choices.chances * is_checked)).figures
    truth = 0.4 * RATES[slate] @ ATTENTION / SIZE
    for estimator in ("dm", "dr"):
        value, low, high = figures["ctr", estimator]
        assert low < truth < high and value == pytest.approx(truth, rel=0.25)


def test_slots_are_the_logged_positions_whatever_the_times_gaps_or_first_number(events, timeline):
    is_late = events.timestamp * 1000 >= timeline.events.time_ms[timeline.rows].min()
    changed = events.assign(
        timestamp=events.timestamp + 9 * events.click, position=events.position - ~is_late
    )
    original = timeline_of(changed[events.position != 2])
    dataset, (training, _, test) = original.dataset, original.split
    cut = search_ranges(
        dataset.events.time_ms, training.start, test.end, 1000 * events.timestamp[is_late].min()
    )
    found = Timeline(cut_dataset(dataset, training.end, cut), original.builder)
    np.testing.assert_array_equal(found.slot, np.resize([0, 2, 3], len(found.events)))


@pytest.mark.parametrize("has_propensities", [True, False])
def test_estimates_find_the_truth_of_a_policy_unlike_the_log(events, has_propensities):
    timeline = timeline_of(events if has_propensities else events.drop(columns="propensity"))
    evaluation, slate = OffPolicyEvaluation(timeline), [11, 10, 6, 2]
    assert evaluation.estimated_share == (not has_propensities)
    figures, truth = evaluation.judge(always(timeline, slate)).figures, RATES[slate] @ ATTENTION
    for estimator in ("ips", "snips", "dm", "dr"):
        value, low, high = figures["ctr", estimator]
        assert low < truth / SIZE < high and value == pytest.approx(truth / SIZE, rel=0.08)
    assert figures["ctr_difference", "dr"].low > 0
    assert figures["session_return", "fqe"].value == pytest.approx(0.3 * truth, rel=0.08)


def test_estimated_propensities_follow_the_users_usual_topic(log):
    events, items = log
    random, item = np.random.default_rng(0), events.item_id.astype(int)
    is_steered = random.random(len(events)) < 0.7
    item = np.where(is_steered, item - item % TOPICS + events.user_id % TOPICS, item)
    dataset = prepare(events.assign(item_id=[f"{n:03}" for n in item]), items)
    setup = TrainingSetup(dataset)
    timeline = Timeline(setup.split, setup.builder)
    found = estimate_propensities(timeline, Memory(timeline))
    user = dataset.users.ids[timeline.users[timeline.user[timeline.rows]]]
    is_usual = timeline.events.item[timeline.rows] % TOPICS == user % TOPICS
    assert np.median(found[is_usual]) == pytest.approx(0.8 / 20, rel=0.25)
    assert np.median(found[~is_usual]) == pytest.approx(0.1 / 20, rel=0.4)


def test_a_policy_outside_the_log_gets_no_number(events):
    timeline = timeline_of(events[(events.item_id < 8) | (events.timestamp < START + DAY * 9)])
    judgement = OffPolicyEvaluation(timeline).judge(always(timeline, [8, 9, 10, 11]))
    assert not judgement.figures and "equivalent of 0" in judgement.support.refusal()


def test_the_judge_learns_no_effect_from_the_period_that_it_judges(events, timeline):
    is_late = events.timestamp * 1000 >= timeline.events.time_ms[timeline.rows].min()
    flipped = timeline_of(events.assign(click=np.where(is_late, 1 - events.click, events.click)))
    one, other = (OffPolicyEvaluation(t).response.fits["ctr"] for t in (timeline, flipped))
    np.testing.assert_allclose(one.item_effect, other.item_effect, atol=1e-5)
    np.testing.assert_allclose(one.line, other.line, atol=1e-5)


def test_the_retention_effect_has_the_planted_sign():
    timeline = timeline_of(slate_log(pull=0.2))
    evaluation = OffPolicyEvaluation(timeline)
    good, poor = (
        evaluation.judge(always(timeline, slate)).figures["retention_effect", "dm"]
        for slate in ([11, 10, 9, 8], [0, 1, 2, 3])
    )
    assert good.low > 0 > poor.high and evaluation.retention.lift.low > 0


def test_no_retention_effect_is_found_where_there_is_none(timeline):
    evaluation = OffPolicyEvaluation(timeline)
    effect = evaluation.judge(always(timeline, [11, 10, 9, 8])).figures["retention_effect", "dm"]
    assert effect.low <= 0 <= effect.high and evaluation.retention.p_value > 0.01


def test_logs_that_support_nothing_are_refused(events):
    assert "only what users chose" in refusal(timeline_of(events.drop(columns="click")))
    assert "at least 20" in refusal(timeline_of(events[events.user_id < 10]))
    last_only = timeline_of(events, split="leave_one_out")
    assert OffPolicyEvaluation(last_only).refusals.keys() == {
        "session_return",
        "retention_effect",
    }


def test_a_large_log_is_judged_on_an_even_sample_of_users(timeline, monkeypatch):
    monkeypatch.setattr("morec_jax.evaluation.off_policy.timeline.MOST_EVENTS", 8000)
    monkeypatch.setattr("morec_jax.evaluation.logged.MAX_IMPRESSION_EVENTS", 8000)
    sampled = Timeline(timeline.split, timeline.builder)
    assert len(sampled.events) < 14_000 and 150 < sampled.judged < 300
    assert (sampled.user[sampled.rows] < sampled.judged).all()


@pytest.fixture(scope="module")
def trained(run):
    setup = TrainingSetup(run.dataset, **run.config.get_settings() | {"test_share": 0.3})
    evaluation = OffPolicyEvaluation(Timeline(setup.split, setup.builder))
    return evaluation, evaluation.contender(load_policy(run))


def test_chances_are_how_often_the_sampler_fills_each_slot(trained):
    evaluation, contender = trained
    timeline, choices = evaluation.timeline, contender.choose(0.0, draws=60)
    logged = timeline.events.item[timeline.rows]
    often = (choices.slates[:, timeline.slate_of_row] == logged[:, None]).mean(0)
    often *= (
        np.arange(timeline.slate_size) < timeline.steps.size[timeline.step[timeline.rows], None]
    )
    np.testing.assert_allclose(choices.chances.sum(0), often.sum(0), rtol=0.1)
    assert np.corrcoef(choices.chances.ravel(), often.ravel())[0, 1] > 0.93


def test_a_trained_policy_is_estimated_near_its_planted_truth(trained):
    evaluation, contender = trained
    timeline, choices = evaluation.timeline, contender.choose(0.0, draws=3)
    user = timeline.dataset.users.ids[timeline.users[timeline.user[timeline.rows]]]
    truth = np.where(choices.items % TOPICS == user % TOPICS, 0.8, 0.1).mean()
    value, low, high = evaluation.judge(choices).figures["ctr", "dr"]
    assert truth > 0.55 and low < truth < high and value == pytest.approx(truth, rel=0.15)
