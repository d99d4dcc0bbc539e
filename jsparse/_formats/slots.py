"""Works on a matrix slot by slot: padding, duplicates, and moving entries to a new pattern."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jsparse import _checks
from jsparse._formats import orders
from jsparse._formats.compressed import CSR
from jsparse._formats.matrix import SparseMatrix
from jsparse._formats.pattern import DynamicPattern, Pattern, StaticPattern
from jsparse._formats.validation import Shape
from jsparse._primitives.axes import reordered
from jsparse._primitives.group import group
from jsparse._primitives.index import Index

Matrix = TypeVar("Matrix", bound=SparseMatrix)


def per_slot(array: Any, values: Any) -> jax.Array:
    """`array` [capacity], with axes added to broadcast against `values`."""
    return jnp.expand_dims(array, range(1, values.ndim))


def keep(mask: Any, values: jax.Array) -> jax.Array:
    """`values` in the slots of `mask`, and zeros in the others, whatever those held."""
    return jnp.where(per_slot(mask, values), values, jnp.zeros((), values.dtype))


def as_values(blocks: jax.Array) -> jax.Array:
    """A CSR's values if the blocks are 1 x 1, and otherwise a BSR's."""
    return blocks.reshape(-1) if blocks.shape[1:] == (1, 1) else blocks


def index_of(op: str, pattern: Pattern) -> Index:
    """The pattern's arrays: a static one's in NumPy, so that XLA is not left to fold them."""
    index = pattern._index(op)
    return index if pattern.is_dynamic else Index(*map(np.asarray, index))


def _namespace(index: Index) -> Any:
    return np if isinstance(index.indices, np.ndarray) else jnp


def repeats(index: Index) -> Any:
    """In column order, which entries are at the position of the one before."""
    xp = _namespace(index)
    rows, cols = index.column_indices, index.indices[index.column_slots]
    same = (rows[1:] >= 0) & (rows[1:] == rows[:-1]) & (cols[1:] == cols[:-1])
    return xp.concatenate([xp.zeros(1, bool), same])


def in_slot_order(index: Index, in_column_order: Any) -> Any:
    if _namespace(index) is np:
        result = np.empty_like(in_column_order)
        result[index.column_slots] = in_column_order
        return result
    result = jnp.empty_like(in_column_order)
    return result.at[index.column_slots].set(in_column_order, unique_indices=True)


def is_first(index: Index) -> Any:
    """Which slots hold the first entry at their position. Padding does not."""
    return (index.indices >= 0) & ~in_slot_order(index, repeats(index))


def summed_duplicates(index: Index, values: jax.Array) -> jax.Array:
    """The same matrix, with each position's sum in its first slot and zeros in its others."""
    repeated = repeats(index)

    def add_up(values: jax.Array) -> jax.Array:
        slots = jnp.arange(index.capacity, dtype=jnp.int32)
        run_starts = jax.lax.cummax(jnp.where(repeated, 0, slots))
        order = jnp.asarray(index.column_slots)
        # A product, since a scatter would add in no fixed order on a GPU.
        ones, shape = jnp.ones(index.capacity, values.dtype), (index.capacity,) * 2
        sums = CSR.from_coo(order[run_starts], order, ones, shape)
        return (sums @ values.reshape(index.capacity, -1)).reshape(values.shape)

    if _checks.is_traced(repeated):
        return jax.lax.cond(repeated.any(), add_up, lambda values: values, values)
    return add_up(values) if repeated.any() else values


def rearranged(
    like: Matrix, rows: Any, cols: Any, values: jax.Array, shape: Shape
) -> tuple[Matrix, Any]:
    """A row-major matrix of these entries, in the format of `like`, and each slot's entry.

    Entries are in range, or padding at (-1, -1). NumPy coordinates give a static matrix without
    the padding. Others give a dynamic one, with the padding last.
    """
    block = like.pattern.block_shape
    indptr, order = orders.row_major(rows, cols, (shape[0] // block[0], shape[1] // block[1]))
    pattern: Pattern
    if isinstance(order, np.ndarray):
        order = order[: max(indptr[-1], 1)]
        pattern = StaticPattern(indptr, cols[order], shape, block)
    else:
        # The rows are at hand. Finding them from indptr would take three more such arrays.
        column_indptr, by_column = group(cols[order], shape[1] // block[1])
        index = Index(indptr, cols[order], column_indptr, rows[order[by_column]], by_column)
        pattern = DynamicPattern(index, shape, block)
    values = keep(pattern.indices >= 0, reordered(values, order, unique_indices=True))
    return like._unchecked(values, pattern), order
