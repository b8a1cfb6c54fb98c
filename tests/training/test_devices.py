"""Several devices and hosts. Each case needs its own process, with its own device count."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from planted import SMALL, planted_log, share_liked
from training_setup import TrainingSetup

import morec_jax as morec
from morec_jax.inference import policy
from morec_jax.runs.checkpoints import Checkpoints
from morec_jax.runs.manifest import RetentionCalibration
from morec_jax.training import parallel
from morec_jax.training.update import init_train_state

PLAIN = {**SMALL, "ips": False, "retention_credit": "none", "n_step": 3}


def start(arguments, devices):
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        [sys.executable, *arguments], env=os.environ | environment, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip


def finish(*processes, fails=False):
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(bool(process.returncode) == fails for process in processes), outputs
    return outputs


def ready_to_update(**changes):
    setup = TrainingSetup(morec.prepare(*planted_log()), **PLAIN | changes)
    pipeline = setup.create_pipeline(0.9)
    model = setup.model.clone(bootstrap_share=pipeline.bootstrap_share)
    shard, order = pipeline.build_shard(0)
    state = parallel.replicate(init_train_state(model, 0, shard))
    return setup, (model, state, parallel.replicate(shard), order[:25])


def after_five_updates():
    setup, arguments = ready_to_update()
    state = parallel.to_host(parallel.run_updates(*arguments, 5)[0])
    catalog, calibration = setup.builder.catalog.arrays, RetentionCalibration(max_coefficient=1.0)
    trained = policy.Policy(arguments[0], state.target, state.tables, catalog, calibration)
    states = trained.states(parallel.to_host(arguments[2]).observations)
    slates = trained.slates(jax.tree.map(lambda part: part[:16], states), 6, 0.5)
    # Adam's moments and Adagrad's sums show a wrongly scaled gradient, which the steps would hide.
    return [*jax.tree.leaves(state), slates.scores]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares CPU arithmetic")
def test_four_devices_match_this_process(tmp_path):
    other = start([__file__, str(tmp_path / "four.npz")], devices=4)
    ours = after_five_updates()
    finish(other)
    for found, wanted in zip(np.load(tmp_path / "four.npz").values(), ours, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_update_lowers_for_gpu_and_tpu(bfloat16):
    traced = parallel.trace_updates(*ready_to_update(bfloat16=bfloat16)[1])
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.while" in text and ("bf16" in text) == bfloat16


@pytest.mark.slow
def test_two_hosts_train_save_and_restore(log, tmp_path):
    morec.prepare(*log, out=tmp_path / "data")
    flags = [f"--{name}={value}" for name, value in PLAIN.items()]
    flags += [
        f"--data={tmp_path / 'data'}",
        f"--out={tmp_path / 'run'}",
        "--steps=200",
        "--noevaluate",
    ]

    def train_on_two_hosts():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"]
        command = ["-m", "morec_jax", "train", *flags, *cluster]
        outputs = finish(*(start([*command, f"--process_id={n}"], devices=1) for n in range(2)))
        with Checkpoints(tmp_path / "run/checkpoints", read_only=True) as checkpoints:
            return outputs, checkpoints.restore(200, "policy")

    _, unbroken = train_on_two_hosts()
    (tmp_path / "run/checkpoints/200").rename(tmp_path / "lost")
    manifest = tmp_path / "run/run.json"
    manifest.write_text(manifest.read_text().replace('"is_finished": true', '"is_finished": false'))
    outputs, resumed = train_on_two_hosts()
    assert all("Resuming from step 150" in output for output in outputs)
    jax.tree.map(np.testing.assert_array_equal, resumed, unbroken)
    alone = morec.Recommender.load(tmp_path / "run")
    assert share_liked(alone.recommend(np.arange(150), k=4, sample=False)) > 0.8


def test_the_other_hosts_stop_when_the_first_fails(log, tmp_path):
    morec.prepare(*log, out=tmp_path / "data")
    script = (
        "from morec_jax import InputError; from morec_jax.cli.main import main\n"
        "from morec_jax.runs.checkpoints import Checkpoints\n"
        "def fail(*_): raise InputError('No space.')\n"
        "Checkpoints.save = fail; main()"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"]
    flags += [f"--{name}={value}" for name, value in PLAIN.items()]
    flags += [f"--data={tmp_path / 'data'}", f"--out={tmp_path / 'run'}", "--steps=1"]
    hosts = [start(["-c", script, "train", *flags, f"--process_id={n}"], 1) for n in range(2)]
    first, second = finish(*hosts, fails=True)
    assert "morec: No space." in first and "morec: The first host has failed" in second


if __name__ == "__main__":
    policy.SHARDED_ITEMS, policy.SHARDED_BACKENDS = 1, ("cpu",)
    np.savez(sys.argv[1], *after_five_updates())
