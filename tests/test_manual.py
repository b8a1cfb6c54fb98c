"""What the manual tells a newcomer to type."""

import re
import runpy
import shlex
import sys
from functools import partial
from pathlib import Path

import pytest
from planted import SMALL

import morec_jax
from morec_jax.cli import main
from morec_jax.cli.flags import Flags

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    found = (re.match(r"(?:uv run )?morec (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for name, *arguments in commands(page):
        flags = Flags()
        main.COMMANDS[name].declare(flags)
        assert "--help" in arguments or flags.parse(arguments)
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists(), link


def test_the_quickstart_runs(log, tmp_path, monkeypatch, capsys):
    """On small files and settings. `serve` and `finetune` never return; others test them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("morec_jax.training.train.simulate", lambda: (*log, None))
    log[0].to_csv("events.csv", index=False)
    log[1].to_csv("items.csv", index=False)
    small = [f"--{name}={value}" for name, value in (SMALL | {"steps": 50}).items()]
    for arguments in commands(ROOT / "README.md"):
        if arguments[0] not in ("serve", "finetune"):
            main.run(arguments + small * (arguments[0] in ("train", "compare")))
    assert Path("runs/demo/report.html").exists() and Path("runs/mine/report.html").exists()
    assert "user_id,position,item_id" in capsys.readouterr().out


@pytest.mark.slow
def test_the_example_finds_each_readers_section(tmp_path, monkeypatch):
    monkeypatch.setattr(morec_jax, "train", partial(morec_jax.train, **SMALL))
    monkeypatch.setattr(sys, "argv", ["own_log.py", str(tmp_path)])
    example = runpy.run_path(str(ROOT / "examples" / "own_log.py"))
    slates = example["recommender"].recommend(range(200), k=3, seed=0)
    assert (slates.item_id % 3 == slates.user_id % 3).mean() > 0.8
