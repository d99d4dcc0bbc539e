"""Sorts entries into the orders that a pattern keeps, on the host or inside a trace.

Each function takes int32 arrays with -1 for padding. NumPy arrays give NumPy arrays.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jsparse._primitives import group, index
from jsparse._primitives.index import Index


def _on_host(*arrays: Any) -> bool:
    return all(isinstance(array, np.ndarray) for array in arrays)


def _group(keys: Any, groups: int) -> tuple[Any, Any]:
    if not _on_host(keys):
        return group.group(keys, groups)
    # SciPy's conversion to columns is a stable counting sort.
    count = len(keys)
    one_per_row = (np.ones(count, bool), np.where(keys < 0, groups, keys), np.arange(count + 1))
    columns = scipy.sparse.csr_array(one_per_row, shape=(count, groups + 1)).tocsc()
    return columns.indptr[:-1].astype(np.int32), columns.indices.astype(np.int32)


def slot_rows(indptr: Any, indices: Any) -> Any:
    """Each slot's row, or -1 for padding."""
    if not _on_host(indptr, indices):
        return jnp.where(indices < 0, -1, index.slot_rows(indptr, len(indices)))
    lengths = np.diff(indptr, append=len(indices))
    return np.where(indices < 0, -1, np.repeat(np.arange(len(indptr), dtype=np.int32), lengths))


def with_column_order(indptr: Any, indices: Any, columns: int) -> Index:
    column_indptr, slots = _group(indices, columns)
    return Index(indptr, indices, column_indptr, slot_rows(indptr, indices)[slots], slots)


def row_major(rows: Any, cols: Any, grid: tuple[int, int]) -> tuple[Any, Any]:
    """`indptr`, and the order that sorts entries by row and then column. Ties keep their order."""
    if _on_host(rows, cols) and grid[1] > 16 * len(cols):
        by_column = np.argsort(cols, kind="stable")  # counting would cost every empty column
    else:
        _, by_column = _group(cols, grid[1])
    indptr, by_row = _group(rows[by_column], grid[0])
    return indptr, by_column[by_row]
