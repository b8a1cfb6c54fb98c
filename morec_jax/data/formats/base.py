"""What a format declares: where its files are, and what its columns mean."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from morec_jax.data.readers.sources import Source, Table, TextFile, open_text
from morec_jax.errors import InputError


@dataclass(frozen=True)
class Layout:
    """The columns of one table. Apart from the values of `names`, all names are ours."""

    names: Mapping[str, str] = field(default_factory=dict)  # our name -> the format's
    # SQL applied to the number in the format's column, such as "{} / 1000".
    convert: Mapping[str, str] = field(default_factory=dict)
    features: tuple[str, ...] | None = None  # the columns that become features; None for all
    categorical: tuple[str, ...] = ()  # features whose numbers are codes
    missing: tuple[str, ...] = ()  # texts that stand for a missing feature
    read: Callable[[TextFile], Source] = open_text
    keeps_row_order: bool = False  # among a user's rows at one time


@dataclass(frozen=True)
class Tables:
    events: Table | Sequence[Path]
    items: Table | Sequence[Path] | None = None
    users: Table | Sequence[Path] | None = None
    tips: Path | None = None


@dataclass(frozen=True)
class Format:
    find: Callable[[Path], Tables]  # from --data, which exists, to its tables
    events: Layout = Layout()
    items: Layout = Layout()
    users: Layout = Layout()
    tips: Layout = Layout()
    timezone: str = "UTC"
    drops_untimed_rows: bool = False  # the publisher's files hold rows without a time
    logged_items_only: bool = False  # the item table covers far more than the log


FORMAT = Format(find=Tables)  # --format=events


def find_logs(path: Path, pattern: str) -> list[Path]:
    """The file `path`, or the matches in the one folder at or under it that holds any."""
    if not path.is_dir():
        return [path]
    logs = sorted(path.rglob(pattern))
    folders = sorted({str(log.parent) for log in logs})
    if not folders:
        raise InputError(f"{path} holds no file named {pattern}. Check --data and --format.")
    if len(folders) > 1:
        raise InputError(f"{path} holds several data sets. Choose one of {', '.join(folders)}.")
    return logs


def find_log(path: Path, *patterns: str) -> Path:
    """The file `path`, or the one match under it."""
    if not path.is_dir():
        return path
    found = {log for pattern in patterns for log in path.rglob(pattern)}
    logs = sorted(log for log in found if log.is_file() and not log.name.startswith("."))
    if not logs:
        names = " or ".join(patterns)
        raise InputError(f"{path} holds no file named {names}. Check --data and --format.")
    if len(logs) > 1:
        raise InputError(f"{path} holds several logs. Choose one of {', '.join(map(str, logs))}.")
    return logs[0]


def beside(log: Path, *names: str) -> Path | None:
    """The first of `names` that is in the log's folder, plain or gzipped."""
    paths = (log.with_name(name + ending) for name in names for ending in ("", ".gz"))
    return next(filter(Path.is_file, paths), None)
