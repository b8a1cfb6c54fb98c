"""Turns the columns of an item or user table into tokens of one vocabulary."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from morec_jax.data.log import PAD, Entities
from morec_jax.data.options import DataOptions
from morec_jax.data.readers.incremental import open_later
from morec_jax.data.readers.sources import LIST_MARK, Table
from morec_jax.data.readers.tables import DURATION, FeatureTable

logger = logging.getLogger("morec_jax")

DURATION_BUCKETS = 32
BUCKETS = 8  # for every other quantity
MAX_LIST_TOKENS = 4  # each token of an item is gathered and updated at every step of training
MAX_TAGS = 32
LONG_VIDEO = "long_video"
_CATEGORY_SEPARATOR = re.compile(r"[,|]|(?<!&amp);")
BUCKET_LABEL = re.compile(r"(\S+) <= x < (\S+)")


@dataclass(frozen=True)
class Feature:
    """One column, encoded."""

    name: str
    labels: Sequence[str]
    codes: np.ndarray  # int32 [entities, width], index into `labels`, or PAD

    def spread(self, rows: np.ndarray, count: int) -> "Feature":
        """The feature for `count` entities, of which the present ones become `rows`."""
        codes = np.full((count, self.codes.shape[1]), PAD, np.int32)
        codes[rows] = self.codes
        return Feature(self.name, self.labels, codes)

    def filled(self) -> "Feature":
        """The feature with its commonest value wherever it is missing."""
        if not self.labels:
            return self
        codes = self.codes.copy()
        codes[(codes == PAD).all(1), 0] = np.bincount(codes[codes != PAD]).argmax()
        return Feature(self.name, self.labels, codes)


def bucketed(name: str, numbers: np.ndarray, buckets: int = BUCKETS) -> Feature:
    """Quantile buckets, or one per value where there are few. A label holds its bucket's edges."""
    known = numbers[~np.isnan(numbers)].astype(np.float64)
    edges = np.unique(known)
    if len(edges) > buckets:
        quantiles = np.quantile(known, np.arange(buckets) / buckets, method="lower")
        # Where most entities share the least value, the rest still get a bucket of their own.
        edges = np.unique(quantiles) if quantiles[0] < quantiles[-1] else edges[:2]
    if len(edges) < 2:
        return Feature(name, [], np.full((len(numbers), 1), PAD, np.int32))
    bounds = [-np.inf, *edges[1:].tolist(), np.inf]
    labels = [f"{low!r} <= x < {high!r}" for low, high in pairwise(bounds)]
    return Feature(name, labels, _bucket_codes(numbers, edges[1:]))


def long_videos(durations: np.ndarray, minutes: float) -> Feature:
    long = durations > minutes * 60
    codes = np.where(long, 0, PAD).astype(np.int32)[:, None]
    return Feature(LONG_VIDEO, ["yes"] if long.any() else [], codes)


def categorical(name: str, texts: pd.Series, fill: bool = False) -> Feature:
    """A token for each value that tells entities apart: held by several, but not by all."""
    rows, lists = _split(name, texts)
    held = _holders(rows, lists)
    # Filling makes a column constant if all that have a value share it.
    everyone = np.count_nonzero(rows != PAD) if fill else len(rows)
    labels = sorted(value for value, count in held.items() if 1 < count < everyone)
    codes = _list_codes(rows, lists, labels, MAX_LIST_TOKENS)
    if fill and labels:
        commonest = min(held, key=lambda value: (-held[value], value))
        codes[rows == PAD, 0] = labels.index(commonest) if commonest in labels else PAD
    return Feature(name, labels, codes)


def build_entities(
    ids: np.ndarray,
    table: FeatureTable | None,
    rows: np.ndarray,
    derived: Sequence[Feature] = (),
    *,
    tagged: bool = False,
    fill: bool = False,
) -> Entities:
    """The entities `ids`, where row r of `table` describes entity `rows[r]`."""
    features = list(derived)
    tags = Feature("category", [], np.full((len(ids), 1), PAD, np.int32))
    filled = 0
    for name, column in table.columns() if table else ():
        if fill:
            filled += len(ids) - int(pd.notna(column).sum())
        if isinstance(column, np.ndarray):
            feature = bucketed(name, column).spread(rows, len(ids))
            features.append(feature.filled() if fill else feature)
        elif fill:
            features.append(categorical(name, column.set_axis(rows).reindex(range(len(ids))), True))
        else:
            features.append(categorical(name, column).spread(rows, len(ids)))
        if tagged and name == "category":
            which, lists = _split(name, column)
            names = sorted(_holders(which, lists))
            codes = _list_codes(which, lists, names, MAX_TAGS)
            tags = Feature(name, names, codes).spread(rows, len(ids))
    if fill:
        logger.info("Filled %s missing user feature(s) with the commonest value.", f"{filled:,}")
    vocabulary: list[tuple[str, str]] = []
    blocks = []
    for feature in sorted(features, key=lambda feature: feature.name):
        if feature.labels:
            blocks.append(np.where(feature.codes == PAD, PAD, feature.codes + len(vocabulary)))
            vocabulary += [(feature.name, label) for label in feature.labels]
    tokens = _packed(blocks, len(ids))
    return Entities(ids, tokens, tuple(vocabulary), tags.codes, tuple(tags.labels))


