"""Sorts entries into the orders that a pattern keeps, on the host or inside a trace.

Indices are int32, with -1 for padding. Concrete ones give NumPy arrays.
"""

from typing import Any

import numpy as np
import scipy.sparse

from jsparse import _host
from jsparse._primitives import axes, index
from jsparse._primitives.group import group as group_traced
from jsparse._primitives.index import Index


def group(keys: Any, groups: int) -> tuple[Any, Any]:
    """Where each key's positions start, and those positions: a stable sort, with padding last."""
    xp, keys = _host.numpy_or_jax(keys)
    if xp is not np:
        return group_traced(keys, groups)
    # SciPy's conversion to columns is a stable counting sort.
    count = len(keys)
    one_per_row = (np.ones(count, bool), np.where(keys < 0, groups, keys), np.arange(count + 1))
    columns = scipy.sparse.csr_array(one_per_row, shape=(count, groups + 1)).tocsc()
    return columns.indptr[:-1].astype(np.int32), columns.indices.astype(np.int32)


def slot_rows(indptr: Any, indices: Any) -> Any:
    """Each slot's row, or -1 for padding."""
    xp, indptr, indices = _host.numpy_or_jax(indptr, indices)
    rows: Any
    if xp is np:
        lengths = np.diff(indptr, append=len(indices))
        rows = np.repeat(np.arange(len(indptr), dtype=np.int32), lengths)
    else:
        rows = index.slot_rows(indptr, len(indices))
    return xp.where(indices < 0, -1, rows)


def with_column_order(indptr: Any, indices: Any, columns: int) -> Index:
    _, indptr, indices = _host.numpy_or_jax(indptr, indices)
    column_indptr, slots = group(indices, columns)
    return Index(indptr, indices, column_indptr, slot_rows(indptr, indices)[slots], slots)


def repeats(index: Index) -> Any:
    """In column order, which entries are at the position of the one before."""
    xp, rows, cols, slots = _host.numpy_or_jax(
        index.column_indices, index.indices, index.column_slots
    )
    cols = cols[slots]
    same = (rows[1:] >= 0) & (rows[1:] == rows[:-1]) & (cols[1:] == cols[:-1])
    return xp.concatenate([xp.zeros(1, bool), same])


def row_major(rows: Any, cols: Any, grid: tuple[int, int]) -> tuple[Any, Any]:
    """`indptr`, and the order that sorts entries by row and then column. Ties keep their order."""
    xp, rows, cols = _host.numpy_or_jax(rows, cols)
    if xp is np and grid[1] > 16 * len(cols):
        by_column = np.argsort(cols, kind="stable")  # counting would cost every empty column
    else:
        _, by_column = group(cols, grid[1])
    indptr, by_row = group(rows[by_column], grid[0])
    return indptr, by_column[by_row]


def reorder(values: Any, order: Any, columns: Any = None) -> Any:
    """`values[order]`, for an order without repeats. No values give zeros.

    If the new slots' `columns` are given, those that are padding get zeros.
    """
    indices = (order,) if columns is None else (order, columns)
    xp, order, *given, values = _host.numpy_or_jax(*indices, values=[values])
    if not len(values):
        return xp.zeros((len(order), *values.shape[1:]), values.dtype)
    moved = values[order] if xp is np else axes.reordered(values, order, unique_indices=True)
    return without_padding(moved, *given) if given else moved


def without_padding(values: Any, columns: Any) -> Any:
    """`values`, with zeros in the slots whose column is -1, whatever those held."""
    xp, columns, values = _host.numpy_or_jax(columns, values=[values])
    is_entry = xp.expand_dims(columns >= 0, tuple(range(1, values.ndim)))
    return xp.where(is_entry, values, xp.zeros((), values.dtype))
