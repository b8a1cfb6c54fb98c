"""Item and user columns as tokens."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from morec_jax.data.log import PAD
from morec_jax.data.prepare import prepare
from morec_jax.data.tokens import MAX_LIST_TOKENS, bucketed, encode_features
from morec_jax.errors import InputError

LOG = pd.DataFrame({"user_id": [1, 2, 3, 4], "item_id": [1, 2, 3, 4], "timestamp": 1_700_000_000})
USERS = pd.DataFrame(
    {
        "user_id": [3, 1, 2, 5, 6],
        "age": [40, 20, 20, None, 20],
        "city": ["Oslo", "Rome", "Rome", "Rome", "Oslo"],
    }
)


def spelled(table, tokens=None):
    rows = table.tokens if tokens is None else tokens
    return [["=".join(table.vocabulary[t]) for t in row if t != PAD] for row in rows]


@pytest.mark.parametrize(
    "category",
    [
        ["a, b", "b,rare,b", None, "a"],
        [["a", "b"], ("b", "rare"), [], ["a"]],
        ["['a', 'b']", '["b", "rare"]', "[]", "[a]"],
    ],
)
def test_only_informative_values_become_tokens(category):
    items = pd.DataFrame(
        {
            "item_id": [1, 2, 3, 4],
            "category": category,
            "author": [7.0, 8.0, 7.0, None],
            "zip": ["01", "02", "02", "03"],
            "site": "same",
            "version": 3,
            "text": ["x", "x", "y", "y"],
        }
    )
    table = prepare(LOG, items=items).items
    assert spelled(table) == [
        ["author=7", "category=a", "category=b"],
        ["category=b", "zip=02"],
        ["author=7", "zip=02"],
        ["category=a"],
    ]
    assert table.tokens[3].tolist() == [1, PAD, PAD]
    assert table.tag_names == ("a", "b", "rare")
    assert table.tags.tolist() == [[0, 1], [1, 2], [PAD, PAD], [0, PAD]]


def test_long_category_lists_are_cut_in_tokens_but_not_in_tags():
    items = pd.DataFrame({"item_id": [1, 2, 3], "category": ["a,b,c,d,e,f", "a,b,c,d,e,f", "g"]})
    table = prepare(LOG, items=items).items
    assert (table.tokens.shape[1], table.tags.shape[1]) == (MAX_LIST_TOKENS, 6)


def test_buckets_are_quantiles():
    feature = bucketed("x", np.random.default_rng(0).lognormal(size=3200), 32)
    assert np.abs(np.bincount(feature.codes[:, 0]) - 100).max() <= 1
    skewed = bucketed("x", np.array([0.0] * 500 + list(range(1, 20))))
    assert skewed.labels == ["-inf <= x < 1.0", "1.0 <= x < inf"]


def test_duration_is_the_first_logged_and_marks_long_videos():
    log = pd.DataFrame(
        {"item_id": [1, 1, 1, 2], "timestamp": [3, 2, 1, 1], "duration_seconds": [5, 60, 0, 1201]}
    )
    data = prepare(log.assign(user_id=1), long_video_minutes=20)
    assert data.item_duration_seconds.tolist() == [60, 1201]
    assert spelled(data.items) == [
        ["duration_seconds=-inf <= x < 1201.0"],
        ["duration_seconds=1201.0 <= x < inf", "long_video=yes"],
    ]


def test_feedback_changes_no_feature():
    first, second = (
        prepare(LOG.assign(click=click, watch_seconds=click, duration_seconds=[1, 2, 3, 4])).items
        for click in ([0, 1, 0, 1], [1, 1, 0, 0])
    )
    assert spelled(first) == spelled(second)


def test_filling_with_the_mode():
    young, rome = "age=-inf <= x < 40.0", "city=Rome"
    assert spelled(prepare(LOG, users=USERS).users)[3:5] == [[], [rome]]
    filled = prepare(LOG, users=USERS, fill_user_features=True).users
    assert spelled(filled)[3:5] == [[young, rome], [young, rome]]


def test_a_saved_table_gives_the_same_features(tmp_path):
    users = USERS.assign(score=[0.5, 1.5, 2.5, 0.5, None], paid=[True, False, True, True, False])
    users[::-1].to_csv(tmp_path / "users.csv", sep=";", decimal=",")
    saved = prepare(LOG, users=tmp_path / "users.csv")
    assert saved.fingerprint == prepare(LOG, users=users).fingerprint


def test_new_users_are_encoded_in_the_old_vocabulary():
    table = prepare(LOG, users=USERS).users
    ids, tokens = encode_features(USERS, table, "user_id")
    assert ids.tolist() == ["3", "1", "2", "5", "6"]
    assert_array_equal(tokens, table.tokens[[2, 0, 1, 4, 5]], strict=True)
    new = pd.DataFrame({"user_id": ["x", "y"], "Age": [99, None], "city": ["Bern", "Oslo"], "z": 1})
    tokens = encode_features(new, table, "user_id")[1]
    assert spelled(table, tokens) == [["age=40.0 <= x < inf"], ["city=Oslo"]]
    assert encode_features(new[["user_id"]], table, "user_id")[1].tolist() == [[PAD, PAD]] * 2
    assert encode_features(new[:0], table, "user_id")[1].shape == (0, 2)


def test_repeated_rows_pass_and_conflicts_do_not():
    twice = pd.concat([USERS, USERS[:1]])
    assert prepare(LOG, users=twice).fingerprint == prepare(LOG, users=USERS).fingerprint
    with pytest.raises(InputError, match="users frame, row 5: user_id '3' is listed again"):
        prepare(LOG, users=twice.assign(age=range(6)))
    with pytest.raises(InputError, match=r"row 0: age '1,200' .*--decimal"):
        prepare(LOG, users=USERS.assign(age="1,200"))


def test_a_stray_word_among_numbers_is_reported(caplog):
    prepare(LOG, users=USERS.assign(age=["1", "2", "3", "4", "old"]))
    assert "age is read as categories, not as numbers, because it holds 'old'" in caplog.text


def test_numbers_with_units_are_reported(caplog):
    prepare(LOG, users=USERS.assign(age=["$1", "$2", "3 %", "4 kg", "5 €"]))
    assert "age is read as categories, not as numbers, because it holds '$1'" in caplog.text


def test_unicode_spellings_of_a_value_share_a_token():
    cities = ["São Paulo", "Sa\u0303o Paulo", "São\xa0Paulo", "Oslo", "Oslo"]
    users = prepare(LOG, users=USERS[["user_id"]].assign(city=cities)).users
    assert spelled(users)[:3] == [["city=São Paulo"]] * 3


def test_a_row_of_words_that_name_columns_is_not_the_header(tmp_path):
    (tmp_path / "items.csv").write_text('Author,Ann\nitem_id,category\n2,"text,author,rating"\n')
    items = prepare(LOG, items=tmp_path / "items.csv").items
    assert items.tag_names == ("author", "rating", "text")
