"""A generated log of the Yelp paper's size, through prepare, one epoch and the evaluation.

python -m benchmarks.yelp_scale [--folder=runs/yelp_scale] [--share=1] [--notrain]
"""

import json
import multiprocessing
import string
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from benchmarks.command import morec

USERS, BUSINESSES, REVIEWS = 45_000, 20_000, 1_200_000
TASTES, VOCABULARY = 50, 200_000

FOLDER = flags.DEFINE_string("folder", "runs/yelp_scale", "Keeps the generated log for next time.")
SHARE = flags.DEFINE_float("share", 1.0, "The log's size, as a share of the paper's.")
TRAIN = flags.DEFINE_bool("train", True, "Train and evaluate after preparing.")


def generate(folder: Path, share: float) -> None:
    """Seven visits in ten are to the user's own kind of business, which gets more stars."""
    random = np.random.default_rng(0)
    users, businesses, reviews = (round(count * share) for count in (USERS, BUSINESSES, REVIEWS))
    user = (users * random.random(reviews) ** 1.5).astype(int)
    taste = np.where(random.random(reviews) < 0.7, user, random.integers(TASTES, size=reviews))
    business = (businesses // TASTES * random.random(reviews) ** 2).astype(int) * TASTES
    business += taste % TASTES
    stars = random.normal(np.where(business % TASTES == user % TASTES, 4.2, 2.8)).round().clip(1, 5)
    dates = np.datetime64("2015-01-01") + random.integers(5 * 365 * 86_400, size=reviews).astype(
        "timedelta64[s]"
    )
    letters = random.choice(list(string.ascii_lowercase), (VOCABULARY, 9))
    words = np.array(["".join(row[: 2 + len(str(n))]) for n, row in enumerate(letters)], object)
    words[5::11] += "."  # about a sentence in every eleven words

    def text(length: int) -> str:
        ranks = (VOCABULARY ** random.random(length)).astype(int) - 1  # Zipf's law
        return " ".join(words[ranks].tolist()).capitalize()

    def visit(row: int, length: int) -> dict[str, Any]:
        ids = {"user_id": f"u{user[row]:021}", "business_id": f"b{business[row]:021}"}
        return ids | {"text": text(length), "date": str(dates[row]).replace("T", " ")}

    def write(name: str, records: Iterable[dict[str, Any]]) -> None:
        with (folder / f"yelp_academic_dataset_{name}.json").open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    lengths = random.gamma(2, 50, reviews).astype(int) + 1
    write(
        "review",
        (
            {"review_id": f"r{row:021}", "stars": stars[row], "useful": 0, **visit(row, length)}
            for row, length in enumerate(lengths)
        ),
    )
    write(
        "tip", (visit(int(row), 10) for row in np.flatnonzero(random.random(reviews) < stars / 30))
    )
    write(
        "business",
        (
            {"business_id": f"b{n:021}", "city": f"City {n % 31}", "state": f"S{n % 31 % 7}"}
            | {"categories": f"Kind {n % TASTES}, Style {n % 97}"}
            for n in range(businesses)
        ),
    )


def main(_: list[str]) -> None:
    log = Path(FOLDER.value, f"share_{SHARE.value:g}")
    if not (log / "yelp_academic_dataset_business.json").exists():
        log.mkdir(parents=True, exist_ok=True)
        with multiprocessing.Pool(1) as pool:  # or the commands would inherit its peak memory
            pool.apply(generate, (log, SHARE.value))
    with tempfile.TemporaryDirectory(dir=FOLDER.value) as out:
        print("prepare", morec("prepare", f"--data={log}", "--format=yelp", f"--out={out}/data"))
        if TRAIN.value:
            settings = ("--model=rl_rec", "--epochs=1")
            print("train", morec("train", f"--data={out}/data", f"--out={out}/run", *settings))


if __name__ == "__main__":
    app.run(main)
