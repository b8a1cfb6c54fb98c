"""Process-wide state: logging, the compilation cache, GPU memory and exception hooks."""

import os
import subprocess
import sys

import pytest

import morec_jax as morec
from morec_jax.cli import commands, main
from morec_jax.errors import InputError


def run_python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_import_save_and_restore_leave_the_root_logger_unconfigured(tmp_path):
    script = """
import logging, pathlib, sys
import numpy as np
from morec_jax import train
from morec_jax.runs.checkpoints import Checkpoints
assert callable(train)
with Checkpoints(pathlib.Path(sys.argv[1])) as checkpoints:
    checkpoints.save(1, {"policy": {"table": np.ones(3)}}, merit=0)
    logging.getLogger("application").warning("during the save")
    checkpoints.wait()
    checkpoints.restore(1, "policy")
logging.basicConfig(level=logging.INFO, format="application: %(message)s")
logging.getLogger("application").info("configured")
"""
    lines = run_python(script, tmp_path).stderr.splitlines()
    assert lines.count("during the save") == 1 and "application: configured" in lines


def test_truncated_compilation_cache_entry_is_rewritten(tmp_path):
    script = """
import pathlib, sys
import jax, numpy as np
from morec_jax.runtime import enable_compilation_cache
enable_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for run_index in range(3):
    jax.clear_caches()
    jax.jit(jax.numpy.sin)(np.ones(3))
    [entry] = pathlib.Path(sys.argv[1]).glob("*-cache")
    print(entry.stat().st_size)
    if run_index == 0:
        entry.write_bytes(entry.read_bytes()[:100])
"""
    result = run_python(script, tmp_path, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
    assert min(map(int, result.stdout.split())) > 100
    assert result.stderr.count("Error reading") == 1


@pytest.mark.parametrize(("is_set", "expected"), [(False, "false"), (True, "true")])
@pytest.mark.parametrize(
    "command", ["serve --run=x", "finetune --run=x", "compare --arm=mf --out=x"]
)
def test_commands_that_share_a_gpu_disable_preallocation(command, is_set, expected, monkeypatch):
    variable = "XLA_PYTHON_CLIENT_PREALLOCATE"

    def report_variable(*_, **__):
        raise InputError(os.environ[variable])

    monkeypatch.setenv(variable, "true")
    if not is_set:
        monkeypatch.delenv(variable)
    monkeypatch.setattr("morec_jax.online.server.serve", report_variable)
    monkeypatch.setattr(commands, "finetune", report_variable)
    monkeypatch.setattr(morec, "compare", report_variable)
    with pytest.raises(InputError, match=f"^{expected}$"):
        main.run(command.split())


def test_failed_restores_print_no_traceback_but_other_errors_do(tmp_path):
    """Reads outlive Orbax's event loop in only some restores, so the script repeats it."""
    script = """
import contextlib, pathlib, sys
import numpy as np
from morec_jax import InputError
from morec_jax.cli import main
from morec_jax.runs.checkpoints import Checkpoints
main._show_progress()
directory, tree = pathlib.Path(sys.argv[1]), {str(index): np.ones(9) for index in range(60)}
with Checkpoints(directory) as checkpoints:
    checkpoints.save(1, {"policy": tree}, merit=0)
    checkpoints.wait()
    (directory / "1/policy/manifest.ocdbt").unlink()
    for _ in range(20):
        with contextlib.suppress(InputError):
            checkpoints.restore(1, "policy")
class FailingFinalizer:
    def __del__(self):
        raise RuntimeError("unrelated")
FailingFinalizer()
"""
    stderr = run_python(script, tmp_path).stderr
    assert stderr.count("Traceback") == 1 and "RuntimeError: unrelated" in stderr
