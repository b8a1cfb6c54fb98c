"""Word vectors for review text: read from a pretrained file, or fitted by skip-gram."""

import csv
import logging
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pandas as pd

from morec_jax.data.splits import EventRange
from morec_jax.errors import InputError
from morec_jax.features.observations import unit_rows
from morec_jax.models.base import Learner
from morec_jax.runs.manifest import WORD_VECTORS
from morec_jax.training import hosts
from morec_jax.training.parallel import fit_learner
from morec_jax.types import Array, Lookups, Metrics, Rows, Tables

logger = logging.getLogger("morec_jax")

WIDTH, WIDEST = 100, 1024
WINDOW, NEGATIVES = 5, 5
COMMON_SHARE = 1e-3  # commoner words are thinned out
FEWEST_USES = 3
MOST_TEXTS, MOST_UPDATES, PAIRS_PER_WORD = 200_000, 4000, 4
BATCH_SIZE = 1024


class SkipGram(Learner):
    """Negative sampling, with the contexts of the other examples as negatives."""

    words: int

    @nn.nowrap
    def init_tables(self, random: np.random.Generator, data: Array) -> Tables:
        centre, context = 0.02 * random.standard_normal((2, self.words, WIDTH), np.float32)
        return {"centre": centre, "context": context}

    @nn.nowrap
    def get_lookups(self, batch: Array) -> Lookups:
        return {"centre": {"centre": batch[:, :1]}, "context": {"context": batch[:, 1:]}}

    @nn.compact
    def compute_losses(self, batch: Array, rows: Rows, targets: None) -> tuple[Metrics, Metrics]:
        logits = rows["centre"] @ rows["context"].T + self.param("bias", nn.initializers.zeros, ())
        is_pair = jnp.eye(len(batch))
        weights = is_pair + (1 - is_pair) * NEGATIVES / len(batch)
        return {"pairs": jnp.sum(weights * nn.softplus(logits * (1 - 2 * is_pair)), 1).mean()}, {}


def prepare_word_vectors(training: EventRange, config: Any, run: Path) -> None:
    """Stores the run's word vectors when it first starts."""
    if not hosts.as_first_says((run / "checkpoints").exists()):
        vectors = fit_word_vectors(training, config)
        with hosts.together():
            if vectors is not None and hosts.is_first():
                np.save(run / WORD_VECTORS, vectors)


def fit_word_vectors(training: EventRange, config: Any) -> np.ndarray | None:
    """[words + 1, width], centred and of length 1, and 0 for a word without one. None if unread."""
    if config.inputs != "text":
        return None
    if not (words := training.dataset.words):
        if config.word_vectors:
            raise InputError("--word_vectors needs a log with text.")
        return None
    vectors = (
        _read(config.word_vectors, words) if config.word_vectors else _fit(training, config.seed)
    )
    is_known = vectors.any(1)
    logger.info("Text: %s of %s words have a vector.", f"{is_known.sum():,}", f"{len(words):,}")
    if not is_known.any():
        return None
    vectors[is_known] = unit_rows(vectors[is_known] - vectors[is_known].mean(0))
    return vectors


def _fit(training: EventRange, seed: int) -> np.ndarray:
    random, size = np.random.default_rng(seed), len(training.dataset.words) + 1
    texts = training.load_shard(0, -(-training.event_count // MOST_TEXTS))[1].words
    uses = np.bincount(texts.ravel(), minlength=size) * (np.arange(size) > 0)
    kept_share = np.sqrt(COMMON_SHARE * uses.sum() / np.maximum(uses, 1)) * (uses >= FEWEST_USES)
    text, place = np.nonzero(random.random(texts.shape, np.float32) < kept_share[texts])
    stream = texts[text, place].astype(np.int32)
    count = min(PAIRS_PER_WORD * len(stream), MOST_UPDATES * BATCH_SIZE)
    first = random.integers(max(len(stream), 1), size=count)
    second = first + random.integers(1, WINDOW + 1, count) * random.choice([-1, 1], count)
    is_pair = (text.take(second, mode="clip") == text[first]) & (second >= 0) & (second < len(text))
    pairs = stream[np.column_stack([first, second])[is_pair]]
    if not len(pairs):
        return np.zeros((size, WIDTH), np.float32)
    state = fit_learner(
        partial(SkipGram, words=size),
        pairs,
        steps=max(count // BATCH_SIZE, 100),
        batch_size=BATCH_SIZE,
        learning_rate=0.01,
        table_learning_rate=0.1,
        seed=seed,
    )
    return state.tables["centre"] * (uses >= FEWEST_USES)[:, None]


def _read(name: str, words: tuple[str, ...]) -> np.ndarray:
    """Lines of a word and its numbers, as word2vec, GloVe and fastText write them."""
    options = {"sep": " ", "header": None, "quoting": csv.QUOTE_NONE, "keep_default_na": False}
    try:
        path = Path(name).expanduser()
        opening = pd.read_csv(path, nrows=1, dtype=str, **options)
        has_sizes = opening.shape[1] == 2 and opening.iloc[0].str.isdigit().all()
        parts = pd.read_csv(
            path, skiprows=int(has_sizes), dtype={0: str}, chunksize=50_000, **options
        )
        table = pd.concat(part[part[0].str.lower().isin(words)] for part in parts)
        # Such files list commoner spellings first, and may end each line with a space.
        table = table.set_index(table.pop(0).str.lower())
        table = table.loc[~table.index.duplicated(), (table != "").any()].astype(np.float32)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {name} as lines of a word and its numbers: {error}"
        ) from None
    if not len(table):
        raise InputError(f"{name} holds none of the log's words.")
    if not np.isfinite(table.to_numpy()).all() or not 1 <= table.shape[1] <= WIDEST:
        raise InputError(f"{name} must give each word the same 1 to {WIDEST} finite numbers.")
    return table.reindex(["", *words], fill_value=0).to_numpy(np.float32, copy=True)
