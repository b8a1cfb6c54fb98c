"""Versioned JSON manifests, written atomically."""

import json
import os
from pathlib import Path
from typing import Any

from morec_jax.errors import InputError


def check_version(version: int, max_version: int, name: object) -> None:
    if version > max_version:
        raise InputError(
            f"{name} has format version {version}, but this release reads up to {max_version}; "
            "upgrade morec-jax to open it."
        )


def read_manifest(path: Path, max_version: int) -> tuple[int, dict[str, Any]]:
    """The format version and the other entries."""
    try:
        manifest = json.loads(path.read_bytes())
        version = int(manifest.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    check_version(version, max_version, path)
    return version, manifest


def write_manifest(path: Path, version: int, manifest: dict[str, Any]) -> None:
    temporary_path = path.with_name(f"{path.name}.tmp")
    with temporary_path.open("w", encoding="utf-8") as file:
        print(json.dumps({"format_version": version, **manifest}, indent=2), file=file, flush=True)
        os.fsync(file.fileno())
    temporary_path.replace(path)
