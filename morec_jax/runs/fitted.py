"""Stores a tree of fitted values in one .npz file: its arrays, and JSON for the rest."""

import json
import os
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from morec_jax.errors import InputError

_TREE, _ARRAY = "tree", "__array__"


def save_tree(path: Path, tree: Any) -> None:
    """Atomic. A dataclass is stored as a dict of its fields."""
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if is_dataclass(value):
            return {spec.name: getattr(value, spec.name) for spec in fields(value)}
        if isinstance(value, np.generic):
            return value.item()
        arrays[key := f"array_{len(arrays)}"] = np.asarray(value)
        return {_ARRAY: key}

    arrays[_TREE] = np.array(json.dumps(tree, default=encode))
    temporary_path = path.with_name(f".{path.name}.tmp")
    with temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def load_tree(path: Path, name: str) -> Any:
    """The entry `name` of the stored tree. Sequences are returned as tuples."""

    def decode(value: Any) -> Any:
        if isinstance(value, dict):
            return (
                arrays[value[_ARRAY]]
                if _ARRAY in value
                else {k: decode(v) for k, v in value.items()}
            )
        return tuple(map(decode, value)) if isinstance(value, list) else value

    try:
        with np.load(path) as arrays:
            return decode(json.loads(arrays[_TREE].item())[name])
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (OSError, ValueError, EOFError, KeyError, BadZipFile) as error:
        raise InputError(f"{path} is damaged: {error}") from None
