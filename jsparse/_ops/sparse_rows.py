"""Reads some rows of a sparse matrix, which is how it serves as an embedding table."""

import functools

import jax
import jax.numpy as jnp

from jsparse._formats import slots
from jsparse._formats.matrix import SparseMatrix
from jsparse._primitives.index import Index
from jsparse._primitives.loops import loop

_ENTRIES_AT_ONCE = 32


def dense_rows(op: str, A: SparseMatrix, row_ids: jax.Array) -> jax.Array:
    """[ids, columns], with zeros for the id -1. A lazy transpose is read in place.

    The ids are distinct, so each value is read at most once, and its gradient needs no sum.
    """
    stored = A._transpose_of or A
    blocks = slots.summed_duplicates(slots.index_of(op, stored.pattern), stored._blocks(op))
    return _gather(stored.pattern._index(op), blocks, row_ids, transposed=stored is not A)


@functools.partial(jax.jit, static_argnames="transposed", inline=True)
def _gather(index: Index, blocks: jax.Array, row_ids: jax.Array, *, transposed: bool) -> jax.Array:
    height, width = blocks.shape[:0:-1] if transposed else blocks.shape[1:]
    found, within = _slot_map(index, row_ids // height, transposed), row_ids[:, None] % height
    is_stored, found = found < index.capacity, jnp.minimum(found, index.capacity - 1)
    if height == 1:  # a second index would take as much room as `found`
        pieces = blocks.reshape(-1, width)[found]
    else:
        pieces = blocks[found, :, within] if transposed else blocks[found, within]
    pieces = jnp.where(is_stored[..., None], pieces, jnp.zeros_like(pieces))
    return pieces.reshape(len(found), found.shape[1] * width)


def _slot_map(index: Index, block_rows: jax.Array, transposed: bool) -> jax.Array:
    """[block rows, block columns]: the first slot at each position, or else the capacity."""
    indptr, indices = index[2:4] if transposed else index[:2]
    cols = index.rows if transposed else index.columns
    found = jnp.full((len(block_rows), cols), index.capacity, jnp.int32)
    if found.size == 0:
        return found
    # For the row -1, both are 0.
    starts, ends = indptr[jnp.maximum(block_rows, 0), None], indptr[block_rows + 1, None]
    size, rows = min(cols, _ENTRIES_AT_ONCE), jnp.arange(len(found))[:, None]

    def enter_some(step: jax.Array, found: jax.Array) -> jax.Array:
        entries = starts + step * size + jnp.arange(size, dtype=jnp.int32)[None]
        is_entry, entries = entries < ends, jnp.minimum(entries, index.capacity - 1)
        is_entry &= indices[entries] >= 0
        own = index.column_slots[entries] if transposed else entries
        # Every access is in bounds, so that checkify reports only the user's ids.
        at = found.at[rows, jnp.maximum(indices[entries], 0)]
        return at.min(jnp.where(is_entry, own, index.capacity))

    return loop(-(-(ends - starts).max() // size), enter_some, found, starts)
