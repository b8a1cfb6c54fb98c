"""Reads runs of earlier formats. Their directories are not changed by being opened."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from morec_jax.config import RunConfig
from morec_jax.data.rewards import fit_reward
from morec_jax.data.splits import EventRange
from morec_jax.errors import InputError
from morec_jax.features.statistics import DatasetStatistics, fit_statistics


def migrate_manifest_v1(manifest: dict[str, Any]) -> dict[str, Any]:
    settings = manifest["settings"] | {"refit": False}
    if (
        settings["model"] not in ("rl_rec", "dqn_rec", "gru4rec")
        and settings.get("inputs") == "text"
    ):
        settings["inputs"] = "features"  # these models never read the text
    if settings["model"] in ("td3", "deepfm") and settings["click_weight"] == 1:
        # Their default: trained on clicks, and evaluated on Eq. 16 as every model was.
        reward = settings.get("reward", "engagement").replace("engagement", "click")
        settings |= {"click_weight": 0.3, "reward": reward}
    calibration = {
        "max_coefficient": manifest["max_mix"],
        "default_weight": manifest["retention_weight"],
    }
    return {
        "settings": settings,
        "data_fingerprint": manifest["data_fingerprint"],
        "calibrations": {"holdout": calibration},
        "is_finished": manifest.get("is_finished", False),
        "seen_window_v1": manifest["seen_window"],
    }


def fit_statistics_v1(
    directory: Path, training: EventRange, config: RunConfig, seen_window: int
) -> DatasetStatistics:
    """Format 1 stored no statistics, and counted every rating as positive."""
    path = directory / "word_vectors.npy"
    try:
        word_vectors = np.load(path) if path.exists() else None
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    reward = fit_reward(training, config, has_negative_ratings=False)
    statistics = fit_statistics(training, reward, config.graph, word_vectors)
    return replace(statistics, seen_window=seen_window)
