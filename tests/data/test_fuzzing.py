"""Random logs in random dialects, and random damage to every format. MOREC_FUZZ sets the seeds."""

import csv
import gzip
import io
import json
import os
import random

import duckdb
import pandas as pd
import pytest

from morec_jax.data.prepare import prepare
from morec_jax.errors import InputError

SEEDS = range(int(os.environ.get("MOREC_FUZZ", "3")))
T = 1_700_000_000
IDS = ["007", "7", "-3", str(2**63 + 5), "a,b", 'say "x"', "x;y", "中文", "NA", "two\nlines", "#1"]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("seed", [f"{seed}-{part}" for seed in SEEDS for part in range(3)])
def test_any_dialect_gives_the_same_log(seed, tmp_path):
    rng = random.Random(seed)
    rows = [
        (rng.choice(IDS), rng.choice(IDS), T + rng.randrange(5) * 3600, rng.random() < 0.5, seconds)
        for seconds in (rng.choice([None, rng.randrange(400) / 4]) for _ in range(30))
    ]
    header = ["user_id", "item_id", "timestamp", "click", "watch_seconds"]
    expected = prepare(pd.DataFrame(rows, columns=header))
    mark, scale = rng.choice(".,"), rng.choice([None, 1, 1000, 10**6])
    words = rng.choice([("0", "1"), ("False", "TRUE"), ("no", "yes")])
    zone, order = rng.choice(["UTC", "Asia/Kathmandu"]), rng.sample(range(5), 5)
    table = [[rng.choice([name, name.upper().replace("_", " ")]) for name in header]]
    for user, item, time, click, seconds in rng.sample(rows + rows[:5], 35):
        moment = time * scale if scale else pd.Timestamp(time, unit="s", tz=zone).isoformat()
        watched = rng.choice(["", "NA"]) if seconds is None else str(seconds).replace(".", mark)
        table.append([user, item, moment, words[click], watched])
    text = io.StringIO()
    ending, quoting = rng.choice(["\n", "\r\n"]), rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    text.write(rng.choice(["", "\ufeff"]) + rng.choice(["", f"An export{ending}{ending}"]))
    writer = csv.writer(text, delimiter=rng.choice(",;\t|"), lineterminator=ending, quoting=quoting)
    writer.writerows([row[column] for column in order] for row in table)
    name, pack = rng.choice([("log.csv", bytes), ("log.csv.gz", gzip.compress)])
    (tmp_path / name).write_bytes(pack(text.getvalue().encode()))
    assert prepare(tmp_path / name).fingerprint == expected.fingerprint


ROWS = [(1 + n % 2, 11 + n, T + n, 1 + n) for n in range(4)]  # user, item, time, rating
CSV = "".join(f"{u},{i},{t},{r}\n" for u, i, t, r in ROWS)
EVENTS = "user_id,item_id,timestamp,rating\n" + CSV
RATINGS = "".join(f"{u}\t{i}\t{r}\t{t}\n" for u, i, t, r in ROWS)


def records(*keys):
    return lines(*(dict(zip(keys, (*row, "Très bon"), strict=True)) for row in ROWS))


YELP = records("user_id", "business_id", "date", "stars", "text")
# The log comes first. Each holds the four events of ROWS.
FILES = {
    "events": {"log.csv": EVENTS, "items.csv": 'item_id,category,price\n11,"a,b",1.5\n12,a,2\n'},
    "events json": {"log.jsonl": records("user_id", "item_id", "timestamp", "rating", "text")},
    "events gzip": {"log.csv.gz": gzip.compress(EVENTS.encode(), mtime=0)},
    "events parquet": {"log.parquet": None},
    "kuairand": {
        "log_standard_1_pure.csv": "user_id,video_id,time_ms,play_time_ms\n" + CSV,
        "video_features_basic_pure.csv": 'video_id,tag,video_duration\n11,"1,2",9000.0\n12,1,\n',
        "user_features_pure.csv": "user_id,is_live_streamer\n1,-124\n2,1\n",
    },
    "kuairec": {
        "big_matrix.csv": "user_id,video_id,timestamp,watch_ratio\n" + CSV,
        "item_categories.csv": 'video_id,feat\n11,"[1, 2]"\n12,[1]\n',
    },
    "yelp": {
        "review.json": YELP,
        "tip.json": YELP,
        "business.json": lines({"business_id": "11", "categories": "A, B", "city": "C"}),
    },
    "amazon": {
        "reviews_A_5.json": records(
            "reviewerID", "asin", "unixReviewTime", "overall", "reviewText"
        ),
        "meta_A.json": lines({"asin": "11", "categories": [["A", "B"]], "brand": "C"}),
    },
    "movielens": {"u.data": RATINGS, "movies.dat": "11::A (1990)::War|Drama\n12::B::War\n"},
    "recbole": {
        "a.inter": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n" + RATINGS,
        "a.item": "item_id:token\tclass:token_seq\n11\tA B\n12\tA\n",
    },
    "sequences": {"a.txt": "1 11 13\n2 12 14\n", "a_item2attributes.json": '{"11": [1, 2]}'},
}
NOISE = [*(bytes([b]) for b in b'",;\t\n\r\0\xff\\-e.7 {}[]:'), b"", b"1e999", b"9" * 30, b"null"]


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("seed", SEEDS)
def test_damage_is_refused_by_name_or_loses_no_other_row(kind, seed, tmp_path):
    rng, files = random.Random(f"{kind}{seed}"), FILES[kind]
    for name, content in files.items():
        if content is None:
            frame = pd.read_csv(io.StringIO(EVENTS))
            duckdb.from_df(frame).to_parquet(str(tmp_path / name))
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    log, victim = (tmp_path / name for name in (next(iter(files)), rng.choice(list(files))))
    content = victim.read_bytes()
    place = rng.randrange(len(content))
    rest = b"" if (is_cut := rng.random() < 0.1) else content[place + rng.randrange(2) :]
    victim.write_bytes(content[:place] + rng.choice(NOISE) + rest)
    items = tmp_path / "items.csv" if "items.csv" in files else None
    try:
        data = prepare(log, items, format=kind.split()[0])
    except InputError as error:
        assert victim.name in str(error)
        return
    if victim == log and (kind == "sequences" or (is_cut and log.suffix != ".gz")):
        return  # what is left is another valid log
    # KuaiRec drops a row without a time, and says so.
    assert len(data.events) == 4 or (kind == "kuairec" and len(data.events) == 3)
    logged = set(map(str, data.items.ids[data.events.item]))
    assert len(logged & {"11", "12", "13", "14"}) >= 3 or kind == "events parquet"
