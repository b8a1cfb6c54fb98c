"""The Open Bandit Dataset (Saito et al., arXiv:2008.07146): one policy's log of one campaign."""

from dataclasses import replace
from pathlib import Path

from morec_jax.data.formats.base import Format, Layout, Tables, beside, find_log
from morec_jax.data.options import plain_name
from morec_jax.data.readers.sources import Source, TextFile, open_text

_LOGS = [f"{name}.csv{ending}" for name in ("all", "men", "women") for ending in ("", ".gz")]
_PROFILE = tuple(f"user_feature_{number}" for number in range(4))
_VISIT = ("timestamp", *_PROFILE)


def _find(path: Path) -> Tables:
    log = find_log(path, *_LOGS)
    return Tables(log, beside(log, "item_context.csv"), log)


def _read_events(file: TextFile) -> Source:
    """The log names no users, so each page view, a profile at a time, stands for one."""
    source = open_text(file)
    names = {plain_name(column.name): column for column in source.columns}
    if "user_id" in names:
        return source
    cells = {name: f"nullif(trim({column.sql}::VARCHAR), '')" for name, column in names.items()}
    view = f"nullif(concat_ws('|', {', '.join(cells.get(name, 'NULL') for name in _VISIT)}), '')"
    view = f"coalesce({', '.join([view, *cells.values()])})"  # only a blank row goes without
    return source.derive("user_id", f"(md5_number_lower({view}) >> 1)::VARCHAR")


def _read_users(file: TextFile) -> Source:
    source = _read_events(file)
    kept = tuple(c for c in source.columns if plain_name(c.name) in ("user_id", *_PROFILE))
    cells = ", ".join(column.sql for column in kept)
    return replace(source, sql=f"(SELECT DISTINCT {cells} FROM {source.sql})", columns=kept)


FORMAT = Format(
    find=_find,
    events=Layout(names={"propensity": "propensity_score"}, read=_read_events),
    users=Layout(categorical=_PROFILE, read=_read_users),
)
