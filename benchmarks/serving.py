"""Latency and throughput of `morec serve` over HTTP. The client shares the machine."""

import asyncio
import shutil
import time
from pathlib import Path

import aiohttp
import numpy as np
from absl import app, flags
from prometheus_client.parser import text_string_to_metric_families

import morec_jax as morec
from benchmarks.measure import in_subprocess
from benchmarks.processes import Command
from benchmarks.workload import CATALOGS, USERS, generated_log

CLIENTS = 64
SOAK_PARTS = 6

ITEMS = flags.DEFINE_list("items", list(map(str, CATALOGS)), "The sizes of the catalogs.")
SECONDS = flags.DEFINE_float("seconds", 8, "The length of each case.")
FOLDER = flags.DEFINE_string("folder", "runs/benchmarks", "Keeps the logs and runs.")
SOAK = flags.DEFINE_float("soak", 0, "Seconds more of the last case, to watch the server's memory.")


def trained_run(items: int, folder: Path) -> Path:
    """`drl_morec` at its default sizes. How long it trained changes none of a request's work."""
    path, log = folder / f"serving-{items}", generated_log(items, folder)
    morec.train(
        log, out=path, steps=25, retention_credit="none", ips=False, evaluate=False, refit=False
    )
    shutil.rmtree(path / "online", ignore_errors=True)
    return path


async def load(url: str, clients: int, seconds: float, with_feedback: bool) -> str:
    """Each client asks for slates of 10 for random users, one after another."""
    random, latencies = np.random.default_rng(0), list[float]()

    async def keep_asking(session: aiohttp.ClientSession) -> None:
        while (asked := time.perf_counter()) < start + seconds:
            user = int(random.integers(USERS))
            async with session.post("/recommend", json={"user_id": user}) as response:
                slate = await response.json()
            latencies.append(time.perf_counter() - asked)
            if with_feedback:
                row = {"user_id": user, "timestamp": time.time(), "request_id": slate["request_id"]}
                events = [row | {"item_id": i["item_id"], "click": 0} for i in slate["items"]]
                async with session.post("/feedback", json={"events": events}) as response:
                    await response.read()

    async def usage(session: aiohttp.ClientSession) -> np.ndarray:
        async with session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        values = {sample.name: sample.value for family in families for sample in family.samples}
        return np.array(
            [values[f"process_{n}"] for n in ("cpu_seconds_total", "resident_memory_bytes")]
        )

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        before, start = await usage(session), time.perf_counter()
        await asyncio.gather(*(keep_asking(session) for _ in range(clients)))
        rate, after = len(latencies) / (time.perf_counter() - start), await usage(session)
    median, tail = 1000 * np.percentile(latencies, [50, 99])
    return (
        f"p50 {median:.1f} ms, p99 {tail:.1f} ms, {rate:.0f} slates/s; server: "
        f"{1000 * (after - before)[0] / len(latencies):.2f} CPU-ms a slate, {after[1] / 1e6:.0f} MB"
    )


def main(_: list[str]) -> None:
    for items in map(int, ITEMS.value):
        run = in_subprocess(trained_run, items, Path(FOLDER.value))
        started = time.perf_counter()
        with Command("serve", f"--run={run}", "--port=0") as server:
            url = server.url
            print(f"{items:,} items: ready in {time.perf_counter() - started:.1f} s")
            for clients, with_feedback in ((1, False), (CLIENTS, False), (CLIENTS, True)):
                figures = asyncio.run(load(url, clients, SECONDS.value, with_feedback))
                print(f"  {clients} client(s){', feedback' * with_feedback}: {figures}", flush=True)
            for part in range(1, SOAK_PARTS + 1) if SOAK.value > 0 else ():
                figures = asyncio.run(load(url, CLIENTS, SOAK.value / SOAK_PARTS, True))
                print(f"  soak, {part * SOAK.value / SOAK_PARTS:g} s: {figures}", flush=True)


if __name__ == "__main__":
    app.run(main)
