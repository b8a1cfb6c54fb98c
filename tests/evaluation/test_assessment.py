import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from planted import DAY, SMALL, TOPICS, planted_log

import morec_jax as morec
from morec_jax.cli import main

HOSTILE = "<script>alert(1)</script>\"'&"
TAGS = """html head meta title style body header main section nav a div figure figcaption h1 h2 h3
    p ul li table thead tbody tr th td small span i dl dt dd
    svg g path text polygon polyline circle defs clippath rect use"""


def tags_of(html):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, _: found.add(tag)
    parser.feed(html)
    return found


def test_training_ends_with_estimates_and_a_report(run):
    results = pd.read_csv(run.path / "results.csv")
    own = results[(results.model == "drl_morec") & (results.kind == "estimated")]
    assert set(own.estimator.dropna()) == {"ips", "snips", "dm", "dr", "fqe"}
    bounded = own.dropna(subset="low")
    assert ((bounded.low <= bounded.value) & (bounded.value <= bounded.high)).all()
    assert own.set_index(["metric", "estimator"]).low["ctr_difference", "dr"] > 0
    html = (run.path / "report.html").read_text(encoding="utf-8")
    assert html.index("engage users more") < html.index("<table>")
    assert all(part in html for part in ("Training loss", "Sample slates", "were estimated"))
    assert not re.search(r"\bnan\b|https?:(?!//www\.w3\.org)|src=|url\((?!#)", html)


def test_any_kept_step_is_judged_on_a_newer_log(run, tmp_path, capsys, caplog):
    events = planted_log(users=170, days=4, seed=1)[0].drop(columns="watch_seconds")
    events.assign(timestamp=events.timestamp + 12 * DAY, propensity=1 / 60).to_csv(
        tmp_path / "new.csv"
    )
    step, flags = run.list_steps()[-1], [f"--run={run.path}", f"--out={tmp_path}"]
    with caplog.at_level("INFO", "morec_jax"):
        main.run(["evaluate", *flags, f"--data={tmp_path}/new.csv", f"--step={step}"])
    assert "(estimated)" in capsys.readouterr().out and "has no watch_seconds" in caplog.text
    results = pd.read_csv(tmp_path / "results.csv").fillna({"estimator": ""})
    value = results.set_index(["model", "metric", "estimator"]).value
    assert value["logging", "ctr", ""] == pytest.approx(events.click.mean())
    assert value["random", "ctr", "ips"] == pytest.approx(events.click.mean(), rel=0.05)
    assert "view_seconds" not in set(results.metric)
    assert f"Step {step}," in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_policy_is_no_better_than_itself_on_its_own_traffic(run, tmp_path):
    at = pd.Timestamp("2024-01-01")
    served = morec.Recommender.load(run).recommend(range(400), at=at, seed=5)
    is_liked = served.item_id.astype(int) % TOPICS == served.user_id % TOPICS
    click = np.random.default_rng(0).random(len(served)) < np.where(is_liked, 0.8, 0.1)
    served = served.assign(timestamp=at, request_id=served.user_id + 1, click=1 * click)
    results = morec.evaluate(run, served, out=tmp_path).query("model == 'drl_morec'")
    assert results.set_index("metric").value["overlap"] > 0.9
    changes = results[results.metric == "ctr_difference"]
    assert len(changes) == 4 and (changes.low < 0).all() and (changes.high > 0).all()


def test_a_step_that_is_not_kept_lists_those_that_are(run):
    assert run.find_step("latest") == 300
    with pytest.raises(morec.InputError, match=r"best, latest, .*300 in this run, not 7"):
        morec.evaluate(run, step=7)
    with pytest.raises(morec.InputError, match="give --data too"):
        morec.evaluate(run, format="kuairand")


@pytest.mark.parametrize("dropped", [[], ["click", "watch_seconds"]])
def test_names_stay_text_with_or_without_estimates(log, tmp_path, dropped):
    events, items = log
    events = events.assign(user_id=HOSTILE + events.user_id.astype(str)).drop(columns=dropped)
    events, items = (t.assign(item_id=HOSTILE + t.item_id) for t in (events, items))
    items = items.assign(category=HOSTILE + items.category)
    run = morec.train(events, items, model="random", out=tmp_path / "<b>", **SMALL)
    html = (run.path / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in html and tags_of(html) <= set(TAGS.split())
    assert ("only what users chose" in html) == bool(dropped)
    assert ("estimated" in set(pd.read_csv(run.path / "results.csv").kind)) != bool(dropped)


def test_results_are_returned_when_they_cannot_be_written(run, tmp_path, caplog):
    shutil.copy(run.path / "run.json", tmp_path / "a file")
    assert len(morec.evaluate(run, out=tmp_path / "a file")) and "Could not write" in caplog.text
