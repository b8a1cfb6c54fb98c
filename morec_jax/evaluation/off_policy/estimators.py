"""One-step estimators, their support checks, and a bootstrap over users."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from morec_jax.evaluation.metrics import Estimate

FEWEST_EFFECTIVE = 30
LEAST_CHECKED = 0.1  # for estimates that have the judge to fall back on
LEAST_OVERLAP = 0.75  # for those that have only the weights


class Terms(NamedTuple):
    """What each logged impression brings to an estimate. All fields are [rows]."""

    outcome: np.ndarray
    fitted: np.ndarray  # the judge's prediction of it
    predicted: np.ndarray  # the judge's prediction for what the policy shows instead
    shown: np.ndarray  # how many items the policy shows instead: 1, unless it has none left
    weight: np.ndarray  # the policy's chance of showing the logged item, over the log's
    clipped: np.ndarray  # the weight, at most a ceiling


def estimates(terms: Terms, total: Callable[[np.ndarray], np.ndarray]) -> dict[str, np.ndarray]:
    """The mean outcome per impression, by each estimator. `total` sums [rows, S] over its rows."""
    outcome, fitted, predicted, shown, weight, clipped = terms
    columns = weight * outcome, weight, predicted, clipped * (outcome - fitted), shown
    weighted, mass, direct, correction, count = total(np.column_stack(columns)).T
    return {
        "ips": ratio(weighted, count),
        "snips": ratio(weighted, mass),
        "dm": ratio(direct, count),
        "dr": ratio(direct + correction, count),
    }


class Support(NamedTuple):
    """How much a log has to say about a policy."""

    effective_sample_size: float  # of the clipped weights
    clipped_share: float  # of all weight
    overlap: float  # the share of the policy's impressions that logged ones stand for
    checked_share: float  # the same after clipping: where outcomes correct the judge

    @classmethod
    def of(cls, weight: np.ndarray, clipped: np.ndarray, shown: np.ndarray) -> Self:
        mass, kept = float(weight.sum()), float(clipped.sum())
        if not mass or not shown.any():
            return cls(0.0, 0.0, 0.0, 0.0)
        size, count = kept**2 / float(np.sum(clipped**2)), float(shown.sum())
        return cls(size, 1 - kept / mass, min(mass / count, 1.0), min(kept / count, 1.0))

    def refusal(self, least: float = LEAST_CHECKED) -> str:
        """Why no estimate can be given, or nothing."""
        if self.effective_sample_size < FEWEST_EFFECTIVE:
            return (
                f"its choices match the equivalent of {int(self.effective_sample_size)} logged "
                f"impressions, and at least {FEWEST_EFFECTIVE} are needed"
            )
        if self.checked_share < least:
            return (
                f"the log can check {int(100 * self.checked_share)}% of what it would show, and at "
                f"least {least:.0%} is needed"
            )
        return ""


RESAMPLES = 1000
MOST_GROUPS = 1000  # more users than this are dealt into groups, which are resampled whole


class UserBootstrap:
    """Results have a leading axis of replicates: the sample itself, and then the resamples."""

    def __init__(self, users: int) -> None:
        self._groups = groups = min(users, MOST_GROUPS)
        draws = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), RESAMPLES)
        self._counts = np.vstack([np.ones(groups), draws])

    def sums(self, values: np.ndarray, user: np.ndarray) -> np.ndarray:
        """values [rows, ...] -> their sum [replicates, ...]."""
        return self._counts @ (self._membership(user) @ values)

    def products(self, left: np.ndarray, right: np.ndarray, user: np.ndarray) -> np.ndarray:
        """left [rows, F] and right [rows, G] -> left.T @ right [replicates, F, G]."""
        membership = self._membership(user)
        grouped = np.stack([membership @ (column[:, None] * right) for column in left.T], 1)
        return np.tensordot(self._counts, grouped, 1)

    def _membership(self, user: np.ndarray) -> sparse.csc_array:
        entries = np.ones(len(user)), user % self._groups, np.arange(len(user) + 1)
        return sparse.csc_array(entries, shape=(self._groups, len(user)))


def interval(replicates: np.ndarray, doubt: float = 0.0) -> Estimate:
    """The 95% percentile interval, widened on each side by a `doubt` that resampling cannot see."""
    value = float(replicates[0])
    low, high = np.nanpercentile(replicates[1:], [2.5, 97.5])
    return Estimate(value, min(float(low), value) - doubt, max(float(high), value) + doubt)


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """NaN in a replicate that drew none of the rows."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def including(estimate: Estimate, *values: float) -> Estimate:
    """The estimate, with its interval stretched to hold `values`."""
    return Estimate(estimate.value, min(estimate.low, *values), max(estimate.high, *values))


def solve(matrices: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """[..., F, F] and [..., F, G] -> [..., F, G]. A constant or repeated feature does no harm."""
    diagonal = np.abs(np.diagonal(matrices, axis1=-2, axis2=-1))
    ridge = (1e-6 * diagonal + 1e-9)[..., None] * np.eye(matrices.shape[-1])
    return np.linalg.solve(matrices + ridge, targets)
