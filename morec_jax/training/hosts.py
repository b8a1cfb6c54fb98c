"""Several hosts that train one run in a shared folder. The first of them does all the writing."""

import atexit
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from morec_jax.errors import InputError

HEARTBEAT_SECONDS = 1.0


def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Starts `jax.distributed`. Under Slurm or on a TPU pod it finds what is not given."""
    try:
        # Without a bind address, the coordinator would listen on every interface.
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            coordinator_bind_address=coordinator,
            shutdown_timeout_seconds=3600,  # the others wait while the first host evaluates
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the other hosts: {error} Outside Slurm and TPU pods, give "
            "--coordinator, --num_processes and --process_id."
        ) from error


def is_first() -> bool:
    return jax.process_index() == 0


def as_first_says(answer: bool) -> bool:
    """The first host's `answer`. Every host waits here for the others."""
    return bool(as_first_has(np.int32(answer)))


def as_first_has(tree: Any) -> Any:
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def highest(number: int) -> int:
    """The highest of the hosts' numbers. Every host waits here for the others."""
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())


@contextmanager
def together() -> Iterator[None]:
    """Every host waits at the end of the block, and all stop if the first one failed in it."""
    is_done = False
    try:
        yield
        is_done = True
    finally:
        is_done = as_first_says(is_done)
    if not is_done:
        raise InputError("The first host has failed; its output says why.")


@contextmanager
def wait_for_primary() -> Iterator[None]:
    """Like `together`, for a block of any duration. The block must run no collective.

    A collective times out if a host enters it late: after 30 seconds for the first one on CPU. So
    the primary host broadcasts from a thread, every `HEARTBEAT_SECONDS`, whether it has finished.
    """
    finished = threading.Event()

    def exchange_heartbeats() -> None:
        while not as_first_says(finished.wait(HEARTBEAT_SECONDS)):
            pass

    as_first_says(True)  # connects the hosts before the block can delay one of them
    with together(), ThreadPoolExecutor(1) as executor:
        heartbeats = executor.submit(exchange_heartbeats)
        try:
            yield
        finally:
            finished.set()
            heartbeats.result()


def abandon() -> None:
    """Makes this process exit without JAX's wait for the others, who may be waiting for it.

    They then lose their connection to it, and stop too.
    """
    if jax.process_count() > 1:
        atexit.register(os._exit, 1)  # runs before the handler that JAX registered earlier
