"""`morec` commands as child processes, and a Kafka cluster for them."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from confluent_kafka import Producer


class Command:
    """Killed at the end of a `with` block. Its output goes to a file, so it never blocks."""

    def __init__(self, *arguments: str) -> None:
        self._arguments = [sys.executable, "-m", "morec_jax", *arguments]
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        self._start()

    def __enter__(self) -> "Command":
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        self._scratch.cleanup()

    def restart(self) -> None:
        """SIGKILL, which leaves it no time to tidy up."""
        self._kill()
        self._start()

    def wait_for(self, pattern: str, seconds: float = 300) -> str:
        """The first match in what it has printed since it started."""
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern, self._log.read_text())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"No {pattern!r} in the output:\n{self._log.read_text()}")
            time.sleep(0.05)
        return found[0]

    @property
    def url(self) -> str:
        """Of a server, once it is ready."""
        return self.wait_for(r"http://\S+(?=\n)")

    def _start(self) -> None:
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._arguments, stdout=log, stderr=log)

    def _kill(self) -> None:
        self.process.kill()
        self.process.wait()


@contextmanager
def mock_kafka() -> Iterator[str]:
    """The address of librdkafka's mock cluster, on loopback. It keeps about 5 MB a partition."""
    owner = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    [broker] = owner.list_topics(timeout=10).brokers.values()
    yield f"{broker.host}:{broker.port}"
