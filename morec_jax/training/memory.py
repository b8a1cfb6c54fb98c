"""The least memory that a run needs, so that one which cannot fit is refused before it starts."""

import os
import re
from contextlib import suppress
from pathlib import Path

import jax

from morec_jax.errors import InputError
from morec_jax.models.base import Model

CGROUPS, OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
HOST_COPIES = 2  # of the tables: a snapshot to save, and the policy being validated
ARRAYS_PER_LAYER = 8  # of the history's size, that a Transformer layer keeps for the gradient


def estimate_min_bytes(model: Model) -> dict[str, int]:
    """One copy of the embedding tables, and this host's share of one batch."""
    config, spec = model.config, model.spec
    rows = spec.item_count + spec.item_token_count * (config.inputs != "ids")
    gathered = config.history_length + config.slate_size
    if config.graph:
        rows += spec.user_count
        gathered += config.neighbours * (1 + config.co_users)
    kept = config.history_length * max(getattr(config, "layers", 0) - 1, 0) * ARRAYS_PER_LAYER
    numbers = (2 * gathered + kept) * config.width + min(config.candidates, spec.item_count)
    return {
        "tables": 4 * int(rows) * config.width,
        "batch": 4 * numbers * config.batch_size // jax.process_count(),
    }


def check_memory(model: Model) -> None:
    tables, batch = estimate_min_bytes(model).values()
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        _check("this machine", host_bytes(), (len(devices) + HOST_COPIES) * tables, batch)
        return
    _check("this machine", host_bytes(), tables, 0)
    if limit := (devices[0].memory_stats() or {}).get("bytes_limit"):
        _check("each accelerator", limit, tables, batch // len(devices))


def host_bytes() -> float:
    """The least of the machine's memory, its container's and its job's; infinite if unknown."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    memberships = ""
    with suppress(OSError):
        memberships = OWN_CGROUP.read_text()
    for mount, pattern, file_name in (
        (CGROUPS, r"^0::/(.*)", "memory.max"),  # cgroup v2
        (CGROUPS / "memory", r"[:,]memory(?:,[^:]*)?:/(.*)", "memory.limit_in_bytes"),  # v1
    ):
        match = re.search(pattern, memberships, re.MULTILINE)
        group = Path(match[1] if match else "")
        for directory in (group, *group.parents):
            with suppress(OSError, ValueError):  # the file may be absent, or contain "max"
                limits.append(int((mount / directory / file_name).read_text()))
    return min(limits)


def _check(place: str, available: float, tables: int, batch: int) -> None:
    if tables + batch > available:
        remedy = (
            "Lower --width, or drop rare items with --k_core."
            if tables > batch
            else "Lower --batch_size, --history_length or --width."
        )
        raise InputError(
            f"This run needs at least {(tables + batch) / 1e9:,.1f} GB of memory "
            f"({tables / 1e9:,.1f} for the embedding tables and {batch / 1e9:,.1f} for a batch), "
            f"but {place} has {available / 1e9:,.1f} GB. {remedy}"
        )
