"""Off-policy estimates against the simulator's truth: `python -m benchmarks.estimators`.

Policies train once on a 28-day log. Each repeat is another 14-day future of the same users under
the logging policy, of which the last 7 days are judged.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from absl import app, flags

from morec_jax import Recommender, prepare, train
from morec_jax.data.prepared import is_prepared
from morec_jax.data.ranges import search_ranges
from morec_jax.data.splits import cut_dataset
from morec_jax.evaluation.newer_log import read_newer_log
from morec_jax.evaluation.off_policy.evaluator import OffPolicyEvaluation
from morec_jax.evaluation.off_policy.findings import DRAWS
from morec_jax.evaluation.off_policy.session_value import GAMMA
from morec_jax.evaluation.off_policy.timeline import Timeline
from morec_jax.evaluation.off_policy.weights import Choices
from morec_jax.inference.policy import load_policy
from morec_jax.options import LOG_USERS
from morec_jax.runs.manifest import Run
from morec_jax.simulation.dynamics import NOISE, immediate_reward, respond_batch
from morec_jax.simulation.logs import record
from morec_jax.simulation.population import (
    DAY,
    DAY_ZERO,
    Population,
    Slates,
    event_table,
    map_chunks,
)
from morec_jax.simulation.references import logging_slates
from morec_jax.simulation.trial import ask
from morec_jax.simulation.users import Users

FOLDER = flags.DEFINE_string("folder", "runs/estimators", "For runs and rows; it resumes.")
WORLDS = flags.DEFINE_list("worlds", "quality,variety,null,long_tail", "Simulated worlds.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Futures for each world.")
FIRST_SEED = flags.DEFINE_integer("first_seed", 200, "Of the futures. 0 and 1 were for design.")

LOG_DAYS, WEEK = 28, 7
STEPS = {"drl_morec": 1000, "deepfm": 500, "drl_morec_paper": 500}


class Arm(NamedTuple):
    model: str
    dial: float = 0.0
    sample: bool = True


ARMS = {
    "dial 0": Arm("drl_morec"),
    "dial 0, greedy": Arm("drl_morec", 0.0, False),
    "random": Arm("random"),
    "popular": Arm("popular"),
    "dial 0.5": Arm("drl_morec", 0.5),
    "dial 1": Arm("drl_morec", 1.0),
    "dial 1, greedy": Arm("drl_morec", 1.0, False),
    "deepfm": Arm("deepfm"),
    "drl_morec_paper": Arm("drl_morec_paper"),
}
FULL_WORLDS, OTHER_ARMS = ("quality", "variety"), 4  # elsewhere the dial has no range


def rollout(population: Population, run: Run | None, arm: Arm) -> dict[str, float]:
    """A week of serving everyone, and a week after one session, from the log's end."""
    population, choose = population.copy(), logging_slates
    if run:
        recommender = Recommender(run)
        serve = partial(recommender.recommend, retention_weight=arm.dial, sample=arm.sample)
        choose = partial(ask, SimpleNamespace(recommend=serve))

    def live(days: int, everyone: bool = False) -> Iterator[Any]:
        for one in population.live(choose, days, everyone):
            if run:
                recommender.observe(event_table(population, [one]))
            yield one

    first = list(live(1, everyone=True))
    reward = sum(GAMMA**r.turn * immediate_reward(r.click, r.watch_ratio).sum() for r in first)
    after, chances = population.copy(), []
    for _ in range(WEEK):
        chances.append(after.return_chance().mean())
        list(after.live(logging_slates, 1))
    clicks = np.concatenate([one.click for one in [*first, *live(WEEK - 1)]])
    return {
        "session_return": reward / len(population),
        "retention_effect": float(np.mean(chances)),
        "week_return": population.return_chance().mean(),
        "week_ctr": clicks.mean(),
    }


def future(population: Population, seed: int) -> tuple[pd.DataFrame, pd.MultiIndex, Users]:
    """Two more weeks of log, and the hidden state before each slate of the second."""
    population, keys, states = population.fork(seed), [], []

    def choose(_: Any, rows: np.ndarray, at: np.ndarray, rng: np.random.Generator) -> Slates:
        if population.day >= WEEK:
            keys.append(np.stack([rows, 1000 * at]))
            states.append(population.users.take(rows))
        return logging_slates(population, rows, at, rng)

    events = event_table(population, list(population.live(choose, 2 * WEEK)))
    index = pd.MultiIndex.from_arrays(np.concatenate(keys, 1))
    return events, index, Users(*map(np.concatenate, zip(*states, strict=True)))


def one_step_truth(population: Population, users: Users, slates: np.ndarray) -> dict[str, float]:
    """Means over `slates` [draws, states, K], with 4 responses to each state."""
    respond = partial(
        respond_batch, *jax.device_put((population.world.behaviour, population.catalog.items))
    )
    random, means = np.random.default_rng(0), []
    for shown in np.resize(slates, (4, *slates.shape[1:])):
        noise = random.random((len(shown), NOISE), np.float32)
        click, ratio, _ = map_chunks(lambda *x: respond(*x)[1], users, shown, noise)
        seconds = ratio * population.catalog.items.duration[shown]
        means.append([click.mean(), seconds.mean(), immediate_reward(click, ratio).mean()])
    return dict(zip(("ctr", "view_seconds", "reward"), np.mean(means, 0), strict=True))


