"""A prepared log in memory: flat event columns, and tables of items and users."""

from dataclasses import dataclass, field

import numpy as np

PAD = -1  # fills every index array where there is nothing

# Values of `EventLog.boundary`.
CONTINUES, STARTS_REQUEST, STARTS_SESSION = 0, 1, 2

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS

WORDS_PER_TEXT = 64
FEEDBACK = ("click", "watch_seconds", "rating")
# The columns that an EventLog may be made without: a row of each where it is absent.
ABSENT_ROWS: dict[str, np.ndarray] = {
    "words": np.zeros(0, np.uint16),
    "text_length": np.array(np.nan, np.float32),
    "tips": np.array(np.nan, np.float32),
    "event_type": np.array(PAD, np.int16),
    "values": np.zeros(0, np.float32),
}
_NOT_GIVEN = np.zeros(0)


@dataclass(frozen=True)
class EventLog:
    """One entry per item shown, sorted by user and then time. Columns may be memory-mapped.

    A column that the source lacks is a broadcast of its missing value and takes no memory.
    """

    user_offsets: np.ndarray  # int64 [users + 1]; user u owns offsets[u]:offsets[u + 1]
    item: np.ndarray  # int32 [events], index into the item table
    time_ms: np.ndarray  # int64 [events], Unix time
    boundary: np.ndarray  # int8 [events]; a user's first event starts a session
    click: np.ndarray  # float32 [events], 0 or 1; NaN where missing
    watch_seconds: np.ndarray  # float32 [events]; NaN where missing
    duration_seconds: np.ndarray  # float32 [events], else the item's; NaN where missing or zero
    rating: np.ndarray  # float32 [events]; NaN where missing
    position: np.ndarray  # int16 [events], as logged; PAD where missing
    propensity: np.ndarray  # float32 [events]; NaN where missing
    # uint16 [events, WORDS_PER_TEXT], or [events, 0] without text: the text's first known words.
    # Id i is `Dataset.words[i - 1]`, and 0 is padding.
    words: np.ndarray = field(default_factory=lambda: _NOT_GIVEN)
    # float32 [events], words in the whole text; NaN where missing
    text_length: np.ndarray = field(default_factory=lambda: _NOT_GIVEN)
    # float32 [events], the user's tips on the item by the end of that day; NaN in a log without any
    tips: np.ndarray = field(default_factory=lambda: _NOT_GIVEN)
    # int16 [events], index into `Dataset.event_types`; PAD where missing
    event_type: np.ndarray = field(default_factory=lambda: _NOT_GIVEN)
    # float32 [events, len(Dataset.value_names)]; NaN where missing
    values: np.ndarray = field(default_factory=lambda: _NOT_GIVEN)

    def __post_init__(self) -> None:
        for name, row in ABSENT_ROWS.items():
            if getattr(self, name) is _NOT_GIVEN:
                object.__setattr__(self, name, np.broadcast_to(row, (len(self), *row.shape)))

    def __len__(self) -> int:
        return len(self.item)


@dataclass(frozen=True)
class Entities:
    """The items or the users of a log, with their features as tokens of one vocabulary."""

    ids: np.ndarray  # [count]; int64 if the source's ids were integers, else str objects
    tokens: np.ndarray  # int32 [count, width >= 1], index into `vocabulary`, or PAD
    vocabulary: tuple[tuple[str, str], ...]  # (column, value or bucket) of each token
    tags: np.ndarray  # int32 [count, width >= 1], index into `tag_names`, or PAD; items only
    tag_names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Dataset:
    """Everything that `morec prepare` makes."""

    events: EventLog
    items: Entities
    users: Entities
    item_duration_seconds: np.ndarray  # float32 [items]; NaN where unknown
    feedback: tuple[str, ...]  # which of click, watch_seconds and rating the log holds
    utc_offset_ms: int  # added to `time_ms` to find the local day and hour
    session_gap_ms: int  # the idle time that ends a session
    fingerprint: str  # a hash of the content: equal logs have equal fingerprints
    retired_item_ids: tuple[str, ...] = field(default=(), kw_only=True)  # from an event store
    words: tuple[str, ...] = field(default=(), kw_only=True)  # of the texts, the commonest first
    event_types: tuple[str, ...] = field(default=(), kw_only=True)  # sorted and distinct
    value_names: tuple[str, ...] = field(default=(), kw_only=True)  # of `EventLog.values`
    # `EventLog.boundary` cannot tell where every session is one request.
    has_request_ids: bool = field(default=False, kw_only=True)
    # Some rows have a request id, but most have none, and their sessions are not slates.
    has_sparse_request_ids: bool = field(default=False, kw_only=True)
