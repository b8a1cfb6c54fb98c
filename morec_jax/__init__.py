"""Train slate recommenders for engagement and retention from an interaction log."""

# Loaded on first use, so that `--help` does not import JAX. Python 3.12 cannot parse `lazy import`.
__lazy_modules__ = [
    "morec_jax.data.prepare",
    "morec_jax.data.store.event_store",
    "morec_jax.evaluation.evaluate",
    "morec_jax.inference.recommender",
    "morec_jax.ops.sampler",
    "morec_jax.simulation.logs",
    "morec_jax.training.comparison.compare",
    "morec_jax.training.train",
]

from morec_jax.data.prepare import prepare
from morec_jax.data.store.event_store import EventStore
from morec_jax.errors import DivergenceError, InputError, MorecError
from morec_jax.evaluation.evaluate import evaluate
from morec_jax.inference.recommender import Recommender
from morec_jax.ops.sampler import sample_slates
from morec_jax.simulation.logs import simulate
from morec_jax.training.comparison.compare import compare
from morec_jax.training.train import train

__all__ = [
    "DivergenceError",
    "EventStore",
    "InputError",
    "MorecError",
    "Recommender",
    "compare",
    "evaluate",
    "prepare",
    "sample_slates",
    "simulate",
    "train",
]
