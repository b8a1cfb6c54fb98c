"""Downloads and prepares the 5-core Amazon reviews of one category (McAuley et al., SIGIR 2015)."""

import sys
from collections.abc import Sequence

from data_prep import recipe

FOLDER = "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = recipe.common_flags(__doc__)
    parser.add_argument("--category", default="Musical_Instruments", help="such as Toys_and_Games")
    flags = parser.parse_args(arguments)
    return recipe.run(flags, f"{FOLDER}/reviews_{flags.category}_5.json.gz", None, "amazon", "")


if __name__ == "__main__":
    sys.exit(main())
