"""Joins and cuts sparse matrices, and reads a dense one on a pattern."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import checks, host, index_checks, scalar_checks
from jsparse._common.checks import as_array
from jsparse._common.types import ArrayLike
from jsparse._formats import slot_values, slots
from jsparse._formats.matrix import check_sparse
from jsparse._formats.pattern import Pattern, check_pattern
from jsparse._formats.slots import Matrix
from jsparse._primitives.sorting.counting_sort import counting_sort
from jsparse._sharding.explicit import out_sharding, replicated, reshaped


def values_at(dense: ArrayLike, pattern: Pattern) -> jax.Array:
    """Reads the elements of a dense matrix at the positions where `pattern` has entries.

    Args:
      dense: a matrix of the pattern's shape.
      pattern: a static or a dynamic pattern.

    Returns:
      Values for a `CSR` on `pattern`, or for a `BSR` if its blocks are larger than 1 x 1. As with
      `sddmm`, entries at the same position each get the whole value, and padding gets zeros.

    Example:
      >>> pattern = jsparse.Pattern.from_mask([[0, 1], [1, 0]])
      >>> print(jsparse.values_at(jnp.array([[1.0, 2.0], [3.0, 4.0]]), pattern))
      [2. 3.]
    """
    op = "values_at"
    check_pattern(op, pattern)
    dense = as_array(op, "dense", dense)
    if dense.shape != pattern.shape:
        raise ValueError(
            f"{op}: dense must have the pattern's shape, {pattern.shape}, got {dense.shape}."
        )
    (rows, cols), grid, block = pattern._coordinates(op), pattern._grid, pattern.block_shape
    if dense.size == 0:
        return slot_values.as_values(jnp.zeros((pattern.capacity, *block), dense.dtype))
    xp, rows, cols, dense = host.numpy_or_jax(rows, cols, values=[dense])
    tiled = grid[0], block[0], grid[1], block[1]
    if xp is np:
        blocks = dense.reshape(tiled)[rows, :, cols]
    else:
        at = reshaped(dense, tiled, ()).at[rows, :, cols]
        blocks = at.get(out_sharding=out_sharding(dense, ()))
    # Padding has read the last block.
    return host.to_device(slot_values.as_values(slot_values.without_padding(blocks, cols)))


def concatenate(matrices: Sequence[Matrix], axis: int = 0) -> Matrix:
    """Joins sparse matrices along an axis, as `jnp.concatenate` does dense ones.

    Args:
      matrices: all `CSR`, or all `BSR` with one block shape.
      axis: 0 stacks rows, and 1 puts columns side by side.

    Returns:
      A matrix with its entries in row-major order. It is static if all of the matrices are.
      Otherwise it is dynamic, and its capacity is the sum of theirs.

    Example:
      >>> A = jsparse.CSR.from_dense(jnp.eye(2))
      >>> print(jsparse.concatenate([A, 2 * A], axis=1).to_dense())
      [[1. 0. 2. 0.]
       [0. 1. 0. 2.]]
    """
    op = "concatenate"
    axis = as_axis(op, axis)
    _check_joinable(op, matrices, axis)
    first = matrices[0]
    block_shape = first.pattern.block_shape
    *starts, size = itertools.accumulate((matrix.shape[axis] for matrix in matrices), initial=0)
    shape, _, _ = index_checks.shapes(op, _resized(first.shape, axis, size), block_shape)
    index_checks.check_capacity(op, sum(matrix.pattern.capacity for matrix in matrices))
    parts = [list(matrix.pattern._coordinates(op)) for matrix in matrices]
    for part, start in zip(parts, starts, strict=True):
        xp, moved = host.numpy_or_jax(part[axis])
        part[axis] = xp.where(moved < 0, -1, moved + start // block_shape[axis])
    rows, cols = (_joined(*host.numpy_or_jax(*own)) for own in zip(*parts, strict=True))
    values = _joined(*host.numpy_or_jax(values=[own._checked_values(op) for own in matrices]))
    dynamic = any(matrix.pattern.is_dynamic for matrix in matrices)
    return slots.rearranged(first, rows, cols, values, shape, dynamic=dynamic)[0]


def _joined(xp: Any, *arrays: Any) -> Any:
    dtype = jnp.result_type(*arrays)  # NumPy promotes by other rules
    return xp.concatenate([own if xp is jnp else own.astype(dtype) for own in arrays])


def split_matrix(A: Matrix, indices_or_sections: ArrayLike, axis: int = 0) -> list[Matrix]:
    """Cuts a sparse matrix along an axis, as `jnp.split` does a dense one.

    Args:
      A: a `CSR` or a `BSR`.
      indices_or_sections: a number of equal parts, or the ascending rows or columns at which to
        cut. They count elements, and must not cut through blocks.
      axis: 0 cuts between rows, and 1 between columns.

    Returns:
      The parts, with their entries in row-major order. The parts of a dynamic matrix are dynamic,
      and each has the capacity of the whole matrix.

    Example:
      >>> A = jsparse.CSR.from_dense(jnp.array([[1.0, 0.0, 2.0], [0.0, 3.0, 4.0]]))
      >>> left, right = jsparse.split_matrix(A, [1], axis=1)
      >>> print(right.to_dense())
      [[0. 2.]
       [3. 4.]]
    """
    op = "split_matrix"
    check_sparse(op, "A", A)
    axis = as_axis(op, axis)
    values, block = A._checked_values(op), A.pattern.block_shape[axis]
    cuts = _cuts(op, indices_or_sections, A.shape[axis], block)
    xp, *whole = host.numpy_or_jax(*A.pattern._coordinates(op))
    dynamic = A.pattern.is_dynamic
    if dynamic:
        entries = [(whole, values)] * (len(cuts) - 1)
    else:
        owners = np.searchsorted(np.array(cuts) // block, whole[axis], "right") - 1
        entries = _entries_by_part(whole, values, owners, len(cuts) - 1)
    parts = []
    for (own, values), (start, stop) in zip(entries, itertools.pairwise(cuts), strict=True):
        inside = (own[axis] >= start // block) & (own[axis] < stop // block)
        origin = _resized((0, 0), axis, start // block)
        rows, cols = (xp.where(inside, own[i] - origin[i], -1) for i in range(2))
        shape = _resized(A.shape, axis, stop - start)
        parts.append(slots.rearranged(A, rows, cols, values, shape, dynamic=dynamic)[0])
    return parts


def _entries_by_part(
    coordinates: Sequence[np.ndarray], values: jax.Array, owners: np.ndarray, count: int
) -> list[tuple[Any, Any]]:
    """Each part's coordinates and values, found in one pass. An empty part gets one slot."""
    starts, order = counting_sort(owners, count)
    xp, values = host.numpy_or_jax(values=[slot_values.reorder(replicated(values), order)])
    pairs = zip(np.split(order, starts[1:]), xp.split(values, starts[1:].tolist()), strict=True)
    return [
        ([own[chosen] if chosen.size else np.full(1, -1, np.int32) for own in coordinates], piece)
        for chosen, piece in itertools.islice(pairs, count)
    ]


