"""Models by name: each has a class and a default config. This module imports no JAX."""

import pkgutil
from dataclasses import Field, fields, replace
from functools import cache
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from morec_jax import config as configs
from morec_jax.config import RunConfig
from morec_jax.errors import InputError

DEFAULT_MODEL = "drl_morec"
ENTRY_POINT_GROUP = "morec_jax.models"  # each entry point names a module that calls register_model


class _Registration(NamedTuple):
    model_class: type | str
    config: RunConfig


_MODELS: dict[str, _Registration] = {}


def register_model(name: str, model_class: type | str, config: RunConfig) -> None:
    """Makes `name` a value of `--model`, with the fields of `config` as its settings and defaults.

    `model_class` is a subclass of `Model`, or its "module:Class" path to import on first use.
    """
    if name in _MODELS:
        raise InputError(f"A model named {name!r} is already registered.")
    _MODELS[name] = _Registration(model_class, replace(config, model=name))


@cache
def _load_entry_points() -> None:
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        entry_point.load()


def list_models() -> list[str]:
    _load_entry_points()
    return list(_MODELS)


def _get_registration(name: str) -> _Registration:
    if name not in _MODELS and name not in list_models():
        raise InputError(f"Unknown model {name!r}. Choose one of: {', '.join(_MODELS)}.")
    return _MODELS[name]


def get_default_config(name: str) -> RunConfig:
    return _get_registration(name).config


def get_model_class(name: str) -> Any:
    model_class = _get_registration(name).model_class
    return pkgutil.resolve_name(model_class) if isinstance(model_class, str) else model_class


def get_setting_fields() -> dict[str, Field[Any]]:
    """Every setting of every model, by flag name. The first model to declare one describes it."""
    setting_fields: dict[str, Field[Any]] = {}
    for name in list_models():
        for spec in fields(get_default_config(name)):
            setting_fields.setdefault(spec.name, spec)
    return setting_fields


def create_config(model: str = DEFAULT_MODEL, **settings: Any) -> RunConfig:
    """The config of `model` with `settings` applied. Those that it does not read are dropped."""
    default = get_default_config(model)
    if unknown := settings.keys() - get_setting_fields().keys():
        raise InputError(f"Unknown setting {min(unknown)!r}. `morec train --help` lists them.")
    if "retention_weight" in settings:
        settings.setdefault("engagement_budget", 1.0)
    own_names = {spec.name for spec in fields(default)} & settings.keys()
    requested = replace(default, **{name: settings[name] for name in own_names})
    return replace(default, **requested.get_settings())


def describe_unread_settings(config: RunConfig, settings: dict[str, Any]) -> str:
    """A sentence that names those of `settings` that `config` does not read, or ""."""
    names = [name for name in settings if name not in config.get_settings()]
    return f"{config.model} does not use {', '.join(names)}." if names else ""


def _register_builtin_models() -> None:
    def register(name: str, path: str, config: RunConfig, **settings: Any) -> None:
        register_model(name, f"morec_jax.models.{path}", replace(config, **settings))

    def set_rates(dropout: float, network: float, table: float) -> dict[str, Any]:
        return {"dropout": dropout, "learning_rate": network, "table_learning_rate": table}

    plain = {"graph": False, "ips": False, "cql_weight": 0.0, "retention_credit": "none"}
    paper = {"retention_credit": "session", "retention_label": "returned", "cql_weight": 0.5}
    td3 = {"layers": 0, "history_length": 10, "click_weight": 1.0, "n_step": 1}
    register("drl_morec", "drl_morec:DRLMorec", configs.DRLMorecConfig())
    actor_critic = configs.ActorCriticConfig()
    register("drl_morec_paper", "drl_morec_paper:SlateSAC", actor_critic, candidates=64, **paper)
    register("sac_rec", "drl_morec:DRLMorec", configs.DRLMorecConfig(), **plain)
    register("td3", "td3:TD3", actor_critic, **plain | td3)
    deepfm = configs.SlateConfig(click_weight=1.0, table_learning_rate=0.01)
    register("deepfm", "deepfm:DeepFM", deepfm)

    next_item: dict[str, Any] = {"width": 128, "candidates": 2048, "batch_size": 512}
    gru: dict[str, Any] = {"history_length": 10, "epochs": 14, "table_learning_rate": 0.28}
    gru |= next_item
    q_learning = configs.RLRecConfig(
        episode="user", gamma=0.9, n_step=1, cql_weight=1.0, ips=False, inputs="text", **gru
    )
    register("rl_rec", "rl_rec:RLRec", q_learning, attention=True, reward="hybrid")
    dqn = {"recurrence": False, "reward": "rating", **set_rates(0.42, 1.6e-3, 0.5)}
    register("dqn_rec", "rl_rec:RLRec", q_learning, **dqn)
    register("gru4rec", "gru4rec:GRU4Rec", configs.GRUConfig(**gru), **set_rates(0.38, 2e-3, 0.7))
    factors = configs.NextItemConfig(epochs=30, inputs="ids", **next_item)
    register("neumf", "neumf:NeuMF", factors, **set_rates(0.38, 1e-3, 0.3))
    register("mf", "mf:MF", factors, **set_rates(0.38, 1e-3, 0.3))
    register("popular", "baselines:Popular", RunConfig())
    register("random", "baselines:Random", RunConfig())


_register_builtin_models()
