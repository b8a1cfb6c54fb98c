"""KuaiRec (Gao et al., CIKM 2022)."""

from pathlib import Path

from morec_jax.data.formats.base import Format, Layout, Tables, find_logs
from morec_jax.data.formats.kuairand import USERS


def _find(path: Path) -> Tables:
    """A folder gives its big matrix; a file, such as the small matrix, gives itself."""
    logs = find_logs(path, "big_matrix.csv*")
    items = sorted(logs[0].parent.glob("item_categories.csv*"))
    users = sorted(logs[0].parent.glob("user_features.csv*"))
    return Tables(logs, items or None, users or None)


FORMAT = Format(
    find=_find,
    events=Layout(
        names={
            "item_id": "video_id",
            "click": "watch_ratio",
            "watch_seconds": "play_duration",
            "duration_seconds": "video_duration",
        },
        convert={
            "click": "({} > 2)::DOUBLE",  # the log has no click; the publishers suggest this one
            "watch_seconds": "{} / 1000",
            "duration_seconds": "{} / 1000",
        },
    ),
    items=Layout(names={"item_id": "video_id", "category": "feat"}),
    users=USERS,
    timezone="UTC+8",
    drops_untimed_rows=True,
)
