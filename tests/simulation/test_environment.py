import importlib
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from morec_jax.errors import InputError, MorecError
from morec_jax.simulation.environment import SlateEnv


@pytest.mark.filterwarnings("error::UserWarning")
def test_passes_the_checker():
    check_env(gymnasium.make("morec/Slate-v0", world="variety").unwrapped)


def test_an_episode_spans_its_days_and_pays_for_returns():
    env = SlateEnv(days=30, return_bonus=5.0)
    env.reset(seed=0)
    days, returns, over = 0, 0, False
    while not over:
        seen, reward, over, _, info = env.step(np.arange(10))
        assert seen in env.observation_space
        immediate = (0.3 * seen["click"] + 0.7 * seen["watch_ratio"]).sum()
        assert reward == pytest.approx(immediate + 5 * info["returned"], abs=1e-5)
        days, returns = days + info["days_passed"], returns + info["returned"]
    assert days == 30 and returns > 0
    with pytest.raises(MorecError, match="reset"):
        env.step(np.arange(10))


@pytest.mark.parametrize("action", [np.arange(9), np.arange(10) + 1995, np.arange(10) / 2])
def test_bad_actions(action):
    env = SlateEnv()
    env.reset(seed=0)
    with pytest.raises(InputError):
        env.step(action)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    monkeypatch.delitem(sys.modules, SlateEnv.__module__)
    with pytest.raises(ImportError, match=r"pip install '\.\[gym\]'"):
        importlib.import_module(SlateEnv.__module__)
