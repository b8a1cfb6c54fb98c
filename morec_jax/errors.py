"""Errors with a message for the user; the command line prints them without a traceback."""

import os
import re
from pathlib import Path

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # `Path` turns `gs://bucket` into `gs:/bucket`


class MorecError(Exception):
    """Base of every expected failure."""


class InputError(MorecError, ValueError):
    """A file, frame, setting or run folder cannot be used as given."""


class DivergenceError(MorecError):
    """Training met a non-finite loss or a runaway value estimate."""


def parse_path(value: object, name: str = "The argument") -> Path:
    """Returns the user's argument `name` as a local path, with `~` expanded."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str):
        raise InputError(f"{name} must be a path, got {type(value).__name__}.")
    if not text or "\0" in text:
        raise InputError(f"{name} must be a path, got {text!r}.")
    if _URL.match(text):
        raise InputError(
            f"{name} must be a local path, got the URL {text!r}. Mount remote storage to use it."
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111  (`Path` raises on `~name`)
