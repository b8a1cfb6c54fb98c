"""A trained model, ready to choose and score items for any number of observations."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from morec_jax.config import RunConfig
from morec_jax.data.log import PAD, Dataset
from morec_jax.features.observations import ObservationBuilder, Observations
from morec_jax.inference.compiled import ItemIndex, Weights, get_compiled_functions
from morec_jax.inference.item_index import Layout
from morec_jax.models.base import DataSpec, Model, State, build_model
from morec_jax.models.baselines import FixedModel
from morec_jax.ops.padding import in_batches
from morec_jax.ops.sharded_sampler import shard_table
from morec_jax.registry import get_model_class
from morec_jax.runs.checkpoints import Checkpoints
from morec_jax.runs.manifest import RetentionCalibration, Run
from morec_jax.types import CatalogArrays, Params, Tables

BATCH_SIZES = (1, 16, 512)  # calls are padded to these, so few shapes are ever compiled
SCORE_BATCH = 4096
SHARDED_ITEMS = 100_000  # a catalog this large is split across the local devices
SHARDED_BACKENDS = ("gpu", "tpu")  # CPU devices already share one memory

type Weight = float | np.ndarray | None  # retention_weight for all moments or each; None: default


class Slates(NamedTuple):
    """[moments, k]. Where the catalog ran out, the item is PAD."""

    items: np.ndarray
    scores: np.ndarray
    propensities: np.ndarray


class SlotDistribution(NamedTuple):
    """A slot's logit is query . item vector, less the penalty for each earlier slot with the
    item's main topic."""

    queries: np.ndarray  # [moments, E]
    penalty: np.ndarray | None  # [moments]

    def get_penalty(self) -> np.ndarray:
        return np.zeros(len(self.queries), np.float32) if self.penalty is None else self.penalty


class Shape(NamedTuple):
    """The least sizes that a call is padded to. Calls within one shape share compiled code."""

    batches: tuple[int, ...] = BATCH_SIZES
    slots: int = 1
    exclusions: int = 256
    candidates: int = 1


ANY_SHAPE = Shape()


