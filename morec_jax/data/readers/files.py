"""Finds the files of a table, and rejects paths and contents that no reader supports."""

import gzip
import logging
import re
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from morec_jax.errors import InputError

logger = logging.getLogger("morec_jax")

MAX_LINE_BYTES = 2_000_000
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")
_DATA_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES, *PARQUET_SUFFIXES)
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst")
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e).*|.*\.(md|pdf)|thumbs\.db|desktop\.ini", re.I)
# Table formats that keep deleted rows on disk, each with a glob pattern for its metadata.
_TABLE_METADATA = {
    "Delta Lake": "_delta_log",
    "Iceberg": "metadata/*.metadata.json",
    "Hudi": ".hoodie",
}
_SIGNATURES = {
    "a tar archive": rb".{257}ustar(\x00|  \x00)",
    "a zip archive or a spreadsheet": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "a gzip archive, but its name lacks .gz": rb"\x1f\x8b",
    "a bzip2, xz, zstd or 7z archive": rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf",
    "Parquet, but its name lacks .parquet": rb"PAR1\x15",
    "an Arrow, Avro, ORC, SQLite or pickle file": (
        rb"ARROW1\x00|Obj\x01|ORC[\x00-\x1f]|SQLite format 3\x00|\x80[\x02-\x05]"
    ),
}
_CONVERSION_ADVICE = "Unpack it, or save it as CSV, Parquet or JSON Lines."


def list_files(path: Path) -> list[Path]:
    """The file `path`, or every data file under the directory, following symbolic links."""
    try:
        path.stat()
        if path.is_file():
            return [path]
        if not path.is_dir():
            raise InputError(f"{path} is a pipe or a device. Save the data to a file first.")
        for parent in path.resolve().parents:
            _reject_table_format(parent)
        files = _list_directory(path, set())
    except FileNotFoundError as error:
        raise InputError(f"{error.filename}: no such file or folder.") from None
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not files:
        raise InputError(f"{path} holds no CSV, Parquet or JSON Lines file.")
    return files


def _list_directory(directory: Path, visited: set[Path]) -> list[Path]:
    if directory.resolve() in visited:
        return []
    visited.add(directory.resolve())
    _reject_table_format(directory)
    files = []
    for path in sorted(directory.iterdir()):
        if path.name[0] in "._" and not (path.is_dir() and "=" in path.name):
            continue
        if path.is_dir():
            files += _list_directory(path, visited)
        elif _DOCUMENTATION.fullmatch(path.name):
            logger.info("Skipped %s: it is not a data file.", path)
        elif get_suffix(path) in _DATA_SUFFIXES:
            files.append(path)
        else:
            raise InputError(
                f"{path} may hold rows, but its name does not end in {', '.join(_DATA_SUFFIXES)}. "
                "Add the extension, or start the name with _ to skip the file."
            )
    return files


def _reject_table_format(directory: Path) -> None:
    for name, pattern in _TABLE_METADATA.items():
        if any(directory.glob(pattern)):
            raise InputError(
                f"{directory} is a table in {name} format, whose files include deleted rows. "
                "Export the current version as Parquet."
            )


def parse_partitions(file: Path, root: Path) -> dict[str, str]:
    """The Hive partitions (directories named column=value) between `root` and `file`."""
    pairs = (name.split("=", 1) for name in file.relative_to(root).parts[:-1] if "=" in name)
    return {
        unquote(column): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for column, value in pairs
    }


def get_suffix(path: Path) -> str:
    """The lower-case suffix that precedes any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_file(path: Path, mode: str = "rt", **options: Any) -> IO[Any]:
    """`open` for a plain or gzipped file; text is UTF-8 unless `encoding` is given."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **({"encoding": "utf-8-sig"} if mode == "rt" else {}) | options)


def check_is_text(path: Path) -> None:
    """Raises InputError if the suffix or the first bytes of `path` are of a binary format."""
    if get_suffix(path) in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path} is an archive or a spreadsheet. {_CONVERSION_ADVICE}")
    with open_file(path, "rb") as file:
        start = file.read(512)
    for description, signature in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            raise InputError(f"{path} is {description}. {_CONVERSION_ADVICE}")


def check_line_lengths(path: Path, name: str) -> None:
    """Enforces MAX_LINE_BYTES: DuckDB silently drops a line that exceeds its whole buffer."""
    line_number, line_bytes = 1, 0
    with open_file(path, "rb") as file:
        while block := file.read(MAX_LINE_BYTES // 2):
            newline = b"\n" if b"\n" in block else b"\r"
            if line_bytes + len(block.partition(newline)[0]) > MAX_LINE_BYTES:
                raise InputError(
                    f"{name}, line {line_number}: a line may have at most {MAX_LINE_BYTES:,} bytes."
                )
            line_number += block.count(newline)
            last_end = block.rfind(newline)
            line_bytes = len(block) - last_end - 1 + (line_bytes if last_end < 0 else 0)
