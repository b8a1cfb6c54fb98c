"""The interfaces of a trainable module and of a recommendation model."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from morec_jax.data.log import Dataset
from morec_jax.features.statistics import DatasetStatistics
from morec_jax.features.transitions import Shard, gather_batch
from morec_jax.models.layers.hybrid_encoder import topic_shares
from morec_jax.ops.embeddings import gather, take_rows
from morec_jax.registry import get_model_class
from morec_jax.types import Array, Batch, CatalogArrays, Lookups, Metrics, Obs, Params, Rows, Tables

PROFILE_WIDTH = 32
ID_SCALE, ITEM_TOKEN_SCALE, USER_TOKEN_SCALE = 0.005, 0.03, 0.1  # initial standard deviations
COMMON_TOKEN_SHARE = 0.03


class Learner(nn.Module):
    """What the update step needs of a module. Only `compute_losses` has no default."""

    config: Any  # a TrainingConfig, or a subclass

    @nn.nowrap
    def init_tables(self, rng: np.random.Generator, data: Any) -> Tables:
        return {}

    @nn.nowrap
    def gather_batch(self, data: Any, index: jax.Array, key: jax.Array, step: Array) -> Any:
        """The examples `index` [B] of `data`, gathered on the device."""
        return jax.tree.map(lambda column: column[index], data)

    @nn.nowrap
    def get_lookups(self, batch: Any) -> Lookups:
        """The embedding rows that receive gradients."""
        return {}

    def compute_targets(self, batch: Any, tables: Tables) -> Any:
        """What the losses need from the target parameters. No gradient passes through it."""
        return None

    def compute_losses(self, batch: Any, rows: Rows, targets: Any) -> tuple[Metrics, Metrics]:
        """Named losses, each a mean over the batch, whose sum is minimised; and metrics to log."""
        raise NotImplementedError


@dataclass(frozen=True)
class DataSpec:
    """What a model's shapes and losses depend on in a dataset."""

    item_count: int
    item_token_count: int
    user_count: int
    user_token_count: int
    topic_count: int
    has_negatives: bool = True  # if false, sampled items serve as negatives

    @classmethod
    def from_dataset(cls, dataset: Dataset, statistics: DatasetStatistics) -> Self:
        items, users = dataset.items, dataset.users
        counts = len(items), len(items.vocabulary), len(users), len(users.vocabulary)
        return cls(*counts, statistics.topic_count, statistics.has_negatives)


class State(NamedTuple):
    user: Array  # [B, ...]
    topics: Array  # [B, C, features] the user's exposure and response to each topic


def get_item_lookup(items: Array, catalog: CatalogArrays) -> dict[str, Array]:
    """An item's embedding is its id's row plus its features' rows, so an unseen item has one."""
    if not catalog.tokens.shape[1]:
        return {"item": items[..., None]}
    return {"item": items[..., None], "item_feature": take_rows(catalog.tokens, items, -1)}


def _compute_token_scales(tokens: Array, token_count: int) -> np.ndarray:
    """Frequent tokens get distinct initial vectors, which networks can match at once. Rare ones
    are initialised near zero, since they get too few updates to lose a random initial value."""
    used = np.asarray(tokens)[np.asarray(tokens) >= 0]
    share = np.bincount(used, minlength=max(token_count, 1)) / len(tokens)
    scale = np.minimum(share / COMMON_TOKEN_SHARE, 1)
    return scale / np.sqrt(max(np.sum(share * scale**2), 1))


