import shutil

import pytest
from fastapi.testclient import TestClient

from morec_jax import EventStore
from morec_jax.online.app import make_app
from morec_jax.online.engine import Engine
from morec_jax.online.service import Service
from morec_jax.runs.manifest import Run


@pytest.fixture(scope="module", autouse=True)
def warm():
    """Engines compile only what a test asks of them, unless it puts this method back."""
    real = Engine._warm
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "_warm", lambda _: None)
        yield real


@pytest.fixture
def own_run(run, tmp_path):
    return Run.open(shutil.copytree(run.path, tmp_path / "run"))


@pytest.fixture
def store(own_run):
    return EventStore(own_run.path / "online")


@pytest.fixture
def service(own_run, store):
    return Service(own_run, store, epsilon=0.1)


@pytest.fixture
def client(service):
    with TestClient(make_app(service), base_url="http://localhost") as client:
        yield client
