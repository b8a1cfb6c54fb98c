"""Review text as the numbers of its words."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from morec_jax.data.log import WORDS_PER_TEXT, Dataset
from morec_jax.data.ranges import offsets_of, owners_of
from morec_jax.data.readers.database import Connection, literal, path_literal, shared_cursor

MOST_WORDS = 2**16 - 1
_VECTORS_PER_FETCH = 8

# A word is a run of letters, marks and digits. Chinese characters, which no spaces part, are a
# word each. Leaving spaces out of the pattern makes matches rare, and so the search fast.
_LETTERS = r"regexp_replace(lower(nfc_normalize(review)), '[^\pL\pM\pN ]+', ' ', 'g')"
_SPACED = rf"regexp_replace({_LETTERS}, '\p{{Han}}', ' \0 ', 'g')"
# Words reach NumPy as 64-bit hashes: a Python string for each would take ten times as long.
_HASHES = "list_transform(string_split(coalesce(spaced, ''), ' '), lambda word: hash(word))"
_ENCODED = f"spaced IS NULL AS is_missing, {_HASHES} AS hashes"


@dataclass(frozen=True)
class Texts:
    """The distinct texts of a log. Sorting the log moves only their keys."""

    vocabulary: tuple[str, ...]
    keys: pd.Index
    words: np.ndarray  # uint16 [texts, WORDS_PER_TEXT]
    lengths: np.ndarray  # float32 [texts]

    def columns(self, keys: np.ndarray) -> dict[str, np.ndarray]:
        rows = self.keys.get_indexer(pd.Index(keys))
        return {"words": self.words[rows], "text_length": self.lengths[rows]}


def encode_staged(connection: Connection, scratch: Path) -> Texts | None:
    """The texts of `staged`, if they hold any word. A text that is repeated counts once."""
    file = scratch / "texts.parquet"
    connection.execute(
        f"COPY (SELECT review_key, {_SPACED} AS spaced FROM (SELECT DISTINCT review_key, review "
        f"FROM staged)) TO {literal(str(file))} (COMPRESSION uncompressed, ROW_GROUP_SIZE 16384)"
    )
    texts = f"read_parquet({path_literal(file)}, hive_partitioning = false)"
    commonest = connection.execute(
        f"SELECT word FROM (SELECT unnest(string_split(spaced, ' ')) AS word FROM {texts}) "
        f"WHERE word <> '' GROUP BY word ORDER BY count(*) DESC, word LIMIT {MOST_WORDS}"
    ).fetchall()
    if not (vocabulary := tuple(word for (word,) in commonest)):
        return None
    index, keys, lengths = _index(vocabulary), [], []
    result = connection.execute(f"SELECT review_key, {_ENCODED} FROM {texts}")
    with (scratch / "words.bin").open("wb") as out:
        while len(chunk := result.fetch_df_chunk(_VECTORS_PER_FETCH)):
            words, length = _encode(chunk, index)
            out.write(words.data)
            keys.append(chunk["review_key"].to_numpy())
            lengths.append(length)
    words = np.memmap(scratch / "words.bin", np.uint16, "r").reshape(-1, WORDS_PER_TEXT)
    return Texts(vocabulary, pd.Index(np.concatenate(keys)), words, np.concatenate(lengths))


def encode_texts(texts: Iterable[str | None], dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """`EventLog.words` and `EventLog.text_length` of new texts. None and "" are missing."""
    given = [text or None for text in texts]
    if not dataset.words or not any(given):
        words = np.zeros((len(given), dataset.events.words.shape[1]), np.uint16)
        return words, np.full(len(given), np.nan, np.float32)
    with shared_cursor() as connection:
        spaced = f"SELECT {_SPACED} AS spaced FROM unnest(?::VARCHAR[]) AS texts(review)"
        found = connection.execute(f"SELECT {_ENCODED} FROM ({spaced})", [given]).df()
    return _encode(found, _index(dataset.words))


def _encode(texts: pd.DataFrame, index: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    hashes = texts["hashes"].tolist()
    text = owners_of(offsets_of(np.array([len(row) for row in hashes])))
    ids = index.get_indexer(pd.Index(np.concatenate(hashes)))  # 0 between spaces, -1 if unknown
    lengths = np.bincount(text, ids != 0).astype(np.float32)
    text, ids = text[ids > 0], ids[ids > 0]
    place = np.arange(len(text)) - offsets_of(np.bincount(text))[text]
    kept = place < WORDS_PER_TEXT
    words = np.zeros((len(texts), WORDS_PER_TEXT), np.uint16)
    words[text[kept], place[kept]] = ids[kept]
    return words, np.where(texts["is_missing"], np.nan, lengths)


@functools.lru_cache(maxsize=2)
def _index(vocabulary: tuple[str, ...]) -> pd.Index:
    """The hash of each word at its id, and of the empty word at 0."""
    with shared_cursor() as connection:
        query = f"SELECT {_HASHES} AS hashes FROM (SELECT ? AS spaced)"
        return pd.Index(connection.execute(query, [" ".join(["", *vocabulary])]).df()["hashes"][0])
