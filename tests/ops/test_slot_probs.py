import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from morec_jax.ops.sampler import Groups, sample_slates
from morec_jax.ops.slot_probs import ScoredItems, compute_slot_log_probs

ITEM_COUNT, SLATE_COUNT, SLATE_SIZE = 32, 6, 5
GROUP_OF_RUN = np.array([0, 1, -1, 0], np.int32)
GROUP_OF_ITEM = GROUP_OF_RUN.repeat(ITEM_COUNT // len(GROUP_OF_RUN))
PENALTY = np.linspace(0, 1.5, SLATE_COUNT, dtype=np.float32)
SLATE_INDEX = np.arange(SLATE_COUNT)[:, None]


@pytest.fixture(scope="module", params=[ITEM_COUNT, 3], ids=["full slates", "empty slots"])
def sampled(request):
    """Logits [B, items], the sampler's slates and log-probabilities [B, K], and the result for
    every allowed item [B, items, K]. Only the first `request.param` items are allowed."""
    allowed_count, rng = request.param, np.random.default_rng(0)
    queries = rng.normal(size=(SLATE_COUNT, 1, 4)).astype(np.float32)
    table = rng.normal(size=(ITEM_COUNT, 4)).astype(np.float32)
    exclude = np.where(np.arange(ITEM_COUNT) < allowed_count, -1, np.arange(ITEM_COUNT))
    with jax.default_matmul_precision("highest"):
        slates, log_probs = jax.device_get(
            sample_slates(
                jax.random.key(0),
                queries,
                table,
                np.tile(exclude, (SLATE_COUNT, 1)),
                k=SLATE_SIZE,
                groups=Groups(GROUP_OF_RUN, PENALTY),
            )
        )
    logits = queries[:, 0] @ table[:allowed_count].T
    slate_index, ids = np.indices(logits.shape).reshape(2, -1)
    actual = compute_slot_log_probs(
        ScoredItems(slates, logits[SLATE_INDEX, slates], GROUP_OF_ITEM[slates]),
        log_probs,
        PENALTY,
        ScoredItems(ids, logits.ravel(), GROUP_OF_ITEM[ids]),
        slate_index,
    )
    return logits, slates, log_probs, actual.reshape(*logits.shape, SLATE_SIZE)


def test_each_slot_is_a_penalized_softmax_over_the_remaining_items(sampled):
    logits, slates, _, actual = sampled
    groups = GROUP_OF_ITEM[: logits.shape[1]]
    expected = np.full(actual.shape, -np.inf)
    for row, slot in np.argwhere(slates >= 0):
        earlier = slates[row, :slot]
        repeat_count = np.sum(groups[earlier, None] == groups, 0) * (groups >= 0)
        penalized = logits[row] - PENALTY[row] * repeat_count
        penalized[earlier] = -np.inf
        expected[row, :, slot] = log_softmax(penalized)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_sampled_item_has_the_samplers_log_probability(sampled):
    logits, slates, log_probs, actual = sampled
    is_filled = slates >= 0
    assert np.all(is_filled.sum(1) == min(SLATE_SIZE, logits.shape[1]))
    sampled_log_probs = actual[SLATE_INDEX, slates, np.arange(SLATE_SIZE)]
    np.testing.assert_allclose(sampled_log_probs[is_filled], log_probs[is_filled], atol=1e-5)
