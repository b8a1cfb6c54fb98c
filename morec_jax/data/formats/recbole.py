"""RecBole's atomic files: NAME.inter, NAME.item and NAME.user, with headers such as age:token."""

import logging
from dataclasses import replace
from pathlib import Path

from morec_jax.data.formats.base import Format, Layout, Tables, beside, find_log
from morec_jax.data.options import plain_name
from morec_jax.data.readers.database import literal
from morec_jax.data.readers.sources import LIST_MARK, Source, TextFile, open_text

logger = logging.getLogger("morec_jax")

_TYPES = ("token", "token_seq", "float", "float_seq")
_CATEGORY = ("category", "categories", "class", "genre", "genres")


def _find(path: Path) -> Tables:
    log = find_log(path, "*.inter", "*.inter.gz")
    name = log.name.rpartition(".inter")[0]
    return Tables(log, beside(log, f"{name}.item"), beside(log, f"{name}.user"))


def _open(file: TextFile) -> tuple[Source, list[str]]:
    """The file under names without their types, and those types."""
    typed = {f"{name}:{kind}": ours for name, ours in file.wanted.items() for kind in _TYPES}
    source = open_text(replace(file, wanted={**file.wanted, **typed}))
    columns = tuple(replace(c, name=c.name.partition(":")[0]) for c in source.columns)
    kinds = [plain_name(column.name.partition(":")[2]) for column in source.columns]
    return replace(source, columns=columns), kinds


def _read_features(file: TextFile) -> Source:
    """Keeps tokens, apart from titles. Floats are often all-time totals, which would leak."""
    source, kinds = _open(file)
    mark, unused = literal(LIST_MARK), []
    for column, kind in zip(source.columns, kinds, strict=True):
        name = plain_name(column.name)
        if not kind or (name in file.wanted and kind != "token_seq"):
            continue
        if kind.startswith("float") or name.endswith("title"):
            unused.append(column.name)
        else:  # as a list, so that a token which looks like a number stays a code
            tokens = f"replace({column.sql}, ' ', {mark})" if kind == "token_seq" else column.sql
            source = source.derive(column.name, f"{mark} || {tokens}")
    if unused:
        logger.info("%s: columns not used: %s.", source.name, ", ".join(unused))
    columns = source.without(unused).columns
    category = next((c for name in _CATEGORY for c in columns if plain_name(c.name) == name), None)
    named = (replace(c, name="category") if c is category else c for c in columns)
    return replace(source, columns=tuple(named))


FORMAT = Format(
    find=_find,
    events=Layout(names={"click": "label"}, read=lambda file: _open(file)[0], keeps_row_order=True),
    items=Layout(read=_read_features),
    users=Layout(read=_read_features),
)
