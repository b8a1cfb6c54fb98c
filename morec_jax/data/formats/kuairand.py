"""KuaiRand Pure, 1K and 27K (Gao et al., CIKM 2022)."""

import re
from pathlib import Path

from morec_jax.data.formats.base import Format, Layout, Tables, find_logs
from morec_jax.errors import InputError

_PROFILE = (
    "user_active_degree",
    "is_lowactive_period",
    "is_live_streamer",
    "is_video_author",
    "follow_user_num_range",
    "fans_user_num_range",
    "friend_user_num_range",
    "register_days_range",
    *(f"onehot_feat{number}" for number in range(18)),
)
# Each count in the user table has a range beside it, which is the one kept. KuaiRec shares it.
USERS = Layout(features=_PROFILE, categorical=_PROFILE, missing=("-124",))


def _find(path: Path) -> Tables:
    """A folder gives its standard logs; a file, such as the random-exposure log, gives itself."""
    logs = find_logs(path, "log_standard_*.csv*")
    editions = {name for log in logs for name in re.findall(r"_(pure|1k|27k)[._]", log.name)}
    if len(editions) > 1:
        raise InputError(f"{path} mixes the editions {', '.join(sorted(editions))} of KuaiRand.")
    ending = f"_{editions.pop() if editions else ''}*.csv*"
    # video_features_statistic averages feedback over the whole month, so it would leak the future.
    items = sorted(logs[0].parent.glob("video_features_basic" + ending))
    users = sorted(logs[0].parent.glob("user_features" + ending))
    return Tables(logs, items or None, users or None)


FORMAT = Format(
    find=_find,
    events=Layout(
        names={
            "item_id": "video_id",
            "timestamp": "time_ms",  # `date` disagrees with it
            "click": "is_click",
            "watch_seconds": "play_time_ms",
            "duration_seconds": "duration_ms",
        },
        convert={"watch_seconds": "{} / 1000", "duration_seconds": "{} / 1000"},
    ),
    items=Layout(
        names={
            "item_id": "video_id",
            "category": "tag",
            "author": "author_id",
            "duration_seconds": "video_duration",
        },
        convert={"duration_seconds": "{} / 1000"},
        features=("category", "author", "upload_type", "music_type"),
        categorical=("music_type",),
        missing=("-124",),
    ),
    users=USERS,
    timezone="UTC+8",
)
