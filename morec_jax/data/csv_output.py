"""Escaping for CSV cells that a spreadsheet would evaluate as formulas."""

import re
from typing import Any

_FORMULA_PREFIX = re.compile(r"\s*[-+=@]")
# Signed numbers and base64url ids, such as `-9e1_Qu`, cannot call a function or start a program.
_SIGNED_TOKEN = re.compile(r"[-+](?:[\w.-]*|[\d.]+[eE]\+\d+)")


def escape_formula(cell: Any) -> Any:
    """Returns `cell` with a leading `'` if it is text that starts a formula, else unchanged."""
    if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) and not _SIGNED_TOKEN.fullmatch(cell):
        return f"'{cell}"
    return cell
