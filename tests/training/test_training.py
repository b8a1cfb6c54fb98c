import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from planted import SMALL, share_liked
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_setup import TrainingSetup

import morec_jax as morec
from morec_jax.data import splits
from morec_jax.runs.checkpoints import Checkpoints
from morec_jax.training import parallel
from morec_jax.training.loop import Schedule

USERS = np.arange(150)
SAME_AS_RUN = {"steps": 300, "evaluate": False, **SMALL}


def saved(folder, step=300):
    with Checkpoints(folder / "checkpoints", read_only=True) as checkpoints:
        return [checkpoints.restore(step, name) for name in ("policy", "training")]


def interfere(monkeypatch, before_call):
    """Passes the model's state through `before_call(step, state)` before each chunk of updates."""
    original = parallel.run_updates

    def run_updates(model, state, *rest):
        if state.tables:
            state = before_call(int(np.asarray(state.step)[0]), state)
        return original(model, state, *rest)

    monkeypatch.setattr(parallel, "run_updates", run_updates)


def test_the_default_model_learns_a_planted_preference(run):
    assert share_liked(morec.Recommender(run).recommend(USERS, k=4, seed=0)) > 0.9


@pytest.mark.parametrize("model", ["drl_morec_paper", "sac_rec", "td3", "deepfm"])
@pytest.mark.slow
def test_other_models_learn_it_too(log, tmp_path, model):
    run = morec.train(*log, out=tmp_path, model=model, **SAME_AS_RUN | {"steps": 600})
    slates = morec.Recommender(run).recommend(USERS, k=4, sample=False)
    assert share_liked(slates) > (0.6 if model == "drl_morec_paper" else 0.7)  # a third, by chance


@pytest.mark.slow
def test_a_log_of_positives_alone_is_learned(log, tmp_path):
    events, items = log
    positives = events.loc[events.click == 1, ["user_id", "item_id", "timestamp"]]
    run = morec.train(positives, items, out=tmp_path, **SAME_AS_RUN)
    assert share_liked(morec.Recommender(run).recommend(USERS, k=4, sample=False)) > 0.7


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU is deterministic")
def test_an_interrupted_run_resumes_to_the_same_bits(log, run, tmp_path, monkeypatch):
    def interrupt(step, state):
        if step == 175:
            raise KeyboardInterrupt
        return state

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interfere(patch, interrupt)
        morec.train(*log, out=tmp_path, **SAME_AS_RUN)
    steps = []
    interfere(monkeypatch, lambda step, state: steps.append(step) or state)
    morec.train(*log, out=tmp_path, **SAME_AS_RUN)
    assert steps[0] == 150
    jax.tree.map(np.testing.assert_array_equal, saved(tmp_path), saved(run.path))


