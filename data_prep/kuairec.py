"""Downloads and prepares KuaiRec (Gao et al., CIKM 2022; CC BY-SA 4.0)."""

import sys
from collections.abc import Sequence

from data_prep import recipe

URL = "https://zenodo.org/records/18164998/files/KuaiRec.zip"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = recipe.common_flags(__doc__)
    parser.add_argument("--matrix", choices=["big", "small"], default="big")
    flags = parser.parse_args(arguments)
    # No checksum is on record. Pooch prints the download's, which --checksum then pins.
    return recipe.run(flags, URL, None, "kuairec", f"{flags.matrix}_matrix.csv")


if __name__ == "__main__":
    sys.exit(main())
