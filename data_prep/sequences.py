"""Downloads and prepares the Amazon sequences of S3-Rec (Zhou et al., CIKM 2020)."""

import sys
from collections.abc import Sequence

from data_prep import recipe

URL = "https://github.com/RUCAIBox/CIKM2020-S3Rec/archive/refs/heads/master.zip"
CATEGORIES = ("Beauty", "Sports_and_Outdoors", "Toys_and_Games")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = recipe.common_flags(__doc__)
    parser.add_argument("--category", choices=CATEGORIES, default="Beauty")
    flags = parser.parse_args(arguments)
    return recipe.run(flags, URL, None, "sequences", f"{flags.category}.txt")


if __name__ == "__main__":
    sys.exit(main())
