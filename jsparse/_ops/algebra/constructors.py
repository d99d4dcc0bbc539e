"""Matrices with a structure of their own, as in `scipy.sparse`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import checks, host, index_checks, scalar_checks
from jsparse._common.types import ArrayLike, DTypeLike, ShapeLike
from jsparse._formats import slot_values
from jsparse._formats.compressed import CSR
from jsparse._formats.matrix import SparseMatrix, check_sparse
from jsparse._formats.slots import Matrix
from jsparse._ops.algebra.convert import alike, elements
from jsparse._ops.algebra.slot_maps import Entries, assemble, block_shape_of, bound_unless_static


def eye(n: int, m: int | None = None, k: int = 0, dtype: DTypeLike = float) -> CSR:
    """Returns an `n` x `m` matrix with ones at `[i, i + k]`, which by default is the identity.

    Example:
      >>> print(jsparse.eye(2, 3, k=1).to_dense())
      [[0. 1. 0.]
       [0. 0. 1.]]
    """
    op = "eye"
    n = scalar_checks.as_size(op, "n", n)
    shape = n, n if m is None else scalar_checks.as_size(op, "m", m)
    k, dtype = _as_offset(op, k), scalar_checks.as_dtype(op, dtype)
    return _diagonals(op, [np.ones((), jax.dtypes.canonicalize_dtype(dtype))], [k], shape)


def diags(
    diagonals: ArrayLike | Sequence[ArrayLike],
    offsets: ArrayLike = 0,
    shape: ShapeLike | None = None,
) -> CSR:
    """Returns a matrix with the given diagonals. Its pattern is static, and they may be traced.

    Args:
      diagonals: one vector if `offsets` is a number, and otherwise a vector for each offset. Each
        is as long as its diagonal, or is a single number that fills it.
      offsets: the diagonal `k` has the elements `[i, i + k]`.
      shape: by default, the square in which the first vector is as long as its diagonal.

    Example:
      >>> print(jsparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(3, 3)).to_dense())
      [[ 2. -1.  0.]
       [-1.  2. -1.]
       [ 0. -1.  2.]]
    """
    op = "diags"
    offsets = index_checks.as_indices(op, "offsets", offsets, ndim=None)
    if checks.is_traced(offsets) or offsets.ndim > 1 or len(np.unique(offsets)) != offsets.size:
        raise ValueError(
            f"{op}: offsets must be one or more distinct Python integers, got {offsets}."
        )
    given: Any = diagonals if offsets.ndim else [diagonals]
    if not isinstance(given, list | tuple):
        given = checks.as_data(op, "diagonals", given)
    if (np.shape(given)[:1] if hasattr(given, "shape") else (len(given),)) != (
        offsets.size,
    ) or not offsets.size:
        raise ValueError(f"{op}: {offsets.size} offsets need as many diagonals, and at least one.")
    vectors = [checks.as_data(op, "a diagonal", own) for own in given]
    ks = [_as_offset(op, k) for k in offsets.ravel()]
    if shape is None:
        sizes = (own.size + abs(k) for own, k in zip(vectors, ks, strict=True) if own.ndim)
        if (size := next(sizes, None)) is None:
            raise ValueError(f"{op}: diagonals that are all single numbers need a shape.")
        shape = size, size
    return _diagonals(op, vectors, ks, shape)


def _as_offset(op: str, k: Any) -> int:
    k = scalar_checks.as_size(op, "k", k, minimum=-(2**63))
    return max(-index_checks.INT32_MAX, min(k, index_checks.INT32_MAX))


def _diagonals(op: str, vectors: Sequence[Any], offsets: Sequence[int], shape: Any) -> CSR:
    shape, _, _ = index_checks.shapes(op, shape, (1, 1))
    parts, dtype = [], jnp.result_type(*vectors)
    for vector, k in zip(vectors, offsets, strict=True):
        rows = np.arange(max(0, -k), min(shape[0], shape[1] - k))
        if vector.shape not in ((), (1,), rows.shape):
            raise ValueError(
                f"{op}: in a matrix of {shape}, the diagonal {k} has {len(rows)} elements, got "
                f"{checks.describe(vector)}."
            )
        xp, vector = (jnp, vector) if checks.is_traced(vector) else (np, np.asarray(vector))
        parts.append(Entries(rows, rows + k, xp.broadcast_to(vector.astype(dtype), rows.shape)))
    return assemble(op, CSR, Entries.joined(*parts), shape, None)


def kron(A: SparseMatrix, B: Matrix) -> Matrix:
    """Returns the Kronecker product, which has a multiple of `B` in place of each element of `A`.

    It has the format of `B`, and a slot for each pair of an element of `A` and a slot of `B`.

    Example:
      >>> print(jsparse.kron(jsparse.eye(2), jsparse.CSR.from_dense([[1.0, 2.0]])).to_dense())
      [[1. 2. 0. 0.]
       [0. 0. 1. 2.]]
    """
    op = "kron"
    check_sparse(op, "A", A)
    check_sparse(op, "B", B)
    shape, _, _ = index_checks.shapes(
        op, (A.shape[0] * B.shape[0], A.shape[1] * B.shape[1]), block_shape_of(B)
    )
    outer, inner = elements(op, A), Entries.of(op, B)
    index_checks.check_capacity(op, count := len(outer.rows) * len(inner.rows))
    xp, *places = host.numpy_or_jax(*outer[:2], *inner[:2])
    is_entry = (places[0] >= 0)[:, None] & (places[2] >= 0)[None]
    rows, cols = (
        xp.where(
            is_entry,
            places[i][:, None] * (B.shape[i] // block_shape_of(B)[i]) + places[2 + i][None],
            -1,
        ).ravel()
        for i in range(2)
    )
    # Padding may hold NaN, which would reach the other matrix's gradient.
    a, b = host.unfoldable([slot_values.keep(own.cols >= 0, own.values) for own in (outer, inner)])
    values = (a.reshape(-1, *[1] * b.ndim) * b[None]).reshape(count, *b.shape[1:])
    capacity = bound_unless_static((A, B), None, count)
    return assemble(op, type(B), Entries(rows, cols, values), shape, capacity)


def block_diag(matrices: Sequence[Matrix]) -> Matrix:
    """Returns the matrix that has these along its diagonal, as a batch of graphs does.

    It is a `CSR`, unless all of them are `BSR` with one block shape. If any is dynamic, so is the
    result, and its capacity is the sum of theirs.

    Example:
      >>> jsparse.block_diag([jsparse.eye(2), jsparse.eye(1, 3)])
      CSR(float32[3], shape=(3, 5), entries=3, static)
    """
    op = "block_diag"
    if not isinstance(matrices, list | tuple) or not matrices:
        raise TypeError(
            f"{op}: expected a list of one or more matrices, got {checks.describe(matrices)}."
        )
    for position, matrix in enumerate(matrices):
        check_sparse(op, f"matrices[{position}]", matrix)
    matrices = alike(op, *matrices)
    *corners, total = np.cumsum([(0, 0), *(own.shape for own in matrices)], axis=0)
    shape, (height, width), _ = index_checks.shapes(op, total, block_shape_of(matrices[0]))
    parts = zip(matrices, corners, strict=True)
    entries = Entries.joined(
        *(Entries.of(op, A).moved(int(i) // height, int(j) // width) for A, (i, j) in parts)
    )
    capacity = bound_unless_static(tuple(matrices), None, len(entries.rows))
    return assemble(op, type(matrices[0]), entries, shape, capacity)


def tril(A: Matrix, k: int = 0) -> Matrix:
    """Returns the elements on and below the diagonal `k`, which has the elements `[i, i + k]`.

    A block that the diagonal crosses is kept, with zeros above it.

    Example:
      >>> print(jsparse.tril(jsparse.CSR.from_dense(jnp.ones((2, 2)))).to_dense())
      [[1. 0.]
       [1. 1.]]
    """
    return _triangle("tril", A, k, sign=1)


def triu(A: Matrix, k: int = 0) -> Matrix:
    """Returns the elements on and above the diagonal `k`, as `tril` does those below it."""
    return _triangle("triu", A, k, sign=-1)


def _triangle(op: str, A: Matrix, k: int, sign: int) -> Matrix:
    check_sparse(op, "A", A)
    k, entries, (height, width) = _as_offset(op, k), Entries.of(op, A), block_shape_of(A)
    index_checks.shapes(op, A.shape, (1, 1))
    xp, rows, cols = host.numpy_or_jax(entries.rows, entries.cols)
    within = (np.arange(width)[None] - np.arange(height)[:, None]).astype(np.int32)
    inside = sign * ((cols * width - rows * height)[:, None, None] + within[None]) <= sign * k
    if entries.values.ndim == 3:
        xp, mask, values = host.numpy_or_jax(inside, values=[entries.values])
        entries = entries._replace(values=xp.where(mask, values, xp.zeros((), values.dtype)))
    capacity = bound_unless_static((A,), None, len(rows))
    return assemble(op, type(A), entries.where(inside.any((1, 2))), A.shape, capacity)
