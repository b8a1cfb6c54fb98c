"""Training settings, in small groups. A model's config class combines the groups that it reads.

This module imports no JAX, because the command's flags are generated from it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from morec_jax.errors import InputError

VERSION = "0.2.0"  # of the package; the build reads it from here
MAX_SLATE_SIZE = 1000
MAX_REWARD_WEIGHT = 1e9
REWARD_NAMES = ("engagement", "click", "hybrid", "rating")
_REWARD_HELP = (
    "Weights of event types and numeric columns: view=1,like=3,dislike=-4,revenue=0.01. Or "
    "engagement (Eq. 16). A model with a critic can also train on click, rating or hybrid."
)
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def setting(
    default: Any,
    help: str,
    *,
    low: float = 0,
    high: float = math.inf,
    choices: tuple[str, ...] = (),
    read_if: Callable[[Any], object] = lambda config: True,
) -> Any:
    """A dataclass field with its help text and allowed values.

    `read_if(config)` is false where the other settings leave this one without effect.
    """
    metadata = {"help": help, "low": low, "high": high, "choices": choices, "read_if": read_if}
    return field(default=default, metadata=metadata)


def parse_reward_weights(reward: str) -> dict[str, float]:
    """The weights that `--reward` lists, or none if it is one of REWARD_NAMES."""
    weights: dict[str, float] = {}
    for pair in () if reward in REWARD_NAMES else reward.split(","):
        name, _, text = (part.strip() for part in pair.rpartition("="))
        try:
            is_valid = name and name not in weights and abs(float(text)) <= MAX_REWARD_WEIGHT
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(
                f"reward must be one of {', '.join(REWARD_NAMES)}, or distinct names with weights "
                f"within ±{MAX_REWARD_WEIGHT:g}, such as view=1,dislike=-4; got {pair!r}."
            )
        weights[name] = float(text)
    return weights


def _has_reward_weights(config: Any) -> bool:
    return config.reward not in REWARD_NAMES


def _splits_by_time(config: Any) -> bool:
    return config.split == "time"


def _has_graph(config: Any) -> bool:
    return config.graph


def _has_discount(config: Any) -> bool:
    return config.gamma > 0


def _has_retention(config: Any) -> bool:
    return config.retention_credit != "none"


@dataclass(frozen=True)
class RunConfig:
    """The settings of every run, and the base of every other group."""

    model: str = setting("drl_morec", "The model to train.")
    seed: int = setting(0, "Seed of every random choice.", high=2**31 - 1)
    split: str = setting("time", "How to hold events out.", choices=("time", "leave_one_out"))
    validation_share: float = setting(
        1 / 6, "Share of rows for validation.", high=0.45, read_if=_splits_by_time
    )
    test_share: float = setting(
        1 / 6, "Share of rows, the latest, for testing.", high=0.45, read_if=_splits_by_time
    )
    refit: bool = setting(
        True,
        "After validation, train the served model again on the whole log.",
    )
    reward: str = setting(
        "engagement",
        _REWARD_HELP,
        read_if=lambda c: _has_reward_weights(c) or isinstance(c, CriticConfig),
    )
    click_weight: float = setting(
        0.3,
        "Lambda: the click's share in Eq. 16.",
        high=1,
        read_if=lambda c: not _has_reward_weights(c),
    )

    # Constants that the shared pipeline uses for a model without the group that makes them fields.
    inputs, history_length, slate_size, graph = "ids", 1, 1, False
    episode, gamma, n_step, ips = "session", 0.95, 5, False
    retention_credit, retention_weight, interactive = "none", 0.8, False

    def __post_init__(self) -> None:
        check_fields(self)
        parse_reward_weights(self.reward)

    def get_settings(self) -> dict[str, Any]:
        """The settings that have an effect, by flag name."""
        read_fields = (spec for spec in fields(self) if spec.metadata["read_if"](self))
        return {spec.name: getattr(self, spec.name) for spec in read_fields}


@dataclass(frozen=True)
class TrainingConfig(RunConfig):
    steps: int = setting(0, "Updates. 0 picks by log size and stops early on validation.")
    epochs: int = setting(
        5, "The most passes over the log.", low=1, high=10_000, read_if=lambda c: not c.steps
    )
    batch_size: int = setting(256, "Transitions per update, over all devices.", low=1, high=2**17)
    learning_rate: float = setting(1e-3, "Adam step of the networks.")
    table_learning_rate: float = setting(0.015, "Row-wise Adagrad step of the embedding tables.")
    target_decay: float = setting(0.995, "Rho: decay of the target networks' average.", high=1)
    bfloat16: bool = setting(False, "Train with bfloat16 matrix products, for accelerators.")
    width: int = setting(64, "Width of item embeddings and of the state.", low=4, high=1024)
    candidates: int = setting(256, "Items sampled per update as negatives.", low=2, high=2**14)
    inputs: str = setting(
        "features",
        "ids, or features too. rl_rec, dqn_rec and gru4rec also accept text.",
        choices=("ids", "features"),
    )


@dataclass(frozen=True)
class HistoryConfig(TrainingConfig):
    history_length: int = setting(20, "L: recent events in the state.", low=1, high=512)


@dataclass(frozen=True)
class SlateConfig(HistoryConfig):
    slate_size: int = setting(10, "K: most items in one training step.", low=1, high=100)


@dataclass(frozen=True)
class HybridEncoderConfig(SlateConfig):
    """DRL-MOREC's state (its section 3.2)."""

    layers: int = setting(2, "M: Transformer layers. 0 averages the history.", high=8)
    heads: int = setting(2, "Attention heads.", low=1, high=16, read_if=lambda c: c.layers)
    graph: bool = setting(True, "Encode long-term interest with GraphSAGE.")
    gate: bool = setting(True, "Fuse the interests by a gate, or concatenate.", read_if=_has_graph)
    neighbours: int = setting(10, "Items sampled per user.", low=1, high=100, read_if=_has_graph)
    co_users: int = setting(5, "Users sampled per item.", low=1, high=20, read_if=_has_graph)
    graph_days: int = setting(
        30, "Age in days of the oldest graph edge.", low=1, high=36500, read_if=_has_graph
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers and self.width % self.heads:
            raise InputError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")


@dataclass(frozen=True)
class CriticConfig(TrainingConfig):
    """Returns and value losses (DRL-MOREC's sections 3.3 and 3.5)."""

    gamma: float = setting(0.95, "Discount per step of an episode.", high=0.999)
    episode: str = setting(
        "session", "What a return adds up over.", choices=("session", "user"), read_if=_has_discount
    )
    n_step: int = setting(
        5, "Steps of logged reward before bootstrapping.", low=1, high=100, read_if=_has_discount
    )
    cql_weight: float = setting(0.02, "Beta: weight of the conservative penalty.")
    ips: bool = setting(True, "Weigh the value loss by inverse propensity.")
    ips_clip: float = setting(
        2.0, "Largest weight, as a multiple of the median.", low=1, read_if=lambda c: c.ips
    )


@dataclass(frozen=True)
class RetentionConfig(CriticConfig):
    """The delayed reward (DRL-MOREC's section 3.4)."""

    retention_credit: str = setting(
        "items",
        "Retention reward: effects of items, the session's prediction (Eq. 17), or none.",
        choices=("items", "session", "none"),
    )
    retention_label: str = setting(
        "active_share",
        "Share of the coming days with a visit, or whether there is any.",
        choices=("active_share", "returned"),
        read_if=_has_retention,
    )
    retention_days: int = setting(
        7, "Days that the retention label looks ahead.", low=1, high=90, read_if=_has_retention
    )
    shuffle_retention_labels: bool = setting(
        False, "A control: destroy the retention signal.", read_if=_has_retention
    )


@dataclass(frozen=True)
class ActorCriticConfig(RetentionConfig, HybridEncoderConfig):
    """`drl_morec_paper` and `td3`."""


@dataclass(frozen=True)
class DRLMorecConfig(ActorCriticConfig):
    entropy_share: float = setting(
        0.2, "Target entropy over sampled items, as a share of uniform.", low=0.05, high=0.99
    )
    retention_weight: float = setting(
        0.8,
        "The default trade-off from engagement (0) to retention (1), before the budget.",
        high=1,
        read_if=_has_retention,
    )
    engagement_budget: float = setting(
        0.2,
        "The default retention_weight is lowered until it is expected to lose at most this share "
        "of the reward. 1 if retention_weight is given.",
        high=1,
        read_if=_has_retention,
    )


@dataclass(frozen=True)
class NextItemConfig(TrainingConfig):
    dropout: float = setting(0.3, "Share of inputs dropped.", high=0.9)


@dataclass(frozen=True)
class GRUConfig(NextItemConfig, HistoryConfig):
    inputs: str = setting("ids", "What the model reads.", choices=("ids", "features", "text"))
    recurrence: bool = setting(True, "RL-Rec: run a GRU over the history.")
    attention: bool = setting(False, "RL-Rec: weigh the history by attention.")
    word_vectors: str = setting(
        "",
        "RL-Rec: a text file of pretrained word vectors. Empty: fit them on the log.",
        read_if=lambda c: c.inputs == "text",
    )


@dataclass(frozen=True)
class RLRecConfig(GRUConfig, CriticConfig):
    interactive: bool = setting(
        False, "RL-Rec: also learn from epsilon-greedy episodes that replay users' feedback."
    )


def check_fields(options: Any) -> None:
    """Checks each field of a frozen dataclass against its `setting`."""
    for spec in fields(options):
        limits = {key: spec.metadata[key] for key in ("low", "high", "choices")}
        value = checked(spec.name, getattr(options, spec.name), spec.type, **limits)
        object.__setattr__(options, spec.name, value)


def take_fields(options: dict[str, Any], kind: Any) -> dict[str, Any]:
    """Removes from `options`, and returns, those that are fields of the dataclass `kind`."""
    return {spec.name: options.pop(spec.name) for spec in fields(kind) if spec.name in options}


def checked(
    name: str,
    value: Any,
    kind: Any,
    low: float = 0,
    high: float = math.inf,
    choices: tuple[str, ...] = (),
) -> Any:
    """`value` as a plain `kind`, or an InputError that says what `name` accepts."""
    value = value.item() if hasattr(value, "item") and not getattr(value, "shape", ()) else value
    is_kind = type(value) is kind or (kind, type(value)) == (float, int)
    if not is_kind or (kind is float and not math.isfinite(value)):
        raise InputError(f"{name} must be {_KINDS[kind]}, not {value!r}.")
    if choices and value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    if kind in (int, float) and not low <= value <= high:
        allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InputError(f"{name} must be {allowed}, not {value}.")
    return kind(value)
