"""Our estimates beside Open Bandit Pipeline's: `python -m benchmarks.open_bandit --data=FOLDER`.

FOLDER holds campaigns such as bts/all. It needs `sb-obp`. We read each log and judge a fixed
ranking, from end to end. The peer gets the logged columns, that ranking and our judge's
predictions, and computes its own weights.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags
from obp import ope

from morec_jax import prepare
from morec_jax.data.rewards import fit_reward
from morec_jax.data.splits import split_dataset
from morec_jax.evaluation.off_policy.estimators import estimates
from morec_jax.evaluation.off_policy.evaluator import OffPolicyEvaluation
from morec_jax.evaluation.off_policy.timeline import Timeline
from morec_jax.evaluation.off_policy.weights import Choices
from morec_jax.features.observations import ObservationBuilder
from morec_jax.features.statistics import fit_statistics
from morec_jax.registry import create_config

DATA = flags.DEFINE_string("data", None, "The Open Bandit Dataset.", required=True)
POSITIONS = 3


def compare(campaign: Path) -> Iterator[dict[str, Any]]:
    dataset = prepare(campaign, format="open_bandit")
    config = create_config(test_share=0.45)
    split = split_dataset(dataset, config)
    statistics = fit_statistics(split.training, fit_reward(split.training, config), config.graph)
    timeline = Timeline(split, ObservationBuilder.create(config, dataset, statistics))
    evaluation, events, rows = OffPolicyEvaluation(timeline), timeline.events, timeline.rows
    item, position, items = events.item[rows], events.position[rows] - 1, len(dataset.items)
    everywhere = [evaluation.response.predict(0 * item + one)["ctr"] for one in range(items)]
    predicted = np.repeat(np.stack(everywhere, 1)[..., None], POSITIONS, 2).astype(float)

    # We pool the slots of one page view, and the peer does not. Hardly any view has two rows here.
    lone = timeline.steps.size[timeline.step[rows]] == 1
    # Clicks are so rare that only a ranking of items clicked in the period avoids 0 = 0.
    clicks = np.bincount(item * POSITIONS + position, events.click[rows], items * POSITIONS)
    best = clicks.reshape(items, POSITIONS).argmax(0)
    shown = np.zeros((items, POSITIONS))
    shown[best, np.arange(POSITIONS)] = 1
    uniform = np.full((items, POSITIONS), 1 / items)
    for name, policy, draws in (
        ("fixed ranking", shown, best[None]),
        ("uniform", uniform, np.repeat(np.arange(items)[:, None], POSITIONS, 1)),
    ):
        chances = np.eye(timeline.slate_size)[position] * policy[item, position, None]
        judgement = evaluation.judge(Choices(draws[:, None], draws[:, position], chances))
        ours = estimates(evaluation.terms(judgement, "ctr"), lambda columns: columns[lone].sum(0))
        peers = {
            "ips": ope.InverseProbabilityWeighting(),
            "snips": ope.SelfNormalizedInverseProbabilityWeighting(),
            "dm": ope.DirectMethod(),
            "dr": ope.DoublyRobust(lambda_=evaluation.ceiling),
        }
        for estimator, peer in peers.items():
            theirs = peer.estimate_policy_value(
                reward=events.click[rows[lone]].astype(float),
                action=item[lone].astype(int),
                position=position[lone].astype(int),
                pscore=events.propensity[rows[lone]].astype(float),
                action_dist=np.tile(policy, (lone.sum(), 1, 1)),
                estimated_rewards_by_reg_model=predicted[lone],
            )
            log = f"{campaign.parent.name}/{campaign.name}, {lone.sum()} of {len(lone)} rows"
            yield {
                "log": log,
                "policy": name,
                "estimator": estimator,
                "ours": ours[estimator],
                "obp": theirs,
            }


def main(_: list[str]) -> None:
    campaigns = sorted(path.parent for path in Path(DATA.value).rglob("item_context.csv"))
    table = pd.DataFrame(row for campaign in campaigns for row in compare(campaign))
    print(table.to_string(index=False))
    print(f"Largest difference: {(table.ours - table.obp).abs().max():.1e}")


if __name__ == "__main__":
    app.run(main)
