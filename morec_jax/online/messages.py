"""The bodies of requests and responses, with their limits."""

from typing import Annotated, Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, PlainValidator, model_validator

MAX_K = 100
MAX_CANDIDATES = 5000  # and as many exclusions
MAX_ROWS = 10_000  # events, items or users in one request
MAX_FEATURES = 500
MAX_CELLS = 500_000  # rows times columns of the items or users in one request
MAX_VALUE_COLUMNS = 64  # numeric fields of events outside the schema
MAX_LIST_LENGTH = 4096  # of a feature
MAX_ID_LENGTH = 256
MAX_TEXT_LENGTH = 20_000
MAX_BODY_BYTES = 4 << 20
MAX_BRACKETS = 250_000  # `[` and `{` in a body: parsing allocates about 70 bytes for each
REQUEST_TIMEOUT_SECONDS = 30  # to send a request's headers, and again to send its body


def _checked_id(value: Any) -> str | int:
    text = str(value)
    is_usable = text.strip() and len(text) <= MAX_ID_LENGTH and "\0" not in text
    if type(value) not in (str, int) or not is_usable:
        raise ValueError(f"an id is an integer, or text of 1 to {MAX_ID_LENGTH} visible characters")
    text.encode()  # refuses half a surrogate pair, which JSON can spell
    return value


Id = Annotated[str | int, PlainValidator(_checked_id, json_schema_input_type=str | int)]
Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]


def _check_feature(value: Any) -> Any:
    """A union type would allocate an error for each of its members and each list element."""
    elements = value if isinstance(value, list) else [] if value is None else [value]
    if len(elements) > MAX_LIST_LENGTH:
        raise ValueError(f"a list has at most {MAX_LIST_LENGTH} elements")
    for element in elements:
        if isinstance(element, str) and len(element) <= MAX_TEXT_LENGTH:
            element.encode()  # refuses half a surrogate pair
        elif not isinstance(element, int | float) or not abs(element) < 1e300:
            raise ValueError(
                f"a feature is a finite number, a text of at most {MAX_TEXT_LENGTH} characters, "
                "or a list of them"
            )
    return value


Feature = Annotated[
    Any,
    PlainValidator(_check_feature, json_schema_input_type=Text | float | list[Text | float] | None),
]


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_field_count(cls, data: Any) -> Any:
        """With `fail_fast` on lists, this bounds the number of errors that a body can cause."""
        if isinstance(data, dict) and len(data) > MAX_FEATURES:
            raise ValueError(f"an object has at most {MAX_FEATURES} fields")
        return data


class SlateRequest(Message):
    user_id: Id
    k: int = Field(10, ge=1, le=MAX_K, strict=True)
    retention_weight: float | None = Field(None, ge=0, le=1, strict=True)
    candidates: Annotated[list[Id], Field(max_length=MAX_CANDIDATES, fail_fast=True)] | None = None
    exclude: list[Id] = Field(default_factory=list, max_length=MAX_CANDIDATES, fail_fast=True)
    exclude_seen: bool | None = None
    sample: bool = Field(True, description="False takes the best items, and never explores.")
    at: AwareDatetime | None = Field(None, description="ISO time with a zone, or Unix time.")


class ServedItem(BaseModel):
    item_id: str | int
    score: float
    propensity: float
    explored: bool


class SlateResponse(BaseModel):
    request_id: str
    items: list[ServedItem]
    model_step: int


class Event(Message):
    """An item shown. Ranges are checked as those of a log are. Other numeric fields are kept."""

    model_config = ConfigDict(extra="allow")

    user_id: Id
    item_id: Id
    timestamp: float | Annotated[str, Field(max_length=64)]
    click: float | None = None
    watch_seconds: float | None = None
    duration_seconds: float | None = None
    rating: float | None = None
    text: Text | None = None
    request_id: Id | None = None
    position: float | None = None
    session_id: Id | None = None
    propensity: float | None = None
    event_type: Id | None = None


class Feedback(Message):
    events: list[Event] = Field(max_length=MAX_ROWS, fail_fast=True)


class Described(Message):
    """Any other field is a feature."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Feature] = Field(init=False)


class Item(Described):
    item_id: Id


class User(Described):
    user_id: Id


class Items(Message):
    items: list[Item] = Field(min_length=1, max_length=MAX_ROWS, fail_fast=True)


class Users(Message):
    users: list[User] = Field(min_length=1, max_length=MAX_ROWS, fail_fast=True)


class Retirement(Message):
    item_ids: list[Id] = Field(min_length=1, max_length=MAX_ROWS, fail_fast=True)
