"""A world's items: their hidden traits and their public table."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from morec_jax.simulation.worlds import CATEGORIES, World

STYLES = 4
ITEMS_PER_AUTHOR = 10
TYPICAL_SECONDS = 35.0

Array = Any  # NumPy on the host, JAX inside a jitted function


class Items(NamedTuple):
    """The traits that users respond to."""

    topics: Array  # [N, C] share of each category, summing to 1
    style: Array  # [N, STYLES] matched against a user's taste
    bait: Array  # [N]
    quality: Array  # [N]
    duration: Array  # [N] seconds

    def take(self, ids: Array) -> "Items":
        return Items(*(trait[ids] for trait in self))


@dataclass(frozen=True)
class Catalog:
    """Every item of a world; an item's id is its row."""

    items: Items
    tags: np.ndarray  # [N, 2] main category, then a second one or -1
    author: np.ndarray  # [N]
    popularity: np.ndarray  # [N] logging probability before personalisation; sums to 1
    by_category: np.ndarray  # [C, N / C] the ids in each main category

    def __len__(self) -> int:
        return len(self.tags)

    def table(self) -> pd.DataFrame:
        """The item features that a recommender may see."""
        names = [",".join(CATEGORIES[t] for t in tags if t >= 0) for tags in self.tags.tolist()]
        return pd.DataFrame(
            {
                "item_id": np.arange(len(self)),
                "category": names,
                "author": self.author,
                "duration_seconds": self.items.duration,
            }
        )


@lru_cache(maxsize=8)
def build_catalog(world: World) -> Catalog:
    """Draw the catalog, which depends on the world alone."""
    rng = np.random.default_rng([world.seed, 0])
    size, categories = world.items, len(CATEGORIES)
    main = rng.permutation(size) % categories
    second = (main + rng.integers(1, categories, size)) % categories
    tags = np.stack([main, np.where(rng.random(size) < 0.3, second, -1)], axis=1)
    one_hot = np.eye(categories)
    topics = np.where(tags[:, 1:] < 0, one_hot[main], 0.6 * one_hot[main] + 0.4 * one_hot[second])

    # An author keeps to one category and explains half the variance of each hidden trait.
    authors_each = size // (categories * ITEMS_PER_AUTHOR)
    author = rng.integers(authors_each, size=size) * categories + main
    of_author = rng.normal(size=(authors_each * categories, 2 + STYLES))
    traits = (of_author[author] + rng.normal(size=(size, 2 + STYLES))) / np.sqrt(2)
    bait = traits[:, 0]
    quality = -0.3 * bait + np.sqrt(1 - 0.3**2) * traits[:, 1]
    duration = np.clip(np.round(TYPICAL_SECONDS * rng.lognormal(0, 0.5, size)), 5, 120)

    # Popularity follows bait more than quality, and mostly luck.
    fame = 0.4 * bait + 0.25 * quality + 0.91 * rng.normal(size=size)
    weight = np.exp(world.popularity_spread * np.minimum(fame, 3))
    return Catalog(
        items=Items(
            *(x.astype(np.float32) for x in (topics, traits[:, 2:], bait, quality, duration))
        ),
        tags=tags,
        author=author,
        popularity=0.9 * weight / weight.sum() + 0.1 / size,
        by_category=np.argsort(main, kind="stable").reshape(categories, -1),
    )
