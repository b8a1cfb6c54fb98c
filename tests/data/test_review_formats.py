"""Yelp, Amazon, MovieLens, RecBole and sequences, on made-up files in their layouts."""

import gzip
import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from data_prep import yelp
from morec_jax.data.log import PAD
from morec_jax.data.prepare import prepare
from morec_jax.data.prepared import load_dataset
from morec_jax.data.readers.incremental import read_new_events
from morec_jax.errors import InputError

REAL = os.environ.get("MOREC_DATA_DIR")
real = pytest.mark.skipif(not REAL, reason="MOREC_DATA_DIR is not set")
T = 881_250_949
TIED = [3, 1, 5, 2, 4]  # the items of one user at one moment, in the file's order


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        content = content.encode() if isinstance(content, str) else content
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder


def logged(data):
    return data.items.ids[data.events.item].tolist()


def tags(data):
    return [[data.items.tag_names[t] for t in row if t != PAD] for row in data.items.tags]


def features(entities):
    return {name for name, _ in entities.vocabulary}


def write_yelp(folder, old=False):
    votes = {"votes": {"useful": 3}} if old else {"useful": 3}
    clock = "" if old else " 12:00:30"
    reviews = [
        {"review_id": f"r{i}", "user_id": user, "business_id": item, "text": 'A "b"\nc', **votes}
        | {"stars": stars if old else float(stars), "date": f"2015-01-0{day}{clock}"}
        for i, (user, item, stars, day) in enumerate(
            [("-u", "b", 5, 2), ("-u", "-a", 1, 1), ("v", "c", 3, 1)]
        )
    ]
    businesses = [
        {"business_id": item, "city": city, "state": "NV", "stars": stars, "hours": None}
        | {"review_count": stars, "is_open": stars, "attributes": {"For Kids": 1, "for kids": 0}}
        | {"categories": names if old else ", ".join(names) or None}
        for item, city, stars, names in [
            ("-a", "Reno", 0, ["Cafés", "Tea Rooms"]),
            ("b", "Reno", 0, ["Cafés"]),
            ("c", "Elko", 1, []),
        ]
    ]
    tips = [{"user_id": "w", "business_id": "b", "date": "2015-01-03"}]
    files = {"review": reviews, "business": businesses, "tip": tips}
    return write(folder, {f"yelp_academic_dataset_{k}.json": v for k, v in files.items()})


