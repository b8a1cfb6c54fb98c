import io
import re
import subprocess
import sys

import pandas as pd
import pytest

from morec_jax.cli import main
from morec_jax.cli.commands import COMMANDS

HEADER = "user_id,item_id,timestamp,watch_seconds\n"


def failure(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["morec", *arguments])
    monkeypatch.setattr(main, "_show_progress", lambda: None)
    with pytest.raises(SystemExit) as stopped:
        main.main()
    return stopped.value.code


def test_help_lists_flags_without_loading_jax():
    script = (
        "import sys; from morec_jax.cli.main import run\n"
        f"for name in {list(COMMANDS)}: run([name, '--help'])\n"
        "assert not {'jax', 'pandas', 'numpy'} & set(sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert re.search(r"--batch_size: [^(]*\(default: '256'\)", done.stdout)
    assert "--flagfile" in done.stdout


def test_recommend_prints_csv_and_nothing_else_in_a_new_process(run):
    command = [
        sys.executable,
        "-m",
        "morec_jax",
        "recommend",
        f"--run={run.path}",
        "--user_ids=17,x",
        "--k=3",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert pd.read_csv(io.StringIO(done.stdout)).user_id.tolist() == ["17"] * 3 + ["x"] * 3
    assert done.stderr == ""


def test_simulate_prepare_train_and_evaluate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main.run(["simulate", "--users=40", "--days=6", "--out=log"])
    main.run(["prepare", "--data=log/events.csv", "--items=log/items.csv", "--out=data"])
    (tmp_path / "my.flags").write_text("--data=data\n--model=popular\n")
    main.run(["train", "--flagfile=my.flags", "--out=run", "--noevaluate"])
    assert not (tmp_path / "run/results.csv").exists()
    main.run(["evaluate", "--run=run"])
    assert "ndcg@10" in capsys.readouterr().out
    assert set(pd.read_csv("run/results.csv").model) == {"popular", "random"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["learn"], "Unknown command 'learn'"),
        (["train"], "--out is required"),
        (["train", "--out="], "--out is required"),
        (["train", "--out=x", "--stepz=3"], "Did you mean: steps"),
        (["train", "--out=x", "--steps=many"], "many"),
        (["train", "--out=x", "--gamma=2"], "gamma must be between"),
        (["train", "--out=x", "--model=bert"], "Unknown model 'bert'"),
        (["train", "--out=x", "--data=absent.csv"], "absent.csv"),
        (["train", "--flagfile=absent.flags"], "absent.flags"),
        (["evaluate", "--run=x"], "not a run directory"),
        (["simulate", "--out=x", "--world=mars"], "mars"),
        (["compare", "--out=x", "--arm=drl_morec:gama=0"], "'gama' is not a setting"),
    ],
)
def test_bad_flags_get_one_message(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in failure(monkeypatch, *arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user_id,timestamp\n1,5\n", "item_id"),
        (HEADER, "empty"),
        (HEADER + "1,2,1700000000,3\n1,2,noon,3\n", "line 3"),
        (HEADER + "1,2,1700000000,-3\n", "line 2"),
        (HEADER + "1,2,1700000000,3\n1,3,1700000009,3\n", "duration_seconds"),
    ],
)
def test_bad_logs_get_one_message(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(text)
    assert message in failure(monkeypatch, "train", "--data=log.csv", "--out=run")
