"""Registration of models, and the settings that each model accepts."""

import sys
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from planted import SMALL, share_liked

import morec_jax as morec
from morec_jax import registry
from morec_jax.config import HistoryConfig, NextItemConfig, RunConfig, TrainingConfig, setting
from morec_jax.evaluation.calibration import select_retention_weight
from morec_jax.functional import Model, create_config, init_train_state, register_model
from morec_jax.models.base import State
from morec_jax.models.baselines import Popular
from morec_jax.training.comparison.cells import parse_arm
from morec_jax.training.loop import Schedule
from morec_jax.training.update import scan_updates
from morec_jax.types import CLICK

PACKAGE_DIRECTORY = Path(morec.__file__).parent
# These validate settings or estimate memory, so a read there has no effect on a run's results.
IGNORED_READERS = {"config.py", "registry.py", "memory.py"}


@pytest.fixture
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))
    load_entry_points = cache(registry._load_entry_points.__wrapped__)
    monkeypatch.setattr(registry, "_load_entry_points", load_entry_points)


@dataclass(frozen=True)
class TopicModelConfig(HistoryConfig):
    logit_scale: float = setting(1.0, "Multiplies each logit.")


@dataclass(frozen=True)
class ScaledMFConfig(NextItemConfig):
    logit_scale: float = setting(1.0, "MF does not read this.")


class TopicModel(Model):
    """Logistic regression of clicks on the user's earlier response to the item's topic."""

    @nn.compact
    def encode_state(self, obs, rows, catalog):
        topic_logits = self.config.logit_scale * nn.Dense(1)(obs.topics)[..., 0]
        return State(jnp.pad(topic_logits, ((0, 0), (self.config.width, 0))), obs.topics)

    def compute_losses(self, batch, rows, targets):
        state = self.encode_state(batch.obs, rows, batch.catalog)
        logits = self.score_items(state, None, self.embed_batch_items(batch, rows, "slate"))
        errors = optax.sigmoid_binary_cross_entropy(logits, batch.feedback[..., CLICK])
        return {"click": errors.mean()}, {}


def test_a_registered_model_trains_and_recommends(isolated_registry, log, tmp_path):
    register_model("topics", TopicModel, TopicModelConfig(learning_rate=0.05, width=4))
    morec.train(*log, out=tmp_path, model="topics", steps=100, logit_scale=2.0, evaluate=False)
    recommender = morec.Recommender.load(tmp_path)
    assert recommender.run.config.logit_scale == 2.0
    assert share_liked(recommender.recommend(np.arange(150), k=4)) > 0.8  # a third, by chance
    with pytest.raises(morec.InputError, match="'topics' is already registered"):
        register_model("topics", TopicModel, TopicModelConfig())


def test_an_entry_point_registers_its_model(isolated_registry, tmp_path, monkeypatch):
    (tmp_path / "example_plugin.py").write_text(
        "from morec_jax.config import RunConfig\n"
        "from morec_jax.registry import register_model\n"
        "register_model('plugin', 'morec_jax.models.baselines:Popular', RunConfig(seed=7))\n"
    )
    metadata = tmp_path / "example_plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: example-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[morec_jax.models]\nplugin = example_plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert create_config("plugin") == RunConfig(model="plugin", seed=7)
    assert registry.get_model_class("plugin") is Popular


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        ("rl_rec", "heads", 4),
        ("mf", "history_length", 5),
        ("td3", "heads", 4),
        ("sac_rec", "neighbours", 3),
        ("sac_rec", "dial", 0.5),
        ("deepfm", "dial", 0),
    ],
)
def test_an_arm_with_an_unread_setting_is_refused(model, name, value):
    with pytest.raises(morec.InputError, match=f"{model} does not use {name}"):
        parse_arm(f"{model}:{name}={value}", (), {})


def record_config_reads(monkeypatch, config):
    """Returns a set that collects the attributes of `config`, or of a copy, that the package reads.

    The configs of auxiliary learners and of reference models have another class or model name.
    """
    config_class, model = type(config), config.model
    read_names = set()

    def get_attribute(instance, name):
        is_own = (
            type(instance) is config_class and object.__getattribute__(instance, "model") == model
        )
        caller = Path(sys._getframe(1).f_code.co_filename)
        if (
            is_own
            and caller.is_relative_to(PACKAGE_DIRECTORY)
            and caller.name not in IGNORED_READERS
        ):
            read_names.add(name)
        return object.__getattribute__(instance, name)

    monkeypatch.setattr(RunConfig, "__getattribute__", get_attribute, raising=False)
    return read_names


def trace_training(model, pipeline, *_):
    """Replaces `train_model`: plans the schedule and traces the updates, without compiling."""
    Schedule.plan(model, pipeline.transition_count)
    shard, indices = pipeline.build_shard(0)
    state = jax.eval_shape(partial(init_train_state, model), 0, shard)
    scan = partial(scan_updates, model, axis_name="devices")  # a new function, so no cached trace
    jax.make_jaxpr(scan, axis_env=[("devices", 1)])(state, shard, indices, 1, jax.random.key(0))
    return 0


CONSTANT_POLICY = SimpleNamespace(
    states=lambda observations: None,
    slates=lambda *_, **__: SimpleNamespace(items=np.zeros((1, 1), int)),
    scores=lambda *_: np.ones(1),
)


def find_unread_settings(log, tmp_path, monkeypatch, model):
    monkeypatch.setattr(import_module("morec_jax.training.train"), "train_model", trace_training)
    config = create_config(model)
    is_trainable = isinstance(config, TrainingConfig)
    read_names = record_config_reads(monkeypatch, config)
    run = morec.train(*log, out=tmp_path, model=model, evaluate=not is_trainable, **SMALL)
    # `train` calibrates only on a log with a retention effect, and this log has none.
    if run.config.retention_credit != "none" and (
        registry.get_model_class(model).reads_retention_coefficient
    ):
        select_retention_weight(run.split.training, run.builder, CONSTANT_POLICY)
    return run.config.get_settings().keys() - read_names


@pytest.mark.parametrize("model", registry.list_models())
def test_every_accepted_setting_is_read(log, tmp_path, monkeypatch, model):
    assert find_unread_settings(log, tmp_path, monkeypatch, model) == set()


def test_an_accepted_setting_that_is_not_read_is_detected(
    isolated_registry, log, tmp_path, monkeypatch
):
    register_model("mf_with_scale", registry.get_model_class("mf"), ScaledMFConfig())
    assert find_unread_settings(log, tmp_path, monkeypatch, "mf_with_scale") == {"logit_scale"}
