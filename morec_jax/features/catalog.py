"""The items that a model can embed, including those added after training."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from morec_jax.data.ids import IdIndex, with_ids
from morec_jax.data.log import PAD, Dataset, Entities
from morec_jax.data.prepared import options_of
from morec_jax.data.readers.sources import Table
from morec_jax.data.tokens import encode_features, open_features
from morec_jax.features.repetition import TOPIC_TAGS
from morec_jax.features.statistics import DatasetStatistics
from morec_jax.ops.padding import rounded_up
from morec_jax.types import CatalogArrays

SIZES_PER_DOUBLING = 32  # a grown catalog is padded, so that its shape seldom changes


@dataclass(frozen=True)
class Catalog:
    items: Entities
    duration_seconds: np.ndarray  # [items]
    topics: np.ndarray  # int8 [items, tags], the main topic first; PAD for none
    arrays: CatalogArrays

    def __len__(self) -> int:
        return len(self.items)


def build_catalog(dataset: Dataset, statistics: DatasetStatistics, has_features: bool) -> Catalog:
    items, topic_of_tag = dataset.items, statistics.topic_of_tag
    topics = topic_of_tag[np.minimum(items.tags[:, :TOPIC_TAGS], len(topic_of_tag) - 1)]
    topics = np.take_along_axis(topics, np.argsort(topics == PAD, axis=1, kind="stable"), 1)
    arrays = CatalogArrays(np.asarray(items.tokens)[:, : None if has_features else 0], topics)
    if len(items) > len(statistics.items.impressions):
        padding = (0, rounded_up(len(items), SIZES_PER_DOUBLING) - len(items)), (0, 0)
        arrays = CatalogArrays(*(np.pad(array, padding, constant_values=PAD) for array in arrays))
    return Catalog(items, dataset.item_duration_seconds, topics, arrays)


class NewItems(NamedTuple):
    """As the fields of `Entities`; the ids are texts."""

    ids: np.ndarray
    tokens: np.ndarray
    tags: np.ndarray
    duration_seconds: np.ndarray


def read_new_items(items: Table, dataset: Dataset) -> NewItems:
    known, options = dataset.items, options_of(dataset)
    ids, tokens = encode_features(items, known, "item_id", options)
    categories = tuple(("category", name) for name in known.tag_names)
    _, tags = encode_features(
        items, replace(known, tokens=known.tags, vocabulary=categories), "item_id", options
    )
    with open_features(items, "item_id", options) as table:
        return NewItems(ids, tokens, tags, table.durations())


def append_items(dataset: Dataset, new: NewItems) -> Dataset:
    """`dataset` with those of the items `new` that it lacks, after its own."""
    old = dataset.items
    is_unknown = (IdIndex(old.ids).find(new.ids) == PAD) & ~pd.Index(new.ids).duplicated()
    if not is_unknown.any():
        return dataset
    new = NewItems(*(column[is_unknown] for column in new))
    items = replace(
        old,
        ids=with_ids(old.ids, new.ids),
        tokens=np.concatenate([old.tokens, new.tokens]),
        tags=np.concatenate([old.tags, new.tags]),
    )
    durations = np.concatenate([dataset.item_duration_seconds, new.duration_seconds])
    return replace(dataset, items=items, item_duration_seconds=durations)
