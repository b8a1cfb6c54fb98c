"""A prepared log on disk: one .npy file per array, and JSON for the rest."""

import functools
import hashlib
import json
import mmap
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import IO, Any

import numpy as np

from morec_jax.data.log import ABSENT_ROWS, Dataset, Entities, EventLog
from morec_jax.data.manifests import read_manifest, write_manifest
from morec_jax.data.options import DataOptions
from morec_jax.errors import InputError, parse_path

FORMAT_VERSION = 2  # adds event types and value columns to version 1
MANIFEST = "prepared.json"
SCRATCH_PREFIX = ".morec-"  # of temporary folders, which only a kill leaves behind
CHUNK = 1 << 22  # values handled at a time
_CACHED_CRC_BYTES = 1 << 26  # a process computes the CRC of a larger file only once
_OPTIONAL_TEXTS = ("words", "event_types", "value_names", "retired_item_ids")

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class PreparedDataset(Dataset):
    """A dataset that remembers how it was read, so that later events are read the same way."""

    options: DataOptions


def options_of(dataset: Dataset) -> DataOptions:
    """The options that made `dataset`, or those that its fields imply."""
    if isinstance(dataset, PreparedDataset):
        return dataset.options
    hours, minutes = divmod(abs(dataset.utc_offset_ms) // 60_000, 60)
    return DataOptions(
        timezone=f"UTC{'-' if dataset.utc_offset_ms < 0 else '+'}{hours}:{minutes:02}",
        value_columns=",".join(dataset.value_names),
        session_gap_minutes=dataset.session_gap_ms / 60_000,
    )


def is_prepared(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and (parse_path(path) / MANIFEST).is_file()


def fingerprint(dataset: Dataset) -> str:
    """A hash of everything in `dataset` except its `fingerprint` field and its options."""
    digest = hashlib.sha256(json.dumps([_scalars(dataset), _texts(dataset)]).encode())
    for name, array in _arrays(dataset).items():
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        for chunk in chunks(array):
            digest.update(np.ascontiguousarray(chunk).data)
    return digest.hexdigest()[:32]


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """`array` in slices. A mapped file's pages are given back, so a pass takes little memory."""
    rows = CHUNK // max(1, array[:1].size)
    for start in range(0, len(array), rows):
        yield array[start : start + rows]
        read_only_map = isinstance(array.base, mmap.mmap) and not array.flags.writeable
        if read_only_map and hasattr(mmap, "MADV_DONTNEED"):
            array.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]


def check_destination(folder: Folder) -> None:
    """Refuses a path that holds anything but a prepared log."""
    path = parse_path(folder)
    if path.exists() and not is_prepared(path) and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{folder} exists and is not a prepared log. Choose another --out.")


def save_dataset(dataset: Dataset, folder: Folder, source: Path | None = None) -> None:
    """Writes the whole folder or nothing. Keeps an equal log that is there; refuses any other.

    `source` is the prepared folder that `dataset` was opened from, whose files can be shared.
    """
    path = parse_path(folder).resolve()
    try:
        check_destination(folder)
        if not is_prepared(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=path.parent) as scratch:
                if source is None or not _link(source, Path(scratch, "log")):
                    _write(dataset, Path(scratch, "log"))
                Path(scratch, "log").rename(path)
    except OSError as error:
        if not is_prepared(path):  # else another process got there first
            raise InputError(f"Cannot write {folder}: {error.strerror or error}.") from None
    with _undamaged(path / MANIFEST):
        if read_manifest(path / MANIFEST, FORMAT_VERSION)[1]["fingerprint"] != dataset.fingerprint:
            changes = "; ".join(_differences(load_dataset(path), dataset))
            raise InputError(
                f"{folder} holds a different prepared log: {changes}. Choose another --out."
            )


def load_dataset(folder: Folder) -> PreparedDataset:
    """Opens a prepared log with its arrays memory-mapped and read-only."""
    path = parse_path(folder)
    if path.is_dir() and not os.access(path, os.X_OK):
        raise InputError(f"Cannot read {folder}: Permission denied.")
    if not is_prepared(path):
        raise InputError(f"{folder} is not a prepared log: it has no {MANIFEST}.")
    with _undamaged(path / MANIFEST):
        manifest = read_manifest(path / MANIFEST, FORMAT_VERSION)[1]
        stored = {
            Path(name).stem: _read(path / Path(name).name, expected)
            for name, expected in manifest["files"].items()
        }
        for name, (dtype, shape, value) in manifest["constants"].items():
            stored[name] = np.broadcast_to(np.frombuffer(bytes.fromhex(value), dtype)[0], shape)

        def entities(table: str) -> Entities:
            texts = stored["texts"][table]
            return Entities(
                ids=np.array(texts["ids"], object) if "ids" in texts else stored[f"{table}.ids"],
                tokens=stored[f"{table}.tokens"],
                vocabulary=tuple((column, value) for column, value in texts["vocabulary"]),
                tags=stored[f"{table}.tags"],
                tag_names=tuple(texts["tag_names"]),
            )

        columns = {f.name: stored.get(f"events.{f.name}") for f in fields(EventLog)}
        dataset = PreparedDataset(
            events=EventLog(**{name: c for name, c in columns.items() if c is not None}),
            items=entities("items"),
            users=entities("users"),
            item_duration_seconds=stored["item_duration_seconds"],
            feedback=tuple(manifest["feedback"]),
            utc_offset_ms=manifest["utc_offset_ms"],
            session_gap_ms=manifest["session_gap_ms"],
            fingerprint=manifest["fingerprint"],
            **{name: tuple(stored["texts"].get(name, ())) for name in _OPTIONAL_TEXTS},
            has_request_ids=manifest.get("has_request_ids", False),
            has_sparse_request_ids=manifest.get("has_sparse_request_ids", False),
            options=DataOptions(**manifest["options"]),
        )
    # Format 1 has no CRC for a file above 64 MiB.
    if not all("crc32" in expected for expected in manifest["files"].values()):
        with _undamaged(path):
            if fingerprint(dataset) != dataset.fingerprint:
                raise ValueError("its arrays have changed since they were written")
    return dataset


def write_header(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> None:
    """An .npy header. NumPy pads it, so it can be written again once the length is known."""
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _scalars(dataset: Dataset) -> dict[str, Any]:
    return {
        "feedback": dataset.feedback,
        "utc_offset_ms": int(dataset.utc_offset_ms),
        "session_gap_ms": int(dataset.session_gap_ms),
    }


def _texts(dataset: Dataset) -> dict[str, Any]:
    texts: dict[str, Any] = {
        name: getattr(dataset, name) for name in _OPTIONAL_TEXTS if getattr(dataset, name)
    }
    for name, table in (("items", dataset.items), ("users", dataset.users)):
        texts[name] = {"vocabulary": table.vocabulary, "tag_names": table.tag_names}
        if table.ids.dtype.kind not in "iu":
            texts[name]["ids"] = table.ids.tolist()
    return texts


def _arrays(dataset: Dataset) -> dict[str, np.ndarray]:
    arrays = {f"events.{f.name}": getattr(dataset.events, f.name) for f in fields(EventLog)}
    for (
        name,
        absent_row,
    ) in ABSENT_ROWS.items():  # so that a log without them keeps its files and fingerprint
        column = arrays[f"events.{name}"]
        is_constant = not any(column.strides)
        if not column.size or (is_constant and np.array_equal(column[0], absent_row, True)):
            del arrays[f"events.{name}"]
    for name, table in (("items", dataset.items), ("users", dataset.users)):
        arrays |= {f"{name}.tokens": table.tokens, f"{name}.tags": table.tags}
        if table.ids.dtype.kind in "iu":
            arrays[f"{name}.ids"] = table.ids
    return arrays | {"item_duration_seconds": dataset.item_duration_seconds}


def _differences(old: Dataset, new: Dataset) -> list[str]:
    """Its options and sizes or, if those are the same, the columns that differ."""

    def facts(dataset: Dataset) -> dict[str, Any]:
        sizes = {name: f"{len(getattr(dataset, name)):,}" for name in ("events", "users", "items")}
        options = asdict(options_of(dataset))
        return sizes | {f"--{name}": repr(options[name]) for name in options if name != "memory_gb"}

    before, after = facts(old), facts(new)
    if changes := [f"{n} was {before[n]}, not {after[n]}" for n in after if before[n] != after[n]]:
        return changes
    was, now = ({name: _crc(a) for name, a in _arrays(log).items()} for log in (old, new))
    columns = [name for name in was | now if was.get(name) != now.get(name)]
    return [f"it has other values in {', '.join(columns) or 'its ids, features or words'}"]


def _crc(array: np.ndarray) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(chunk).data) for chunk in chunks(array)]


