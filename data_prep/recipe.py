"""What the recipes share: their flags, a checked download, and the call to the library."""

import argparse
import logging
import sys
import tarfile
import zipfile
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import pooch

from morec_jax.data.options import DataOptions
from morec_jax.data.prepare import prepare
from morec_jax.errors import InputError, MorecError

# Section 4.1 of the DRL-MOREC paper.
PAPER_FILTERS: dict[str, Any] = {
    "min_user_events": 10,
    "long_video_minutes": 20,
    "fill_user_features": True,
}


FILTERS = ("city", "start_date", "end_date", "k_core")
ARCHIVE_ERRORS = (OSError, ValueError, EOFError, tarfile.TarError, zipfile.BadZipFile)


def prepare_flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", required=True, help="folder for the prepared log")
    parser.add_argument("--cache", default=pooch.os_cache("morec-jax"), help="folder for downloads")
    for spec in fields(DataOptions):
        if spec.name in FILTERS:
            kind, text = type(spec.default), spec.metadata["help"]
            parser.add_argument(f"--{spec.name}", type=kind, default=spec.default, help=text)
    parser.add_argument(
        "--paper_filters",
        action="store_true",
        help="drop users with under 10 events, mark videos over 20 minutes, fill user features",
    )
    return parser


def common_flags(description: str | None) -> argparse.ArgumentParser:
    """The flags of a recipe that downloads."""
    parser = prepare_flags(description)
    parser.add_argument("--url", help="address of a mirror of the archive")
    parser.add_argument("--checksum", help="the archive's checksum, as md5:HEX or sha256:HEX")
    return parser


def download(url: str, checksum: str | None, cache: Path) -> Path:
    """The unpacked archive's folder, or a single log. A cached download is checked and reused."""
    # Zenodo answers 403 to the default User-Agent of requests.
    downloader = pooch.HTTPDownloader(headers={"User-Agent": "morec-jax"})
    is_http = url.startswith(("http://", "https://"))
    retrieve = partial(
        pooch.retrieve, url, checksum, path=cache, downloader=downloader if is_http else None
    )
    if url.endswith(".json.gz"):
        return Path(retrieve())
    files = retrieve(processor=_unpacker(url))
    if not files:
        raise InputError(f"{url} is an empty archive.")
    return cache / Path(files[0]).relative_to(cache).parts[0]


def run(flags: argparse.Namespace, url: str, checksum: str | None, format: str, log: str) -> int:
    """Downloads and prepares; returns the exit status. `log` names one file to use, or is empty."""
    url, cache = flags.url or url, Path(flags.cache).expanduser().resolve()
    try:
        data = download(url, flags.checksum or checksum, cache)
    except ARCHIVE_ERRORS as error:
        print(f"Cannot fetch {url}: {error}", file=sys.stderr)
        return 1
    if log:
        data = next(data.rglob(log), data / log)
    return run_prepare(flags, data, format)


def run_prepare(flags: argparse.Namespace, data: Path, format: str) -> int:
    """Prepares local files; returns the exit status."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("morec_jax").setLevel(logging.INFO)
    options = {name: getattr(flags, name) for name in FILTERS}
    if flags.paper_filters:
        options |= PAPER_FILTERS
    try:
        prepare(data, out=flags.out, format=format, **options)
    except MorecError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _unpacker(url: str) -> Any:
    return pooch.Unzip() if ".zip" in url.rpartition("/")[2] else pooch.Untar()