class Model(Learner):
    """A learner that selects and scores items.

    `coefficient` [B] is retention's share of the scalarized value.
    """

    spec: DataSpec
    bootstrap_share: float = 1.0  # the leading share of each batch that may need a next state

    is_stochastic: ClassVar[bool] = False  # whether slates are sampled, or always greedy
    reads_retention_coefficient: ClassVar[bool] = False
    needs_warmup: ClassVar[bool] = True  # it has parameters whose progress validation cannot see
    rerank_count: ClassVar[int] = 0  # if set, queries retrieve so many items for `score_items`

    def encode_state(self, obs: Obs, rows: Rows, catalog: CatalogArrays) -> State:
        raise NotImplementedError

    def compute_queries(self, state: State, coefficient: Array, keys: Array | None) -> jax.Array:
        """[B, 1, E]: items are drawn from softmax(query . item vector). `keys` seed any noise."""
        return jnp.asarray(state.user)[:, None]

    def compute_repeat_penalty(self, state: State, coefficient: Array) -> jax.Array | None:
        """[B]: what an item's logit loses for each earlier slot with its main topic."""
        return None

    def score_items(self, state: State, coefficient: Array, items: Array) -> jax.Array:
        """Item vectors [B, S, E] -> scores [B, S]."""
        return jnp.einsum("be,bse->bs", self.compute_queries(state, coefficient, None)[:, 0], items)

    @nn.nowrap
    def embed_items(self, items: Array, embeddings: Array, catalog: CatalogArrays) -> jax.Array:
        """[..., E]: the embedding, then the item's share in each topic."""
        shares = topic_shares(items, catalog, self.spec.topic_count)
        return jnp.concatenate([embeddings, shares], -1)

    @nn.nowrap
    def embed_batch_items(self, batch: Batch, rows: Rows, name: str) -> jax.Array:
        """The item vectors of the batch's "slate" or "candidates"."""
        return self.embed_items(getattr(batch, name), rows[name], batch.catalog)

    def encode_next_state(self, batch: Batch, tables: Tables) -> tuple[State, jax.Array]:
        """The state at step t+n, and the candidates' vectors [M, E]."""
        lookups = self.get_state_lookups(batch.next_obs, batch.catalog)
        lookups["candidates"] = get_item_lookup(batch.candidates, batch.catalog)
        rows = gather(tables, lookups)
        state = self.encode_state(batch.next_obs, rows, batch.catalog)
        return state, self.embed_batch_items(batch, rows, "candidates")

    @nn.nowrap
    def init_tables(self, rng: np.random.Generator, data: Shard) -> Tables:
        spec, width = self.spec, self.config.width
        item_tokens = _compute_token_scales(data.catalog.tokens, spec.item_token_count)
        user_tokens = _compute_token_scales(data.observations.profile, spec.user_token_count)
        scales = {
            "item": (np.full(spec.item_count, ID_SCALE), width),
            "item_feature": (ITEM_TOKEN_SCALE * item_tokens, width),
            "user_feature": (USER_TOKEN_SCALE * user_tokens, PROFILE_WIDTH),
        }
        if self.config.graph:
            scales["user"] = (np.full(spec.user_count, ID_SCALE), width)
        return {
            name: rng.standard_normal((len(scale), columns), np.float32)
            * scale[:, None].astype(np.float32)
            for name, (scale, columns) in scales.items()
        }

    @nn.nowrap
    def gather_batch(self, data: Shard, index: jax.Array, key: jax.Array, step: Array) -> Batch:
        return gather_batch(data, index, key, step, self.config, self.bootstrap_share)

    @nn.nowrap
    def get_state_lookups(self, obs: Obs, catalog: CatalogArrays) -> Lookups:
        lookups = {
            "history": get_item_lookup(obs.history, catalog),
            "profile": {"user_feature": obs.profile},
        }
        if self.config.graph:
            lookups["neighbours"] = get_item_lookup(obs.neighbours, catalog)
            lookups["co_users"] = {"user": obs.co_users}
        return lookups

    @nn.nowrap
    def get_lookups(self, batch: Batch) -> Lookups:
        return self.get_state_lookups(batch.obs, batch.catalog) | {
            "candidates": get_item_lookup(batch.candidates, batch.catalog),
            "slate": get_item_lookup(batch.slate, batch.catalog),
        }


def build_model(config: Any, spec: DataSpec) -> Model:
    """The model that is registered as `config.model`. It holds no arrays."""
    return get_model_class(config.model)(config, spec)


def apply_model(
    model: Model,
    params: Params,
    tables: Tables,
    obs: Obs,
    catalog: CatalogArrays,
    method: str = "encode_state",
) -> Any:
    """Gathers the embedding rows of `obs` and calls `method`, by default to get a `State`."""
    rows = gather(tables, model.get_state_lookups(obs, catalog))
    return model.apply(params, obs, rows, catalog, method=method)
