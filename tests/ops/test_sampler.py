"""The sampler against the exact law, worked out densely in float64."""

import functools
import os
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.pallas import mosaic_gpu
from scipy import special, stats

from morec_jax.ops import blocks, categorical, hopper, sampler
from morec_jax.ops.sampler import Groups, fill_slates, greedy_slates, sample_slates
from morec_jax.ops.sharded_sampler import greedy_sharded_slates, sample_sharded_slates, shard_table

requires_hopper = pytest.mark.skipif(not hopper.is_available(), reason="requires a Hopper GPU")
requires_accelerator = pytest.mark.skipif(
    jax.default_backend() == "cpu", reason="requires an accelerator"
)


@pytest.fixture(autouse=True)
def fuse_exclusions(monkeypatch):
    monkeypatch.setattr(hopper, "FUSES_EXCLUSIONS", True)


def problem(batch, slots, n, excluded=0, dim=8):
    rng = np.random.default_rng(0)
    queries = rng.standard_normal((batch, slots, dim), np.float32)
    table = rng.standard_normal((n, dim), np.float32)
    if not excluded:
        return queries, table, None
    # The best items twice, so that ignoring them would show; random ones; padding.
    best = np.argsort(-queries[:, 0] @ table.T)[:, : excluded // 4]
    others = rng.integers(-1, n, (batch, excluded // 2))
    return queries, table, np.concatenate([best, others, best, np.full((batch, 2), -1)], 1)


def scores_left(queries, table, exclude, items):
    """Yields (row, slot, scores), with the excluded and earlier items at -inf."""
    for row, slate in enumerate(items):
        scores = queries[row].astype(np.float64) @ table.T
        if exclude is not None:
            scores[:, exclude[row][exclude[row] >= 0]] = -np.inf
        for slot, item in enumerate(slate):
            yield row, slot, scores[slot % len(scores)]
            if item >= 0:
                scores[:, item] = -np.inf


def assert_log_probs(queries, table, exclude, slates, atol=1e-4):
    items, log_prob = jax.device_get(slates)
    for row, slot, scores in scores_left(queries, table, exclude, items):
        item = items[row, slot]
        if scores.max() == -np.inf:
            assert (item, log_prob[row, slot]) == (-1, 0)
        else:
            assert item >= 0
            assert log_prob[row, slot] == pytest.approx(special.log_softmax(scores)[item], abs=atol)


def assert_best(queries, table, exclude, items):
    items = np.asarray(items)
    for row, slot, scores in scores_left(queries, table, exclude, items):
        assert (items[row, slot] == -1) == (scores.max() == -np.inf)
        assert scores[items[row, slot]] >= scores.max() - 1e-5


def assert_frequencies(sample, slots, n, draws=20_000):
    """Chi-square over whole slates of three. Six items hold all the mass that is not excluded."""
    rng = np.random.default_rng(1)
    live = np.array([0, 1, 17, n // 2, n - 2, n - 1])  # Both ends; together in a block and alone.
    banned = np.array([2, n // 3, n - 3])
    table = np.zeros((n, 4), np.float32)
    table[:, 0] = -50
    table[live] = np.c_[np.zeros(6), rng.normal(size=(6, 3))]
    table[banned, 0] = 50
    query = np.c_[np.ones(slots), 0.4 * rng.normal(size=(slots, 3))].astype(np.float32)
    queries, exclude = np.tile(query, (draws, 1, 1)), np.tile([*banned, 2, -1], (draws, 1))
    items, log_prob = jax.device_get(sample(jax.random.key(0), queries, table, exclude, k=3))

    slates, first, counts = np.unique(items, axis=0, return_index=True, return_counts=True)
    assert len(slates) == 6 * 5 * 4
    assert_log_probs(queries, table, exclude, (slates, log_prob[first]))
    law = np.exp(log_prob[first].sum(1, dtype=np.float64))
    assert law.sum() == pytest.approx(1, abs=1e-4)
    assert stats.chisquare(counts, draws * law / law.sum()).pvalue > 1e-3


@pytest.fixture
def small_chunks(monkeypatch):
    """Streams any catalog over 256 items. Tests that use it have shapes of their own."""
    budget = blocks.Budget(scores=1 << 16, items=256, chunk=256, queries=512)
    for name in ("_CPU", "_ACCELERATOR"):
        monkeypatch.setattr(blocks, name, budget)


@pytest.mark.parametrize(
    ("batch", "slots", "k", "n", "excluded"),
    [(2, 1, 3, 1, 0), (5, 9, 9, 7, 4), (3, 1, 300, 257, 16), (2, 3, 3, 1_000_003, 64)],
)
def test_slates_match_the_dense_computation(batch, slots, k, n, excluded):
    args = problem(batch, slots, n, excluded)
    items, log_prob = sample_slates(jax.random.key(0), *args, k=k)
    chex.assert_shape([items, log_prob], (batch, k))
    assert (items.dtype, log_prob.dtype) == (np.int32, np.float32)
    assert_log_probs(*args, (items, log_prob))
    assert_best(*args, greedy_slates(*args, k=k))


def test_frequencies_with_a_shared_query_in_one_chunk():
    assert_frequencies(sample_slates, slots=1, n=203)


def test_frequencies_with_a_query_per_slot_across_chunks(small_chunks):
    assert blocks.Tiling.plan((20_000, 3, 8), 1103, 3, 512, False).chunks > 1
    assert_frequencies(sample_slates, slots=3, n=1103)


def test_gumbel_top_k_over_blocks_matches_softmax(small_chunks, monkeypatch):
    monkeypatch.setattr(sampler, "_is_gpu", lambda: True)
    assert_frequencies(sample_slates, slots=1, n=1109)

    queries, table, _ = problem(3, 1, 1109)
    exclude = np.tile(np.arange(1109), (3, 1))
    exclude[1, [100, 101, 1108]], exclude[2, 8:] = -1, -1
    queries[..., 0], table[:, 0] = 1, 0
    table[[0, 40, 41], 0] = 3e4, 2e4, 1e4
    slates = sample_slates(jax.random.key(0), queries, table, exclude, k=5)
    assert_log_probs(queries, table, exclude, slates)
    assert_best(queries, table, exclude, greedy_slates(queries, table, exclude, k=20))


def test_rows_keep_their_own_exclusions_across_tiles(small_chunks):
    args = problem(515, 1, 1024, excluded=32)
    assert 515 % blocks.Tiling.plan((515, 1, 8), 1024, 2, 512, False).slates
    assert_best(*args, greedy_slates(*args, k=2))


def test_a_thousand_best_items_come_in_order():
    queries, table, exclude = problem(2, 1, 100_003, excluded=128)
    items = greedy_slates(queries, table, exclude, k=1000)
    scores = (queries @ table.T)[:, 0]
    np.put_along_axis(scores, np.where(exclude < 0, exclude[:, :1], exclude), -np.inf, 1)
    best = -np.sort(-scores)[:, :1000]
    np.testing.assert_allclose(np.take_along_axis(scores, np.asarray(items), 1), best, atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 1, 300, 257, 16), (2, 3, 3, 1_000_003, 64)])
def test_huge_scores_on_excluded_and_chosen_items_do_not_drown_the_rest(shape):
    batch, slots, k, n, excluded = shape
    queries, table, exclude = problem(batch, slots, n, excluded)
    queries[..., 0], table[:, 0] = 1, 0
    table[[40, 41, n - 1], 0] = 3e4, 2e4, 1e4
    exclude[np.isin(exclude, [41, n - 1])] = -1
    exclude[:, 0] = 40
    slates = sample_slates(jax.random.key(0), queries, table, exclude, k=k)
    np.testing.assert_array_equal(slates[0][:, :2], [[41, n - 1]] * batch)
    assert_log_probs(queries, table, exclude, slates)


def test_a_row_with_everything_excluded_is_empty():
    queries, table, exclude = problem(3, 1, 257, 16)
    exclude = np.tile(np.arange(257), (3, 1))
    exclude[1, 100] = -1
    items, log_prob = sample_slates(jax.random.key(0), queries, table, exclude, k=2)
    np.testing.assert_array_equal(items, [[-1, -1], [100, -1], [-1, -1]])
    np.testing.assert_array_equal(log_prob, 0)


@pytest.mark.parametrize("slots", [1, 4])
def test_greedy_ties_go_to_the_lower_id(slots):
    table = np.zeros((100, 2), np.float32)
    table[90] = 1
    items = greedy_slates(np.ones((1, slots, 2)), table, np.array([[1]]), k=4)
    np.testing.assert_array_equal(items, [[90, 0, 2, 3]])


def test_a_long_row_is_drawn_at_its_frequencies():
    logits = np.random.default_rng(0).normal(scale=0.5, size=150).astype(np.float32)
    logits[[0, 16, 149]] = -np.inf
    uniforms = np.random.default_rng(1).random((30_000, 2), np.float32)
    uniforms[:2] = [[0], [np.nextafter(np.float32(1), 0, dtype=np.float32)]]
    drawn, log_prob = jax.jit(categorical.draw)(np.tile(logits, (30_000, 1)), uniforms)
    np.testing.assert_array_equal(drawn[:2], [1, 148])
    law, counts = special.softmax(logits.astype(np.float64)), np.bincount(drawn, minlength=150)
    np.testing.assert_allclose(np.exp(log_prob), law[drawn], rtol=1e-5)
    assert stats.chisquare(counts[law > 0], 30_000 * law[law > 0]).pvalue > 1e-3


@pytest.mark.parametrize("slots", [1, 10])
def test_memory_is_a_small_part_of_the_table(slots):
    queries = jax.ShapeDtypeStruct((256, slots, 64), jnp.float32)
    table = jax.ShapeDtypeStruct((1_000_003, 64), jnp.float32)
    exclude = jax.ShapeDtypeStruct((256, 512), jnp.int32)
    traced = sample_slates.trace(jax.random.key(0), queries, table, exclude, k=10)
    for platform in ("cuda", "tpu"):
        traced.lower(lowering_platforms=(platform,))
    limit = 100e6 if jax.default_backend() == "cpu" else 1e9
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < limit


def test_empty_sizes_and_mismatched_arguments():
    queries, table, _ = problem(2, 3, 5)
    assert greedy_slates(queries[:0], table).shape == (0, 3)
    np.testing.assert_array_equal(greedy_slates(queries, table[:0]), -1)
    with pytest.raises(ValueError, match="k=4"):
        greedy_slates(queries, table, k=4)
    with pytest.raises(AssertionError):
        greedy_slates(queries, table[:, :3])
    with pytest.raises(AssertionError):
        greedy_slates(queries, table, np.zeros((3, 1), int))


def check_groups(sample, greedy, place):
    """Every slot's law, with the penalty for the groups of the slots before it."""
    queries, table, exclude = problem(300, 1, 256, excluded=8)
    groups = Groups(jnp.array([0, 0, 1, -1, 2, 2, 2, 0]), jnp.linspace(0, 3, 300))
    group = np.repeat(groups.of_run, 32)
    drawn, log_prob = sample(jax.random.key(0), queries, place(table), exclude, k=6, groups=groups)
    best = np.asarray(greedy(queries, place(table), exclude, k=6, groups=groups))

    def penalised(items):
        for row, slot, scores in scores_left(queries, table, exclude, items):
            repeats = np.sum(group[:, None] == group[items[row, :slot]], 1) * (group >= 0)
            yield row, slot, scores - np.asarray(groups.penalty)[row] * repeats

    drawn, log_prob, surprise, variance = np.asarray(drawn), np.asarray(log_prob), 0, 0
    for row, slot, scores in penalised(drawn):
        assert log_prob[row, slot] == pytest.approx(
            special.log_softmax(scores)[drawn[row, slot]], abs=1e-4
        )
        repeats = np.isin(group, group[drawn[row, :slot]])
        chance = special.softmax(scores)[repeats].sum()
        surprise, variance = (
            surprise + repeats[drawn[row, slot]] - chance,
            variance + chance * (1 - chance),
        )
    assert abs(surprise) < 4 * np.sqrt(variance)
    for row, slot, scores in penalised(best):
        assert scores[best[row, slot]] >= scores.max() - 1e-5


def test_repeating_a_group_is_penalised_exactly():
    check_groups(sample_slates, greedy_slates, jnp.asarray)


@pytest.mark.slow
def test_four_devices_keep_the_law():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, __file__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def check_four_devices():
    def sample(key, queries, table, exclude, k):
        return sample_sharded_slates(key, queries, shard_table(table), exclude, k=k)

    assert_frequencies(sample, slots=3, n=203)
    check_groups(sample_sharded_slates, greedy_sharded_slates, shard_table)
    # One device holds only padding, and the slate outlasts the catalog.
    queries, table, _ = problem(4, 1, 5)
    sharded = shard_table(table)
    assert [shard.data.shape for shard in sharded.rows.addressable_shards] == [(2, 8)] * 4
    assert_log_probs(queries, table, None, sample(jax.random.key(0), queries, table, None, 7))
    assert_best(queries, table, None, greedy_sharded_slates(queries, sharded, k=7))


def test_x64_mode_gives_the_same_slates():
    queries, table, exclude = problem(3, 1, 256, excluded=8)
    groups = Groups(np.arange(8) // 2, np.linspace(0.0, 2.0, 3))

    def compute_slates():
        sampled = sample_slates(jax.random.key(0), queries, table, exclude, k=4, groups=groups)
        return sampled, greedy_slates(queries, table, exclude, k=4, groups=groups)

    expected = compute_slates()
    with jax.enable_x64():
        chex.assert_trees_all_equal(compute_slates(), expected, strict=True)


def test_exclusion_bitmask_ignores_repeats_padding_and_large_ids():
    exclude = jnp.array([[31, 0, 31, -1, 64, -40], [33, 33, 33, 63, 32, 1000]])
    words = np.asarray(hopper.pack_exclusions(exclude, word_count=2)).view(np.uint32)
    np.testing.assert_array_equal(words, [[1 | 1 << 31, 0], [0, 0b11 | 1 << 31]])


def lower_sampler(platform, is_greedy, slots, dim, exclusion_count):
    """StableHLO for 200 slates from 300,003 items. A new function avoids cached tilings."""
    key = None if is_greedy else jax.random.key(0)
    queries = jax.ShapeDtypeStruct((200, slots, dim), jnp.float32)
    table = jax.ShapeDtypeStruct((300_003, dim), jnp.float32)
    exclude = jax.ShapeDtypeStruct((200, exclusion_count), jnp.int32)
    fill = jax.jit(functools.partial(fill_slates, k=10, groups=None))
    return fill.trace(key, queries, table, exclude).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("is_greedy", "slots", "dim", "exclusion_count", "is_x64"),
    [(False, 1, 97, 256, False), (True, 10, 64, 0, False), (False, 1, 129, 256, True)],
)
def test_hopper_kernel_lowers_for_cuda(monkeypatch, is_greedy, slots, dim, exclusion_count, is_x64):
    monkeypatch.setattr(hopper, "is_available", lambda: True)
    with jax.enable_x64(is_x64):
        assert "mosaic_gpu" in lower_sampler("cuda", is_greedy, slots, dim, exclusion_count)


def test_exclusions_use_the_xla_path_by_default(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(hopper, "is_available", lambda: True)
    assert "mosaic_gpu" not in lower_sampler("cuda", False, slots=1, dim=97, exclusion_count=256)


@pytest.mark.parametrize("is_greedy", [False, True])
def test_xla_path_lowers_for_tpu(monkeypatch, is_greedy):
    monkeypatch.setattr(hopper, "is_available", lambda: False)
    monkeypatch.setattr(blocks, "_CPU", blocks._ACCELERATOR)
    text = lower_sampler("tpu", is_greedy, slots=1, dim=97, exclusion_count=256)
    assert "mosaic_gpu" not in text
    assert text.count("@LayoutConstraint") == (2 if is_greedy else 0)


@pytest.mark.parametrize("k", [1, 10, 16, 17])
def test_top_k_of_a_transposed_array_matches_numpy(k):
    scores = np.random.default_rng(0).standard_normal((4096, 64), np.float32)

    @jax.jit
    def select_transposed(scores):
        # With a fixed layout, as a kernel's output has, the transpose becomes a bitcast.
        return categorical.select_top_k(with_layout_constraint(scores, Layout((0, 1))).T, k)

    values, indices = select_transposed(scores)
    np.testing.assert_array_equal(indices, np.argsort(-scores.T, stable=True)[:, :k])
    np.testing.assert_array_equal(values, -np.sort(-scores.T)[:, :k])


def check_hopper_kernel(batch, slots, item_count, dim):
    block_items = hopper.BLOCK_ITEMS
    queries, table, exclude = problem(batch, slots, item_count, excluded=300, dim=dim)
    exclude[1, :block_items] = block_items + np.arange(block_items)
    scores = queries.astype(np.float64) @ table.T
    for row, ids in enumerate(exclude):
        scores[row][:, ids[ids >= 0]] = -np.inf
    scores = scores[..., : item_count - item_count % block_items]
    scores = scores.reshape(batch, slots, -1, block_items)
    pool_blocks = jax.jit(functools.partial(hopper.pool_blocks), static_argnames="is_max")
    for is_max, expected in ((True, scores.max(-1)), (False, special.logsumexp(scores, -1))):
        pooled = pool_blocks(queries, table, exclude, is_max)
        np.testing.assert_allclose(pooled, expected, atol=5e-4)


@pytest.mark.slow
def test_interpreted_hopper_kernel_matches_numpy(monkeypatch):
    # Each interpreted warpgroup blocks a thread of XLA's pool, and two can deadlock on 2 cores.
    monkeypatch.setattr(hopper, "_WARPGROUPS", min(hopper._WARPGROUPS, os.cpu_count() // 2 or 1))
    with mosaic_gpu.force_gpu_interpret_mode():
        check_hopper_kernel(batch=70, slots=2, item_count=3 * hopper.BLOCK_ITEMS + 3, dim=7)


@requires_hopper
@pytest.mark.parametrize(
    ("batch", "slots", "dim"), [(200, 1, 97), (70, 3, 7), (512, 1, 129), (3, 1, hopper._MAX_DIM)]
)
def test_hopper_kernel_matches_numpy(batch, slots, dim):
    check_hopper_kernel(batch, slots, 5003, dim)


def check_accelerator_slates(batch, slots, item_count, dim, exclusion_count, has_groups):
    """Compares up to 16 sampled and greedy slates of a batch with float64 NumPy."""
    queries, table, exclude = problem(batch, slots, item_count, exclusion_count, dim)
    # As in a policy's table, the last column adds -1e9 to the logits of padding rows.
    queries[..., -1], table[:, -1] = 1, 0
    table[700:1536, -1] = -1e9
    group_of_run = np.arange(item_count // 512) % 5 - 1
    groups = Groups(group_of_run, np.linspace(0, 3, batch)) if has_groups else None
    key = jax.random.key(0)
    sampled, log_probs = sample_slates(key, queries, table, exclude, k=10, groups=groups)
    greedy = greedy_slates(queries, table, exclude, k=10, groups=groups)

    def iterate_logits(items):
        rows = np.unique(np.linspace(0, batch - 1, 16).astype(int))
        items, excluded = np.asarray(items)[rows], None if exclude is None else exclude[rows]
        for index, slot, scores in scores_left(queries[rows], table, excluded, items):
            if has_groups:
                repeats = (group_of_run[:, None] == group_of_run[items[index, :slot] // 512]).sum(1)
                penalties = groups.penalty[rows[index]] * repeats * (group_of_run >= 0)
                scores = scores - np.repeat(penalties, 512)
            assert items[index, slot] >= 0
            yield rows[index], slot, scores[items[index, slot]], scores

    log_probs = np.asarray(log_probs)
    for row, slot, score, scores in iterate_logits(sampled):
        assert log_probs[row, slot] == pytest.approx(score - special.logsumexp(scores), abs=5e-4)
    for _, _, score, scores in iterate_logits(greedy):
        assert score >= scores.max() - 5e-4


@requires_accelerator
@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("exclusion_count", [0, 254])
@pytest.mark.parametrize("slots", [1, 10])
@pytest.mark.parametrize(
    ("batch", "item_count"),
    [(200, 10_240), (2, 614_400), (200, 307_200)],
    ids=["one_chunk", "chunked", "fused_on_hopper"],
)
def test_accelerator_paths_match_numpy(batch, item_count, slots, exclusion_count, has_groups):
    check_accelerator_slates(batch, slots, item_count, 97, exclusion_count, has_groups)


@requires_accelerator
@pytest.mark.parametrize(
    ("batch", "item_count", "dim", "exclusion_count", "is_x64"),
    [
        (1, 1_000_003, 97, 254, False),
        (16, 1_000_003, 97, 254, False),
        (512, 300_003, 129, 1022, False),
        (256, 300_003, 257, 254, False),  # too wide for the Hopper kernel
        (256, 300_003, 65, 254, True),
    ],
)
def test_accelerator_matches_numpy_at_policy_shapes(
    batch, item_count, dim, exclusion_count, is_x64
):
    with jax.enable_x64(is_x64):
        check_accelerator_slates(batch, 1, item_count, dim, exclusion_count, has_groups=False)


@requires_accelerator
@pytest.mark.parametrize("slots", [1, 3])
def test_accelerator_frequencies_on_a_large_catalog(slots):
    assert_frequencies(sample_slates, slots, n=300_003)


@requires_accelerator
@pytest.mark.parametrize("batch", [2, 192])
def test_accelerator_handles_ties_and_an_exhausted_catalog(batch):
    item_count, remaining = 300_032, [5, 6, 150_000, 300_031]
    queries, table = np.ones((batch, 1, 8), np.float32), np.zeros((item_count, 8), np.float32)
    exclude = np.full((batch, item_count), -1, np.int32)
    exclude[0] = np.arange(item_count)
    exclude[0, remaining] = -1
    greedy = greedy_slates(queries, table, exclude, k=10)
    np.testing.assert_array_equal(greedy[:2], [remaining + [-1] * 6, np.arange(10)])
    items, log_probs = sample_slates(jax.random.key(0), queries, table, exclude, k=10)
    assert_log_probs(queries[:2], table, exclude[:2], (items[:2], log_probs[:2]))


if __name__ == "__main__":
    check_four_devices()
