"""Rows, columns and elements of a matrix, chosen as in NumPy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import checks, host, index_checks
from jsparse._common.types import ArrayLike
from jsparse._formats.capacity import as_capacity, guarded
from jsparse._formats.matrix import SparseMatrix, check_sparse
from jsparse._formats.slots import Matrix
from jsparse._ops.algebra import slot_maps
from jsparse._ops.algebra.convert import sum_duplicates, to_csr
from jsparse._ops.algebra.slot_maps import block_shape_of, capacity_of, is_dynamic
from jsparse._ops.assemble import as_axis
from jsparse._primitives.index import slot_rows
from jsparse._primitives.sorting.search import find_slots
from jsparse._sharding.explicit import replicated


class _OutOfRangeError(IndexError, ValueError):
    """NumPy raises the first of these, and jsparse's other ops the second."""


def take(A: Matrix, indices: ArrayLike, axis: int = 0, *, capacity: int | None = None) -> Matrix:
    """Returns some rows or columns of a matrix, in any order and with any repeats.

    `A[indices]` and `A[:, indices]` are the same with the default capacity.

    Args:
      A: a `CSR` or a `BSR`. A `BSR` stays one if the indices are concrete and name whole blocks.
      indices: a vector. Negative indices count from the end. One that is out of range is an error
        if it is concrete. If it is traced, it gives an empty row, and `checkify` reports it.
      axis: 0 for rows, and 1 for columns.
      capacity: the number of slots in the result, which is then dynamic. By default, a static
        pattern and concrete indices give a static result of exact size. Any other result has enough
        room, unless the indices are traced and repeat.

    Example:
      >>> A = jsparse.CSR.from_dense(jnp.array([[1.0, 0.0], [2.0, 3.0]]))
      >>> print(jax.jit(jsparse.take)(A, jnp.array([1, 1, 0])).to_dense())
      [[2. 3.]
       [2. 3.]
       [1. 0.]]
    """
    op = "take"
    check_sparse(op, "A", A)
    axis = as_axis(op, axis)
    indices = _from_start(op, index_checks.as_indices(op, "indices", indices), A.shape[axis])
    return _take(op, A, indices, axis, as_capacity(op, capacity))


def _from_start(op: str, indices: Any, size: int) -> Any:
    """Indices counted from the start. A traced one that is out of range becomes -1."""
    if checks.is_traced(indices):
        indices = replicated(index_checks.saturate_to_int32(indices))
        indices = jnp.where(indices < 0, indices + size, indices)
        index_checks.report_to_checkify(indices, size)
        return jnp.where((indices >= 0) & (indices < size), indices, -1)
    if (wrong := indices[(indices < -size) | (indices >= size)]).size:
        error = ValueError if op == "take" else _OutOfRangeError
        raise error(f"{op}: the index {wrong[0]} is out of range for an axis of {size}.")
    return indices.astype(np.int64) % max(size, 1)


def _take(op: str, A: Any, indices: Any, axis: int, capacity: int | None) -> Any:
    if axis == 1:
        return _take(op, A.T, indices, 0, capacity).T
    height = block_shape_of(A)[0]
    if not _are_whole_blocks(indices, height):
        A, height = to_csr(A, op), 1
    shape, _, _ = index_checks.shapes(op, (len(indices), A.shape[1]), block_shape_of(A))
    rows, (indptr, columns) = indices[::height] // height, A.pattern._rows(op)
    bound, usual = _capacities(A, indptr, rows)
    if capacity is None and (is_dynamic(A) or checks.is_traced(rows)):
        capacity = max(usual, 1)
        index_checks.check_capacity(op, capacity)
    offsets, sources, needed = _sources(op, indptr, rows, capacity)
    xp, sources, columns = host.numpy_or_jax(sources, columns)
    columns = xp.where(sources < 0, -1, columns[xp.maximum(sources, 0)])
    values = slot_maps.gather(A._checked_values(op), xp.where(columns < 0, -1, sources))
    if xp is not np and len(values) < bound:
        values = guarded(op, values, needed)
    return slot_maps.from_rows(op, type(A), offsets, columns, values, shape, capacity)


