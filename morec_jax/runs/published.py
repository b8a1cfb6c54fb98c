"""Fine-tuned models: a directory for each, which appears whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from morec_jax.data.manifests import read_manifest, write_manifest
from morec_jax.data.store.database import FORMAT_VERSION
from morec_jax.data.store.event_store import ONLINE_DIRECTORY, EventStore
from morec_jax.data.store.migrations import compute_run_id
from morec_jax.data.store.snapshots import read_snapshot
from morec_jax.errors import InputError
from morec_jax.runs.checkpoints import Checkpoints
from morec_jax.runs.manifest import Run

KEPT = 5
MANIFEST, DRAFT, WITHDRAWN = "model.json", ".draft", ".withdrawn"
ROLLBACKS = "rollbacks.json"


@dataclass(frozen=True)
class Progress:
    """What a model has learned from. It is published together with the model."""

    offset: int = 0  # of the stream; an event that is changed after it is new again
    events: int = 0  # distinct events before that offset
    item_rows: int = 0  # of the grown tables
    user_rows: int = 0


@dataclass(frozen=True)
class Rollback:
    """Events with `start_count` < arrival <= `end_count` are never fine-tuned on again."""

    start_count: int  # what the restored model had read
    end_count: int  # what the store held
    offset: int  # of the stream at that time


class Models:
    """A model is named by its step. The current one is the latest that was not withdrawn, or else
    the run's offline checkpoint, which is only ever read."""

    def __init__(self, run: Run, store: EventStore) -> None:
        self._run, self._store, self._directory = run, store, run.path / ONLINE_DIRECTORY / "models"
        self._directory.parent.mkdir(mode=0o700, exist_ok=True)
        self._directory.mkdir(exist_ok=True)
        self._lock = FileLock(self._directory / ".lock")
        self._owners = {"run_id": compute_run_id(run.path), "store_id": store.id}
        # The step that validation selected also names the refit, which trains for more steps.
        self.offline_step = run.select_stage("holdout").find_step("best") or 0
        self.snapshot = read_snapshot(store.path, run.dataset)

    @property
    def current(self) -> int:
        names = (path.name for path in self._directory.iterdir())
        return max(map(int, filter(str.isdecimal, names)), default=self.offline_step)

    @property
    def highest(self) -> int:
        """The last step that was ever published."""
        return max(map(_step_of, self._directory.glob("[0-9]*")), default=self.offline_step)

    def progress(self, step: int) -> Progress:
        if step == self.offline_step:
            return Progress(self.snapshot.offset, self.snapshot.event_count)
        path = self._directory / str(step) / MANIFEST
        manifest = read_manifest(path, FORMAT_VERSION)[1]
        # Its table rows and its offset are those of one run and one store.
        for name, owner in (("run_id", "run"), ("store_id", "event store")):
            if manifest.pop(name, None) != self._owners[name]:
                raise InputError(
                    f"The fine-tuned model {path.parent} belongs to another {owner}. Delete "
                    f"{self._directory} to start from this run's offline model; events are kept."
                )
        return Progress(**manifest)

    def list_rollbacks(self) -> list[Rollback]:
        """This store's rollbacks, the earliest first."""
        path = self._directory / ROLLBACKS
        manifest = read_manifest(path, FORMAT_VERSION)[1] if path.exists() else {}
        is_own = self._owners.items() <= manifest.items()
        return [Rollback(**entry) for entry in manifest["rollbacks"]] if is_own else []

    def publish(self, step: int, parts: dict[str, Any], progress: Progress, parent: int) -> bool:
        """Publishes nothing if `parent`, which it was trained from, was withdrawn meanwhile."""
        draft = self._directory / DRAFT
        shutil.rmtree(draft, ignore_errors=True)
        with Checkpoints(draft) as checkpoints:
            checkpoints.save(step, parts, merit=0.0)
        write_manifest(draft / MANIFEST, FORMAT_VERSION, asdict(progress) | self._owners)
        with self._lock:
            if self.current != parent:
                return False
            draft.rename(self._directory / str(step))
            withdrawn = list(self._directory.glob(f"*{WITHDRAWN}"))
            kept = sorted(set(self._directory.glob("[0-9]*")) - set(withdrawn), key=_step_of)
            for old in (*withdrawn, *kept[:-KEPT]):
                shutil.rmtree(old.rename(draft))
        return True

    def withdraw(self, step: int) -> None:
        """Withdraws a model and any trained from it, for the server and the trainer alike."""
        if step == self.offline_step:
            raise InputError("The offline model is being served; there is none before it.")
        with self._lock:
            # Recorded first, so that a trainer which sees the restored model also sees this.
            names = filter(str.isdecimal, (path.name for path in self._directory.iterdir()))
            restored = max((n for n in map(int, names) if n < step), default=self.offline_step)
            index = self._store.index
            rollback = Rollback(self.progress(restored).events, index.event_count, index.offset)
            manifest = {"rollbacks": list(map(asdict, [*self.list_rollbacks(), rollback]))}
            write_manifest(self._directory / ROLLBACKS, FORMAT_VERSION, manifest | self._owners)
            while (latest := self.current) >= step:
                (self._directory / str(latest)).rename(self._directory / f"{latest}{WITHDRAWN}")

    @contextmanager
    def open_checkpoint(self, step: int) -> Iterator[tuple[Checkpoints, int]]:
        """The checkpoints that hold the model `step`, and its step among them."""
        if step == self.offline_step:
            checkpoints, checkpoint_step = self._run.open_checkpoint("best")
            with checkpoints:
                yield checkpoints, checkpoint_step
            return
        directory = self._directory / str(step)
        self.progress(step)  # checks the format and the owners
        try:
            with Checkpoints(directory, read_only=True) as checkpoints:
                yield checkpoints, step
        except InputError as error:
            raise InputError(
                f"The fine-tuned model {directory} is damaged. Delete that directory to go back "
                "to the one before; the feedback is kept."
            ) from error


def _step_of(path: Path) -> int:
    return int(path.name.removesuffix(WITHDRAWN))
