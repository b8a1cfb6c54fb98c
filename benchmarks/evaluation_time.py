"""Times `morec evaluate` on KuaiRand, and on ten copies of its users.

python -m benchmarks.evaluation_time --data=KuaiRand-Pure/data --folder=runs/evaluation_time
"""

import os
import tempfile
from pathlib import Path

import pandas as pd
from absl import app, flags

from benchmarks.command import morec

DATA = flags.DEFINE_string("data", None, "KuaiRand's data folder.", required=True)
FOLDER = flags.DEFINE_string("folder", "runs/evaluation_time", "For logs and runs; it resumes.")
STEPS = 100


def copy_users(source: Path, target: Path, copies: int) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for pattern in ("log_standard_*.csv", "user_features*.csv", "video_features_basic*.csv"):
        for file in source.glob(pattern):
            table = pd.read_csv(file)
            if "user_id" in table:
                table = pd.concat(
                    table.assign(user_id=table.user_id * copies + copy) for copy in range(copies)
                )
            table.to_csv(target / file.name, index=False)


def main(_: list[str]) -> None:
    rows = []
    for copies in (1, 10):
        log, run = (Path(FOLDER.value) / f"{name}-{copies}" for name in ("log", "run"))
        if not (run / "run.json").exists():
            copy_users(Path(DATA.value), log, copies)
        options = ["--format=kuairand", f"--steps={STEPS}", "--noevaluate", "--norefit"]
        morec("train", f"--data={log}", f"--out={run}", *options)
        with tempfile.TemporaryDirectory() as cache:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = cache  # so that compiling is timed too
            rows.append({"copies": copies} | morec("evaluate", f"--run={run}"))
            del os.environ["JAX_COMPILATION_CACHE_DIR"]
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    app.run(main)
