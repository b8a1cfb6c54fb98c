"""Runs when MOREC_DATA_DIR names a folder that holds `kuairand`."""

import os
from pathlib import Path

import pytest

import morec_jax as morec


@pytest.mark.skipif("MOREC_DATA_DIR" not in os.environ, reason="needs MOREC_DATA_DIR")
@pytest.mark.parametrize(
    ("model", "metric", "item_mean_alone"),
    [("drl_morec", "concordance", 0.648), ("deepfm", "gauc", 0.614)],
)
def test_models_beat_item_means_on_kuairand(tmp_path, model, metric, item_mean_alone):
    data = Path(os.environ["MOREC_DATA_DIR"], "kuairand")
    run = morec.train(data, format="kuairand", model=model, out=tmp_path, evaluate=False)
    assert (
        morec.evaluate(run).set_index(["model", "metric"]).value[model, metric] >= item_mean_alone
    )
