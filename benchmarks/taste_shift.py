"""Simulated users drive `morec serve` over HTTP after their tastes have changed.

The users of the default log live on. Rewards are those of Eq. 16 per slate, over the later half
of the days. `morec finetune` gets one round after each day.
"""

import asyncio
import re
import shutil
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from absl import app, flags

import morec_jax as morec
from benchmarks.processes import Command
from morec_jax.data.store.directory import open_stream
from morec_jax.evaluation.metrics import Estimate, by_user, summarise
from morec_jax.options import LOG_DAYS, LOG_USERS, FinetuneOptions
from morec_jax.runs.manifest import Run
from morec_jax.simulation.dynamics import immediate_reward, respond_batch
from morec_jax.simulation.population import BURN_IN_DAYS, Cohort, Population, Slates, event_table
from morec_jax.simulation.references import logging_slates
from morec_jax.simulation.worlds import WORLDS
from morec_jax.training.finetune import Trainer

CONNECTIONS, EVENTS_PER_POST = 64, 5000
SHIFTS = ("none", "categories", "items")
ALL_ARMS = [f"{shift}/{model}" for shift in SHIFTS for model in ("frozen", "tuned")]

RUN = flags.DEFINE_string("run", "runs/demo", "Trained if absent.")
DAYS = flags.DEFINE_integer("days", 10, "Served after the log.")
ARMS = flags.DEFINE_list("arms", ALL_ARMS, f"Any of {', '.join(ALL_ARMS)}.")
flags.register_validator(ARMS, lambda arms: set(arms) <= set(ALL_ARMS), f"Choose from {ALL_ARMS}.")


def users_after_the_log() -> Population:
    days = BURN_IN_DAYS + LOG_DAYS
    population = Population(WORLDS["quality"], LOG_USERS, 0, Cohort.LOG, first_day=-days)
    for _ in population.live(logging_slates, days):
        pass
    return population


def shifted(population: Population, shift: str) -> Population:
    """Neither shift changes how much reward there is to be had, only where it is."""
    twin, random = population.copy(), np.random.default_rng(0)
    if shift == "categories":  # every user's interest in a category moves to another one
        order = random.permutation(twin.users.long_term.shape[1])
        users = twin.users
        twin.users = users._replace(
            long_term=users.long_term[:, order], short_term=users.short_term[:, order]
        )
    if shift == "items":  # other items become the tempting ones and the good ones
        items = twin.catalog.items
        order = random.permutation(len(items.bait))
        items = items._replace(bait=items.bait[order], quality=items.quality[order])
        twin._respond = partial(respond_batch, twin.world.behaviour, items)
    return twin


def post_all(url: str, route: str, bodies: list[Any]) -> list[Any]:
    async def post(session: aiohttp.ClientSession, body: Any) -> Any:
        async with session.post(route, json=body) as response:
            return await response.json()

    async def everything() -> list[Any]:
        connector = aiohttp.TCPConnector(limit=CONNECTIONS)
        async with aiohttp.ClientSession(
            url, connector=connector, raise_for_status=True
        ) as session:
            return await asyncio.gather(*(post(session, body) for body in bodies))

    return asyncio.run(everything())


def serve_arm(run: Path, population: Population, days: int, is_tuned: bool) -> Estimate:
    request_ids: list[str] = []
    rewards, users = list[np.ndarray](), list[np.ndarray]()

    def ask(population: Population, rows: np.ndarray, at: np.ndarray, _: Any) -> Slates:
        asking = zip(population.ids[rows].tolist(), at.tolist(), strict=True)
        slates = post_all(url, "/recommend", [{"user_id": u, "at": t} for u, t in asking])
        request_ids[:] = [slate["request_id"] for slate in slates]
        return Slates(np.array([[item["item_id"] for item in s["items"]] for s in slates]))

    options = FinetuneOptions()
    with (
        Command("serve", f"--run={run}", "--port=0") as server,
        closing(open_stream(run, options)) as stream,
    ):
        url, trainer = server.url, Trainer(Run.open(run), stream, options)
        for day in range(days):
            daily = []
            for shown in population.live(ask, 1):
                events = event_table(population, [shown])
                own = dict(zip(population.ids[shown.rows], request_ids, strict=True))
                rows = events.assign(request_id=events.user_id.map(own)).to_dict("records")
                parts = [
                    rows[n : n + EVENTS_PER_POST] for n in range(0, len(rows), EVENTS_PER_POST)
                ]
                post_all(url, "/feedback", [{"events": part} for part in parts])
                daily.append(np.sum(immediate_reward(shown.click, shown.watch_ratio), 1))
                if day >= days // 2:
                    rewards.append(daily[-1])
                    users.append(shown.rows)
            outcome = trainer.round() if is_tuned and day + 1 < days else ""
            if published := re.search(r"published step (\d+)", outcome):
                server.wait_for(rf"model of step {published[1]}\.")
            print(f"  day {day + 1}: {np.concatenate(daily).mean():.3f}  {outcome}", flush=True)
    return summarise(by_user(np.concatenate(rewards), np.concatenate(users)))


def main(_: list[str]) -> None:
    trained = Path(RUN.value)
    if not trained.exists():
        morec.train(out=trained, evaluate=False, refit=False)
    population, means = users_after_the_log(), {}
    for arm in ARMS.value:
        shift, model = arm.split("/")
        with tempfile.TemporaryDirectory() as scratch:
            skipped = shutil.ignore_patterns("online")
            run = shutil.copytree(trained, Path(scratch, "run"), ignore=skipped)
            reward = serve_arm(run, shifted(population, shift), DAYS.value, model == "tuned")
        means[arm] = reward.value
        print(f"{arm}: {reward.value:.3f} ({reward.low:.3f}, {reward.high:.3f}), simulated")
    for shift in SHIFTS[1:]:
        if {"none/frozen", f"{shift}/frozen", f"{shift}/tuned"} <= means.keys():
            lost = means["none/frozen"] - means[f"{shift}/frozen"]
            regained = means[f"{shift}/tuned"] - means[f"{shift}/frozen"]
            print(
                f"{shift}: the frozen model lost {lost:.3f}; tuning won back {regained / lost:.0%}"
            )


if __name__ == "__main__":
    app.run(main)
