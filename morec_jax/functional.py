"""The pure functions that `morec train` is built from, for use in your own loop.

`init_train_state`, `apply_model` and `update_train_state` work under `jax.jit` and `jax.vmap`,
with the model as a static argument.
"""

import os

import numpy as np

from morec_jax.features.transitions import Shard
from morec_jax.models.base import DataSpec, Model, apply_model, build_model
from morec_jax.registry import create_config, register_model
from morec_jax.runs.manifest import Run
from morec_jax.training.input_pipeline import InputPipeline
from morec_jax.training.labeler import fit_labeler
from morec_jax.training.update import init_train_state, restore_train_state, update_train_state
from morec_jax.types import TrainState

__all__ = [
    "DataSpec",
    "Model",
    "apply_model",
    "build_model",
    "create_config",
    "init_train_state",
    "load_training_inputs",
    "register_model",
    "restore_checkpoint",
    "update_train_state",
]


def load_training_inputs(run: str | os.PathLike[str]) -> tuple[Model, Shard, np.ndarray]:
    """A run's model, its first shard of transitions, and their indices [updates, batch size]."""
    opened = Run.open(run)
    events, builder = opened.split.training, opened.builder
    labeler = fit_labeler(events, builder)
    pipeline = InputPipeline(events, builder, labeler, labeler.max_coefficient)
    model = build_model(opened.config, DataSpec.from_dataset(opened.dataset, builder.statistics))
    return model.clone(bootstrap_share=pipeline.bootstrap_share), *pipeline.build_shard(0)


def restore_checkpoint(run: str | os.PathLike[str], step: str | int = "best") -> TrainState:
    """The state at `step`: "best", "latest" or a kept number. Its `target` is what is served."""
    checkpoints, number = Run.open(run).open_checkpoint(step)
    with checkpoints:
        return restore_train_state(checkpoints, number)
