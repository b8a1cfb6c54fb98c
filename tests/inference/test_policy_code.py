import gc

import numpy as np
from jax.extend.backend import get_backend

from morec_jax.inference.compiled import CACHED_SHAPES
from morec_jax.inference.policy import Policy
from morec_jax.models.base import DataSpec
from morec_jax.models.baselines import Popular
from morec_jax.registry import create_config
from morec_jax.types import CatalogArrays


def test_compiled_code_does_not_pile_up_as_a_catalog_grows():
    model, counts = Popular(create_config("popular"), DataSpec(1, 0, 1, 0, 1)), []
    for items in range(700, 700 + CACHED_SHAPES + 4):
        tables = {"item": np.ones((items, 1), np.float32)}
        catalog = CatalogArrays(np.zeros((items, 0), np.int32), np.zeros((items, 1), np.int32))
        assert Policy(model, {}, tables, catalog).item_vectors(np.array([3])) == 1
        if items >= 700 + CACHED_SHAPES:
            gc.collect()
            counts.append(len(get_backend().live_executables()))
    assert counts[-1] <= counts[0]
