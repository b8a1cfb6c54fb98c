"""The layouts that `--format` names: each is a module's `FORMAT`, imported on use."""

from importlib import import_module
from typing import TYPE_CHECKING

from morec_jax.errors import InputError

if TYPE_CHECKING:
    from morec_jax.data.formats.base import Format

FORMATS = (
    "events",
    "kuairand",
    "kuairec",
    "yelp",
    "amazon",
    "movielens",
    "recbole",
    "sequences",
    "open_bandit",
)


def get_format(name: str) -> "Format":
    if name not in FORMATS:
        raise InputError(f"Unknown --format={name}. Choose from {', '.join(FORMATS)}.")
    return import_module(f"{__name__}.{'base' if name == 'events' else name}").FORMAT
