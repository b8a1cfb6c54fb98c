"""What each user had seen and clicked before a slate, for any item that might be put in it."""

import numpy as np

from morec_jax.data.ranges import range_sums
from morec_jax.evaluation.off_policy.timeline import Timeline

PRIOR_CLICKS = 3  # a ratio of clicks or impressions starts from this many on each side
RECENT_EVENTS, LATEST_EVENTS = 100, 20


class Tally:
    """Sums of `values` [events, V] over the events of one `group` within any range of a log."""

    def __init__(self, group: np.ndarray, values: np.ndarray) -> None:
        self._span = np.int64(len(group) + 1)
        order = _by_group(group)
        self._keys = group[order] * self._span + order
        self._totals = np.zeros((len(group) + 1, values.shape[1]))
        np.cumsum(values[order], axis=0, dtype=np.float64, out=self._totals[1:])

    def before(self, group: np.ndarray, *offsets: np.ndarray) -> list[np.ndarray]:
        """[..., V] for each of `offsets`, up to a constant for each group."""
        group, *ends = np.broadcast_arrays(group, *offsets)
        # Searched in nearly sorted order, the keys stay in the CPU's cache.
        order = _by_group(group.ravel())
        base, place = group.ravel()[order] * self._span, np.empty(len(order), np.int64)
        sums = []
        for end in ends:
            place[order] = np.searchsorted(self._keys, base + end.ravel()[order])
            sums.append(self._totals.take(place.reshape(group.shape), 0))
        return sums

    def between(self, group: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        earlier, later = self.before(group, start, end)
        return later - earlier


def _by_group(group: np.ndarray) -> np.ndarray:
    """A stable order. NumPy sorts narrow integers in linear time."""
    shifted = group - group.min(initial=0)
    return np.argsort(shifted.astype(np.min_scalar_type(shifted.max(initial=0))), kind="stable")


class Memory:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        item, past, click = timeline.events.item, timeline.past, timeline.click
        items = len(timeline.topic_of_item)
        shown, clicks = (np.bincount(item[past], w, items) for w in (None, click[past]))
        usual = (clicks + PRIOR_CLICKS) / (shown + PRIOR_CLICKS * len(past) / (clicks.sum() + 1))
        topic = timeline.topic_of_item[item]
        self.topics = int(timeline.topic_of_item.max()) + 1
        self._topic_share = np.bincount(topic, minlength=self.topics) / len(topic)
        self._values = np.column_stack([np.ones(len(item)), click, usual[item]])
        self._by_topic, self._by_item = Tally(topic, self._values), Tally(item, self._values[:, :1])
        self._first = timeline.events.user_offsets[timeline.steps.user]
        self._end = timeline.moments.end

    def _start(self, step: np.ndarray, window: int) -> np.ndarray:
        return np.maximum(self._first[step], self._end[step] - window)

    def of_user(self) -> np.ndarray:
        """[steps, F]: how readily the user clicks, overall and lately, and how much is known."""
        starts = np.stack([self._first, self._start(np.arange(len(self._end)), LATEST_EVENTS)])
        sums = range_sums(self._values, starts, self._end)
        return np.column_stack([*_lift(sums), 1 / np.sqrt(1 + sums[0, :, 0])]).astype(np.float32)

    def of_topic(self, step: np.ndarray, topic: np.ndarray) -> np.ndarray:
        """[..., F]: how often the topic was shown to the user, and how it was taken."""
        windows = len(self._values), RECENT_EVENTS, LATEST_EVENTS
        starts = (self._start(step, window) for window in windows)
        now, *earlier = self._by_topic.before(topic, self._end[step], *starts)
        ever, recent, latest = (now - sums for sums in earlier)
        fair = (self._end[step] - self._first[step]) * self._topic_share[topic]
        exposure = np.log((ever[..., 0] + PRIOR_CLICKS) / (fair + PRIOR_CLICKS))
        columns = exposure, _lift(ever), _lift(recent), np.log1p(latest[..., 0])
        return np.stack(columns, -1, dtype=np.float32)

    def was_shown(self, step: np.ndarray, item: np.ndarray, window: int) -> np.ndarray:
        """Whether each item is among the user's last `window` events before its step."""
        return self._by_item.between(item, self._start(step, window), self._end[step])[:, 0] > 0


def _lift(sums: np.ndarray) -> np.ndarray:
    """The log ratio of clicks to those that the items usually get."""
    return np.log((sums[..., 1] + PRIOR_CLICKS) / (sums[..., 2] + PRIOR_CLICKS))