@pytest.mark.slow
def test_nothing_recompiles_after_the_first_validation(log, tmp_path, monkeypatch):
    compiled, steps = [], [0]

    def listen(event, duration, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compiled.append(steps[-1])

    interfere(monkeypatch, lambda step, state: steps.append(step) or state)
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        morec.train(*log, out=tmp_path, **SAME_AS_RUN | {"steps": 437})
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert steps[-1] == 425 and compiled and max(compiled) < 50


@pytest.mark.parametrize(
    ("factor", "cause"), [(np.nan, "non-finite"), (1e6, "mean Q value .* exceeds the limit")]
)
def test_divergence_stops_the_run_and_keeps_the_last_checkpoint(
    log, tmp_path, monkeypatch, factor, cause
):
    def spoil(step, state):
        tables = jax.tree.map(lambda table: table * factor, state.tables)
        return state._replace(tables=tables) if step == 125 else state

    interfere(monkeypatch, spoil)
    with pytest.raises(morec.DivergenceError, match=f"{cause}.*step 100 is kept"):
        morec.train(*log, out=tmp_path, **SAME_AS_RUN)
    assert np.isfinite(morec.Recommender.load(tmp_path).recommend([1]).score).all()


def test_shards_share_a_shape_and_cover_every_step(dataset, monkeypatch):
    monkeypatch.setattr(splits, "SHARD_EVENTS", 2000)
    setup = TrainingSetup(dataset, "sac_rec", **SMALL, n_step=3)
    pipeline, training = setup.create_pipeline(), setup.split.training
    shards = [pipeline.build_shard(number) for number in range(training.shard_count)]
    assert len(shards) > 1
    assert len({str(jax.tree.map(np.shape, shard)) for shard, _ in shards}) == 1
    assert (
        sum(shard.outcomes.size[np.unique(order)].sum() for shard, order in shards)
        == training.event_count
    )
    for shard, order in shards:
        assert pipeline.bootstrap_share < 1
        assert not shard.outcomes.discount[order[:, int(64 * pipeline.bootstrap_share) :]].any()


def test_tensorboard_has_the_training_figures(run):
    tags = EventAccumulator(str(run.path / "tensorboard")).Reload().Tags()["tensors"]
    wanted = {"loss/critic", "loss/cql", "q", "alpha", "entropy", "gate", "validation"}
    assert wanted | {"effective_sample_share"} <= set(tags)


def test_results_put_the_model_beside_the_references(run):
    results = pd.read_csv(run.path / "results.csv")
    assert list(results) == ["model", "kind", "metric", "estimator", "value", "low", "high"]
    assert set(results.kind) == {"logged", "estimated"}
    results = results[results.kind == "logged"]
    table = results.pivot_table("value", "metric", "model")
    assert set(table.index) >= {
        *("gauc", "concordance", "hr@10", "ndcg@10", "ils", "ecc", "coverage", "long_tail_share")
    }
    assert table.drl_morec.gauc > 0.75 and abs(table.random.gauc - 0.5) < 0.07
    assert table.drl_morec["hr@10"] > 1.5 * table.random["hr@10"]


def test_a_run_is_never_overwritten(log, run, tmp_path):
    events, items = log
    manifest = (run.path / "run.json").read_bytes()
    with pytest.raises(morec.InputError, match="seed was 0, not 1"):
        morec.train(events, items, out=run, seed=1, **SAME_AS_RUN)
    with pytest.raises(morec.InputError, match="different prepared log"):
        morec.train(events[1:], items, out=run, **SAME_AS_RUN)
    with FileLock(run.path / ".lock"), pytest.raises(morec.InputError, match="Another process"):
        morec.train(events, items, out=run, **SAME_AS_RUN)
    assert (run.path / "run.json").read_bytes() == manifest
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(morec.InputError, match="holds other files"):
        morec.train(events, items, out=tmp_path)


def test_a_newer_format_and_a_damaged_checkpoint_are_named(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    for path in (copy / "checkpoints").glob("*/policy"):
        shutil.rmtree(path)
    with pytest.raises(morec.InputError, match=r"checkpoints.\d+ is damaged"):
        morec.Recommender.load(copy)
    (copy / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(morec.InputError, match="upgrade morec-jax"):
        morec.Recommender.load(copy)


def test_a_run_of_format_version_1_still_scores_the_same():
    recommender = morec.Recommender.load(Path(__file__).parent / "run_v1")
    pairs = pd.DataFrame({"user_id": [1, 1, "new"], "item_id": ["001", "002", "003"]})
    np.testing.assert_allclose(recommender.score(pairs), [1.113, 0.3906, 0.2188], atol=2e-3)


def test_a_finished_run_whose_checkpoints_were_deleted_trains_again(run, log, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run")
    for step in run.list_steps():
        shutil.rmtree(copy / "checkpoints" / str(step))
    again = morec.train(*log, out=copy, steps=300, evaluate=False, **SMALL)
    assert again.list_steps() == run.list_steps()


def test_finished_run_reports_a_changed_refit_and_rebuilds_a_deleted_one(log, tmp_path, caplog):
    options = {"out": tmp_path, "model": "popular", "evaluate": False}
    expected = morec.train(*log, **options).builder.statistics.items.impressions
    assert morec.train(*log, refit=False, **options).stage == "refit"
    assert "refit=False is ignored: it serves its refit model" in caplog.text
    shutil.rmtree(tmp_path / "refit")
    actual = morec.train(*log, **options).builder.statistics.items.impressions
    np.testing.assert_array_equal(actual, expected)


def test_a_flag_that_the_model_lacks_is_named_and_ignored(log, tmp_path, caplog):
    run = morec.train(*log, out=tmp_path, model="popular", graph=True, evaluate=False)
    assert not run.config.graph and "popular does not use graph." in caplog.text
    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["settings"]["graph"] = True  # earlier releases stored unread settings too
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    assert morec.train(*log, out=tmp_path, model="popular", graph=True, evaluate=False).is_finished


def test_warmup_depends_on_the_model_and_not_on_the_slate_size(dataset):
    models = [TrainingSetup(dataset, name, slate_size=1).model for name in ("drl_morec", "rl_rec")]
    assert [Schedule.plan(model, 10).warmup_updates for model in models] == [300, 0]