def _link(source: Path, folder: Path) -> bool:
    """Hard links take no time or space, and outlive `source`. Not every file system has them."""
    folder.mkdir()
    try:
        for name in (*read_manifest(source / MANIFEST, FORMAT_VERSION)[1]["files"], MANIFEST):
            os.link((source / Path(name).name).resolve(), folder / Path(name).name)
    except OSError:
        shutil.rmtree(folder)
    return folder.exists()


def _write(dataset: Dataset, folder: Path) -> None:
    folder.mkdir()
    constants = {}
    for name, array in _arrays(dataset).items():
        if array.size and not any(array.strides):
            constants[name] = (array.dtype.str, array.shape, array.flat[:1].tobytes().hex())
            continue
        with _durable(folder / f"{name}.npy") as file:
            write_header(file, array.dtype, array.shape)
            for chunk in chunks(array):
                file.write(np.ascontiguousarray(chunk).data)
    with _durable(folder / "texts.json") as file:
        file.write(json.dumps(_texts(dataset)).encode())
    manifest = {
        "fingerprint": dataset.fingerprint,
        **_scalars(dataset),
        "options": asdict(options_of(dataset)),
        "has_request_ids": dataset.has_request_ids,
        "has_sparse_request_ids": dataset.has_sparse_request_ids,
        "constants": constants,
        "files": {path.name: _measure(path) for path in sorted(folder.iterdir())},
    }
    write_manifest(folder / MANIFEST, FORMAT_VERSION, manifest)


@contextmanager
def _durable(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _measure(path: Path) -> dict[str, int]:
    status = path.stat()
    if status.st_size <= _CACHED_CRC_BYTES:
        return {"bytes": status.st_size, "crc32": zlib.crc32(path.read_bytes())}
    version = status.st_ino, status.st_size, status.st_mtime_ns
    return {"bytes": status.st_size, "crc32": _compute_file_crc(path.resolve(), version)}


@functools.lru_cache(maxsize=256)
def _compute_file_crc(path: Path, version: tuple[int, ...]) -> int:
    """The CRC-32 of `path`. `version` only keys the cache."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(CHUNK):
            crc = zlib.crc32(block, crc)
    return crc


def _read(path: Path, expected: dict[str, int]) -> Any:
    with _undamaged(path):
        if not expected.items() <= _measure(path).items():
            raise ValueError("it has changed since it was written")
        if path.suffix == ".json":
            return json.loads(path.read_bytes())
        return np.load(path, mmap_mode="r", allow_pickle=False)


@contextmanager
def _undamaged(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise InputError(f"Cannot read {path}: {cause}.") from None
        raise InputError(
            f"{path} is damaged ({cause}). Delete the folder and prepare the log again."
        ) from None
