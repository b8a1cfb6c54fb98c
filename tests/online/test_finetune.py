import logging
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import Queue
from threading import Event as Flag

import jax
import numpy as np
import pandas as pd
import pytest
from planted import DAY, ITEMS, SMALL, START, TOPICS

import morec_jax as morec
from morec_jax.cli import main
from morec_jax.data.steps import cut_steps
from morec_jax.online.messages import Event, Item, SlateRequest
from morec_jax.online.served import ServedRecommender, load_published_policy
from morec_jax.online.service import Service
from morec_jax.options import FinetuneOptions
from morec_jax.runs.manifest import Run
from morec_jax.runs.published import KEPT, Models, Progress
from morec_jax.training.attribution import RetentionAttribution
from morec_jax.training.finetune import Trainer
from morec_jax.training.labeler import load_labeler
from morec_jax.training.replay import Replay
from morec_jax.types import RETENTION

USERS = [*range(50), *range(1000, 1050)]  # half are new


def is_liked(item):
    """Since the log, everyone has come to like the same few items."""
    return int(item) % 10 == 0


def live_a_day(service, day, users=USERS, agreeing=False):
    """Each user is served one slate, and gives feedback. Returns the share of liked items.

    Users who are `agreeing` like the half of their slate that the model scores highest.
    """
    at, service.engine._random = START + day * DAY, np.random.default_rng(day)

    def likes(item, slate):
        middle = np.median([other["score"] for other in slate["items"]])
        return float(item["score"] > middle if agreeing else is_liked(item["item_id"]))

    slates = service.recommend([SlateRequest(user_id=u, at=at, exclude_seen=False) for u in users])
    events = [
        Event(
            user_id=user,
            item_id=item["item_id"],
            timestamp=at + place,
            request_id=slate["request_id"],
            click=likes(item, slate),
            watch_seconds=30 * likes(item, slate),
            duration_seconds=30,
        )
        for user, slate in zip(users, slates, strict=True)
        for place, item in enumerate(slate["items"])
    ]
    assert service.record_feedback([events]) == [len(events)]
    return np.mean([event.click for event in events])


@pytest.fixture(scope="module")
def tuned(run, tmp_path_factory):
    """A run that has gained an item, been served for four days, and been fine-tuned once."""
    run = Run.open(shutil.copytree(run.path, tmp_path_factory.mktemp("tuned") / "run"))
    service = Service(run, morec.EventStore(run.path / "online"), epsilon=0.5)
    service.add_items([Item(item_id=f"{ITEMS:03}", category=f"t{ITEMS % TOPICS}")])
    before = [live_a_day(service, day) for day in range(13, 17)][-1]
    main.run(["finetune", f"--run={run.path}", "--once"])
    return run, before


@pytest.fixture
def own_run(tuned, tmp_path):
    return Run.open(shutil.copytree(tuned[0].path, tmp_path / "run"))


@pytest.fixture
def trainer(own_run, store):
    return Trainer(own_run, store, FinetuneOptions(max_updates=25))


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_round_learns_new_tastes_and_leaves_the_offline_run_alone(run, tuned, service, trainer):
    models = Models(service.run, service.store)
    assert service.engine.step == models.current > models.offline_step
    progress = models.progress(models.current)
    assert (progress.offset, progress.events) == (service.store.index.offset, 4 * 10 * len(USERS))
    assert trainer.round() == "No new feedback."
    assert live_a_day(service, 17) > 1.5 * tuned[1]
    assert files(service.run.path / "checkpoints") == files(run.path / "checkpoints")
    tables = load_published_policy(service.run, models, models.current)._weights.tables
    assert len(tables["user"]) == 224  # 200 users, and four sizes per doubling
    assert np.any(tables["item"][ITEMS])


def test_events_dated_in_the_future_are_not_trained_on(service, trainer):
    live_a_day(service, 50_000)
    assert "dated in the future" in trainer.round()