class Policy:
    """The only place where a `retention_weight` becomes a model's retention coefficient."""

    def __init__(
        self,
        model: Model,
        params: Params,
        tables: Tables,
        catalog: CatalogArrays,
        calibration: RetentionCalibration | None = None,
        offered: np.ndarray | None = None,
    ) -> None:
        self.model, self.calibration = model, calibration or RetentionCalibration()
        self.main_topic = np.asarray(catalog.topics[:, 0])
        self.offered = np.arange(len(self.main_topic)) if offered is None else offered
        self._weights = jax.device_put(Weights(params, tables, catalog))
        self._code = get_compiled_functions(
            tuple(array.shape for array in jax.tree.leaves((tables, catalog)))
        )
        self._whole_catalog: tuple[Layout, ItemIndex] | None = None

    def offering(self, catalog: CatalogArrays, items: np.ndarray) -> Self:
        """The same model, choosing among the sorted `items` of a catalog that may have grown."""
        params, tables, _ = self._weights
        return type(self)(self.model, params, tables, catalog, self.calibration, items)

    def states(self, observations: Observations, shape: Shape = ANY_SHAPE) -> State:
        return self._read(observations, "encode_state", shape)

    def attention(self, observations: Observations) -> np.ndarray:
        """[moments, L]: the weight of each recent event, latest last, if the model has one."""
        return self._read(observations, "compute_attention", ANY_SHAPE)

    def _read(self, observations: Observations, method: str, shape: Shape) -> Any:
        def read(rows: np.ndarray) -> Any:
            obs = observations.gather(rows, self.model.config.history_length)
            return self._code.read(self.model, method, self._weights, obs)

        return in_batches(read, len(observations.end), shape.batches)

    def scores(
        self, states: State, moment: np.ndarray, items: np.ndarray, weight: Weight
    ) -> np.ndarray:
        """A score for each of `items`, in the state of the `moment` beside it."""

        def score(rows: np.ndarray) -> jax.Array:
            state, coefficients = (
                take_states(states, moment[rows]),
                self._get_coefficients(weight, rows),
            )
            return self._code.score(
                self.model, self._weights, state, items[rows, None], coefficients
            )

        return in_batches(score, len(items), (SCORE_BATCH,))[:, 0]

    def slate_scores(
        self, states: State, items: np.ndarray, weight: Weight, shape: Shape = ANY_SHAPE
    ) -> np.ndarray:
        """A score for each of `items` [moments, k]."""
        padded = _pad_columns(items, max(self._slots(shape), items.shape[1]))

        def score(rows: np.ndarray) -> jax.Array:
            state = take_states(states, rows)
            return self._code.score(
                self.model, self._weights, state, padded[rows], self._get_coefficients(weight, rows)
            )

        return in_batches(score, len(items), shape.batches)[:, : items.shape[1]]

    def compute_distribution(
        self, states: State, weight: Weight, seed: int | None = None, shape: Shape = ANY_SHAPE
    ) -> SlotDistribution:
        """What each slot is drawn from. `seed` adds the noise of an actor that has any."""

        def compute(rows: np.ndarray) -> Any:
            state, entropy = take_states(states, rows), self._entropy(seed, rows)
            return self._code.distribution(
                self.model,
                self._weights.params,
                state,
                self._get_coefficients(weight, rows),
                entropy,
            )

        return SlotDistribution(*in_batches(compute, len(states.user), shape.batches))

    def item_vectors(self, items: np.ndarray) -> jax.Array:
        """[..., E]"""
        return self._code.item_vectors(
            self.model, self._weights.tables, self._weights.catalog, items
        )

    def slates(
        self,
        states: State,
        k: int,
        weight: Weight,
        *,
        seed: int | None = None,
        by_score: bool = False,
        candidates: np.ndarray | None = None,
        excluded: Callable[[np.ndarray], np.ndarray] | None = None,
        distribution: SlotDistribution | None = None,
        shape: Shape = ANY_SHAPE,
    ) -> Slates:
        """Drawn with `seed`, or greedy without; `by_score` ignores repetition within a slate.

        `excluded` maps rows of `states` to items [rows, X]. `distribution` is a cached one.
        """
        layout, index = (
            self.get_item_index()
            if candidates is None
            else self._build_index(candidates, shape.candidates)
        )
        queries, penalty = distribution or self.compute_distribution(states, weight, seed, shape)
        retrieved = max(k, self.model.rerank_count)

        def fill(rows: np.ndarray) -> Any:
            exclude = None
            if excluded is not None:
                exclude = _widened(layout.rows_of(excluded(rows)), shape.exclusions)
            penalties = None if by_score or penalty is None else penalty[rows]
            slots, entropy = max(retrieved, self._slots(shape)), self._entropy(seed, rows)
            return self._code.fill(slots, index, queries[rows], penalties, exclude, entropy)

        # Slots are filled in order, so the start of a longer slate is a slate.
        filled = in_batches(fill, len(queries), shape.batches)
        items, log_probabilities = (part[:, :retrieved] for part in filled)
        scores = self.slate_scores(states, items, weight, shape)
        if self.model.rerank_count:
            order = np.argsort(np.where(items == PAD, np.inf, -scores), kind="stable")[:, :k]
            items, scores = (np.take_along_axis(part, order, 1) for part in (items, scores))
        return Slates(items, scores, np.exp(log_probabilities[:, :k].astype(np.float64)))

    def _get_coefficients(self, weight: Weight, rows: np.ndarray) -> np.ndarray:
        weight = self.calibration.default_weight if weight is None else weight
        weights = weight[rows] if isinstance(weight, np.ndarray) else np.full(len(rows), weight)
        return (weights * self.calibration.max_coefficient).astype(np.float32)

    def _slots(self, shape: Shape) -> int:
        return max(shape.slots, self.model.rerank_count)

    def _entropy(self, seed: int | None, rows: np.ndarray) -> np.ndarray | None:
        is_drawn = seed is not None and self.model.is_stochastic
        return np.array([seed, rows[0]], np.uint32) if is_drawn else None

    def get_item_index(self) -> tuple[Layout, ItemIndex]:
        """The offered items, laid out for the sampler on first use."""
        if self._whole_catalog is None:
            self._whole_catalog = self._build_index(self.offered, len(self.main_topic))
        return self._whole_catalog

    def _build_index(self, items: np.ndarray, capacity: int) -> tuple[Layout, ItemIndex]:
        capacity = max(capacity, len(items))
        is_sharded = capacity >= SHARDED_ITEMS and jax.default_backend() in SHARDED_BACKENDS
        shards = jax.local_device_count() if is_sharded else 1
        layout = Layout.of(
            items, self.main_topic[items], self.model.spec.topic_count, shards, capacity
        )
        _, tables, catalog = self._weights
        vectors = self._code.index_vectors(self.model, tables, catalog, layout.item_of_row)
        vectors = shard_table(vectors) if shards > 1 else vectors
        return layout, ItemIndex(
            vectors, *jax.device_put((layout.item_of_row, layout.topic_of_run))
        )


def take_states(states: State, rows: np.ndarray) -> State:
    return State(*(part[rows] for part in states))


def _widened(exclude: np.ndarray, width: int) -> np.ndarray:
    """Padded to `width` times a power of four."""
    while width < exclude.shape[1]:
        width *= 4
    return _pad_columns(exclude, width)


def _pad_columns(items: np.ndarray, width: int) -> np.ndarray:
    padded = np.full((len(items), width), PAD, np.int32)
    padded[:, : items.shape[1]] = items
    return padded


def create_baseline_policy(
    config: RunConfig, dataset: Dataset, builder: ObservationBuilder
) -> Policy:
    """The policy of a model without trainable parameters."""
    model = build_model(config, DataSpec.from_dataset(dataset, builder.statistics))
    assert isinstance(model, FixedModel)
    scores = model.compute_item_scores(builder.statistics).astype(np.float32)
    tables = {"item": scores[:, None], "item_feature": np.zeros((1, 1), np.float32)}
    return Policy(model, {}, tables, builder.catalog.arrays)


def restore_policy(run: Run, checkpoints: Checkpoints, step: int) -> Policy:
    saved, builder = checkpoints.restore(step, "policy"), run.builder
    model = build_model(run.config, DataSpec.from_dataset(run.dataset, builder.statistics))
    return Policy(model, saved["params"], saved["tables"], builder.catalog.arrays, run.calibration)


def load_policy(run: Run, step: str | int = "best") -> Policy:
    """The policy of one of the run's checkpoints, by default the best on validation."""
    if issubclass(get_model_class(run.config.model), FixedModel):
        return create_baseline_policy(run.config, run.dataset, run.builder)
    checkpoints, number = run.open_checkpoint(step)
    with checkpoints:
        return restore_policy(run, checkpoints, number)
