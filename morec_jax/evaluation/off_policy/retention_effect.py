"""The judge of retention: what a session's clicks say about the days after it, beyond habit.

It is fitted to sessions after the training period, whose labels no policy has learned from.
"""

from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy import stats

from morec_jax.data.log import PAD
from morec_jax.data.ranges import range_sums
from morec_jax.evaluation.metrics import Estimate
from morec_jax.evaluation.off_policy.estimators import (
    UserBootstrap,
    including,
    interval,
    ratio,
    solve,
)
from morec_jax.evaluation.off_policy.memory import Tally
from morec_jax.evaluation.off_policy.response import ResponseModel
from morec_jax.evaluation.off_policy.timeline import Timeline

HORIZON_DAYS = 7
HABIT_DAYS = (1, 3, 7, 14, 28, 10_000)
STALE_EVENTS = (0, 10, 30)  # a topic is stale if clicked in the slate, or this many events before
FEWEST_SESSIONS = 500
SIGNIFICANCE = 0.01  # of the joint test that the items shown matter at all
FOLDS = 5


class Labels(NamedTuple):
    """All fields are [sessions] that are followed by at least one whole day of log."""

    session: np.ndarray
    day: np.ndarray
    days: np.ndarray  # how many of the next days the log covers, up to the horizon
    share: np.ndarray  # of those days, with a visit
    habit: np.ndarray  # [sessions, F] the same for windows before it

    @classmethod
    def of(cls, timeline: Timeline) -> Self:
        events, steps = timeline.events, timeline.steps
        day = timeline.statistics.get_local_day(events.time_ms)
        day -= day.min()
        start = steps.session_events[:-1]
        user = timeline.user[start]
        # The last day is usually cut short, so it is left out.
        days = np.minimum(day.max() - 1 - day[start], HORIZON_DAYS)
        is_kept = (user < timeline.judged) & (start >= timeline.training_end[user]) & (days > 0)
        start, user, days = start[is_kept], user[is_kept], days[is_kept]
        keys = timeline.user * (day.max() + 1) + day
        visits = np.unique(keys)

        def active(first: np.ndarray | int, last: np.ndarray | int) -> np.ndarray:
            through = np.searchsorted(visits, keys[start] + last, side="right")
            return through - np.searchsorted(visits, keys[start] + first)

        known = day[start] - day[events.user_offsets[user]]
        windows = [np.minimum(known, window) for window in HABIT_DAYS]
        habit = [(active(-window, -1) + 0.3) / (window + 1) for window in windows]
        habit.append(1 / np.sqrt(1 + known))
        share = active(1, days) / days
        return cls(np.flatnonzero(is_kept), day[start], days, share, np.column_stack(habit))

    @property
    def refusal(self) -> str:
        if len(self.session) < FEWEST_SESSIONS:
            return (
                f"{len(self.session):,} held-out sessions are followed by a whole day of log, and "
                f"at least {FEWEST_SESSIONS} are needed"
            )
        return "" if self.share.std() else "all users come back alike, or none does"


