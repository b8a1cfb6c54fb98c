"""Checkpoints under unusual paths, and without read permission."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

from morec_jax.errors import InputError, MorecError
from morec_jax.runs.checkpoints import Checkpoints


def save_steps(directory, steps):
    with Checkpoints(directory) as checkpoints:
        for step in steps:
            checkpoints.save(step, {"policy": {"table": np.full(3, step)}}, merit=step)


@pytest.mark.parametrize("name", ["widths=[32,64]", "a**b?", "50%20#1|x", "é b=1,2"])
def test_checkpoint_under_special_characters_restores(name, tmp_path):
    (tmp_path / name).mkdir()
    directory = tmp_path / name / "checkpoints"
    save_steps(directory, [1, 2, 3])
    with Checkpoints(directory, read_only=True) as checkpoints:
        assert checkpoints.steps == [2, 3]
        assert checkpoints.restore(3, "policy")["table"].tolist() == [3, 3, 3]
    with Checkpoints(directory.rename(tmp_path / "moved"), read_only=True) as checkpoints:
        assert checkpoints.restore(2, "policy")["table"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("error_number", [errno.EACCES, errno.EIO])
def test_unreadable_file_is_not_reported_as_damaged(error_number, tmp_path, monkeypatch):
    """The error is injected, because file modes do not restrict root."""
    save_steps(tmp_path, [1])

    def fail(*_, **__):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(Path, "open", fail)
    monkeypatch.setattr(Path, "read_bytes", fail)
    with pytest.raises(MorecError, match=f"Cannot read .*{os.strerror(error_number)}") as raised:
        Checkpoints(tmp_path, read_only=True)
    assert not isinstance(raised.value, InputError)


def test_holdout_checkpoints_ignore_and_keep_the_refit_directory(tmp_path):
    parts = {"policy": {"weights": np.arange(3)}}
    for directory, steps in ((tmp_path / "refit", [9]), (tmp_path, [1, 2, 3, 4])):
        with Checkpoints(directory) as checkpoints:
            for step in steps:
                checkpoints.save(step, parts, merit=step)
    with Checkpoints(tmp_path) as holdout, Checkpoints(tmp_path / "refit") as refit:
        assert (holdout.steps, refit.steps) == ([3, 4], [9])
        np.testing.assert_array_equal(refit.restore(9, "policy")["weights"], [0, 1, 2])
