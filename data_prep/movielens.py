"""Downloads and prepares MovieLens (GroupLens). The archive's README gives its terms of use."""

import sys
from collections.abc import Sequence

from data_prep import recipe

EDITIONS = ("100k", "1m", "10m", "20m", "25m", "32m", "latest-small")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = recipe.common_flags(__doc__)
    parser.add_argument("--edition", choices=EDITIONS, default="100k")
    flags = parser.parse_args(arguments)
    url = f"https://files.grouplens.org/datasets/movielens/ml-{flags.edition}.zip"
    return recipe.run(flags, url, None, "movielens", "")


if __name__ == "__main__":
    sys.exit(main())
