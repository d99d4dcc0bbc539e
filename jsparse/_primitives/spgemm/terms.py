"""Goes through the terms of a product of two sparse matrices in JAX code, a chunk at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jsparse._primitives.index import slot_rows
from jsparse._sharding.explicit import vary_together


class Terms(NamedTuple):
    """Pairs of entries that meet, in the order of the result's rows. Padding is at (-1, -1)."""

    rows: jax.Array
    cols: jax.Array
    left_entries: jax.Array  # positions in `indices`
    right_entries: jax.Array


class Rows(NamedTuple):
    """A matrix's rows, or those of its transpose."""

    indptr: jax.Array
    indices: jax.Array
    columns: int


def fold_terms(
    step: Callable[[Any, Terms], Any],
    carry: Any,
    left: Rows,
    right: Rows,
    chunk: int,
    *like: jax.Array,
) -> Any:
    """Folds `step` over chunks of terms. A chunk should be no shorter than the left matrix.

    The carry varies across a `shard_map` wherever the patterns or `like` do.
    """
    rows, depths = slot_rows(left.indptr, len(left.indices)), left.indices
    is_entry = (rows >= 0) & (rows < len(left.indptr) - 1) & (depths >= 0) & (depths < left.columns)
    offsets = jnp.clip(right.indptr, 0, len(right.indices))
    first, end = (offsets.at[depths + i].get(mode="clip") for i in (0, 1))
    positions = jnp.arange(chunk, dtype=jnp.int32)

    def take_chunk(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        cursors, carry = state
        # The running sum passes the chunk's size before it can overflow.
        ends = jnp.cumsum(jnp.clip(end - cursors, 0, chunk), dtype=jnp.int32)
        starts = jnp.pad(jnp.minimum(jax.lax.cummax(ends), chunk), (1, 0))
        owners = jnp.minimum(slot_rows(starts, chunk), len(rows) - 1)
        entries = jnp.clip((cursors - starts[:-1])[owners] + positions, 0, len(right.indices) - 1)
        cols = right.indices[entries]
        is_term = (positions < starts[-1]) & (cols >= 0) & (cols < right.columns)
        own_rows, cols = (jnp.where(is_term, own, -1) for own in (rows[owners], cols))
        terms = Terms(own_rows, cols, owners, entries)
        return cursors + jnp.diff(starts), step(carry, terms)

    state = jnp.where(is_entry, first, end), carry
    state = jax.tree.map(lambda leaf: vary_together(leaf, rows, end, *like)[0], state)
    return jax.lax.while_loop(lambda state: (state[0] < end).any(), take_chunk, state)[1]
