"""Diversity of slates, from the tags of their items. NumPy."""

import numpy as np

HEAD_SHARE = 0.2  # of the catalog, the most shown; the other items are the long tail

_CHUNK = 8_192


def intra_list_similarity(slate_tags: np.ndarray) -> np.ndarray:
    """ILS: mean Jaccard similarity of the tag sets over a slate's pairs of items.

    slate_tags: int [slates, K, T], padded with -1 -> [slates]. Items without tags are left
    out, so short slates can be padded too; a slate with no pair left scores 0.
    """
    slate_tags = np.asarray(slate_tags)
    similarity = np.zeros(len(slate_tags))
    for start in range(0, len(slate_tags), _CHUNK):
        similarity[start : start + _CHUNK] = _mean_jaccard(slate_tags[start : start + _CHUNK])
    return similarity


def category_coverage(slate_tags: np.ndarray, num_tags: int) -> np.ndarray:
    """ECC: the share of all `num_tags` tags that a slate covers.

    slate_tags: int [slates, K, T], padded with -1 -> [slates].
    """
    slates, size, width = np.shape(slate_tags)
    tags = _without_repeats(np.reshape(slate_tags, (slates, size * width)))
    return (tags >= 0).sum(axis=1) / max(num_tags, 1)


def _mean_jaccard(slate_tags: np.ndarray) -> np.ndarray:
    tags = _without_repeats(slate_tags)
    sizes = (tags >= 0).sum(axis=2)
    first, second = np.triu_indices(tags.shape[1], k=1)
    shared = np.zeros((len(tags), len(first)))
    columns = np.moveaxis(tags, 2, 0)
    others = columns[:, :, second]
    for tag in columns[:, :, first]:
        shared += (tag >= 0) & (tag == others).any(axis=0)
    union = sizes[:, first] + sizes[:, second] - shared
    pairs = ((sizes[:, first] > 0) & (sizes[:, second] > 0)).sum(axis=1)
    return (shared / np.maximum(union, 1)).sum(axis=1) / np.maximum(pairs, 1)


def _without_repeats(tags: np.ndarray) -> np.ndarray:
    """Replace repeats along the last axis with -1."""
    tags = np.sort(tags, axis=-1)
    tags[..., 1:][tags[..., 1:] == tags[..., :-1]] = -1
    return tags
