"""Bags of ids as the rows of a CSR matrix, whose columns are the rows of a table.

Bag `b` holds `ids[offsets[b]:offsets[b + 1]]`. Both arrays are int32, and offsets are in order and
within the ids. An id outside the table, or in no bag, is padding.
"""

import jax
import jax.numpy as jnp

from jsparse._native.backends import current_backend
from jsparse._primitives.group import group
from jsparse._primitives.index import Index, slot_rows
from jsparse._primitives.products import bind_spmm


def even_offsets(bags: int, length: int) -> jax.Array:
    return jnp.arange(bags + 1, dtype=jnp.int32) * length


def in_bags(ids: jax.Array, offsets: jax.Array) -> jax.Array:
    """`ids`, with -1 for those in no bag."""
    slots = jnp.arange(ids.size, dtype=jnp.int32)
    return jnp.where((slots >= offsets[0]) & (slots < offsets[-1]), ids, -1)


def _product(
    x: jax.Array, ids: jax.Array, offsets: jax.Array, weights: jax.Array, rows: int, transpose: bool
) -> jax.Array:
    # The order by table row costs the whole table. Only a transposed product, whose result is as
    # large, reads it. Elsewhere jit drops it, so callers must be jitted: eagerly, it would run.
    row_offsets, slots = group(in_bags(ids, offsets), rows)
    return bind_spmm(
        Index(offsets, ids, row_offsets, slot_rows(offsets, ids.size)[slots], slots),
        weights[:, None, None],
        x,
        transpose=transpose,
        x_features_last=False,
        y_features_last=False,
        precision=jax.lax.Precision.HIGHEST,
        backend=current_backend(),
    )


def pool(table: jax.Array, ids: jax.Array, offsets: jax.Array, weights: jax.Array) -> jax.Array:
    """Each bag's weighted sum of rows, in the table's dtype."""
    return _product(table, ids, offsets, weights, table.shape[0], transpose=False)


def spread(
    values: jax.Array, ids: jax.Array, offsets: jax.Array, weights: jax.Array, rows: int
) -> jax.Array:
    """The transpose of `pool`: each row's weighted sum of its bags' values."""
    return _product(values, ids, offsets, weights, rows, transpose=True)


def take(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, with zeros for padding."""
    return pool(table, ids, even_offsets(ids.size, 1), jnp.ones(ids.size, table.dtype))


def take_elements(vector: jax.Array, positions: jax.Array) -> jax.Array:
    """`vector[positions]`, with zeros for -1. Unlike a gather's, its gradient has no atomics."""
    if positions.size == 0:
        return jnp.zeros_like(positions, vector.dtype)
    return take(vector[:, None], positions.ravel()).reshape(positions.shape)


def divisors(ids: jax.Array, offsets: jax.Array, rows: int, dtype: jnp.dtype) -> jax.Array:
    """[bags, 1]: the number of each bag's ids that are not padding, or 1 if there are none."""
    column = jnp.where((ids >= 0) & (ids < rows), jnp.int32(0), -1)
    return jnp.maximum(pool(jnp.ones((1, 1), dtype), column, offsets, jnp.ones(ids.size, dtype)), 1)