def _resized(shape: tuple[int, int], axis: int, size: int) -> tuple[int, int]:
    return (shape[0], size) if axis else (size, shape[1])


def as_axis(op: str, axis: Any) -> int:
    if (checked := scalar_checks.as_size(op, "axis", axis, minimum=-2)) > 1:
        raise ValueError(f"{op}: axis must be 0 or 1, got {axis}.")
    return checked % 2


def _check_joinable(op: str, matrices: Any, axis: int) -> None:
    if not isinstance(matrices, Sequence):
        raise TypeError(f"{op}: expected a list of matrices, got {type(matrices).__name__}.")
    if not matrices:
        raise ValueError(f"{op}: the list is empty. Pass at least one matrix.")
    first = matrices[0]
    for position, matrix in enumerate(matrices):
        check_sparse(op, f"matrices[{position}]", matrix)
        if type(matrix) is not type(first) or (
            matrix.pattern.block_shape != first.pattern.block_shape
        ):
            raise ValueError(
                f"{op}: needs one format and block shape, got {first!r} and {matrix!r}."
            )
        if matrix.shape[1 - axis] != first.shape[1 - axis]:
            raise ValueError(
                f"{op}: cannot join {first.shape} and {matrix.shape} along axis {axis}: they need "
                f"the same number of {'rows' if axis else 'columns'}."
            )


def _cuts(op: str, indices_or_sections: Any, size: int, block: int) -> list[int]:
    """Where each part starts, and where the last one ends."""
    given = index_checks.as_indices(op, "indices_or_sections", indices_or_sections, ndim=None)
    if checks.is_traced(given) or given.ndim > 1:
        raise TypeError(
            f"{op}: indices_or_sections sets the parts' shapes, so it must be a Python integer or "
            f"a list of them, got {checks.describe(given)}."
        )
    if given.ndim:
        cuts = [0, *given.tolist(), size]
    elif (sections := int(given)) < 1 or size % sections:
        raise ValueError(f"{op}: cannot cut {size} into {sections} equal parts. List the cuts.")
    else:
        cuts = [size // sections * i for i in range(sections + 1)]
    if cuts != sorted(cuts) or any(cut % block for cut in cuts):
        raise ValueError(
            f"{op}: cuts must ascend from 0 to {size} in multiples of the block size, {block}, got "
            f"{cuts[1:-1]}."
        )
    return cuts