def _capacities(A: Any, indptr: Any, rows: Any) -> tuple[int, int]:
    """The most slots that these rows could need, and the default capacity."""
    own = capacity_of(A)
    if not is_dynamic(A):
        bound = len(rows) * int(np.diff(indptr).max(initial=0))
        # Room for one long row in every place would be the size of a dense matrix.
        return bound, min(bound, max(own, 4 * len(rows) * -(-own // max(len(indptr) - 1, 1))))
    if checks.is_traced(rows):
        return len(rows) * own, own
    bound = own * int(np.unique(rows, return_counts=True)[1].max(initial=1))
    return bound, bound


def _are_whole_blocks(indices: Any, size: int) -> bool:
    if size == 1 or checks.is_traced(indices) or len(indices) % size:
        return size == 1
    blocks = indices.reshape(-1, size)
    return bool(np.all(blocks == blocks[:, :1] // size * size + np.arange(size)))


def _sources(op: str, indptr: Any, rows: Any, capacity: Any) -> tuple[Any, Any, Any]:
    """The result's `indptr`, the old slot of each new one or -1, and the slots that it needs."""
    xp, indptr, rows = host.numpy_or_jax(indptr, rows)
    starts, ends = (indptr[xp.clip(rows + i, 0, len(indptr) - 1)] for i in (0, 1))
    lengths = xp.where(rows < 0, 0, ends - starts)
    offsets: Any
    if xp is np:
        offsets = np.pad(np.cumsum(lengths, dtype=np.int64), (1, 0))
        index_checks.check_capacity(op, offsets[-1])
        sources = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return (
            offsets.astype(np.int32),
            np.append(sources, [-1] * (not len(sources))).astype(np.int32),
            offsets[-1],
        )
    offsets = jnp.pad(jnp.cumsum(lengths, dtype=jnp.int32), (1, 0))
    offsets = jax.lax.cummax(jnp.where(offsets < 0, index_checks.INT32_MAX, offsets))  # overflow
    slots, kept = jnp.arange(capacity, dtype=jnp.int32), jnp.minimum(offsets, capacity)
    sources = (jnp.pad(starts, (0, 1)) - offsets)[slot_rows(kept, capacity)] + slots
    return kept, jnp.where(slots < kept[-1], sources, -1), offsets[-1]


def index(A: SparseMatrix, key: Any) -> Any:
    """`A[key]`. A result with two axes that come from the matrix's is sparse, and others dense."""
    op = "indexing"
    rows, cols = (
        _as_selection(op, own, size)
        for own, size in zip(_as_pair(op, A, key), A.shape, strict=True)
    )
    if not isinstance(rows, range) and not isinstance(cols, range):
        is_outer = rows.shape[1:] == (1,) and cols.ndim > 0 and cols.shape[:-1] in ((), (1,))
        if not is_outer:
            return _elements(op, A, rows, cols)
        rows, cols = rows.ravel(), cols.ravel()
    for axis, own in enumerate((rows, cols)):
        if np.ndim(own if not isinstance(own, range) else 0) > 1:
            raise ValueError(f"{op}: indices of shape {own.shape} would give more than two axes.")
        if isinstance(own, range):
            if own == range(A.shape[axis]):
                continue
            own = np.arange(own.start, own.stop, own.step)
        A = _take(op, A, own.reshape(-1), axis, None)
    is_scalar = [not isinstance(own, range) and own.ndim == 0 for own in (rows, cols)]
    return A.to_dense().ravel() if any(is_scalar) else A


def _as_pair(op: str, A: SparseMatrix, key: Any) -> tuple[Any, Any]:
    parts = list(key) if isinstance(key, tuple) else [key]
    dots = [position for position, part in enumerate(parts) if part is ...]
    if len(parts) - len(dots) > 2 or len(dots) > 1 or any(part is None for part in parts):
        raise _OutOfRangeError(f"{op}: a sparse matrix has exactly two axes, got the key {key!r}.")
    if len(parts) == 1 and not dots and not isinstance(parts[0], slice):
        first = checks.as_host_or_traced(op, "the index", parts[0])
        if first.dtype == bool and first.shape == A.shape and not checks.is_traced(first):
            return np.nonzero(first)  # type: ignore[return-value]
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [slice(None)] * (2 - len(parts) + len(dots))
    return parts[0], parts[1]


def _as_selection(op: str, part: Any, size: int) -> Any:
    """A range, or an array of indices."""
    if isinstance(part, slice):
        if checks.is_traced(part.start, part.stop, part.step):
            raise TypeError(
                f"{op}: a slice's bounds set the result's shape, so they cannot be traced. Index "
                "with start + jnp.arange(length) instead."
            )
        return range(size)[part]
    array = checks.as_host_or_traced(op, "the index", part)
    if array.dtype != bool:
        return _from_start(op, index_checks.as_indices(op, "the index", array, ndim=None), size)
    if checks.is_traced(array):
        raise TypeError(
            f"{op}: a mask sets the result's shape, so it cannot be traced. Index with "
            "jnp.flatnonzero(mask, size=count), or clear the other rows with A * mask[:, None]."
        )
    if array.shape != (size,):
        raise _OutOfRangeError(
            f"{op}: a mask of shape {array.shape} does not fit an axis of {size}."
        )
    return np.flatnonzero(array)


def _elements(op: str, A: SparseMatrix, rows: Any, cols: Any) -> jax.Array:
    stored, transposed = A._untransposed()
    if transposed:
        return _elements(op, stored, cols, rows)
    try:
        shape = np.broadcast_shapes(rows.shape, cols.shape)
    except ValueError:
        raise _OutOfRangeError(
            f"{op}: indices of shapes {rows.shape} and {cols.shape} do not broadcast. For those "
            "rows and columns, use A[rows][:, cols]."
        ) from None
    A, (height, width) = sum_duplicates(A, op), block_shape_of(A)
    index_checks.check_capacity(op, A.values.size)
    xp, *places = host.numpy_or_jax(rows, cols)
    rows, cols = (xp.broadcast_to(own, shape).ravel() for own in places)
    found = find_slots(*A.pattern._rows(op), xp.where(cols < 0, -1, rows // height), cols // width)
    xp, found, rows, cols = host.numpy_or_jax(found, rows, cols)
    sources = xp.where(found < 0, -1, (found * height + rows % height) * width + cols % width)
    values = host.numpy_or_jax(values=[replicated(A.values)])[1].reshape(-1)
    return host.to_device(slot_maps.gather(values, sources).reshape(shape))
