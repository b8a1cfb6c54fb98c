"""Review text and tips in a prepared log."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from morec_jax.data import prepared as store
from morec_jax.data import words
from morec_jax.data.prepare import prepare
from morec_jax.data.ranges import take_events


def log_of(texts):
    times = 10**9 + np.arange(len(texts))
    return pd.DataFrame({"user_id": 1, "item_id": 2, "timestamp": times, "text": texts})


def spelled(data):
    return [[data.words[i - 1] for i in row if i] for row in data.events.words.tolist()]


def test_words_in_any_script(tmp_path):
    texts = ["Good,  GOOD\nCafé!", "cafe\u0301 Ωμέγα हिन्दी 好吃2", None, "?!", ""]
    data = prepare(log_of(texts), out=tmp_path / "log")
    expected = [["good", "good", "café"], ["café", "ωμέγα", "हिन्दी", "好", "吃", "2"], [], [], []]
    assert spelled(data) == expected
    assert data.words[:3] == ("café", "good", "2")
    assert (data.events.words.dtype, data.events.words.shape) == (np.uint16, (5, 64))
    np.testing.assert_array_equal(data.events.text_length, [3, 6, np.nan, 0, np.nan])
    assert store.fingerprint(data) == data.fingerprint
    taken = take_events(data.events, np.array([1]), np.array([2]))
    assert (taken.words == data.events.words[1]).all()
    assert taken.text_length.tolist() == [6]


def test_random_texts_match_a_reference(monkeypatch):
    monkeypatch.setattr(words, "MOST_WORDS", 300)
    random = np.random.default_rng(0)
    lists = [[f"w{n}" for n in random.zipf(1.2, random.integers(5, 150))] for _ in range(200)]
    log = log_of([" ".join(tokens) for tokens in lists])
    data = prepare(pd.concat([log, log[:50]]).sample(frac=1, random_state=0))
    counts = Counter(word for tokens in lists for word in tokens)
    assert data.words == tuple(sorted(counts, key=lambda word: (-counts[word], word))[:300])
    assert spelled(data) == [[w for w in tokens if w in data.words][:64] for tokens in lists]
    assert data.events.text_length.tolist() == list(map(len, lists))
    ids, lengths = words.encode_texts([*log.text, None, "unheard"], data)
    np.testing.assert_array_equal(ids, np.pad(data.events.words, ((0, 2), (0, 0))))
    np.testing.assert_array_equal(lengths, [*data.events.text_length, np.nan, 1])


def test_a_log_without_words_is_a_log_without_text():
    log = log_of([None, "..."])
    data = prepare(log)
    assert (data.words, data.events.words.shape) == ((), (2, 0))
    assert np.isnan([data.events.text_length, data.events.tips]).all()
    assert data.fingerprint == prepare(log.drop(columns="text")).fingerprint
    assert words.encode_texts(["new"], data)[0].shape == (1, 0)


@pytest.mark.parametrize("options", [{}, {"timezone": "UTC-8", "k_core": 1}])
def test_tips_count_until_the_end_of_the_reviews_day(tmp_path, options):
    def write(name, rows):
        keys = ("user_id", "business_id", "date", "text", "stars")
        lines = (json.dumps(dict(zip(keys, (*row, "Nice", 4), strict=True))) for row in rows)
        (tmp_path / f"yelp_academic_dataset_{name}.json").write_text("\n".join(lines))

    days = ("2020-01-01", "2020-01-02 08:00:00", "2020-02-01")
    write("review", [*(("u", "b", day) for day in days), ("u", "c", "2020-03-01")])
    days = ("2020-01-02 23:59:59", "2020-01-03 00:00:00", "2020-01-03 00:00:00", "2021-01-01")
    write("tip", [*(("u", "b", day) for day in days), ("v", "c", "2019-01-01")])
    data = prepare(tmp_path, format="yelp", **options)
    assert data.events.tips.tolist() == [0, 1, 2, 0]
    assert (data.users.ids.tolist(), data.words) == (["u"], ("nice",))
