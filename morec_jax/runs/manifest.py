"""A run directory: its manifest, its copy of the data, and the values fitted on that data."""

import os
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np

from morec_jax.config import RunConfig
from morec_jax.data.log import Dataset
from morec_jax.data.manifests import read_manifest, write_manifest
from morec_jax.data.prepared import load_dataset
from morec_jax.data.splits import Split, cut_dataset, split_dataset
from morec_jax.errors import InputError, parse_path
from morec_jax.features.observations import ObservationBuilder
from morec_jax.features.statistics import DatasetStatistics
from morec_jax.registry import create_config
from morec_jax.runs import migrations
from morec_jax.runs.checkpoints import Checkpoints
from morec_jax.runs.fitted import load_tree

FORMAT_VERSION = 2
MANIFEST = "run.json"
FITTED = "fitted.npz"

type Stage = Literal["holdout", "refit"]


@dataclass(frozen=True)
class RetentionCalibration:
    """Converts the user's `retention_weight` to retention's share of the scalarized value."""

    max_coefficient: float = 0.0  # at weight 1; set by the evidence of retention attribution
    default_weight: float = 0.0  # set by `engagement_budget`


@dataclass(frozen=True)
class Run:
    """One model of a run directory, which holds no absolute path and so can be moved.

    The holdout model never trains on the validation and test splits, and is the one evaluated.
    The refit model, if there is one, trains on the whole log, and is the one served.
    """

    path: Path
    config: RunConfig
    data_fingerprint: str
    calibrations: dict[str, RetentionCalibration]  # by stage; "refit" only once it has finished
    is_finished: bool = False
    seen_window_v1: int | None = None  # set in a run that was started in format 1
    stage: Stage = "holdout"

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, directory: str | os.PathLike[str]) -> Self:
        """The served model of the run."""
        path = parse_path(directory, "run").absolute()
        if not (path / MANIFEST).is_file():
            raise InputError(f"{directory} is not a run directory: it has no {MANIFEST}.")
        version, manifest = read_manifest(path / MANIFEST, FORMAT_VERSION)
        try:
            manifest = migrations.migrate_manifest_v1(manifest) if version == 1 else manifest
            config, stored = create_config(**manifest.pop("settings")), manifest.pop("calibrations")
            calibrations = {stage: RetentionCalibration(**stored[stage]) for stage in stored}
            run = cls(path, config, calibrations=calibrations, **manifest)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path / MANIFEST} is damaged: {error}") from error
        return run.select_stage("refit" if "refit" in calibrations else "holdout")

    def write_manifest(self) -> None:
        manifest = asdict(self)
        del manifest["path"], manifest["stage"]
        manifest["settings"] = manifest.pop("config")
        write_manifest(self.path / MANIFEST, FORMAT_VERSION, manifest)

    def select_stage(self, stage: Stage) -> Self:
        return self if stage == self.stage else replace(self, stage=stage)

    def with_calibration(self, calibration: RetentionCalibration) -> Self:
        return replace(self, calibrations=self.calibrations | {self.stage: calibration})

    @property
    def calibration(self) -> RetentionCalibration:
        return self.calibrations.get(self.stage, RetentionCalibration())

    @property
    def model_directory(self) -> Path:
        """Holds this stage's fitted values and TensorBoard log."""
        return self.path / "refit" if self.stage == "refit" else self.path

    @property
    def checkpoint_directory(self) -> Path:
        """Every stage's weights are under `checkpoints/`."""
        return self.path / ("checkpoints/refit" if self.stage == "refit" else "checkpoints")

    @property
    def fitted_path(self) -> Path:
        return self.model_directory / FITTED

    @cached_property
    def dataset(self) -> Dataset:
        return load_dataset(self.path / "data")

    @cached_property
    def split(self) -> Split:
        if self.stage == "refit":
            end = np.asarray(self.dataset.events.user_offsets[1:])
            return cut_dataset(self.dataset, end, end)
        return split_dataset(self.dataset, self.config)

    @cached_property
    def builder(self) -> ObservationBuilder:
        if self.seen_window_v1 is None or self.stage == "refit":
            statistics = DatasetStatistics.from_tree(load_tree(self.fitted_path, "statistics"))
        else:
            training, window = self.split.training, self.seen_window_v1
            statistics = migrations.fit_statistics_v1(self.path, training, self.config, window)
        return ObservationBuilder.create(self.config, self.dataset, statistics)

    def list_steps(self) -> list[int]:
        """The steps whose checkpoints are kept, the best on validation first."""
        if not self.checkpoint_directory.is_dir():
            return []
        with Checkpoints(self.checkpoint_directory, read_only=True) as checkpoints:
            best = checkpoints.best
            return [] if best is None else [best, *sorted(set(checkpoints.steps) - {best})]

    def find_step(self, step: str | int) -> int | None:
        """The kept step that `best`, `latest` or a number names; None if the model has none."""
        named: dict[str, int | None] = {"best": None, "latest": None}
        if kept := self.list_steps():
            named = {"best": kept[0], "latest": max(kept), **{str(n): n for n in sorted(kept)}}
        if str(step) not in named:
            raise InputError(f"step must be one of {', '.join(named)} in this run, not {step!r}.")
        return named[str(step)]

    def open_checkpoint(self, step: str | int) -> tuple[Checkpoints, int]:
        """The run's checkpoints, for a `with` block, and the number of `step`."""
        if (number := self.find_step(step)) is None:
            raise InputError(
                f"{self.path} has no checkpoint yet. Run the same `morec train` again."
            )
        return Checkpoints(self.checkpoint_directory, read_only=True), number
