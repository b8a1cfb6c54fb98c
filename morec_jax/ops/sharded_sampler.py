"""The slate sampler over a catalog split across devices.

Each device scores its own rows. The devices exchange one number a slate for each slot, whatever
the size of the catalog.
"""

import functools
from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from morec_jax.ops.sampler import Groups, Slates, fill_slates

_AXIS = "catalog"


class ShardedTable(struct.PyTreeNode):
    """Made by `shard_table`. Pass it to a jitted function as an argument."""

    rows: jax.Array  # [N rounded up to a multiple of the device count, D]
    items: int = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)


def shard_table(
    table: jax.Array | np.ndarray, devices: Sequence[jax.Device] | None = None
) -> ShardedTable:
    """Splits table [N, D] evenly across `devices`, by default all local ones."""
    chex.assert_rank(table, 2)
    mesh = Mesh(np.array(devices or jax.local_devices()), (_AXIS,), axis_types=(AxisType.Auto,))
    host = np.asarray(table)
    items, dim = host.shape
    share = -(-items // mesh.size)

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        rows = host[index]
        return np.pad(rows, ((0, share - len(rows)), (0, 0)))

    sharding = NamedSharding(mesh, PartitionSpec(_AXIS))
    rows = jax.make_array_from_callback((share * mesh.size, dim), sharding, shard)
    return ShardedTable(rows, items, mesh)


@functools.partial(jax.jit, static_argnames="k")
def sample_sharded_slates(
    key: jax.Array,
    queries: jax.Array,
    table: ShardedTable,
    exclude: jax.Array | None = None,
    *,
    k: int | None = None,
    groups: Groups | None = None,
) -> Slates:
    """`sample_slates` on a sharded table: the same law, though not the same draws."""
    return _fill(key, queries, table, exclude, k, groups)


@functools.partial(jax.jit, static_argnames="k")
def greedy_sharded_slates(
    queries: jax.Array,
    table: ShardedTable,
    exclude: jax.Array | None = None,
    *,
    k: int | None = None,
    groups: Groups | None = None,
) -> jax.Array:
    """`greedy_slates` on a sharded table."""
    return _fill(None, queries, table, exclude, k, groups)[0]


def _fill(
    key: jax.Array | None,
    queries: jax.Array,
    table: ShardedTable,
    exclude: jax.Array | None,
    k: int | None,
    groups: Groups | None,
) -> Slates:
    padding = jnp.tile(jnp.arange(table.items, len(table.rows)), (len(queries), 1))
    if exclude is not None:
        chex.assert_shape(exclude, (len(queries), None))
        padding = jnp.concatenate([padding, exclude], 1)
    whole = PartitionSpec()
    fill = jax.shard_map(
        lambda key, queries, rows, exclude, groups: fill_slates(
            key, queries, rows, exclude, k, groups, _AXIS
        ),
        mesh=table.mesh,
        in_specs=(whole, whole, PartitionSpec(_AXIS), whole, whole),
        out_specs=whole,
        check_vma=False,
    )
    return fill(key, queries, table.rows, padding, groups)