def test_swaps_drop_no_request_and_a_rollback_lasts(service, trainer, own_run, store):
    models, stop, steps = Models(own_run, store), Flag(), Queue()

    def keep_asking():
        while not stop.wait(0.002):
            steps.put(service.recommend([SlateRequest(user_id=1)])[0]["model_step"])

    live_a_day(service, 17)
    assert "published step" in trainer.round()
    first, second = service.engine.step, models.current
    swaps = service.refresh, service.roll_back, service.roll_back
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            for swap, step in zip(swaps, (second, first, models.offline_step), strict=True):
                old = service.engine.step
                swap()
                assert set(iter(partial(steps.get, timeout=60), step)) <= {old}
        finally:
            stop.set()
            asking.result()
    assert service.engine.step == Models(own_run, store).current == models.offline_step
    assert trainer.round() == "No new feedback."

    live_a_day(service, 18)
    replay = Replay(
        own_run.dataset,
        own_run.builder,
        service._view,
        5000,
        {},
        10**6,
        np.random.default_rng(0),
        models.list_rollbacks(),
    )
    _, events = replay.split.training.load_shard(0)
    starts = cut_steps(events, own_run.config.slate_size).start[replay.steps()[1]]
    assert set((events.time_ms[starts] // 1000 - START) // DAY) == {18}
    assert trainer.round().startswith("1,000 new events: published")
    assert models.current > second


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda table: -table, "clearly worse"), (lambda table: table * np.nan, "non-finite")],
)
def test_a_bad_candidate_is_not_published(service, trainer, monkeypatch, spoil, message):
    train = trainer._train

    def spoiled(start, *rest):
        return train(start._replace(tables=jax.tree.map(spoil, start.tables)), *rest)

    monkeypatch.setattr(trainer, "_train", spoiled)
    monkeypatch.setattr("morec_jax.training.replay.FEWEST_HELD_OUT", len(USERS))  # a sure verdict
    live_a_day(service, 17, agreeing=True)
    assert message in trainer.round()
    assert Models(service.run, service.store).current == service.engine.step


def test_feedback_that_cannot_teach_or_check_a_model_waits(service, trainer):
    service.record_feedback(
        [[Event(user_id=1, item_id="001", timestamp=START + 17 * DAY, click=1)]]
    )
    assert "report the ignored items too" in trainer.round()
    live_a_day(service, 17, users=[1, 2])
    assert "Too few users" in trainer.round()


def test_a_late_click_is_new_feedback_and_a_repeat_is_not(service, trainer, monkeypatch):
    sql = "SELECT user_id, item_id, request_id, time_ms FROM events WHERE NOT click LIMIT 1"
    [(user, item, request, time_ms)] = service.store.index.query(sql)
    shown = Event(user_id=user, item_id=item, request_id=request, timestamp=time_ms / 1000, click=0)
    clicked = shown.model_copy(update={"click": 1.0, "timestamp": START + 17 * DAY})
    service.record_feedback([[shown]])
    assert trainer.round() == "No new feedback."
    service.record_feedback([[clicked]])
    assert trainer.round().startswith("1 new events: nothing published. Too few users")

    steps, replays = Replay.steps, []
    monkeypatch.setattr(Replay, "steps", lambda self: replays.append(self) or steps(self))
    trainer._options = FinetuneOptions(max_updates=25, window=1000)  # the click is older
    live_a_day(service, 17, users=USERS[50:] + list(range(50, 100)))
    assert trainer.round().startswith("1,001 new events: published")
    _, events = replays[0].split.training.load_shard(0)
    starts = cut_steps(events, service.run.config.slate_size).start[steps(replays[0])[0]]
    [old] = starts[events.time_ms[starts] < 1000 * (START + 17 * DAY)]
    assert 0 <= time_ms - events.time_ms[old] < 1000 * service.run.config.slate_size
    service.record_feedback([[shown, clicked]])
    assert trainer.round() == "No new feedback."
    assert service.store.event_count == 5000


def test_a_crash_while_publishing_leaves_the_old_model(service, trainer, monkeypatch):
    def crash(*_):
        raise KeyboardInterrupt

    live_a_day(service, 17)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("morec_jax.runs.published.write_manifest", crash)
        trainer.round()
    assert Models(service.run, service.store).current == service.engine.step
    assert trainer.round().startswith("1,000 new events: published")


def test_a_rollback_in_the_middle_of_a_round_does_not_stop_the_trainer(
    service, trainer, monkeypatch
):
    deal = trainer._deal
    monkeypatch.setattr(trainer, "_deal", lambda *steps: service.roll_back() or deal(*steps))
    live_a_day(service, 17)
    assert "was rolled back" in trainer.round()


def test_withdrawn_models_do_not_push_out_good_ones(own_run, store, monkeypatch):
    monkeypatch.setattr("morec_jax.runs.published.Checkpoints.save", lambda *_, **__: None)
    models, parts = Models(own_run, store), {}
    good = models.current
    for _ in range(KEPT + 1):
        models.publish(models.highest + 1, parts, Progress(), parent=good)
        models.withdraw(models.current)
    assert models.current == good
    for _ in range(KEPT):
        models.publish(models.highest + 1, parts, Progress(), parent=models.current)
    assert len(list(own_run.path.glob("online/models/[0-9]*"))) == KEPT