class RetentionModel:
    """share of the next days with a visit = habit + effects . traits of the session's items.

    `predicted` is each session's share by a fit that never saw its user, and `lift` the part of
    habit's squared error that the traits then remove.
    """

    def __init__(
        self, timeline: Timeline, response: ResponseModel, bootstrap: UserBootstrap, labels: Labels
    ) -> None:
        self._timeline, self._bootstrap, self.labels = timeline, bootstrap, labels
        effects = [response.fits[name].item_effect for name in ("ctr", "reward")]
        self._item_traits = np.column_stack([np.ones(len(effects[0])), *effects, response.length])
        events = timeline.events
        self._history = self._tally(events.item, timeline.click)
        traits = self._traits(np.arange(len(events)), events.item, timeline.click, self._history)
        self._logged = traits[timeline.rows]

        offsets = timeline.steps.session_events
        start, end = offsets[labels.session], offsets[labels.session + 1]
        user = timeline.user[start]
        first = events.user_offsets[user]
        before, during = range_sums(traits, np.stack([first, start]), np.stack([start, end]))
        # The user's earlier traits are held fixed, so that an effect is not mistaken for the sort
        # of user who tends to have it.
        usual = (before + 20 * traits.mean(0)) / (start - first + 20)[:, None]
        size = end - start
        table = np.column_stack([during, usual, labels.habit, size, np.log(size), labels.share])
        for day in np.unique(labels.day):
            table[labels.day == day] -= table[labels.day == day].mean(0)
        features, target, count = table[:, :-1], table[:, -1], traits.shape[1]
        weighted = features * labels.days[:, None]
        products = bootstrap.products(weighted, table, user)
        self._effects = solve(products[..., :-1], products[..., -1:])[:, :count, 0]
        self._session_size = float(size.mean())
        self.p_value = _joint_test(self._effects)

        full, habit = np.zeros((2, len(user)))
        for fold in range(FOLDS):
            held = user % FOLDS == fold
            product = weighted[~held].T @ table[~held]
            for predictions, used in ((full, slice(0, -1)), (habit, slice(count, -1))):
                own = product[used.start :]
                predictions[held] = table[held, used] @ solve(own[:, used], own[:, -1:])[:, 0]
        self.predicted = labels.share - target + full
        errors = (np.column_stack([full, habit]) - target[:, None]) ** 2
        self.lift = interval(1 - ratio(*bootstrap.sums(errors * labels.days[:, None], user).T))

    def effect(self, items: np.ndarray, chance: np.ndarray, trust: np.ndarray) -> Estimate:
        """The change in the label from a session of `items` [rows], each clicked with `chance`
        times `trust` [replicates]. Without joint evidence of any effect, the interval holds 0."""
        timeline, rows = self._timeline, self._timeline.rows
        item, click = timeline.events.item.copy(), timeline.click.copy()
        item[rows] = items
        click[rows] = np.random.default_rng(0).random(len(rows)) < chance * trust[0]
        total = partial(self._bootstrap.sums, user=timeline.user[rows])

        def change(history: Tally) -> np.ndarray:
            traits = total(self._traits(rows, items, click[rows], history))
            traits[:, :-1] *= (trust / trust[0])[:, None]
            extra = ratio(traits - total(self._logged), total(np.ones((len(rows), 1))))
            return self._session_size * np.sum(extra * self._effects, -1)

        # Having seen the logged slates and not its own, the policy repeats itself more than it
        # would. So the interval also holds the effect that it has after the logged slates.
        estimate = including(interval(change(self._tally(item, click))), change(self._history)[0])
        return estimate if self.p_value < SIGNIFICANCE else including(estimate, 0.0)

    def _tally(self, item: np.ndarray, click: np.ndarray) -> Tally:
        return Tally(self._timeline.topic_of_item[item], click[:, None])

    def _traits(
        self, rows: np.ndarray, items: np.ndarray, clicks: np.ndarray, own: Tally
    ) -> np.ndarray:
        """[rows, F]: what was clicked, whether its topic was stale and, last, repeats shown.

        The clicks of a session's earlier slates are in `own`; those before it are as logged.
        """
        timeline = self._timeline
        topic = timeline.topic_of_item[items] * (items != PAD)
        start = rows - timeline.rank[rows]
        first = timeline.events.user_offsets[timeline.user[rows]]
        opening = timeline.moments.session_start[timeline.step[rows]]
        clicked = np.flatnonzero(clicks * topic)
        start, first, opening, its_topic = (x[clicked] for x in (start, first, opening, topic))
        in_slate = timeline.earlier_in_slate(rows, topic, clicks)[clicked]
        stale = np.zeros((len(rows), len(STALE_EVENTS)), np.float32)
        for column, window in enumerate(STALE_EVENTS):
            since = np.maximum(start - window, first)
            cut = np.maximum(since, opening)
            earlier = self._history.between(its_topic, since, cut) + own.between(
                its_topic, cut, start
            )
            stale[clicked, column] = in_slate + earlier[:, 0] > 0
        repeats = timeline.earlier_in_slate(rows, topic) > 0
        return np.column_stack([clicks[:, None] * self._item_traits[items], stale, repeats])


def _joint_test(replicates: np.ndarray) -> float:
    """Wald's p-value that all coefficients [replicates, F] are zero."""
    spread = replicates[1:].std(0) + 1e-30
    covariance, value = np.cov(replicates[1:] / spread, rowvar=False), replicates[0] / spread
    statistic = value @ np.linalg.pinv(covariance, 1e-6) @ value
    return float(stats.chi2.sf(statistic, max(np.linalg.matrix_rank(covariance, 1e-6), 1)))
