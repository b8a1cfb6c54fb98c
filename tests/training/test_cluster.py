"""Waiting for the primary host, cgroup limits and the launch scripts."""

import os
import shlex
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from morec_jax.errors import InputError
from morec_jax.training import hosts, memory

LAUNCH_DIRECTORY = Path(__file__).parents[2] / "launch"


@pytest.mark.parametrize("succeeds", [True, False])
def test_primary_broadcasts_heartbeats_until_its_block_ends(succeeds, monkeypatch):
    sent, heartbeat_sent = [], threading.Event()

    def broadcast(value):
        sent.append(bool(value))
        if sent.count(False) == 3:
            heartbeat_sent.set()
        return value

    monkeypatch.setattr(hosts, "as_first_has", broadcast)
    monkeypatch.setattr(hosts, "HEARTBEAT_SECONDS", 0.001)
    with suppress(OSError), hosts.wait_for_primary():
        assert heartbeat_sent.wait(60)
        if not succeeds:
            raise OSError
    assert sent == [True, *[False] * (len(sent) - 3), True, succeeds]


def test_other_host_waits_for_the_primary_and_reports_its_failure(monkeypatch):
    received = [True, False, False, True, False]
    monkeypatch.setattr(hosts, "as_first_has", lambda _: received.pop(0))
    with pytest.raises(InputError, match="first host has failed"), hosts.wait_for_primary():
        pass
    assert not received


@pytest.mark.parametrize("controllers", ["memory", "cpu,memory,pids"])
@pytest.mark.parametrize("limited_group", ["", "slurm/job"])
def test_cgroup_v1_limit_is_read(controllers, limited_group, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"5:cpuset:/other\n4:{controllers}:/slurm/job/step\n0::/\n")
    (tmp_path / "memory" / limited_group).mkdir(parents=True)
    (tmp_path / "memory" / limited_group / "memory.limit_in_bytes").write_text("1000\n")
    (tmp_path / "memory.max").write_text("2000\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUP", tmp_path / "own")
    assert memory.host_bytes() == 1000


def capture_launcher_arguments(directory, launcher, script, *arguments, **environment):
    """Runs `script` with a stub in place of the program `launcher`."""
    (directory / launcher).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (directory / launcher).chmod(0o755)
    environment["PATH"] = f"{directory}{os.pathsep}{os.defpath}"
    command = ["bash", LAUNCH_DIRECTORY / script, *arguments]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def test_slurm_script_passes_the_cpu_count_to_srun(tmp_path):
    arguments = capture_launcher_arguments(
        tmp_path, "srun", "slurm.sbatch", "--out=a b", SLURM_CPUS_PER_TASK="6"
    )
    assert arguments == ["--cpus-per-task=6", "morec", "train", "--distributed", "--out=a b"]


def test_tpu_script_uses_the_configured_interpreter(tmp_path):
    *_, command = capture_launcher_arguments(
        tmp_path, "gcloud", "tpu_pod.sh", "name", "zone", "--out=a b", MOREC_PYTHON="/my env/python"
    )
    expected = ["/my env/python", "-m", "morec_jax", "train", "--distributed", "--out=a b"]
    assert shlex.split(command.removeprefix("--command=")) == expected
