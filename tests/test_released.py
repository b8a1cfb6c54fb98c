"""The public names of release 0.1.0, and a format 1 run of every model that it stored.

runs_v1.zip was written by that release and is never rewritten. Each trained run stops at step 50 of
51; MODEL.npz holds the release's checkpoint of step 51, and expected.json its outputs at step 50.
"""

import inspect
import json
import pkgutil
import shutil
from pathlib import Path
from unittest.mock import MagicMock

import gymnasium
import jax
import numpy as np
import pandas as pd
import pytest

import morec_jax as morec
from morec_jax.cli import main
from morec_jax.online.app import make_app
from morec_jax.runs.checkpoints import Checkpoints

TRAINED_MODELS = (
    *("drl_morec", "drl_morec_paper", "sac_rec", "td3", "deepfm"),
    *("rl_rec", "dqn_rec", "gru4rec", "neumf", "mf"),
)
STORED_SETTINGS = {
    "width": 8,
    "history_length": 4,
    "batch_size": 32,
    "slate_size": 4,
    "candidates": 16,
    "steps": 51,
    "refit": False,
}
NEUMF_OUTPUT_BIAS = "['deep']['Dense_1']['bias']"
USER_IDS = [0, 1, 2, 77, "new"]
PUBLIC_NAMES = json.loads((Path(__file__).parent / "fixtures/public_names.json").read_text())


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs_v1")
    shutil.unpack_archive(Path(__file__).parent / "fixtures/runs_v1.zip", directory)
    return directory


def copy_stored_run(archive, model, tmp_path):
    run_directory = shutil.copytree(archive / model, tmp_path / model)
    shutil.copytree(archive / "data", run_directory / "data")
    return run_directory


@pytest.mark.parametrize("model", [*TRAINED_MODELS, "popular", "random"])
def test_stored_run_gives_the_released_scores_and_slates(archive, model, tmp_path):
    expected = json.loads((archive / "expected.json").read_text())[model]
    recommender = morec.Recommender.load(copy_stored_run(archive, model, tmp_path))
    pairs = pd.DataFrame(
        [(user_id, item_id) for user_id in USER_IDS for item_id in (0, 7, 21, 39, "new")],
        columns=["user_id", "item_id"],
    )
    np.testing.assert_allclose(recommender.score(pairs), expected["scores"], 1e-4, 1e-5)
    greedy = recommender.recommend(USER_IDS, k=4, sample=False)
    assert greedy.item_id.tolist() == expected["greedy_items"]
    if model == "drl_morec":
        sampled = recommender.recommend(USER_IDS, k=4, seed=0)
        assert sampled.item_id.tolist() == expected["sampled_items"]
        np.testing.assert_allclose(sampled.propensity, expected["propensities"], 1e-3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares CPU arithmetic")
@pytest.mark.parametrize("model", TRAINED_MODELS)
def test_stored_run_resumes_to_the_released_update(archive, model, tmp_path):
    run_directory = copy_stored_run(archive, model, tmp_path)
    morec.train(archive / "data", out=run_directory, model=model, evaluate=False, **STORED_SETTINGS)
    with Checkpoints(run_directory / "checkpoints", read_only=True) as checkpoints:
        saved = {name: checkpoints.restore(51, name) for name in ("policy", "training")}
    actual = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(saved)}
    with np.load(archive / f"{model}.npz") as expected:
        assert actual.keys() == expected.keys()
        if model == "neumf":
            # The softmax does not depend on the output bias, so Adam normalises rounding error.
            actual = {path: leaf for path, leaf in actual.items() if NEUMF_OUTPUT_BIAS not in path}
        for path, leaf in actual.items():  # an update moves a weight by about 1e-3
            np.testing.assert_allclose(leaf, expected[path], 1e-4, 2e-5, err_msg=path)


def test_public_names_of_the_release_exist(run, capsys):
    assert set(PUBLIC_NAMES["exports"]) <= set(morec.__all__)
    for name, parameters in PUBLIC_NAMES["parameters"].items():
        signature = inspect.signature(pkgutil.resolve_name(name))
        assert list(signature.parameters)[: len(parameters)] == parameters, name
    for command, flags in PUBLIC_NAMES["flags"].items():
        main.run([command, "--help"])
        help_text = capsys.readouterr().out.replace("[no]", "")
        assert [flag for flag in flags if f"--{flag}" not in help_text] == [], command
    assert list(pd.read_csv(run.path / "results.csv")) == PUBLIC_NAMES["result_columns"]

    assert "morec/Slate-v0" in gymnasium.registry
    assert set(PUBLIC_NAMES["routes"]) <= set(make_app(MagicMock()).openapi()["paths"])
