"""Orbax checkpoints of a run: the latest, to resume from, and the best, to recommend from."""

import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any

import jax
import numpy as np

from morec_jax.errors import InputError, MorecError
from morec_jax.runtime import preserve_root_logger

with preserve_root_logger():
    import orbax.checkpoint as ocp
    from orbax.checkpoint import checkpoint_managers as policies

DISCARDED = ".discarded"  # old checkpoints move here first, so that a kill leaves no half of one


def _merit(metrics: dict[str, float]) -> float:
    return metrics["merit"]


def _checksum(tree: Any) -> int:
    """Orbax does not notice every changed byte in an array. The leaves may come in any order."""
    return sum(zlib.crc32(np.ascontiguousarray(leaf).data) for leaf in jax.tree.leaves(tree))


@contextmanager
def _alias_directory(directory: Path) -> Iterator[Path]:
    """Yields `directory`, or a temporary symlink to it if Orbax would misread its path.

    Orbax uses the path unescaped in glob patterns and URLs. With `[` in it, a save finds none of
    its own files and completes an unreadable checkpoint.
    """
    if re.fullmatch(r"[\w/. =,-]+", str(directory)):
        yield directory
        return
    with tempfile.TemporaryDirectory(prefix="morec-") as parent:
        link = Path(parent).absolute() / "checkpoints"
        link.symlink_to(directory, target_is_directory=True)
        yield link


def _check_readable(path: Path) -> None:
    """Raises if the operating system refuses to open `path` or anything under it."""
    try:
        with suppress(FileNotFoundError):
            if not path.is_dir():
                path.open("rb").close()
                return
            for child in path.iterdir():
                _check_readable(child)
    except OSError as error:
        # Not an InputError, which callers report as a damaged checkpoint.
        raise MorecError(f"Cannot read {path}: {error.strerror}.") from error


class Checkpoints:
    """Use it in a `with` block, which waits for a save in progress."""

    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        self._folder, self._read_only = folder, read_only
        if not read_only:
            folder.mkdir(exist_ok=True)
        keep = [policies.LatestN(2), policies.BestN(get_metric_fn=_merit, n=1)]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(keep),
            best_fn=_merit,
            # Every host holds the whole state, so each opens the folder without the others.
            multiprocessing_options=ocp.options.MultiprocessingOptions(
                primary_host=jax.process_index(), active_processes={jax.process_index()}
            ),
            create=False,
            todelete_subdir=DISCARDED,
            cleanup_tmp_directories=not read_only,
        )
        if folder.exists() and not os.access(folder, os.R_OK | os.X_OK):
            _check_readable(folder)
        for step in self._steps():  # Orbax would pass over a best one that has lost its merit
            self._check_files(step)
        with ExitStack() as stack:
            stack.enter_context(preserve_root_logger())  # until exit: saves log in the background
            directory = stack.enter_context(_alias_directory(folder.resolve()))
            self._manager = ocp.CheckpointManager(directory, options=options)
            self._resources = stack.pop_all()

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        with self._resources, self._writing():
            self._manager.close()
        self._discard()

    @property
    def latest(self) -> int | None:
        return self._manager.latest_step()

    @property
    def best(self) -> int | None:
        return self._manager.best_step()

    @property
    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in ascending order."""
        return sorted(self._manager.all_steps())

    def save(self, step: int, parts: dict[str, Any], merit: float) -> None:
        """`parts` are trees of NumPy arrays, each of which can be restored alone."""
        items = {name: ocp.args.StandardSave(tree) for name, tree in parts.items()}
        checksums = {name: _checksum(tree) for name, tree in parts.items()}
        self.wait()
        with self._writing():
            metrics = {"merit": merit, **checksums}
            self._manager.save(step, args=ocp.args.Composite(**items), metrics=metrics)

    def wait(self) -> None:
        """Returns when the last save is on disk."""
        with self._writing():
            self._manager.wait_until_finished()
        self._discard()

    def restore(self, step: int, name: str) -> Any:
        with self._reading(step):
            items = ocp.args.Composite(**{name: ocp.args.StandardRestore()})
            tree = self._manager.restore(step, args=items)[name]
            if self._metrics(step).get(name) not in (None, _checksum(tree)):
                raise ValueError(f"{name} has changed since it was saved")
            return tree

    def _steps(self) -> list[int]:
        return [int(path.name) for path in self._folder.glob("*") if path.name.isdecimal()]

    def _metrics(self, step: int) -> dict[str, float]:
        return json.loads((self._folder / str(step) / "metrics" / "metrics").read_bytes())

    def _check_files(self, step: int) -> None:
        try:
            with self._reading(step):
                _merit(self._metrics(step))
                json.loads((self._folder / str(step) / "_CHECKPOINT_METADATA").read_bytes())
        except InputError:
            if step in self._steps():  # else a trainer has just discarded it
                raise

    def _discard(self) -> None:
        if not self._read_only:
            shutil.rmtree(self._folder / DISCARDED, ignore_errors=True)

    @contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore raise every kind, the plainest too
            _check_readable(self._folder / str(step))
            others = sorted(set(self._steps()) - {step}, key=lambda kept: (kept < step, kept))
            fallback = f"fall back on step {others[-1]}" if others else "train from the start"
            raise InputError(
                f"The checkpoint {self._folder / str(step)} is damaged ({type(error).__name__}). "
                f"Delete that folder to {fallback}."
            ) from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A save fails in the background, and the next call says so."""
        try:
            yield
        except (OSError, ValueError) as error:
            reported = re.search(r"(?:os_error_code='|Errno )(\d+)", str(error))
            cause = os.strerror(int(reported[1])) if reported else str(error)[:300]
            kept = f"Step {max(steps)} is kept. " if (steps := self._steps()) else ""
            raise InputError(
                f"Cannot write a checkpoint into {self._folder}: {cause}. "
                f"{kept}Fix the cause, and run the same command again."
            ) from error
