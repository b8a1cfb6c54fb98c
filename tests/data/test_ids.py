"""Canonical id texts, and finding ids."""

import numpy as np
import pandas as pd

from morec_jax.data.ids import IdIndex, id_texts
from morec_jax.data.log import PAD


def test_texts():
    values = [7, np.int64(7), 7.0, np.float32(7), "7", "007", 7.5, 2**64, None, np.nan]
    assert id_texts(values).tolist() == [*"77777", "007", "7.5", str(2**64), "", ""]
    assert id_texts("abc").tolist() == ["abc"]
    assert id_texts(pd.Series([2**60 + 1, None], dtype="Int64")).tolist() == [str(2**60 + 1), ""]


def test_integer_ids():
    index = IdIndex(np.array([7, 0, 2**63 - 1]))
    asked = ["7", 7.0, "007", " 7", "x", None, 2**63 - 1, 2**63, 0, 7.5]
    assert index.find(asked).tolist() == [0, 0, PAD, PAD, PAD, PAD, 2, PAD, 1, PAD]
    assert index.find(np.array([0, 8], np.int32)).tolist() == [1, PAD]
    assert index.find(np.array([2**64 - 1, 7], np.uint64)).tolist() == [PAD, 0]
    assert index.find([]).dtype == np.int64


def test_text_ids():
    index = IdIndex(np.array(["007", "7", "é"], object))
    assert index.find([7, "007", "é", "07"]).tolist() == [1, 0, 2, PAD]
    assert index.find(np.array(["é"])).tolist() == [2]
    assert index.find(7).tolist() == [1]
