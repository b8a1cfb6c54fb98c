"""MovieLens (GroupLens): 100K, the .dat files of 1M and 10M, and the later CSV files."""

from dataclasses import replace
from pathlib import Path

from morec_jax.data.formats.base import Format, Layout, Tables, beside, find_log
from morec_jax.data.options import plain_name
from morec_jax.data.readers.database import literal
from morec_jax.data.readers.sources import Source, TextFile, open_headless, open_text

_RATING = ("user_id", "item_id", "rating", "timestamp")
_GENRES = (
    *("Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary", "Drama"),
    *("Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller"),
    *("War", "Western"),
)
# The files without a header: their separator and columns.
_HEADLESS = {
    "u.data": ("\t", _RATING),
    "u.item": ("|", ("item_id", "title", "released", "on_video", "url", "unknown", *_GENRES)),
    "u.user": ("|", ("user_id", "age", "gender", "occupation", "zip_code")),
    "ratings.dat": ("::", _RATING),
    "movies.dat": ("::", ("item_id", "title", "genres")),
    "users.dat": ("::", ("user_id", "gender", "age", "occupation", "zip_code")),
}


def _find(path: Path) -> Tables:
    log = find_log(path, "u.data*", "ratings.dat*", "ratings.csv*")
    items = beside(log, "u.item", "movies.dat", "movies.csv")
    return Tables(log, items, beside(log, "u.user", "users.dat"))


def _read(file: TextFile) -> Source:
    layout = _HEADLESS.get(file.path.name.lower().removesuffix(".gz"))
    return open_headless(file, *layout) if layout else open_text(file)


def _read_movies(file: TextFile) -> Source:
    # Titles are Latin-1 in some editions and UTF-8 in others, and only their year is used.
    source = _read(replace(file, errors="replace"))
    cells = {plain_name(column.name): column.sql for column in source.columns}
    if "title" in cells:
        source = source.derive("year", rf"regexp_extract({cells['title']}, '.*\((\d{{4}})\)', 1)")
    if "genres" in cells:
        return source.derive("category", f"replace({cells['genres']}, '|', ',')")
    if "on_video" in cells:  # 100K has a flag for each genre
        flags = (f"if(trim({cells[plain_name(g)]}) = '1', {literal(g)}, NULL)" for g in _GENRES)
        source = source.derive("category", f"concat_ws(',', {', '.join(flags)})")
        return source.without(_GENRES)
    return source


FORMAT = Format(
    find=_find,
    events=Layout(
        names={"user_id": "userId", "item_id": "movieId"}, read=_read, keeps_row_order=True
    ),
    items=Layout(
        names={"item_id": "movieId"},
        features=("category", "year"),
        missing=("(no genres listed)", ""),
        read=_read_movies,
    ),
    users=Layout(features=("age", "gender", "occupation"), categorical=("occupation",), read=_read),
)
