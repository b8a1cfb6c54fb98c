"""From the ids that users know to rows of the item and user tables."""

import math
from typing import Any

import numpy as np
import pandas as pd

from morec_jax.data.log import PAD


def id_text(value: Any) -> str:
    """The canonical text of one id: 7, 7.0, b"7" and "7" give "7"; a missing id gives ""."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes | bytearray):
        return _decode_bytes(value)
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return ""
        return str(int(value)) if float(value).is_integer() else str(value)
    return "" if value is None or value is pd.NA or value is pd.NaT else str(value)


def _decode_bytes(value: bytes | bytearray) -> str:
    """UTF-8 text. Other bytes, such as a binary UUID, are escaped as in DuckDB's BLOB cast."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return "".join(
            chr(byte) if 32 <= byte < 127 and byte not in b"\\'\"" else f"\\x{byte:02X}"
            for byte in value
        )


def id_texts(values: Any) -> np.ndarray:
    """The canonical text of an id or of each of a sequence, as str objects."""
    array = _as_array(values)
    if array.dtype == object and pd.api.types.infer_dtype(array, skipna=False) == "string":
        return array
    convert = str if array.dtype.kind in "iu" else id_text
    return np.fromiter(map(convert, array.tolist()), object, len(array))


class IdIndex:
    """Finds ids by their canonical text, so that 7 finds "7" and "007" does not find 7."""

    def __init__(self, ids: np.ndarray) -> None:
        self._integers = ids.dtype.kind == "i"
        keys = np.asarray(ids, np.int64) if self._integers else id_texts(ids)
        self._index = pd.Index(keys, dtype=keys.dtype)

    def __len__(self) -> int:
        return len(self._index)

    def find(self, values: Any) -> np.ndarray:
        """The row of each id as int64, or PAD where it is unknown."""
        array = _as_array(values)
        if not self._integers:
            return self._rows(id_texts(array))
        if array.dtype.kind == "i":
            return self._rows(array.astype(np.int64, copy=False))
        codes, distinct = pd.factorize(id_texts(array))
        numbers = [_as_int64(text) for text in distinct]
        rows = self._rows(np.array([number or 0 for number in numbers], np.int64))
        rows[np.array([number is None for number in numbers], bool)] = PAD
        return rows[codes]

    def _rows(self, keys: np.ndarray) -> np.ndarray:
        return self._index.get_indexer(pd.Index(keys, dtype=keys.dtype)).astype(np.int64)


def with_ids(ids: np.ndarray, texts: np.ndarray) -> np.ndarray:
    """`ids` followed by the ids `texts`. Among integer ids, those that are integers stay so."""
    if ids.dtype.kind != "i":
        return np.concatenate([ids, texts])
    numbers = [_as_int64(text) for text in texts]
    added = [text if n is None else n for text, n in zip(texts, numbers, strict=True)]
    return np.concatenate([ids, np.array(added, object if None in numbers else np.int64)])


def _as_array(values: Any) -> np.ndarray:
    """A flat array. Python values stay objects: NumPy would round [2**63, -1] to floats."""
    if isinstance(getattr(values, "dtype", None), np.dtype):
        return np.asarray(values).reshape(-1)
    if hasattr(values, "to_pylist"):  # iterating an Arrow array gives Arrow scalars
        values = values.to_pylist()
    is_sequence = pd.api.types.is_list_like(values) and not isinstance(values, bytearray)
    objects = list(values) if is_sequence else [values]
    return np.fromiter(objects, object, len(objects))


def _as_int64(text: str) -> int | None:
    try:
        number = int(text)
    except ValueError:
        return None
    return number if str(number) == text and -(2**63) <= number < 2**63 else None
