"""Process-wide set-up that has to come before JAX's first computation."""

import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
from platformdirs import user_cache_path

_CACHE_READ_WARNING = re.compile(r"Error reading persistent compilation cache entry for '([\w.]+)'")


def enable_compilation_cache() -> None:
    """Keeps compiled code between processes, unless JAX has already been given a place for it."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(user_cache_path("morec-jax") / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if getattr(warnings.showwarning, "func", None) is not _evict_unreadable_entries:
        warnings.showwarning = partial(_evict_unreadable_entries, warnings.showwarning)


def _evict_unreadable_entries(
    show_warning: Callable[..., None], message: Warning | str, *args: Any, **kwargs: Any
) -> None:
    """Deletes the cache entries of a function that JAX warns about, so that JAX rewrites them.

    JAX does not write entries atomically and never overwrites one, so an entry truncated by a kill
    or a full disk would cost a warning and a compilation in every later process.
    """
    if match := _CACHE_READ_WARNING.match(str(message)):
        directory = Path(jax.config.values["jax_compilation_cache_dir"])
        for entry in directory.glob(f"{match[1]}-*-cache"):
            with suppress(OSError):
                entry.unlink()
    show_warning(message, *args, **kwargs)


def disable_gpu_preallocation() -> None:
    """Lets processes share a GPU. By default each reserves 75% of it when its backend starts."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@contextmanager
def preserve_root_logger() -> Iterator[None]:
    """Keeps absl, through which Orbax logs, from configuring the application's root logger.

    absl calls `logging.basicConfig()` whenever the root logger has no handler, after which the
    application's own call has no effect.
    """
    # Any root handler disables `logging.lastResort`, so this one prints warnings in its place.
    handler = logging.NullHandler() if logging.root.handlers else logging.StreamHandler()
    handler.setLevel(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def split_cpu() -> None:
    """Makes the CPU two devices, unless JAX has started or been told otherwise.

    An update is hundreds of small operations. Two cores that each take half the batch run it much
    faster than two that share every operation.
    """
    is_chosen = "device_count" in os.environ.get("XLA_FLAGS", "")
    if len(usable_cores()) > 1 and jax.config.values["jax_num_cpu_devices"] < 0 and not is_chosen:
        with suppress(RuntimeError):  # JAX has started
            jax.config.update("jax_num_cpu_devices", 2)