def test_a_damaged_model_is_named_and_does_not_block_the_catalog(service, own_run):
    folder, step = own_run.path / "online/models", service.engine.step
    shutil.copytree(folder / str(step), folder / "99999")
    service.retire_items(["001"])
    with pytest.raises(morec.InputError, match="models/99999 is damaged"):
        service.refresh()
    assert (service.engine.step, len(service.engine.policy.offered)) == (step, ITEMS)


def test_finetuned_model_is_refused_by_another_run_or_store(own_run, log, tmp_path):
    with pytest.raises(morec.InputError, match="belongs to another event store"):
        Service(own_run, morec.EventStore(tmp_path / "empty"), 0.1)
    other = morec.train(*log, model="popular", out=tmp_path / "other", evaluate=False)
    shared = ServedRecommender.load(other, store=own_run.path / "online")
    assert (shared.step, len(shared._policy.offered)) == (0, ITEMS + 1)
    shutil.copytree(own_run.path / "online", other.path / "online", dirs_exist_ok=True)
    with pytest.raises(morec.InputError, match="belongs to another run"):
        ServedRecommender.load(other)


def test_python_opens_the_served_model_on_request(service, own_run, caplog, monkeypatch):
    served = ServedRecommender.load(own_run.path)
    slate = served.recommend([1000], sample=False)
    request = SlateRequest(user_id=1000, sample=False, at=START + 16 * DAY + 9.001)
    items = pd.DataFrame(service.recommend([request])[0]["items"])
    assert (served.step, slate.item_id.tolist()) == (service.engine.step, items.item_id.tolist())
    np.testing.assert_allclose(slate.score, items.score, atol=1e-4)
    served.observe(slate.assign(timestamp=START + 17 * DAY, click=1))
    assert service.store.event_count == 4010
    monkeypatch.setattr(logging.getLogger("morec_jax"), "propagate", True)
    morec.Recommender.load(own_run.path)
    assert "This is the offline model" in caplog.text


def test_a_model_of_positives_reads_and_learns_only_clicks(log, tmp_path):
    clicks = log[0][log[0].click == 1][["user_id", "item_id", "timestamp"]]
    run = morec.train(clicks, model="mf", out=tmp_path, steps=25, evaluate=False, **SMALL)
    store = morec.EventStore(run.path / "online")
    service = Service(run, store, epsilon=1.0)
    added = [Item(item_id=f"{n:03}") for n in range(ITEMS, ITEMS + 5)]
    service.add_items(added)  # 65 items, in a table of 66 rows
    for day in (13, 14, 15):
        live_a_day(service, day)
    history = service.engine.histories.events_of(USERS[50:])
    assert 0 < len(history) == history.click.sum()
    outcome = Trainer(run, store, FinetuneOptions()).round()
    before, after = map(float, re.findall(r"0\.\d+", outcome))
    assert "published step" in outcome
    assert after > before
    models = Models(run, store)
    table = load_published_policy(run, models, models.current)._weights.tables["item"]
    assert np.any(table[ITEMS:], 1).tolist() == [True] * 5 + [False]

    offline = morec.Recommender(run)
    offline.observe(log[0][:20].assign(user_id="new"))
    assert len(offline._histories.events_of(["new"])) == log[0].click[:20].sum() < 20


def test_the_pool_has_eq_22_weights_and_credit_for_closed_sessions_only(service, monkeypatch):
    monkeypatch.setattr(
        RetentionAttribution, "compute_rewards", lambda self, builder, events: np.ones(len(events))
    )
    run, rng = service.run, np.random.default_rng(0)
    replay = Replay(run.dataset, run.builder, service._view, 3000, {}, 2000, rng)
    outcomes = replay.build_shard(load_labeler(run), 0.5).outcomes
    _, events = replay.split.training.load_shard(0)
    day = (events.time_ms // 1000 - START) // DAY
    np.testing.assert_array_equal(outcomes.rewards[: len(day), RETENTION], day < 16)
    stored = pd.DataFrame(service.store.index.query("SELECT time_ms, weight FROM events"))
    closed = stored[1][stored[0] < 1000 * (START + 16 * DAY)]
    weights = outcomes.weight[: len(day)][(day >= 13) & (day < 16)]
    np.testing.assert_allclose(np.sort(weights), np.sort(closed), atol=1e-6)
    assert closed.min() < 0.5 < 1 < closed.max()
    days = [set(day[outcomes.start[steps]]) for steps in replay.steps()]
    assert days == [{16}, {15, 16}, set(range(12))]
    assert np.sum(day == 16) == 1000 - 20 * 5  # the rest is held out
