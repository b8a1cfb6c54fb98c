"""Signals, kills, full disks, damage and failed starts."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from planted import SMALL

import morec_jax as morec
from morec_jax.interrupts import Interrupted, stop_signals
from morec_jax.runs.checkpoints import Checkpoints
from morec_jax.training import memory, parallel
from morec_jax.training.loop import UNVALIDATED_MERIT, Schedule

KILLS = int(os.environ.get("MOREC_KILLS", "1"))
SAME_AS_RUN = {"steps": 300, "evaluate": False, **SMALL}
PARTS = {"policy": {"table": np.random.default_rng(0).random((300, 64), np.float32)}}
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU is deterministic")


def assert_same_checkpoints(*folders):
    found = []
    for folder in folders:
        with Checkpoints(folder / "checkpoints", read_only=True) as saved:
            steps = (saved.best, saved.latest)
            found.append(
                [steps, [saved.restore(n, p) for n in steps for p in ("policy", "training")]]
            )
    jax.tree.map(np.testing.assert_array_equal, *found)


@on_cpu
def test_a_signal_saves_and_changes_nothing(log, run, tmp_path, monkeypatch):
    original, signals = parallel.run_updates, {100: signal.SIGTERM, 150: signal.SIGINT}

    def run_updates(updater, state, *rest):
        if state.tables and (number := signals.pop(int(np.asarray(state.step)[0]), None)):
            signal.raise_signal(number)
        return original(updater, state, *rest)

    monkeypatch.setattr(parallel, "run_updates", run_updates)
    for step, best, code in ((125, 100, 143), (175, 150, 130)):
        with pytest.raises(Interrupted, match=f"saved at step {step}") as stopped:
            morec.train(*log, out=tmp_path, **SAME_AS_RUN)
        with Checkpoints(tmp_path / "checkpoints", read_only=True) as saved:
            assert (saved.latest, saved.best, stopped.value.exit_code) == (step, best, code)
    morec.train(*log, out=tmp_path, **SAME_AS_RUN)
    assert_same_checkpoints(tmp_path, run.path)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_step_between_validations_neither_wins_nor_stops_a_run():
    schedule = Schedule(updates=1000, interval=100, stops_early=True)
    assert min(schedule.merit(100, np.nan), schedule.merit(500, 0.0)) > UNVALIDATED_MERIT + 1
    for latest in range(125, 1000, 25):
        assert schedule.is_over(latest, 100) == schedule.is_over(latest // 100 * 100, 100)


def test_a_signal_in_a_query_is_an_interruption():
    with pytest.raises(Interrupted) as stopped, stop_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        except Interrupted:
            raise RuntimeError("Query interrupted") from None
    assert stopped.value.exit_code == 143


@on_cpu
def test_killed_runs_end_with_the_same_bits(log, run, tmp_path):
    """MOREC_KILLS=20 is the full test. Kills fall in start-up, in a save, or in training."""
    source = tmp_path / "log"
    morec.prepare(*log, out=source)
    flags = [f"--{name}={value}" for name, value in SAME_AS_RUN.items()]
    command = [sys.executable, "-m", "morec_jax", "train", f"--data={source}", *flags]
    random = np.random.default_rng(0)
    for kill in range(KILLS):
        out = tmp_path / str(kill)
        awaited, longest = [
            ("checkpoints/*tmp*", 0.05),
            ("checkpoints/*0", 0.3),
            ("checkpoints/[12][05]0", 0.1),
            (".lock", 3),
        ][kill % 4]
        with subprocess.Popen([*command, f"--out={out}"], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not any(out.glob(awaited)):
                time.sleep(0.005)
            time.sleep(random.uniform(0, longest))
            process.kill()
        print(f"exit {process.returncode}, leaving {[p.name for p in out.glob('checkpoints/*')]}")
        assert process.returncode == -signal.SIGKILL
        morec.train(source, out=out, **SAME_AS_RUN)
        assert_same_checkpoints(out, run.path)


@pytest.fixture
def folder(tmp_path):
    with Checkpoints(tmp_path / "checkpoints") as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, PARTS, merit=step)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "3"]
    return tmp_path / "checkpoints"


def test_a_full_disk_keeps_the_last_checkpoint(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Checkpoints(folder) as checkpoints:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            with pytest.raises(morec.InputError, match=r"File too large\. Step 3 is kept"):
                checkpoints.save(4, PARTS, merit=4)
                checkpoints.wait()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with Checkpoints(folder) as checkpoints:
        assert checkpoints.best == checkpoints.latest == 3
        assert (checkpoints.restore(3, "policy")["table"] == PARTS["policy"]["table"]).all()


@pytest.mark.parametrize("pattern", ["metrics/metrics", "_CHECKPOINT_METADATA", "policy/*/d/*"])
def test_damage_is_named_and_the_step_before_is_offered(folder, pattern):
    path = max((folder / "3").glob(pattern), key=lambda file: file.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2 * pattern.startswith("policy")] ^= 4
    path.write_bytes(content)
    message = r"3 is damaged.* fall back on step 2"
    with pytest.raises(morec.InputError, match=message), Checkpoints(folder) as checkpoints:
        checkpoints.restore(checkpoints.best, "policy")
    shutil.rmtree(folder / "3")
    with Checkpoints(folder) as checkpoints:
        assert checkpoints.restore(checkpoints.best, "policy")["table"].shape == (300, 64)


def test_a_failed_start_does_not_block_another_log(log, tmp_path):
    events, items = log
    for out in ("run", "mine"):
        if out == "mine":
            morec.prepare(events.assign(click=0, watch_seconds=0), out=tmp_path / "mine/data")
        with pytest.raises(morec.InputError, match="Every reward"):
            morec.train(events.assign(click=0, watch_seconds=0), out=tmp_path / out)
    morec.train(events, items, out=tmp_path / "run", model="popular", evaluate=False)
    assert {path.name for path in (tmp_path / "run").iterdir()} <= {
        "data",
        "run.json",
        "fitted.npz",
        "refit",
        ".lock",
    }
    with pytest.raises(morec.InputError, match="different prepared log"):
        morec.train(events, items, out=tmp_path / "mine", model="popular", evaluate=False)


def test_another_log_is_refused_with_the_difference(log, tmp_path):
    events, items = log

    def train(events, **options):
        morec.train(events, items, out=tmp_path, model="popular", evaluate=False, **options)

    train(events)
    (tmp_path / ".morec-left-by-a-kill").mkdir()
    for changed, options, message in (
        (events[1:], {}, f"events was {len(events):,}, not {len(events) - 1:,}"),
        (events, {"timezone": "UTC+8"}, r"--timezone was 'UTC', not 'UTC\+8'"),
        (events.assign(click=1 - events.click), {}, r"other values in events\.click\."),
    ):
        with pytest.raises(morec.InputError, match=message):
            train(changed, **options)
    assert not any(tmp_path.glob(".morec-*"))
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(morec.InputError, match="a different log"):
        train(events[1:])
    train(events)


def test_a_run_shares_the_files_of_its_prepared_log_and_outlives_it(log, tmp_path):
    morec.prepare(*log, out=tmp_path / "log")
    run = morec.train(tmp_path / "log", out=tmp_path / "run", model="popular", evaluate=False)
    assert (run.path / "data/events.item.npy").samefile(tmp_path / "log/events.item.npy")
    shutil.rmtree(tmp_path / "log")
    assert len(morec.Recommender(run).recommend([1], k=3)) == 3


def test_a_limit_on_any_enclosing_job_counts_as_the_memory(tmp_path, monkeypatch):
    (tmp_path / "slurm/job/step").mkdir(parents=True)
    (tmp_path / "own").write_text("0::/slurm/job/step\n")
    (tmp_path / "slurm/job/step/memory.max").write_text("max\n")
    (tmp_path / "slurm/job/memory.max").write_text("1000\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUP", tmp_path / "own")
    assert memory.host_bytes() == 1000


def test_a_run_that_cannot_fit_is_refused_before_it_starts(log, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 8e9)
    with pytest.raises(morec.InputError, match=r"at least .* has 8\.0 GB\. Lower --batch_size"):
        morec.train(*log, out=tmp_path, batch_size=2**17, history_length=512, width=1024)
    assert not (tmp_path / "run.json").exists()
