import numpy as np
import pandas as pd
import pytest
from planted import review_log
from training_setup import TrainingSetup

import morec_jax as morec
from morec_jax.features.observations import event_details
from morec_jax.training.word2vec import fit_word_vectors


def vectors_of(log, **changes):
    setup = TrainingSetup(morec.prepare(log), "rl_rec", split="leave_one_out", **changes)
    vectors = fit_word_vectors(setup.split.training, setup.config)
    return pd.DataFrame(vectors, ["", *setup.dataset.words]).T


def test_fitted_vectors_group_words_by_company_and_read_no_held_out_text():
    log = review_log(users=1200)
    log.loc[6::8, "text"] += " future"
    vectors = vectors_of(log)
    assert len(vectors) == 100 and not vectors.future.any()
    assert vectors.great @ vectors.tasty > 0.5 > -0.5 > vectors.great @ vectors.awful


@pytest.mark.parametrize(("header", "end"), [("", "\n"), ("5 2\n", " \n"), ("\ufeff", "\r\n")])
def test_pretrained_files_are_read_as_each_tool_writes_them(tmp_path, header, end):
    lines = ["Great 3 1", '" 9 9', "awful -1 1", "great 0 0", "nan 5 5"]
    (tmp_path / "v.txt").write_bytes((header + end.join([*lines, ""])).encode())
    vectors = vectors_of(review_log(), word_vectors=str(tmp_path / "v.txt"))
    assert vectors[["great", "awful", "tasty"]].T.values.tolist() == [[1, 0], [-1, 0], [0, 0]]


@pytest.mark.parametrize(
    "content", [b"", b"great 1 x\n", b"great 1 2\ncold 1\n", b"a 1\n", b"\xff"]
)
def test_a_bad_file_of_vectors_is_named(tmp_path, content):
    (tmp_path / "v.txt").write_bytes(content)
    with pytest.raises(morec.InputError, match=r"v\.txt"):
        vectors_of(review_log(), word_vectors=str(tmp_path / "v.txt"))


def test_details_are_the_scaled_gap_and_the_direction_of_the_words():
    events = morec.prepare(review_log(users=2)).events
    vectors = np.random.default_rng(0).normal(size=(9, 5)) * (np.arange(9) > 0)[:, None]
    details = event_details(events, np.ones(16, bool), vectors)[:-1]
    sums = vectors[events.words].sum(1)
    directions = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    np.testing.assert_allclose(details[:, 1:], (directions + 1) / 2, atol=1e-3)
    day = np.log(86_401) / np.log(365 * 86_400)
    np.testing.assert_allclose(details[:, 0], np.tile([1] + 7 * [day], 2), atol=1e-3)
