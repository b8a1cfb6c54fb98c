"""Lines of `user item item ...` in time order, as S3-Rec (Zhou et al., CIKM 2020) gives them."""

from pathlib import Path

from morec_jax.data.formats.base import Format, Layout, Tables, beside, find_log
from morec_jax.data.readers.sources import (
    CELL,
    LIST_MARK,
    Column,
    Source,
    TextFile,
    file_arguments,
    open_headless,
    open_text,
)

_START = 946_684_800  # 2000-01-01. Seconds apart, a user's events feign no visits or returns.


def _find(path: Path) -> Tables:
    log = find_log(path, "*.txt", "*.txt.gz")
    name = Path(log.name.removesuffix(".gz")).stem
    return Tables(log, beside(log, f"{name}_item2attributes.json"))


def _read_sequences(file: TextFile) -> Source:
    """A row per item. A user's later lines continue the sequence."""
    lines = open_headless(file, LIST_MARK, ["line"])  # a separator that no line holds
    split = rf"regexp_extract_all({lines.columns[0].sql}, '[^\s\p{{Z}}]+')"
    words = f"SELECT row_number() OVER () AS line, {split} AS words FROM {lines.sql}"
    # A user without items still gets a row, whose missing item is then reported.
    places = f"SELECT *, unnest(range(2, greatest(len(words), 2) + 1)) AS place FROM ({words})"
    second = "row_number() OVER (PARTITION BY c0 ORDER BY line, place) - 1"
    events = f"SELECT line, place, words[1] AS c0, words[place] AS c1 FROM ({places})"
    sql = (
        f"(SELECT *, to_timestamp({_START} + {second}) AS c2 FROM ({events}) "
        "WHERE c0 IS NOT NULL ORDER BY line, place)"
    )
    columns = (
        Column("user_id", "c0", CELL),
        Column("item_id", "c1", CELL),
        Column("timestamp", "c2", "TIMESTAMP WITH TIME ZONE"),
    )

    def place(row: int) -> str:
        [(line,)] = file.connection.execute(
            f"SELECT line FROM {sql} LIMIT 1 OFFSET {row}"
        ).fetchall()
        return f"line {line}"

    return Source(lines.name, sql, columns, place)


def _read_attributes(file: TextFile) -> Source:
    """A .json file is one object, from each item to the list of its attributes."""
    if not file.path.name.lower().removesuffix(".gz").endswith(".json"):
        return open_text(file)
    objects = (
        f"read_json({file_arguments(file.as_utf8())}, format = 'unstructured', records = false, "
        "columns = {items: 'MAP(VARCHAR, VARCHAR[])'})"
    )
    sql = f"(SELECT unnest(map_keys(items)) AS c0, unnest(map_values(items)) AS c1 FROM {objects})"
    columns = (Column("item_id", "c0", CELL), Column("category", "c1", "VARCHAR[]"))
    return Source(str(file.path), sql, columns, lambda row: f"entry {row + 1}")


FORMAT = Format(
    find=_find, events=Layout(read=_read_sequences), items=Layout(read=_read_attributes)
)
