"""The judge of one impression: what a user would do with any item in any slot.

It shares no parameter or feature code with the policies. From the period that it judges it learns
only each outcome's level, or a change of season would pass for a difference between policies.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import brentq
from scipy.special import expit, logit

from morec_jax.data.log import PAD, Entities
from morec_jax.evaluation.off_policy.memory import Memory, Tally
from morec_jax.evaluation.off_policy.timeline import Timeline
from morec_jax.ops.regression import ridge

ROUNDS = 5
PRIOR_PRECISION = 10.0  # of each item's and each token's effect on a logit
SLOT_PRIOR_CLICKS = 50
REMEMBERED_EVENTS = 200
LARGEST_SHIFT = 10.0  # of the logits, to meet the period's level


class Fit(NamedTuple):
    """outcome = scale * attention of the slot * sigmoid(features . line + effect of the item)."""

    scale: float
    line: np.ndarray
    item_effect: np.ndarray

    def predict(
        self, features: np.ndarray, items: np.ndarray, attention: np.ndarray, shift: float
    ) -> np.ndarray:
        logits = features @ self.line + self.item_effect[items]
        return self.scale * attention * expit(logits + shift)


class ResponseModel:
    def __init__(self, timeline: Timeline, memory: Memory) -> None:
        self._timeline, self._memory = timeline, memory
        self._of_user = memory.of_user()
        dataset, past = timeline.dataset, timeline.past
        length = np.log1p(dataset.item_duration_seconds)
        known = np.isfinite(length)
        self.length = np.where(known, length - length[known].sum() / max(known.sum(), 1), 0)
        self._logged_topic = timeline.topic_of_item[timeline.events.item]
        self._logged = Tally(self._logged_topic, np.ones((len(timeline.events), 1)))
        self.attention = _attention(timeline)

        item, attention = timeline.events.item[past], self.attention[timeline.slot[past]]
        features, design = self._features(past, item), _item_design(dataset.items)
        self.fits = {
            name: _fit(features, item, design, attention, outcome[past])
            for name, outcome in timeline.outcomes.items()
        }
        logged = self._inputs(timeline.events.item[timeline.rows])
        self._shifts = {
            name: _shift_to(timeline.outcomes[name][timeline.rows].mean(), fit, *logged)
            for name, fit in self.fits.items()
        }

    def predict(self, items: np.ndarray) -> dict[str, np.ndarray]:
        """Each outcome, had `items` filled the test period's rows. It is 0 for padding."""
        inputs = self._inputs(items)
        return {name: fit.predict(*inputs, self._shifts[name]) for name, fit in self.fits.items()}

    def _inputs(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = self._timeline.rows
        attention = self.attention[self._timeline.slot[rows]] * (items != PAD)
        items = np.maximum(items, 0)
        return self._features(rows, items), items, attention

    def _features(self, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
        timeline = self._timeline
        step, topic = timeline.step[rows], timeline.topic_of_item[items]
        columns = [
            np.ones(len(rows), np.float32),
            self.length[items].astype(np.float32),
            self._of_user[step],
            self._memory.of_topic(step, topic),
            self._memory.was_shown(step, items, REMEMBERED_EVENTS),
            timeline.earlier_in_slate(rows, topic),
        ]
        if timeline.has_slates:
            # The rest of the logged slate betrays what the logging policy knew of the user. Held
            # fixed, it keeps that knowledge from passing for a liking of repeats.
            offsets = timeline.steps.offsets
            in_slate = self._logged.between(topic, offsets[step], offsets[step + 1])[:, 0]
            beside = in_slate - (self._logged_topic[rows] == topic)
            columns.append((beside * (topic > 0)).astype(np.float32))
        return np.column_stack(columns)


def _shift_to(
    level: float, fit: Fit, features: np.ndarray, items: np.ndarray, attention: np.ndarray
) -> float:
    """The shift of all logits after which the mean prediction is `level`, or nearest to it."""

    def mean(shift: float) -> float:
        return float(fit.predict(features, items, attention, shift).mean())

    wanted = np.clip(float(level), mean(-LARGEST_SHIFT), mean(LARGEST_SHIFT))
    return float(brentq(lambda x: mean(x) - wanted, -LARGEST_SHIFT, LARGEST_SHIFT, xtol=1e-4))


def _attention(timeline: Timeline) -> np.ndarray:
    """[slots]: clicks over those that the slot's items usually get. The best slot has 1."""
    past = timeline.past
    item, slot, click = timeline.events.item[past], timeline.slot[past], timeline.click[past]
    usual = (np.bincount(item, click) + 1) / (np.bincount(item) + len(past) / (click.sum() + 1))
    got, expected = (
        np.bincount(slot, values, timeline.slate_size) + SLOT_PRIOR_CLICKS
        for values in (click, usual[item])
    )
    return (got / expected / np.max(got / expected)).astype(np.float32)


def _item_design(items: Entities) -> sparse.csr_array:
    """[items, tokens + items]: an item's effect is the sum of its tokens' and its own."""
    item, place = np.nonzero(items.tokens != PAD)
    entries = np.ones(len(item)), (item, items.tokens[item, place])
    tokens = sparse.csr_array(entries, shape=(len(items), max(len(items.vocabulary), 1)))
    return sparse.hstack([tokens, sparse.eye_array(len(items))], format="csr")


def _fit(
    features: np.ndarray,
    item: np.ndarray,
    design: sparse.csr_array,
    attention: np.ndarray,
    outcome: np.ndarray,
) -> Fit:
    """Quasi-likelihood logistic regression, by Newton steps on the line and the items in turn."""
    scale = 1.0
    if outcome.max() > 1:  # seconds have no natural bound, and the odd outlier must not set one
        scale = max(float(np.quantile(outcome, 0.999)), 2 * float(outcome.mean()))
    target = outcome / np.float32(scale)
    line, effect = np.zeros(features.shape[1], np.float32), np.zeros(design.shape[0], np.float32)
    line[0] = logit(np.clip(target.sum() / attention.sum(), 1e-6, 0.99))

    def derivatives() -> tuple[np.ndarray, np.ndarray]:
        chance = expit(features @ line + effect[item])
        return target - attention * chance, attention * chance * (1 - chance)

    for _ in range(ROUNDS):
        residual, curvature = derivatives()
        hessian = features.T @ (curvature[:, None] * features) + np.eye(len(line))
        line += np.clip(np.linalg.solve(hessian, features.T @ residual - np.r_[0, line[1:]]), -1, 1)
        residual, curvature = derivatives()
        dispersion = float(np.sum(residual**2) / (curvature.sum() + 1e-9)) + 1e-6
        pull, mass = (np.bincount(item, values, len(effect)) for values in (residual, curvature))
        seen = np.flatnonzero(mass > 1e-9)
        root = np.sqrt(mass[seen])
        wanted = effect[seen] + pull[seen] / mass[seen]
        weighted = design[seen] * root[:, None]
        fitted = design @ ridge(weighted.tocsr(), root * wanted, PRIOR_PRECISION * dispersion)
        effect += np.clip(fitted - effect, -1, 1)
    return Fit(scale, line, effect)
