"""Goes through the terms of a product of two sparse matrices in JAX code, a chunk at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jsparse._primitives.index import Index, coordinates, slot_rows
from jsparse._sharding.explicit import vary_together


class Terms(NamedTuple):
    """Pairs of entries that meet, in the order of the result's rows. Padding is at (-1, -1)."""

    rows: jax.Array
    cols: jax.Array
    left_slots: jax.Array
    right_slots: jax.Array


def walked(index: Index, transposed: bool) -> tuple[Index, jax.Array]:
    """The index of the matrix or of its transpose, for walking by rows, and its entries' slots."""
    if not transposed:
        return index, jnp.arange(index.capacity, dtype=jnp.int32)
    by_column = index.column_indptr, index.column_indices
    return Index(*by_column, index.indptr, None, None), index.column_slots


def fold_terms(
    step: Callable[[Any, Terms], Any],
    carry: Any,
    left: tuple[Index, jax.Array],
    right: tuple[Index, jax.Array],
    chunk: int,
    *like: jax.Array,
) -> Any:
    """Folds `step` over chunks of terms. A chunk should be no shorter than the left matrix.

    The carry varies across a `shard_map` wherever the patterns or `like` do.
    """
    (left_index, left_slots), (right_index, right_slots) = left, right
    rows, depths = coordinates(left_index)
    offsets = jnp.clip(right_index.indptr, 0, right_index.capacity)
    first, end = (offsets.at[depths + i].get(mode="clip") for i in (0, 1))
    positions = jnp.arange(chunk, dtype=jnp.int32)

    def take_chunk(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        cursors, carry = state
        # The running sum passes the chunk's size before it can overflow.
        ends = jnp.cumsum(jnp.clip(end - cursors, 0, chunk), dtype=jnp.int32)
        starts = jnp.pad(jnp.minimum(jax.lax.cummax(ends), chunk), (1, 0))
        owners = jnp.minimum(slot_rows(starts, chunk), len(rows) - 1)
        entries = jnp.clip((cursors - starts[:-1])[owners] + positions, 0, len(right_slots) - 1)
        cols = right_index.indices[entries]
        is_term = (positions < starts[-1]) & (cols >= 0) & (cols < right_index.columns)
        places = (jnp.where(is_term, own, -1) for own in (rows[owners], cols))
        terms = Terms(*places, left_slots[owners], right_slots[entries])
        return cursors + jnp.diff(starts), step(carry, terms)

    state = jnp.where(rows < 0, end, first), carry
    state = jax.tree.map(lambda leaf: vary_together(leaf, rows, end, *like)[0], state)
    return jax.lax.while_loop(lambda state: (state[0] < end).any(), take_chunk, state)[1]
