"""Downloads and prepares KuaiRand (Gao et al., CIKM 2022; CC BY-SA 4.0)."""

import sys
from collections.abc import Sequence

from data_prep import recipe

MD5 = {
    "Pure": "0820331067a3784d9691136f772b35a7",
    "1K": "6b0b9c8222d67fcd4c676218edca3f1f",
    "27K": "3e3c799a24e2d23a4d2c757fbf9adf59",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = recipe.common_flags(__doc__)
    parser.add_argument("--edition", choices=list(MD5), default="Pure")
    parser.add_argument("--random", action="store_true", help="use the random-exposure log")
    flags = parser.parse_args(arguments)
    url = f"https://zenodo.org/records/10439422/files/KuaiRand-{flags.edition}.tar.gz"
    log = "log_random_*.csv" if flags.random else ""
    return recipe.run(flags, url, f"md5:{MD5[flags.edition]}", "kuairand", log)


if __name__ == "__main__":
    sys.exit(main())
