"""How a log is read and prepared. Imports nothing heavy, so that help is instant."""

import codecs
import re
from dataclasses import dataclass
from datetime import date, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from morec_jax.config import check_fields, setting
from morec_jax.data.formats import FORMATS
from morec_jax.errors import InputError

EVENT_COLUMNS = (
    "user_id",
    "item_id",
    "timestamp",
    "click",
    "watch_seconds",
    "duration_seconds",
    "rating",
    "request_id",
    "position",
    "session_id",
    "propensity",
    "text",
    "event_type",
)
KNOWN_COLUMNS = (*EVENT_COLUMNS, "category", "author")
UNIT_MS = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}  # milliseconds in each unit of Unix time


@dataclass(frozen=True)
class DataOptions:
    """The options of `prepare`; each is also a flag."""

    format: str = setting("events", f"Layout of the data: {', '.join(FORMATS)}.")
    columns: str = setting("", "Your names for the columns: user_id=uid,item_id=video_id.")
    value_columns: str = setting(
        "", "Other numeric columns of the events to keep, for use in a reward: revenue,shares."
    )
    timezone: str = setting(
        "",
        "Where days begin, and the zone of times that name none: Europe/Paris or UTC+8. "
        "Empty: the format's own (UTC for events).",
    )
    time_format: str = setting(
        "",
        "How times are written: a strptime pattern such as '%d/%m/%Y %H:%M', a unit of Unix time "
        "(s, ms, us, ns) or excel. Empty: ISO 8601, or Unix time in the unit that its size shows.",
    )
    encoding: str = setting("utf-8", "Encoding of text files, such as cp1252, utf-16 or gbk.")
    decimal: str = setting(
        "", "Decimal mark, '.' or ','. Empty: either, but a number such as 1,234 is refused."
    )
    session_gap_minutes: float = setting(
        30.0, "Idle time that ends a session, where the log has no session_id.", high=1e12
    )
    city: str = setting("", "Keep only the items of this city, such as Yelp's businesses.")
    start_date: str = setting("", "Drop events before this day, written as 2019-01-01.")
    end_date: str = setting("", "Drop events after this day, written as 2019-12-31.")
    k_core: int = setting(
        0, "Drop users and items with fewer events, repeatedly, until all that remain have enough."
    )
    min_user_events: int = setting(0, "Drop users with fewer events. The paper uses 10.")
    long_video_minutes: float = setting(
        0.0, "Give longer items a long_video feature; 0 is off. The paper uses 20."
    )
    fill_user_features: bool = setting(
        False, "Fill missing user features with the commonest value, as the paper does."
    )
    memory_gb: float = setting(
        4.0, "Memory for reading and sorting; the rest spills to disk.", high=1e6
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if self.session_gap_minutes == 0:
            raise InputError("--session_gap_minutes must be above 0.")
        if self.memory_gb < 0.25:
            raise InputError(f"--memory_gb must be at least 0.25, not {self.memory_gb}.")
        if self.decimal not in ("", ".", ","):
            raise InputError(f"--decimal must be '.' or ',', not {self.decimal!r}.")
        if self.time_format not in ("", "excel", *UNIT_MS) and "%" not in self.time_format:
            raise InputError(
                "--time_format must be s, ms, us, ns, excel or a pattern such as "
                f"'%d/%m/%Y %H:%M', not {self.time_format!r}."
            )
        try:
            "".encode(self.encoding)
        except (LookupError, ValueError):
            raise InputError(f"--encoding={self.encoding} is not a known encoding.") from None
        object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
        object.__setattr__(self, "value_columns", ",".join(self.get_value_names()))
        if reserved := [name for name in self.get_value_names() if name in EVENT_COLUMNS]:
            raise InputError(
                f"--value_columns takes columns outside the event schema, not {reserved[0]}."
            )
        self.column_map()
        self.zone()
        first, last = self.days()
        if first > last:
            raise InputError(f"--start_date={first} is after --end_date={last}.")

    def days(self) -> tuple[date, date]:
        """The first and the last day to keep."""
        return (
            _day("start_date", self.start_date) if self.start_date else date.min,
            _day("end_date", self.end_date) if self.end_date else date.max,
        )

    def get_value_names(self) -> tuple[str, ...]:
        """The distinct plain names in `value_columns`, in their order."""
        return tuple(dict.fromkeys(filter(None, map(plain_name, self.value_columns.split(",")))))

    def column_map(self) -> dict[str, str]:
        """The source's name for each column that `columns` maps."""
        mapping: dict[str, str] = {}
        for pair in filter(str.strip, self.columns.split(",")):
            ours, _, theirs = (part.strip() for part in pair.partition("="))
            if not theirs:
                raise InputError(f"--columns takes pairs such as user_id=uid, not {pair!r}.")
            if ours not in KNOWN_COLUMNS:
                raise InputError(
                    f"--columns: {ours!r} is not one of {', '.join(KNOWN_COLUMNS)}. "
                    "Your own name goes on the right, as in user_id=uid."
                )
            if ours in mapping:
                raise InputError(f"--columns maps {ours} twice.")
            mapping[ours] = theirs
        return mapping

    def zone(self) -> tzinfo:
        """`timezone` as a fixed offset or a named zone."""
        name = self.timezone.strip()
        if name.upper() in ("", "UTC", "GMT", "Z"):
            return timezone(timedelta(0))
        try:
            if fixed := re.fullmatch(r"(?i:UTC|GMT)?([+-])(\d\d?)(?::?([0-5]\d))?", name):
                offset = timedelta(hours=int(fixed[2]), minutes=int(fixed[3] or 0))
                return timezone(-offset if fixed[1] == "-" else offset)
            return ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise InputError(
                f"--timezone={name} is not a known zone. Use a name such as Europe/Paris, "
                "or an offset such as UTC+8."
            ) from None


def plain_name(name: str) -> str:
    """A column's name without regard to case and spacing: " User ID" gives user_id."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _day(name: str, text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise InputError(f"--{name} must be a day such as 2019-01-31, not {text!r}.") from None
