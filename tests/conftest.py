import gc
import os
import tempfile

import pytest
from planted import SMALL, planted_log

# Tests, and the commands that they start, share compiled code but leave the user's cache alone.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{tempfile.gettempdir()}/morec-jax-tests")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "1")  # whichever test happens to start JAX
# Tracing and compiling take most of the tests' time, and the models are tiny.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
gc.set_threshold(200_000)


@pytest.fixture(scope="module")
def optimized_compilation():
    """For modules whose compiled code runs for longer than it takes to compile."""
    import jax

    previous = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", previous)


@pytest.fixture(scope="session")
def log():
    return planted_log()


@pytest.fixture(scope="session")
def dataset(log):
    from morec_jax import prepare

    return prepare(*log)


@pytest.fixture(scope="session")
def run(log, tmp_path_factory):
    from morec_jax import train

    return train(*log, out=tmp_path_factory.mktemp("run"), steps=300, **SMALL)
