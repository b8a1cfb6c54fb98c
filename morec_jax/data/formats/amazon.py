"""Amazon product reviews of 2014 and 2018 (McAuley et al., SIGIR 2015), with optional metadata."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from morec_jax.data.formats.base import Format, Layout, Tables, beside, find_log
from morec_jax.data.readers.files import open_file
from morec_jax.data.readers.sources import Source, TextFile, open_text
from morec_jax.errors import InputError

_REVIEW = {
    "user_id": "reviewerID",
    "item_id": "asin",
    "timestamp": "unixReviewTime",
    "rating": "overall",
    "text": "reviewText",
}
# Sales ranks and the lists of related products are made of later purchases, so they are not read.
_PRODUCT = {
    "asin": "VARCHAR",
    "brand": "VARCHAR",
    "category": "VARCHAR[]",  # 2018: one path through the tree of categories
    "categories": "VARCHAR[][]",  # 2014: several paths
}


def _find(path: Path) -> Tables:
    log = find_log(path, "reviews*.json*", "*_5.json*")
    subject = re.sub(r"^reviews_?|(_5)?\.json.*", "", log.name)
    names = (f"meta_{subject}.json", f"meta_{subject}.jsonl", "meta.json", "meta.jsonl")
    return Tables(log, beside(log, *names))


def _open_edition(file: TextFile, keys: Mapping[str, str]) -> Source:
    """`open_text` for the editions of 2014 and 2018."""
    with open_file(file.path, "rb") as content:
        if re.search(rb'"parent_asin"\s*:', content.readline(2**20)):
            raise InputError(
                f"{file.path} is of Amazon Reviews 2023. Read it without --format=amazon, "
                "with --columns=item_id=parent_asin."
            )
    return open_text(file, keys)


def _read_products(file: TextFile) -> Source:
    source = _open_edition(file, _PRODUCT)
    lists = {column.name: column.sql for column in source.columns if column.type.endswith("]")}
    if not lists:  # a CSV
        return source
    paths = f"coalesce({lists['category']}, flatten({lists['categories']}))"
    return source.derive("category", paths, "VARCHAR[]").without(["categories"])


FORMAT = Format(
    find=_find,
    events=Layout(
        names=_REVIEW,
        read=partial(_open_edition, keys=dict.fromkeys(_REVIEW.values(), "VARCHAR")),
        keeps_row_order=True,
    ),
    items=Layout(
        names={"item_id": "asin"},
        features=("category", "brand"),
        categorical=("brand",),
        read=_read_products,
    ),
    logged_items_only=True,
)
