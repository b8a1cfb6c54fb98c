"""Path arguments, and the cells of CSV output."""

from pathlib import Path

import pandas as pd
import pytest

from morec_jax.cli import main
from morec_jax.cli.output import print_csv
from morec_jax.data.csv_output import escape_formula
from morec_jax.errors import InputError, parse_path


@pytest.mark.parametrize(
    "value", [None, 3, b"run", "", "a\0b", "gs://bucket/x", Path("s3://bucket/x"), "file:///tmp/x"]
)
def test_parse_path_rejects_anything_but_a_local_path(value):
    with pytest.raises(InputError, match=r"^out must be a"):
        parse_path(value, "out")


def test_parse_path_expands_only_the_home_directory():
    assert parse_path("~/run", "out") == Path.home() / "run"
    for name in ("runs/12:30/a", "td3:gamma=0", "~no-such-user"):
        assert parse_path(Path(name), "out") == Path(name)


@pytest.mark.parametrize(
    "command",
    ["train --out", "simulate --out", "serve --run", "compare --arm=mf --out=x --work"],
)
def test_url_flag_is_rejected_before_anything_is_written(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="must be a local path"):
        main.run(f"{command}=example://bucket/x".split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "cell", ["=1+1", "=A1", "@SUM(1)", "+1+1", "-2+cmd|x!A0", "\t=1", " \r-f(1)"]
)
def test_formula_is_escaped(cell):
    assert escape_formula(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["a=1", "", "-5", "-1.5e+3", "+4930123", "--9e1_Qu", -5, None])
def test_numbers_and_ids_are_unchanged(cell):
    assert escape_formula(cell) == cell


@pytest.mark.parametrize("dtype", ["str", "object", "category"])
def test_print_csv_escapes_text_columns(dtype, capsys):
    print_csv(pd.DataFrame({"item_id": pd.Series(["=1+1", "b"], dtype=dtype), "score": -1 / 3}))
    assert capsys.readouterr().out == "item_id,score\n'=1+1,-0.333333\nb,-0.333333\n"
