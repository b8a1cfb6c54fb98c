from types import SimpleNamespace

import numpy as np
import pytest
from training_setup import TrainingSetup

from morec_jax.evaluation.calibration import select_retention_weight


def policy_losing(loss_share):
    """Shows item 500 * weight, whose engagement falls in proportion."""
    return SimpleNamespace(
        states=lambda observations: None,
        slates=lambda states, k, weight, **_: SimpleNamespace(
            items=np.array([[round(500 * weight), -1]])
        ),
        scores=lambda states, moment, items, weight: 1 - loss_share * items / 1000,
    )


@pytest.mark.parametrize(
    ("settings", "loss", "expected"),
    [
        ({}, 1.0, 0.4),
        ({}, 0.1, 0.8),
        ({}, -0.5, 0.8),
        ({"engagement_budget": 0.05}, 1.0, 0.1),
        ({"retention_weight": 0.9}, 1.0, 0.9),
    ],
)
def test_the_default_is_the_highest_weight_within_the_budget(dataset, settings, loss, expected):
    setup = TrainingSetup(dataset, **settings)
    weight = select_retention_weight(setup.split.training, setup.builder, policy_losing(loss))
    assert weight == expected
