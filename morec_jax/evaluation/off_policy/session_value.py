"""Fitted Q evaluation of a session's discounted reward."""

import numpy as np

from morec_jax.data.ranges import range_sums
from morec_jax.evaluation.off_policy.estimators import UserBootstrap, ratio, solve
from morec_jax.evaluation.off_policy.memory import Memory
from morec_jax.evaluation.off_policy.timeline import Timeline

GAMMA = 0.95  # every model is judged at the paper's discount, whatever it trained with


def returns_to_go(rewards: np.ndarray, steps_left: np.ndarray) -> np.ndarray:
    """[steps] in session order -> each step's reward plus the discounted later ones."""
    returns, span = rewards.astype(np.float64), 1
    while span <= steps_left.max(initial=0):
        returns[:-span] += GAMMA**span * returns[span:] * (steps_left[:-span] >= span)
        span *= 2
    return returns


def fitted_q(own: np.ndarray, following: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """The fixed point of fitted Q iteration for Q = features . line, NaN if it would diverge.

    Each argument is the logged features, transposed, times: themselves [R, F, F], the policy's
    features at the next step [R, F, F], and the rewards [R, F, 1].
    """
    growth = np.abs(np.linalg.eigvals(solve(own[0], GAMMA * following[0]))).max()
    return solve(own - GAMMA * following, rewards)[..., 0] * (1 if growth < 1 else np.nan)


class SessionValue:
    """Q is linear in the judge's view of a slate and in a few traits of the state.

    `realised` and `logged_q` are [slates]; `logged` is the mean return of a session.
    """

    def __init__(
        self,
        timeline: Timeline,
        memory: Memory,
        bootstrap: UserBootstrap,
        fitted: dict[str, np.ndarray],
    ) -> None:
        self._timeline, self._bootstrap = timeline, bootstrap
        steps, slates = timeline.steps, timeline.slates
        self._user, self._steps_left = steps.user[slates], steps.steps_left[slates]
        session, size = steps.session[slates], steps.size[slates]
        turn = slates - steps.session_offsets[session]
        first = np.searchsorted(steps.user, self._user)
        goes_on = range_sums(steps.steps_left > 0, first, slates - turn)
        self._opens = turn == 0
        self._state = np.column_stack(
            [
                np.ones(len(slates)),
                self._opens,
                np.log1p(turn),
                size,
                size == timeline.slate_size,
                (goes_on + 2 * np.mean(self._steps_left > 0)) / (slates - turn - first + 2),
                memory.of_user()[slates],
            ]
        )
        rewards = timeline.by_slate(timeline.outcomes["reward"][timeline.rows])
        self.realised = returns_to_go(rewards, self._steps_left)
        self.count = int(self._opens.sum())
        self.logged = self._at_openings(self.realised[:, None])[:, 0]

        self._logged = self._features(timeline.events.item[timeline.rows][None], fitted)
        self._own = bootstrap.products(self._logged, self._logged, self._user)
        self._rewards = bootstrap.products(self._logged, rewards[:, None], self._user)
        line = fitted_q(self._own, self._following(self._logged), self._rewards)
        self.logged_q = self._logged @ line[0]

    def of(
        self, items: np.ndarray, predicted: dict[str, np.ndarray], trust: dict[str, np.ndarray]
    ) -> np.ndarray:
        """[replicates] for a policy's `items` [draws, rows]. `trust` [replicates] is the factor by
        which the logged outcomes correct each of the judge's predictions."""
        features = self._features(items, predicted)
        scale = np.ones((len(self.logged), features.shape[1]))
        scale[:, 0], scale[:, 1] = trust["reward"], trust["ctr"]
        line = fitted_q(self._own, self._following(features) * scale[:, None], self._rewards)
        return np.sum(self._at_openings(features) * scale * line, -1)

    def _features(self, items: np.ndarray, predicted: dict[str, np.ndarray]) -> np.ndarray:
        timeline = self._timeline
        topics = timeline.topic_of_item[items]
        repeats = np.mean([timeline.earlier_in_slate(timeline.rows, one) for one in topics], 0)
        of_slate = map(timeline.by_slate, (predicted["reward"], predicted["ctr"], repeats))
        return np.column_stack([*of_slate, self._state])

    def _following(self, features: np.ndarray) -> np.ndarray:
        following = np.roll(features, -1, 0) * (self._steps_left > 0)[:, None]
        return self._bootstrap.products(self._logged, following, self._user)

    def _at_openings(self, values: np.ndarray) -> np.ndarray:
        user = self._user[self._opens]
        sessions = self._bootstrap.sums(np.ones((len(user), 1)), user)
        return ratio(self._bootstrap.sums(values[self._opens], user), sessions)