@contextmanager
def open_features(frame: Table, id_column: str, options: DataOptions) -> Iterator[FeatureTable]:
    """An item or user table that arrives after a log was prepared with `options`."""
    role = id_column.removesuffix("_id") + "s"
    with open_later(frame, role, [id_column], options) as (connection, readers):
        yield FeatureTable(connection, readers, id_column)


def encode_features(
    frame: Table, entities: Entities, id_column: str, options: DataOptions | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The id texts of a table's rows, and their tokens in the vocabulary and width of `entities`.

    Values and columns that the vocabulary lacks give no token.
    """
    options = options or DataOptions()
    with open_features(frame, id_column, options) as table:
        ids = table.id_texts()
        blocks = []
        for name, tokens in _by_column(entities.vocabulary).items():
            labels = list(tokens)
            edges = _edges(labels)
            if name == DURATION and table.has_duration:
                codes = _bucket_codes(table.durations(), np.array(edges))
            elif name == LONG_VIDEO and table.has_duration and options.long_video_minutes:
                codes = long_videos(table.durations(), options.long_video_minutes).codes
            elif name not in table.features:
                continue
            elif edges:
                codes = _bucket_codes(table.numbers(name), np.array(edges))
            else:
                codes = _list_codes(
                    *_split(name, table.texts(name), labels), labels, MAX_LIST_TOKENS
                )
            blocks.append(np.array([*tokens.values(), PAD], np.int32)[codes])
    width = entities.tokens.shape[1]
    packed = _packed(blocks, len(ids))[:, :width]
    return ids, np.pad(packed, ((0, 0), (0, width - packed.shape[1])), constant_values=PAD)


def _by_column(vocabulary: Sequence[tuple[str, str]]) -> Mapping[str, dict[str, int]]:
    columns: dict[str, dict[str, int]] = {}
    for token, (name, label) in enumerate(vocabulary):
        columns.setdefault(name, {})[label] = token
    return columns


def _edges(labels: Sequence[str]) -> list[float]:
    """The inner edges of a bucketed column; none for any other."""
    if not labels[0].startswith("-inf <= x < "):
        return []
    return [float(match[1]) for label in labels[1:] if (match := BUCKET_LABEL.fullmatch(label))]


def _bucket_codes(numbers: np.ndarray, edges: np.ndarray) -> np.ndarray:
    codes = np.searchsorted(edges, numbers, side="right")
    return np.where(np.isnan(numbers), PAD, codes).astype(np.int32)[:, None]


def _split(
    name: str, texts: pd.Series, labels: Sequence[str] = ()
) -> tuple[np.ndarray, list[list[str]]]:
    """For each row, an index into the distinct lists of values (or PAD); and those lists.

    If one of the vocabulary's `labels` contains a separator, only commas separate categories.
    """
    separator = "," if any(map(_CATEGORY_SEPARATOR.search, labels)) else _CATEGORY_SEPARATOR
    rows, distinct = pd.factorize(texts)
    lists = []
    for text in distinct.tolist():
        if text.startswith(LIST_MARK):
            parts = text.split(LIST_MARK)
        elif name != "category":
            parts = [text]
        elif text[:1] + text[-1:] in ("[]", "{}"):  # a list that was saved as text
            parts = [part.strip(" '\"") for part in text[1:-1].split(",")]
        else:
            parts = re.split(separator, text)
        lists.append(list(dict.fromkeys(filter(None, map(str.strip, parts)))))
    return rows, lists


def _holders(rows: np.ndarray, lists: Sequence[list[str]]) -> Counter[str]:
    held: Counter[str] = Counter()
    for values, count in zip(lists, np.bincount(rows[rows != PAD]).tolist(), strict=True):
        for value in values:
            held[value] += count
    return held


def _list_codes(
    rows: np.ndarray, lists: Sequence[list[str]], labels: Sequence[str], most: int
) -> np.ndarray:
    """For each row, the indices in `labels` of the first `most` of its values that are there."""
    # The labels of a format 1 log were stored without `normalize_label`.
    index = {
        unicodedata.normalize("NFC", label).replace("\xa0", " "): code
        for code, label in enumerate(labels)
    }
    known = [[index[value] for value in values if value in index][:most] for values in lists]
    width = max(1, max(map(len, known), default=0))
    padded = [codes + [PAD] * (width - len(codes)) for codes in (*known, [])]
    return np.array(padded, np.int32)[rows]  # PAD picks the last, empty row


def _packed(blocks: Sequence[np.ndarray], count: int) -> np.ndarray:
    """The blocks side by side with every token moved left, as narrow as the fullest row allows."""
    width = sum(block.shape[1] for block in blocks)
    tokens = np.full((count, max(width, 1)), PAD, np.int32)
    used = np.zeros(count, np.int64)
    for column in (column for block in blocks for column in block.T):
        rows = np.flatnonzero(column != PAD)
        tokens[rows, used[rows]] = column[rows]
        used[rows] += 1
    return np.ascontiguousarray(tokens[:, : used.max(initial=1)])
