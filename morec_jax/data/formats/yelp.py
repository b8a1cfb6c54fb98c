"""The Yelp Open Dataset, in its current layout and that of about 2015."""

from functools import partial
from pathlib import Path

from morec_jax.data.formats.base import Format, Layout, Tables, beside, find_log
from morec_jax.data.readers.sources import open_text

# No other key is read. A review's votes arrive after it; a business's stars, review_count and
# is_open, like the user file's counts, describe the day of the release.
_TIP = dict.fromkeys(("user_id", "business_id", "date", "text"), "VARCHAR")
_REVIEW = _TIP | dict.fromkeys(("review_id", "stars"), "VARCHAR")
_BUSINESS = dict.fromkeys(("business_id", "categories", "city", "state"), "VARCHAR")


def _find(path: Path) -> Tables:
    """Tips are no events: they have no stars, and training takes no rating for the lowest."""
    log = find_log(path, "*review.json", "*review.json.gz")
    businesses = beside(log, "yelp_academic_dataset_business.json", "business.json")
    return Tables(log, businesses, tips=beside(log, "yelp_academic_dataset_tip.json", "tip.json"))


FORMAT = Format(
    find=_find,
    events=Layout(
        names={"item_id": "business_id", "timestamp": "date", "rating": "stars"},
        read=partial(open_text, keys=_REVIEW),
    ),
    items=Layout(
        names={"item_id": "business_id", "category": "categories"},
        features=("category", "city", "state"),
        read=partial(open_text, keys=_BUSINESS),
    ),
    tips=Layout(
        names={"item_id": "business_id", "timestamp": "date"}, read=partial(open_text, keys=_TIP)
    ),
)
