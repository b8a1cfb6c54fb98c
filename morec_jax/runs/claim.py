"""Who may write a run folder, and what a start that failed leaves in it."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from morec_jax.data.prepared import SCRATCH_PREFIX, is_prepared
from morec_jax.errors import InputError
from morec_jax.runs.manifest import WORD_VECTORS

LOCK = ".lock"
PROVISIONAL = ".provisional"  # `data` was made by a start that has not become a run yet


@contextmanager
def claimed(path: Path, manifest: Path, source: object) -> Iterator[None]:
    """Holds the only right to write a folder that is new, or already a run of the log `source`."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        ours = {"data", f"{manifest.name}.tmp", WORD_VECTORS if is_prepared(path / "data") else ""}
        foreign = [p for p in path.iterdir() if p.name not in ours and not p.name.startswith(".")]
        if foreign and not manifest.exists():
            raise InputError(f"{path} holds other files ({foreign[0].name}). Choose another --out.")
        with FileLock(path / LOCK, timeout=0):
            if not manifest.exists():
                _clear_failed_start(path, source)
            if manifest.exists() or (path / PROVISIONAL).exists():
                for scratch in path.glob(f"{SCRATCH_PREFIX}*"):
                    shutil.rmtree(scratch)
            yield
    except Timeout:
        raise InputError(f"Another process is training in {path}.") from None
    except OSError as error:
        raise InputError(
            f"Cannot write {error.filename or path}: {error.strerror or error}."
        ) from error


def _clear_failed_start(path: Path, source: object) -> None:
    """A `data` folder that the user put there, or now asks to train on, stays."""
    data, marker = path / "data", path / PROVISIONAL
    (path / WORD_VECTORS).unlink(missing_ok=True)
    is_source = (
        isinstance(source, str | Path) and Path(source).expanduser().resolve() == data.resolve()
    )
    if marker.exists() and is_prepared(data) and not is_source:
        data.replace(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=path))  # gone in one step
    if not data.exists():
        marker.touch()
