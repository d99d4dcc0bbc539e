"""Reads some rows of a sparse matrix, which is how it serves as an embedding table."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jsparse._primitives.index import Index
from jsparse._primitives.loops import loop, recomputed, spans

_ENTRIES_AT_ONCE = 32
_PANEL_ELEMENTS = 1 << 22


def reduce_rows(
    reduce: Callable[[jax.Array], jax.Array],
    index: Index,
    blocks: jax.Array,
    row_ids: jax.Array,
    transposed: bool,
) -> jax.Array:
    """Applies `reduce`, which works column by column, to the dense rows [ids, columns].

    They are made a panel of columns at a time. The id -1 gives zeros. The ids are distinct, so
    each value is read at most once, and its gradient needs no sum.
    """
    width = blocks.shape[1 if transposed else 2]
    cols = index.rows if transposed else index.columns
    is_symbolic = jax.export.is_symbolic_dim(row_ids.size)
    most = cols if is_symbolic else _PANEL_ELEMENTS // (row_ids.size * width)
    count, size, start = spans(cols, most)

    def panel(first: Any) -> jax.Array:
        return reduce(_dense_rows(index, blocks, row_ids, transposed, first, size))

    if count == 1:
        return panel(0)

    def write_panel(number: jax.Array, result: jax.Array) -> jax.Array:
        part = recomputed(panel)(start(number))
        return jax.lax.dynamic_update_slice_in_dim(result, part, start(number) * width, -1)

    like = panel(0)  # only its type is used
    result = jnp.zeros((*like.shape[:-1], cols * width), like.dtype)
    return loop(count, write_panel, result, like)


def _dense_rows(
    index: Index, blocks: jax.Array, row_ids: jax.Array, transposed: bool, first: Any, cols: int
) -> jax.Array:
    """Those block columns from `first` on."""
    height, width = blocks.shape[:0:-1] if transposed else blocks.shape[1:]
    found = _slot_map(index, row_ids // height, transposed, first, cols)
    is_stored, found = found < index.capacity, jnp.minimum(found, index.capacity - 1)
    if height == 1:  # a second index would take as much room as `found`
        pieces = blocks.reshape(-1, width)[found]
    else:
        within = row_ids[:, None] % height
        pieces = blocks[found, :, within] if transposed else blocks[found, within]
    pieces = jnp.where(is_stored[..., None], pieces, jnp.zeros_like(pieces))
    return pieces.reshape(found.shape[0], cols * width)


def _slot_map(
    index: Index, block_rows: jax.Array, transposed: bool, first: Any, cols: int
) -> jax.Array:
    """[block rows, cols]: the first slot at each position, or else the capacity."""
    indptr, indices = index[2:4] if transposed else index[:2]
    found = jnp.full((block_rows.size, cols), index.capacity, jnp.int32)
    if found.size == 0:
        return found
    # For the row -1, both are 0.
    starts, ends = indptr[jnp.maximum(block_rows, 0), None], indptr[block_rows + 1, None]
    size, rows = min(cols, _ENTRIES_AT_ONCE), jnp.arange(block_rows.size)[:, None]

    def enter_some(step: jax.Array, found: jax.Array) -> jax.Array:
        entries = starts + step * size + jnp.arange(size, dtype=jnp.int32)[None]
        is_entry, entries = entries < ends, jnp.minimum(entries, index.capacity - 1)
        places = indices[entries] - first
        is_entry &= (places >= 0) & (places < cols)
        own = index.column_slots[entries] if transposed else entries
        # Every access is in bounds, so that checkify reports only the user's ids.
        at = found.at[rows, jnp.clip(places, 0, cols - 1)]
        return at.min(jnp.where(is_entry, own, index.capacity))

    return loop(-(-(ends - starts).max() // size), enter_some, found, starts)
