"""The figure that picks a run's best checkpoint. It reads the validation period only."""

import numpy as np

from morec_jax.data.splits import EventRange
from morec_jax.evaluation.evaluation_set import EvaluationSet, sample_users
from morec_jax.evaluation.logged import TOP_K, Ranking, score_rows
from morec_jax.evaluation.metrics import concordance
from morec_jax.features.observations import ObservationBuilder
from morec_jax.inference.policy import Policy

MAX_VALIDATION_EVENTS = 300_000
MOST_RANKED, POOL = 8192, 25_000


class Validation:
    """Concordance with the model's own reward where users rejected items, and else NDCG."""

    def __init__(self, events: EventRange, builder: ObservationBuilder) -> None:
        users = sample_users(events, MAX_VALIDATION_EVENTS)
        self._held_out = held_out = EvaluationSet(events, builder, users)
        rows, positive_count = held_out.rows, len(held_out.positive_rows)
        self._user = held_out.user[rows]
        self._reward = builder.statistics.feedback.reward(
            held_out.feedback[rows], builder.config.click_weight
        )
        has_pairs = np.any((np.diff(self._user) == 0) & (np.diff(self._reward) != 0))
        is_ranked = positive_count and (positive_count == len(rows) or not has_pairs)
        self._ranking = Ranking(held_out, MOST_RANKED, POOL) if is_ranked else None

    def __call__(self, policy: Policy) -> dict[str, float]:
        """ "validation" is to be maximised, or NaN; any other figure is only recorded."""
        held_out = self._held_out
        if self._ranking:
            metrics = self._ranking.next_item(policy)
            return {
                "validation": float(metrics[f"ndcg@{TOP_K}"].mean()),
                "cumulative_reward": float(metrics["cumulative_reward"].mean()),
            }
        if not len(held_out.rows):
            return {"validation": np.nan}
        agreement = concordance(self._user, score_rows(held_out, policy), self._reward)
        return {"validation": float(agreement.mean()) if len(agreement) else np.nan}
