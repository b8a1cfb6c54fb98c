"""Generated CSV logs up to the size of the paper's Dataset-A, prepared and then trained on.

python -m benchmarks.log_scale [--folder=runs/log_scale] [--millions=2,18,180] [--steps=2500]
"""

import multiprocessing
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks.command import morec, training
from morec_jax.data.readers.database import connect, literal

ITEMS, EVENTS_PER_USER, DAYS = 1_000_000, 600, 60

FOLDER = flags.DEFINE_string("folder", "runs/log_scale", "Keeps the generated logs for next time.")
MILLIONS = flags.DEFINE_list("millions", ["2", "18", "180"], "The rows of each log, in millions.")
STEPS = flags.DEFINE_integer("steps", 2500, "Updates to time on each log; 0 only prepares.")


def generate(folder: Path, rows: int) -> None:
    """Sessions of one to four slates of ten, in the order of their start, over a skewed catalog."""
    users, sessions = rows // EVENTS_PER_USER, rows // 25
    slots = (
        "SELECT range AS n, n // 100 * 4 + (n % 100 >= 10)::INT + (n % 100 >= 30)::INT "
        f"+ (n % 100 >= 60)::INT AS session FROM range({rows})"
    )
    shown = (
        f"SELECT n, below({users}, uniform(session, 1) ** 1.5) AS user_id, "
        f"below({ITEMS}, uniform(n, 2) ** 3) * 7919 % {ITEMS} AS item_id, "
        f"1700000000 + session * {DAYS * 86_400} // {sessions} + n % 100 // 10 * 60 AS timestamp, "
        f"(uniform(n, 3) < 0.4 * uniform(item_id, 4))::INT AS click FROM ({slots})"
    )
    tables = {
        "events": "SELECT user_id, item_id, timestamp, n // 10 AS request_id, n % 10 AS position, "
        f"click, round(click * 60 * uniform(n, 5), 1) AS watch_seconds FROM ({shown})",
        "items": "SELECT range AS item_id, 'c' || below(20, uniform(range, 6)) AS category, "
        f"below({ITEMS // 20}, uniform(range, 7)) AS author, "
        f"5 + below(115, uniform(range, 8)) AS duration_seconds FROM range({ITEMS})",
        "users": "SELECT range AS user_id, 18 + below(50, uniform(range, 9)) AS age, "
        f"'d' || below(30, uniform(range, 10)) AS device FROM range({users})",
    }
    with connect() as connection:
        connection.execute("CREATE MACRO uniform(x, salt) AS hash(x * 16 + salt) / 2 ** 64")
        connection.execute("CREATE MACRO below(count, share) AS floor(count * share)::BIGINT")
        for name, query in tables.items():
            connection.execute(f"COPY ({query}) TO {literal(str(folder / f'{name}.csv'))}")


def main(_: list[str]) -> None:
    for millions in MILLIONS.value:
        log = Path(FOLDER.value, f"{millions}M")
        if not (log / "users.csv").exists():
            log.mkdir(parents=True, exist_ok=True)
            with multiprocessing.Pool(1) as pool:  # or the commands would inherit its peak memory
                pool.apply(generate, (log, round(float(millions) * 1e6)))
        with tempfile.TemporaryDirectory(dir=FOLDER.value) as out:
            tables = [f"--{name}={log / name}.csv" for name in ("items", "users")]
            usage = morec("prepare", f"--data={log}/events.csv", *tables, f"--out={out}/data")
            print(log.name, "prepare", usage, flush=True)
            if STEPS.value:
                usage = training(f"{out}/data", f"{out}/run", STEPS.value)
                print(log.name, "train", usage, flush=True)


if __name__ == "__main__":
    app.run(main)
