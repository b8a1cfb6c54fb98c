import jax
import numpy as np
import pytest

from morec_jax.ops import embeddings as tables


def test_gather_sums_bags_across_tables_and_skips_padding():
    first, second = np.arange(6.0).reshape(3, 2), 10 * np.arange(4.0).reshape(2, 2)
    lookups = {"x": {"a": np.array([[2, 0], [-1, -1]]), "b": np.array([[-1], [1]])}}
    rows = tables.gather({"a": first, "b": second}, lookups)
    assert rows["x"].tolist() == [[4, 6], [20, 30]]


@pytest.mark.parametrize("rows", [5, 40, 1000])
def test_row_updates_equal_dense_adagrad_with_repeats_and_padding(rows):
    random = np.random.default_rng(rows)
    table, accumulator = random.normal(size=(rows, 3)).astype(np.float32), np.ones(rows, np.float32)
    state = (table, accumulator, random.integers(20, size=rows).astype(np.int32))
    pool = np.r_[-1, rows - 1, 0, random.integers(rows, size=6)]
    for _ in range(3):
        gradients = [
            (random.choice(pool, (count, bag)), random.normal(size=(count, 3)).astype(np.float32))
            for count, bag in ((7, 3), (4, 1))
        ]
        dense = np.zeros_like(table)
        for ids, values in gradients:
            for (row, _), id_ in np.ndenumerate(ids):
                dense[id_] += values[row] * (id_ >= 0)
        accumulator = accumulator + np.mean(dense**2, 1)
        table = table - 0.1 * dense / np.sqrt(accumulator)[:, None]
        state = jax.jit(tables.adagrad_rows)(*state, gradients, 0.1)
    np.testing.assert_allclose(state[0], table, atol=1e-5)
    np.testing.assert_allclose(state[1], accumulator, rtol=1e-5)