def repeat(
    population: Population, runs: dict[str, Run], arms: dict[str, Arm], seed: int
) -> Iterator[dict[str, Any]]:
    events, index, states = future(population, seed)
    main, truths = runs["drl_morec"], {}
    choices: dict[str, Choices] = {}
    for propensities, log in (("logged", events), ("estimated", events.drop(columns="propensity"))):
        split, builder, *_ = read_newer_log(main, log)
        dataset, cut_ms = split.test.dataset, 1000 * (DAY_ZERO + WEEK * DAY)
        test = search_ranges(dataset.events.time_ms, split.training.start, split.test.end, cut_ms)
        timeline = Timeline(cut_dataset(dataset, split.training.end, test), builder)
        evaluation = OffPolicyEvaluation(timeline)
        if not choices:
            user = dataset.users.ids[timeline.users[timeline.moments.user]].astype(int)
            keys = [user[timeline.slates], timeline.moments.time_ms[timeline.slates]]
            users = states.take(index.get_indexer(pd.MultiIndex.from_arrays(keys)))
            contenders = {
                model: evaluation.contender(load_policy(run)) for model, run in runs.items()
            }
            for name, arm in arms.items():
                draws = 1 if arm.model == "random" else DRAWS
                choices[name] = contenders[arm.model].choose(arm.dial, draws, arm.sample)
                truths[name] = one_step_truth(population, users, choices[name].slates)
        for name in arms:
            judgement = evaluation.judge(choices[name])
            shared = {"seed": seed, "propensities": propensities, "arm": name}
            shared |= judgement.support._asdict()
            if judgement.support.refusal():
                yield shared | {"metric": "refused"}
            for (metric, estimator), estimate in judgement.figures.items():
                found = {"metric": metric, "estimator": estimator, **estimate._asdict()}
                yield shared | found | {"truth": truths[name].get(metric)}


def measure(world: str, folder: Path, seeds: range) -> pd.DataFrame:
    population, log = record(world, LOG_USERS, LOG_DAYS, seed=0)
    arms = dict(list(ARMS.items())[: None if world in FULL_WORLDS else OTHER_ARMS])
    data = folder / world
    if not is_prepared(data):
        prepare(*log, out=data)
    runs = {
        model: train(
            data,
            out=f"{data}-{model}",
            model=model,
            steps=STEPS.get(model, 0),
            evaluate=False,
            refit=False,
        )
        for model in dict.fromkeys(arm.model for arm in arms.values())
    }

    def kept(name: str, rows: Iterator[dict[str, Any]]) -> pd.DataFrame:
        path = folder / f"{world}-{name}.csv"
        if not path.exists():
            pd.DataFrame(rows).to_csv(path, index=False)
        return pd.read_csv(path)

    def rollouts() -> Iterator[dict[str, Any]]:
        usual = rollout(population, None, Arm("logging"))
        for name, arm in arms.items():
            found = rollout(population, runs[arm.model], arm)
            changes = {key: found[key] - usual[key] for key in ("retention_effect", "week_return")}
            yield {"arm": name} | found | changes

    served = kept("rollouts", rollouts()).set_index("arm")
    rows = pd.concat([kept(str(seed), repeat(population, runs, arms, seed)) for seed in seeds])
    for metric in ("session_return", "retention_effect"):
        rows["truth"] = rows.truth.where(rows.metric != metric, rows.arm.map(served[metric]))
    return rows.join(served[["week_return", "week_ctr"]], on="arm").assign(world=world)


def summarise(rows: pd.DataFrame) -> None:
    print(rows[rows.metric == "refused"].groupby(["world", "arm", "propensities"]).size())
    rows = rows.dropna(subset="truth").assign(
        error=lambda t: abs(t.value / t.truth - 1),
        width=lambda t: (t.high - t.low) / 2 / t.truth,
        covered=lambda t: (t.low <= t.truth) & (t.truth <= t.high),
    )
    effects = rows[rows.metric == "retention_effect"]
    rows = rows[rows.metric != "retention_effect"]
    rows = rows.assign(worlds=rows.world.replace(FULL_WORLDS, "+".join(FULL_WORLDS)))
    keys = ["worlds", "metric", "estimator", "propensities"]
    table = rows.groupby(keys).agg(
        estimates=("error", "size"),
        mean_error=("error", "mean"),
        worst_error=("error", "max"),
        covered=("covered", "mean"),
        half_width=("width", "mean"),
    )
    ranks = rows.groupby([*keys, "world", "seed"])[["value", "truth"]].corr("spearman")
    ranks = ranks.xs("value", level=-1).truth.groupby(keys)
    print(table.assign(mean_rank=ranks.mean(), worst_rank=ranks.min()).round(3).to_string())

    robust = rows[(rows.metric == "ctr") & (rows.estimator == "dr")]
    columns = ["value", "truth", "week_ctr", "effective_sample_size", "checked_share"]
    print(robust.groupby(["propensities", "world", "arm"])[columns].mean().round(3).to_string())

    effects = effects[effects.propensities == "logged"].assign(
        claimed=lambda t: (t.low > 0) | (t.high < 0),
        right_sign=lambda t: t.value * t.truth > 0,
        wrong_claim=lambda t: t.claimed & ~t.right_sign,
    )
    columns = ["value", "truth", "week_return", "covered", "right_sign", "claimed", "wrong_claim"]
    print(effects.groupby(["world", "arm"])[columns].mean().round(4).to_string())


def main(_: list[str]) -> None:
    seeds = range(FIRST_SEED.value, FIRST_SEED.value + REPEATS.value)
    summarise(pd.concat([measure(world, Path(FOLDER.value), seeds) for world in WORLDS.value]))


if __name__ == "__main__":
    app.run(main)
