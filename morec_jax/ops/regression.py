"""Regressions whose coefficients count only as far as held-out users confirm them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse.linalg import lsqr

FOLDS = 4
NO_EVIDENCE, FULL_EVIDENCE = 2.3, 3.6  # held-out z-scores
KEEP_Z = 2.6  # `selective_ridge` drops a coefficient weaker than about this

Solver = Callable[[Any, np.ndarray], np.ndarray]  # features, target -> coefficients


@dataclass(frozen=True)
class Confirmed:
    coefficients: np.ndarray  # already shrunk
    held_out: np.ndarray  # each row's shrunk prediction by a fit that never saw its user
    z_score: float
    evidence: float  # 0 to 1


def ridge(features: Any, target: np.ndarray, penalty: float) -> np.ndarray:
    """For many sparse features."""
    return lsqr(features, target, damp=np.sqrt(penalty), atol=1e-4, btol=1e-4)[0]


def selective_ridge(features: np.ndarray, target: np.ndarray) -> np.ndarray:
    """For a few standardised features. Each is penalised by the inverse square of its own
    coefficient, which takes the weak ones to zero: a policy would chase even their noise."""
    gram, moment = features.T @ features, features.T @ target
    noise = target.var() * KEEP_Z**2 / 4 + 1e-30
    coefficients = np.linalg.solve(gram + 0.05 * len(target) * np.eye(len(gram)), moment)
    for _ in range(50):
        size = np.abs(coefficients)
        scaled = size[:, None] * gram * size + noise * np.eye(len(gram))
        coefficients = size * np.linalg.solve(scaled, size * moment)
    return coefficients


def confirm(
    features: Any, target: np.ndarray, user: np.ndarray, solvers: Sequence[Solver]
) -> Confirmed:
    """Fits features [rows, F] to a target [rows] of mean zero, by the best of `solvers`."""

    def cross_validate(solve: Solver) -> np.ndarray:
        predictions = np.zeros(len(target))
        for fold in range(FOLDS):
            held = user % FOLDS == fold
            if held.any() and not held.all():
                predictions[held] = features[held] @ solve(features[~held], target[~held])
        return predictions - predictions.mean()

    predictions, solve = min(
        ((cross_validate(solve), solve) for solve in solvers),
        key=lambda pair: np.sum((target - pair[0]) ** 2),
    )
    # A user's sessions are not independent, and each pair of users meets twice: each of the two is
    # fitted on once and held out once.
    agreement = np.bincount(user, predictions * target)
    z_score = float(agreement.sum() / np.sqrt(2 * np.sum(agreement**2) + 1e-30))
    evidence = float(np.clip((z_score - NO_EVIDENCE) / (FULL_EVIDENCE - NO_EVIDENCE), 0, 1))
    shrink = evidence * min(agreement.sum() / (np.sum(predictions**2) + 1e-30), 1)
    return Confirmed(shrink * solve(features, target), shrink * predictions, z_score, evidence)
