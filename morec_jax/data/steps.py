"""Cuts a log into sessions, requests and the steps (slates) of the decision process."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from morec_jax.data.log import CONTINUES, STARTS_REQUEST, STARTS_SESSION, EventLog
from morec_jax.data.ranges import offsets_of, owners_of


@dataclass(frozen=True)
class Steps:
    offsets: np.ndarray  # [steps + 1] into the events
    run_start: np.ndarray  # [steps] offset of the request, or else the session, that it is part of
    session_offsets: np.ndarray  # [sessions + 1] into the steps
    session: np.ndarray  # [steps]
    user: np.ndarray  # [steps]

    def __len__(self) -> int:
        return len(self.session)

    @property
    def start(self) -> np.ndarray:
        return self.offsets[:-1]

    @property
    def size(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def steps_left(self) -> np.ndarray:
        """T - t: how many steps of its session follow each step."""
        return self.session_offsets[self.session + 1] - 1 - np.arange(len(self))

    def left_in(self, episode: str) -> np.ndarray:
        """As `steps_left`, where an episode is a "session" or a "user"'s whole history."""
        if episode == "session":
            return self.steps_left
        return np.searchsorted(self.user, self.user, side="right") - 1 - np.arange(len(self))

    @property
    def session_events(self) -> np.ndarray:
        """[sessions + 1] offsets into the events."""
        return self.offsets[self.session_offsets]


def cut_steps(events: EventLog, slate_size: int) -> Steps:
    """A step is up to `slate_size` consecutive events of one request, or else of one session."""
    runs = np.append(np.flatnonzero(events.boundary != CONTINUES), len(events))
    run_offsets = offsets_of(-(-np.diff(runs) // slate_size))
    run = owners_of(run_offsets)
    start = runs[run] + (np.arange(len(run)) - run_offsets[run]) * slate_size
    session_offsets = np.append(np.flatnonzero(events.boundary[start] == STARTS_SESSION), len(run))
    return Steps(
        offsets=np.append(start, len(events)),
        run_start=runs[run],
        session_offsets=session_offsets,
        session=owners_of(session_offsets),
        user=np.searchsorted(events.user_offsets, start, side="right") - 1,
    )


def mark_boundaries(
    user_offsets: np.ndarray,
    time_ms: np.ndarray,
    request: np.ndarray,
    session: np.ndarray,
    session_gap_ms: int,
) -> np.ndarray:
    """`EventLog.boundary` for events sorted by user and time. A key of 0 means "no id".

    A session starts at a user's first event, where the session id changes between two rows that
    both have one, and otherwise after more than `session_gap_ms` of idle time.
    """
    boundary = np.full(len(time_ms), CONTINUES, np.int8)
    named = (session[1:] != 0) & (session[:-1] != 0)
    new_session = np.where(named, session[1:] != session[:-1], np.diff(time_ms) > session_gap_ms)
    boundary[1:][request[1:] != request[:-1]] = STARTS_REQUEST
    boundary[1:][new_session] = STARTS_SESSION
    boundary[user_offsets[user_offsets < len(time_ms)]] = STARTS_SESSION
    return boundary


def slate_times(rows: dict[str, np.ndarray], session_gap_ms: int) -> np.ndarray:
    """The times of rows sorted by user and time, with each scattered slate at its first time.

    Where a click is stamped when it happens, time alone would order a slate by its outcomes. An id
    that comes back after a session's gap, or with a position that it has had, names another slate.
    """
    user, request, position, time_ms = (rows[k] for k in ("user", "request", "position", "time_ms"))
    goes_on = np.r_[False, (np.diff(user) == 0) & (request[1:] == request[:-1])]
    is_scattered = goes_on & np.r_[False, np.diff(position) < 0]
    runs = np.flatnonzero(~goes_on)
    is_scattered[runs] = pd.DataFrame({"user": user[runs], "request": request[runs]}).duplicated()
    if not (is_scattered := is_scattered & (request != 0)).any():
        return time_ms
    frame = pd.DataFrame(
        {"user": user, "request": request, "position": position, "time": time_ms}
    ).assign(is_scattered=is_scattered)
    idle = frame.groupby(["user", "request"]).time.diff()
    frame["is_first"] = ~(idle <= session_gap_ms)
    keys = ["user", "request", "use"]
    frame["use"] = frame.groupby(keys[:2]).is_first.cumsum()
    frame["is_scattered"] &= ~frame.is_first
    frame["is_repeat"] = frame.duplicated([*keys, "position"])
    slates = frame.groupby(keys)
    is_moved = slates.is_scattered.transform("any") & ~slates.is_repeat.transform("any")
    return np.where(is_moved, slates.time.transform("min"), time_ms)
