"""The smallest and flattest logs either train, evaluate and recommend, or say why not."""

import os

import numpy as np
import pytest
from planted import DAY, SMALL, START

import morec_jax as morec

# Models and estimators compile anew for each log, so the full test takes minutes. It runs with
# MOREC_MODELS=drl_morec,rl_rec, and then evaluates too.
IS_FULL = "MOREC_MODELS" in os.environ
MODELS = os.environ.get("MOREC_MODELS", "popular").split(",")
LOGS = {
    "one user": lambda events: events[events.user_id == 0],
    "one item": lambda events: events.assign(item_id="001"),
    "no click": lambda events: events.assign(click=0).drop(columns="watch_seconds"),
    "all clicks": lambda events: events.assign(click=1).drop(columns="watch_seconds"),
    "one day": lambda events: events[events.timestamp < START + DAY],
    "one event each": lambda events: events.drop_duplicates("user_id"),
    "one moment": lambda events: events.assign(timestamp=START),
    "one row": lambda events: events[events.click == 1][:1],
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", LOGS)
def test_it_works_or_says_why_not(log, tmp_path, name, model):
    events = LOGS[name](log[0])

    def train():
        return morec.train(events, out=tmp_path, model=model, steps=50, evaluate=IS_FULL, **SMALL)

    if name in ("one moment", "one row"):
        with pytest.raises(morec.InputError, match="too few distinct times"):
            train()
    elif name == "no click" and model.startswith("drl_morec"):
        with pytest.raises(morec.InputError, match=r"Every reward .* is zero"):
            train()
    else:
        slates = morec.Recommender(train()).recommend([0, "new"], k=1, exclude_seen=False)
        assert len(slates) == 2 and np.isfinite(slates.score).all()
        assert set(slates.item_id) <= set(events.item_id)
        assert (tmp_path / "report.html").exists() == IS_FULL
