"""The named worlds and their constants. Standard library only, so listing them is instant."""

from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

from morec_jax.errors import InputError

SLATE_SIZE = 10
MAX_SLATES = 8  # per session
MEMORY = 200  # impressions for which a user recognises an item
CATEGORIES = (
    "animals", "art", "beauty", "cars", "comedy", "dance", "education", "family", "fashion",
    "film", "finance", "fitness", "food", "games", "home", "music", "news", "science", "sport",
    "travel",
)  # fmt: skip


class Behaviour(NamedTuple):
    """How a world's users respond. Weights act on traits of about unit variance."""

    # Logit of a click on an examined item.
    click_bias: float = -1.45
    click_affinity: float = 0.65
    click_bait: float = 0.55
    click_quality: float = 0.27
    click_boredom: float = 0.05
    click_repeat: float = 1.0
    position_bias: float = 0.15  # position k is examined with chance 1 / (1 + this * k)

    # Logit of the share watched after a click.
    watch_bias: float = 0.4
    watch_affinity: float = 0.25
    watch_quality: float = 0.6
    watch_bait: float = 0.15
    watch_length: float = 0.4
    watch_noise: float = 0.8

    # What one click adds to a slate's worth.
    worth_quality: float = 0.0
    worth_bait: float = 0.0
    worth_variety: float = 0.0
    stale_below: float = 0.5  # a click on a topic less fresh than this is a loss

    # Logit of leaving after a slate.
    exit_bias: float = -0.2
    exit_clicks: float = 0.2
    exit_boredom: float = 0.15

    # Change of state with each slate.
    satisfaction_rate: float = 0.15
    boredom_kept: float = 0.6
    staling: float = 0.8  # share of a topic's freshness that one click uses up
    staleness_kept: float = 0.7
    interest_pull: float = 0.05

    # Change of state with each night.
    satisfaction_kept_overnight: float = 0.97
    boredom_kept_overnight: float = 0.5
    staleness_kept_overnight: float = 0.8
    interest_kept_overnight: float = 0.85
    interest_drift: float = 0.5  # standard deviation of short-term interests

    # Logit of a visit on a given day: bias + habit + effect * tanh(satisfaction).
    return_bias: float = -1.15
    return_effect: float = 0.0


@dataclass(frozen=True)
class World:
    """A catalog and the behaviour of its users."""

    name: str
    description: str
    behaviour: Behaviour
    items: int = 2_000  # a multiple of the number of categories
    seed: int = 0  # fixes the catalog and what profiles say about interests
    popularity_spread: float = 1.2  # standard deviation of log popularity


WORLDS: dict[str, World] = {
    world.name: world
    for world in (
        World(
            "quality",
            "Users return for good items and are put off by bait.",
            Behaviour(worth_quality=0.14, worth_bait=0.18, return_bias=-1.05, return_effect=1.45),
            seed=1,
        ),
        World(
            "variety",
            "Users return when the topics they watch vary.",
            Behaviour(worth_variety=0.65, return_bias=-2.0, return_effect=3.0),
            seed=2,
        ),
        World(
            "long_tail",
            "Quality has a weak effect on return, and most of 50,000 items are rarely shown.",
            Behaviour(worth_quality=0.14, worth_bait=0.18, return_bias=-1.1, return_effect=0.45),
            items=50_000,
            seed=3,
            popularity_spread=1.8,
        ),
        World(
            "null",
            "Return is habit alone: slates do not affect it.",
            Behaviour(),
            seed=4,
        ),
    )
}


def find_world(world: str | World) -> World:
    """Return the world of that name, or a custom world once it is checked."""
    if isinstance(world, World):
        check_count("items", world.items, least=len(CATEGORIES) * SLATE_SIZE)
        if world.items % len(CATEGORIES):
            raise InputError(f"items must be a multiple of {len(CATEGORIES)}, got {world.items}.")
        return world
    if not isinstance(world, str) or world not in WORLDS:
        raise InputError(f"Unknown world {world!r}. Choose from: {', '.join(WORLDS)}.")
    return WORLDS[world]


def check_count(name: str, value: int, least: int = 1) -> None:
    """Raise unless `value` is a whole number of at least `least`."""
    if not isinstance(value, Integral) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}.")
