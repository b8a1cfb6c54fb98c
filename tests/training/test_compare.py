from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import morec_jax as morec
from morec_jax.cli.commands import COMMANDS
from morec_jax.cli.flags import Flags
from morec_jax.cli.output import print_comparison
from morec_jax.registry import create_config
from morec_jax.simulation.references import REFERENCES
from morec_jax.training.comparison import tables
from morec_jax.training.comparison.cells import Cell, SimulatedCell, parse_arm
from morec_jax.training.comparison.tables import mean_with_interval

TINY = {"seeds": 2, "log_users": 30, "trial_users": 20, "trial_days": 3}


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("launch/*.flags")), ids=str)
def test_every_flagfile_parses(path):
    flags = Flags()
    if path.stem.endswith("_paper"):
        COMMANDS["train"].declare(flags)
        given = flags.parse([f"--flagfile={path}", "--out=x"])
        assert given.pop("out") and create_config(**given).width == 128
        return
    COMMANDS["compare"].declare(flags)
    texts = flags.parse([f"--flagfile={path}", "--out=x"])["arm"]
    assert len({parse_arm(text, tuple(REFERENCES), {}).name for text in texts}) == len(texts) > 1


def test_an_arms_settings_override_shared_ones_and_its_dial_shares_the_run():
    arm = parse_arm("mine:model=td3,graph=true,gate=false,steps=7", (), {"steps": 3, "gamma": 0.5})
    config = arm.config
    assert (config.model, config.gate, config.steps, config.gamma) == ("td3", False, 7, 0.5)
    plain, dialled, other = (
        SimulatedCell(parse_arm(text, (), {}), "null", 0, 1, 2, 3)
        for text in ("drl_morec", "x:model=drl_morec,dial=0", "drl_morec:ips=false")
    )
    assert plain.run_name == dialled.run_name != other.run_name
    assert plain.outcome_path(Path()) != dialled.outcome_path(Path())


def test_a_setting_that_a_model_lacks_may_be_shared_but_is_no_ablation():
    assert parse_arm("deepfm", (), {"gamma": 0.5}) == parse_arm("deepfm", (), {})
    with pytest.raises(morec.InputError, match="rl_rec does not use graph"):
        parse_arm("x:model=rl_rec,graph=true", (), {})


def test_shared_word_vectors_go_to_the_arms_that_read_text():
    arms = (parse_arm(name, (), {"word_vectors": "glove.txt"}) for name in ("rl_rec", "mf"))
    assert [arm.config.get_settings().get("word_vectors") for arm in arms] == ["glove.txt", None]


def test_results_stay_in_range_and_hold_only_estimates_that_all_seeds_have():
    kept = [
        {"users/hr@10": [0, 0], "dr/ctr": [0.2, 0.1, 0.3], "dr/reward": [0.2, 0.1, 0.3]},
        {"users/hr@10": [1, 0], "dr/ctr": [0.4, 0.2, 0.6]},
    ]
    arm = parse_arm("mf", (), {})
    results = tables.results({Cell(arm, "log", n): x for n, x in enumerate(kept)}, "logged")
    assert results.metric.tolist() == ["hr@10", "ctr"]
    np.testing.assert_allclose(results[["value", "low", "high"]], [[0.25, 0, 1], [0.3, 0.1, 0.6]])


@pytest.mark.parametrize("shape", [(4, 50), (1, 50)])
def test_intervals_are_over_seeds_or_else_users(shape):
    values = np.random.default_rng(0).normal(0.1, 1, shape)
    test = stats.ttest_1samp(values.mean(1) if shape[0] > 1 else values[0], 0)
    found = mean_with_interval(values)
    assert (found["low"], found["high"]) == pytest.approx(tuple(test.confidence_interval()))
    assert found["p_value"] == pytest.approx(test.pvalue)


def test_a_comparison_writes_its_tables_and_resumes(tmp_path, monkeypatch):
    arms = ["trained:model=popular", "logging"]
    results = morec.compare(arms, out=tmp_path, worlds="null", **TINY)
    assert set(results.kind) == {"simulated"} and set(results.model) == {"trained", "logging"}
    differences = pd.read_csv(tmp_path / "differences.csv").set_index("metric")
    assert differences.value.active_days == 0  # slates cannot affect return in this world
    means = results.set_index(["model", "metric"]).value
    assert differences.value.ctr == pytest.approx(means.trained.ctr - means.logging.ctr, abs=1e-5)
    assert "<svg" in (tmp_path / "report.html").read_text()

    monkeypatch.setattr(Cell, "complete", lambda *_: pytest.fail("finished work was done again"))
    assert morec.compare(arms, out=tmp_path, worlds="null", **TINY).equals(results)


def test_logged_intervals_add_the_luck_of_users_to_that_of_seeds():
    users = np.random.default_rng(0).normal(0.1, 1, 50)
    same_seeds = mean_with_interval(np.tile(users, (3, 1)), "logged")
    assert same_seeds == pytest.approx(mean_with_interval(users[None]))
    shifted = mean_with_interval(users + np.array([[-0.2], [0], [0.2]]), "logged")
    assert shifted["high"] > same_seeds["high"]


def test_a_comparison_on_a_log_agrees_with_evaluate(log, tmp_path, capsys):
    results = morec.compare(["popular", "random"], *log, out=tmp_path / "both", seeds=1)
    alone = morec.evaluate(morec.train(*log, out=tmp_path / "one", model="popular", evaluate=False))
    pairs = results.merge(alone, on=["model", "kind", "metric", "estimator"])
    assert len(pairs) == len(results)
    pairs = pairs.query("model != 'random' or kind == 'logged'")  # a reference gets fewer draws
    assert set(pairs.model[pairs.metric == "ctr"]) == {"logging", "popular"}
    np.testing.assert_allclose(pairs.value_x, pairs.value_y)
    assert "Estimated click rates" in (tmp_path / "both" / "report.html").read_text("utf-8")
    print_comparison(results)
    assert "(estimated)" in capsys.readouterr().out
    with pytest.raises(morec.InputError, match="one split"):
        morec.compare(["popular", "random:test_share=0.3"], *log, out=tmp_path / "both")
    with pytest.raises(morec.InputError, match="simulated worlds"):
        morec.compare(["popular"], *log, out=tmp_path / "both", trial_days=3)
