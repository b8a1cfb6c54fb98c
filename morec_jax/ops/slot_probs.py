"""The probability of any item in any slot of a sampled slate, without a pass over the catalog."""

from typing import NamedTuple

import numpy as np


class ScoredItems(NamedTuple):
    """Arrays of one shape."""

    ids: np.ndarray  # negative for an empty slot
    logits: np.ndarray  # before any repeat penalty
    groups: np.ndarray  # a negative group is never penalised


def compute_slot_log_probs(
    slates: ScoredItems,
    log_probs: np.ndarray,
    penalty: np.ndarray,
    items: ScoredItems,
    slate_index: np.ndarray,
) -> np.ndarray:
    """log P(item in slot k | the slate's slots before k), as the sampler draws it: [R, K].

    Each slot's log-normaliser follows from the logit and log-probability of the item drawn there.

    Args:
      slates: the sampled slates [B, K].
      log_probs: the sampler's log-probabilities of those slates [B, K].
      penalty: subtracted from a logit for each earlier slot with the item's group [B].
      items: the items to evaluate [R]. The caller handles exclusions.
      slate_index: the slate in which to evaluate each item [R].
    """

    def count_earlier(is_match: np.ndarray) -> np.ndarray:
        return np.cumsum(is_match, -1, np.int16) - is_match

    is_same_group = slates.groups[:, :, None] == slates.groups[:, None, :]
    own_repeats = np.tril(is_same_group, -1).sum(-1) * (slates.groups >= 0)
    normalizers = slates.logits - penalty[:, None] * own_repeats - log_probs
    normalizers = np.where(slates.ids < 0, np.inf, normalizers).astype(items.logits.dtype)

    ids, logits, groups = (column[:, None] for column in items)
    repeats = count_earlier((slates.groups[slate_index] == groups) & (groups >= 0))
    log_ratios = logits - penalty[slate_index, None] * repeats - normalizers[slate_index]
    is_taken = count_earlier(slates.ids[slate_index] == ids) > 0
    return np.where(is_taken, -np.inf, np.minimum(log_ratios, 0))
