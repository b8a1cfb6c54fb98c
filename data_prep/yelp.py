"""Prepares the Yelp Open Dataset, which you download yourself under Yelp's terms."""

import shutil
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from data_prep import recipe

FILES = tuple(f"yelp_academic_dataset_{name}.json" for name in ("review", "business", "tip"))


def unpack(archive: Path, folder: Path) -> None:
    """Copies the files that we read out of Yelp's tar, or out of the zip that holds it."""
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(archive.open("rb"))
        if archive.suffix.lower() == ".zip":
            outer = stack.enter_context(zipfile.ZipFile(stream))
            tars = [entry for entry in outer.infolist() if entry.filename.endswith(".tar")]
            if not tars:
                raise ValueError("it holds no .tar file.")
            stream = stack.enter_context(outer.open(max(tars, key=lambda entry: entry.file_size)))
        tar = stack.enter_context(tarfile.open(fileobj=stream, mode="r|*"))
        for member in tar:
            name = Path(member.name).name
            if name in FILES and member.isfile() and (content := tar.extractfile(member)):
                with (folder / name).open("wb") as out:
                    shutil.copyfileobj(content, out)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = recipe.prepare_flags(__doc__)
    parser.add_argument("--archive", required=True, help="the zip or tar that Yelp gave you")
    flags = parser.parse_args(arguments)
    archive, cache = Path(flags.archive).expanduser(), Path(flags.cache).expanduser()
    with ExitStack() as stack:
        try:
            cache.mkdir(parents=True, exist_ok=True)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=cache)))
            unpack(archive, folder)
        except recipe.ARCHIVE_ERRORS as error:
            print(f"Cannot unpack {archive}: {error}", file=sys.stderr)
            return 1
        return recipe.run_prepare(flags, folder, "yelp")


if __name__ == "__main__":
    sys.exit(main())