@pytest.mark.parametrize(("old", "seconds"), [(False, 43_230), (True, 0)])
def test_yelp(tmp_path, old, seconds):
    data = prepare(write_yelp(tmp_path, old), format="yelp")
    assert data.users.ids.tolist() == ["-u", "v"]
    assert logged(data) == ["-a", "b", "c"]
    assert data.events.rating.tolist() == [1, 5, 3]
    assert (data.events.time_ms // 1000 - 1_420_070_400 - seconds).tolist() == [0, 86_400, 0]
    assert tags(data) == [["Cafés", "Tea Rooms"], ["Cafés"], []]
    assert data.items.vocabulary == (("category", "Cafés"), ("city", "Reno"))


def test_yelp_recipe_keeps_no_copy(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(logging, "basicConfig", lambda **settings: None)
    shutil.make_archive(tmp_path / "zip" / "Yelp JSON" / "y", "tar", write_yelp(tmp_path / "json"))
    archive = shutil.make_archive(tmp_path / "Yelp", "zip", tmp_path / "zip")
    flags = [f"--cache={tmp_path}/cache", f"--out={tmp_path}/out", "--city=reno"]
    assert yelp.main([*flags, f"--archive={tmp_path}/absent.zip"]) == 1
    assert "Cannot unpack" in capsys.readouterr().err
    assert yelp.main([*flags, f"--archive={archive}"]) == 0
    assert load_dataset(tmp_path / "out").items.ids.tolist() == ["-a", "b"]
    assert not any((tmp_path / "cache").iterdir())


def test_amazon(tmp_path):
    reviews = [
        {"reviewerID": "R", "asin": f"0{item}", "overall": item, "unixReviewTime": T}
        for item in [*TIED, TIED[0]]
    ]
    products = [
        {"asin": "01", "brand": "7", "category": ["Music", "Bags, Cases"], "rank": 1},
        {"asin": "02", "brand": "7", "categories": [["Music", "Drums"], ["Music"]], "rank": 1},
        {"asin": "03", "category": []},
        {"asin": "never reviewed", "category": ["Toys"], "rank": 2},
    ]
    write(tmp_path, {"reviews_Music_5.json.gz": reviews, "meta_Music.json.gz": products})
    data = prepare(tmp_path, format="amazon")
    assert logged(data) == ["03", "01", "05", "02", "04"]  # the duplicate counts once
    assert data.events.rating.tolist() == TIED
    assert set(data.events.time_ms) == {T * 1000}
    assert tags(data) == [["Music", "Bags, Cases"], ["Music", "Drums"], [], [], []]
    assert data.items.vocabulary == (("brand", "7"), ("category", "Music"))


def ratings(separator):
    return "".join(separator.join(map(str, (7, item, item, T))) + "\n" for item in TIED)


MOVIELENS = {
    "100k": {
        "u.data": ratings("\t"),
        "u.item": b'1|"Mis\xe9re (1990)|||x|0|1|0|0|1' + b"|0" * 14 + b"\n"
        b"2|B (2001) (1995)|||x|0" + b"|0" * 17 + b"|1\n3|unknown||||1" + b"|0" * 18 + b"\n",
        "u.user": "7|24|M|writer|01234\n8|50|M|writer|01234\n9|50|F|none|T8H1N\n",
    },
    "1m": {
        "ratings.dat": ratings("::"),
        "movies.dat": b"1::Mis\xe9re: 2 (1990)::Action|Children's\n2::B (1995)::Western\n",
        "users.dat": "7::M::25::4::01234\n8::M::50::4::01234\n9::F::50::0::98107-2117\n",
    },
    "csv": {
        "ratings.csv": "userId,movieId,rating,timestamp\n" + ratings(","),
        "movies.csv": 'movieId,title,genres\n1,"Misère, La (1990)",Action|Children\'s\n'
        "2,B (1995),Western\n3,C,(no genres listed)\n",
    },
}


@pytest.mark.parametrize("edition", MOVIELENS)
def test_movielens(tmp_path, edition):
    write(tmp_path / "ml", MOVIELENS[edition])
    data = prepare(tmp_path, format="movielens")
    assert logged(data) == data.events.rating.tolist() == TIED
    assert set(data.events.time_ms) == {T * 1000}
    assert tags(data) == [["Action", "Children's"], ["Western"], [], [], []]
    assert data.items.vocabulary[-1] == ("year", "1995.0 <= x < inf")
    assert features(data.users) == (set() if edition == "csv" else {"age", "gender", "occupation"})


def test_recbole(tmp_path):
    files = {
        "a.inter": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n" + ratings("\t"),
        "a.item": "item_id:token\tmovie_title:token_seq\tyear:token\tclass:token_seq\tstars:float\n"
        "1\tThe A\t1995\tWar Drama\t4\n2\tThe B\t1995\tWar\t2\n3\ttext\t1990\t\t3\n",
        "a.user": "user_id:token\tjob:token\n7\tcar dealer\n8\tcar dealer\n9\t\n",
    }
    data = prepare(write(tmp_path, files), format="recbole")
    assert logged(data) == data.events.rating.tolist() == TIED
    assert tags(data) == [["War", "Drama"], ["War"], [], [], []]
    assert data.items.vocabulary == (("category", "War"), ("year", "1995"))
    assert data.users.vocabulary == (("job", "car dealer"),)


def test_sequences(tmp_path):
    files = {
        "a.txt": "2 30 10 30\r\n\r\n1\t20  10 \r\n2 20\r\n",
        "a_item2attributes.json": '{"10": [1, 2],\n "20": [], "30": [2]}',
    }
    data = prepare(write(tmp_path, files), format="sequences")
    assert data.users.ids.tolist() == [1, 2]
    assert logged(data) == [20, 10, 30, 10, 30, 20]
    assert (data.events.time_ms - 946_684_800_000).tolist() == [0, 1000, 0, 1000, 2000, 3000]
    assert tags(data) == [["1", "2"], [], ["2"]]
    later = pd.DataFrame({"user_id": [1], "item_id": 30, "timestamp": T})
    assert read_new_events(later, data)["time_ms"].tolist() == [T * 1000]


@pytest.mark.parametrize(
    ("format", "files", "message"),
    [
        ("sequences", {"a.txt": "1 2 3\n\n2\n"}, "a.txt, line 3: item_id is missing"),
        ("sequences", {"a.txt": "1 2\n", "b.txt": "1 2\n"}, "several logs"),
        ("movielens", {"ratings.dat": "1::2::3::4\n\n1::2::x::4\n"}, "line 3: rating 'x'"),
        ("movielens", {"u.data": "1\t2\t3\t4\n1\t2\n"}, "u.data, line 2: .*: 4 Found: 2"),
        ("yelp", {"review.json": [{"user_id": "u", "date": "2015-01-01"}]}, "business_id is miss"),
        ("recbole", {"a.item": ""}, r"no file named \*.inter"),
    ],
)
def test_bad_files(tmp_path, format, files, message):
    with pytest.raises(InputError, match=message):
        prepare(write(tmp_path, files), format=format)


@real
def test_real_amazon_instruments():
    data = prepare(Path(REAL, "amazon_instruments"), format="amazon")
    assert (len(data.events), len(data.users), len(data.items)) == (10_261, 1_429, 900)


@real
def test_real_beauty_gives_the_known_popularity_score():
    data = prepare(Path(REAL, "amazon_beauty"), format="sequences")
    assert (len(data.users), len(data.items)) == (22_363, 12_101)
    histories = np.split(data.events.item, data.events.user_offsets[1:-1])
    counts = np.bincount(np.concatenate([items[:-2] for items in histories]), minlength=12_101)
    rank = np.argsort(np.argsort(-counts, kind="stable"))
    ranks = (rank[items] for items in histories)
    hits = [r[-1] - np.count_nonzero(r[:-1] < r[-1]) < 10 for r in ranks]  # seen items are masked
    assert np.mean(hits) == pytest.approx(0.0115, abs=0.0002)
