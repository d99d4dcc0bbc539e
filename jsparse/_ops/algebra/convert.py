"""Changes how a matrix is stored: its format, its duplicates, and which entries it keeps."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jsparse._common import checks, host, index_checks
from jsparse._common.types import ArrayLike, ShapeLike
from jsparse._formats.capacity import as_capacity, guarded
from jsparse._formats.compressed import BSR, CSR
from jsparse._formats.matrix import SparseMatrix
from jsparse._formats.pattern import Pattern, StaticPattern
from jsparse._formats.slots import Matrix
from jsparse._ops.algebra import slot_maps
from jsparse._ops.algebra.slot_maps import (
    Entries,
    assemble,
    block_shape_of,
    bound_unless_static,
    capacity_of,
)
from jsparse._sharding.explicit import replicated


def is_canonical(pattern: Pattern) -> bool:
    """Whether its rows are known to be sorted, with no duplicates and no padding among them."""
    return isinstance(pattern, StaticPattern) and pattern._is_canonical


def sum_duplicates(A: Matrix, op: str = "sum_duplicates") -> Matrix:
    stored, transposed = A._untransposed()
    stored._checked_values(op)
    if is_canonical(stored.pattern) and stored.pattern.capacity == max(
        stored.pattern.indptr[-1], 1
    ):
        return A
    capacity = bound_unless_static((A,), None, capacity_of(A))
    result = assemble(op, type(A), Entries.of(op, stored), stored.shape, capacity, merge=True)
    return result.T if transposed else result


def filter_entries(op: str, A: Matrix, keep: ArrayLike) -> Matrix:
    keep = replicated(checks.as_host_or_traced(op, "keep", keep))
    if keep.dtype != bool or keep.shape != (capacity_of(A),):
        raise ValueError(
            f"{op}: keep must be bool[{capacity_of(A)}], with an element for each slot of "
            f"A.values, got {checks.describe(keep)}."
        )
    entries = Entries(*A.pattern._coordinates(op), replicated(A._checked_values(op)))
    capacity = bound_unless_static((A,), None, capacity_of(A), keep)
    return assemble(op, type(A), entries.where(keep), A.shape, capacity)


def eliminate_zeros(A: Matrix) -> Matrix:
    op = "eliminate_zeros"
    _, values = host.numpy_or_jax(replicated(A._checked_values(op)))
    return filter_entries(op, A, (values != 0).reshape(len(values), -1).any(1))


def elements(op: str, A: SparseMatrix) -> Entries:
    """An entry for each element of each block."""
    entries, (height, width) = Entries.of(op, A), block_shape_of(A)
    index_checks.shapes(op, A.shape, (1, 1))
    index_checks.check_capacity(op, capacity_of(A) * height * width)
    xp, *places = host.numpy_or_jax(entries.rows, entries.cols)
    within = np.indices((height, width), np.int32).reshape(2, 1, -1)
    rows, cols = (
        xp.where(own[:, None] < 0, -1, own[:, None] * size + offsets).ravel()
        for own, size, offsets in zip(places, (height, width), within, strict=True)
    )
    return Entries(rows, cols, host.numpy_or_jax(values=[entries.values])[1].reshape(-1))


def to_csr(A: SparseMatrix, op: str = "to_csr") -> CSR:
    if isinstance(A, CSR):
        return A
    entries = elements(op, A)
    return assemble(op, CSR, entries, A.shape, bound_unless_static((A,), None, len(entries.rows)))


def to_bsr(A: SparseMatrix, block_shape: ShapeLike, capacity: int | None) -> BSR:
    op = "to_bsr"
    shape, (height, width), grid = index_checks.shapes(op, A.shape, block_shape)
    capacity = as_capacity(op, capacity)
    if isinstance(A, BSR) and block_shape_of(A) == (height, width) and capacity is None:
        return A
    entries = elements(op, A)
    xp, rows, cols = host.numpy_or_jax(entries.rows, entries.cols)
    indptr, indices, slots = slot_maps.distinct_positions(rows // height, cols // width, grid)
    # One of the old blocks can reach this many new ones.
    reach = np.prod(
        [
            -(-(old - np.gcd(old, new)) // new) + 1
            for old, new in zip(block_shape_of(A), (height, width), strict=True)
        ]
    )
    bound = min(capacity_of(A) * int(reach), len(rows), grid[0] * grid[1])
    capacity = bound_unless_static((A,), capacity, bound)
    size = min(len(indices), capacity or len(indices))
    index_checks.check_capacity(op, size * height * width)
    targets = xp.where(
        (slots < 0) | (slots >= size), -1, (slots * height + rows % height) * width + cols % width
    )
    blocks = slot_maps.sum_into(entries.values, targets, size * height * width).reshape(
        size, height, width
    )
    if size < min(bound, len(indices)):
        blocks = guarded(op, blocks, indptr[-1])
    return slot_maps.from_rows(
        op, BSR, xp.minimum(indptr, size), indices[:size], blocks, shape, capacity
    )


def to_jax_sparse(A: SparseMatrix) -> Any:
    from jax.experimental import sparse  # slow to import, and rarely needed

    rows, cols, values = to_csr(A, "to_jax_sparse").to_coo()
    indices = jnp.stack(host.unfoldable((rows, cols)), axis=1)
    # BCOO pads with indices past the end.
    indices = jnp.where(indices < 0, np.array([A.shape], np.int32), indices)
    return sparse.BCOO((values, indices), shape=A.shape)


def alike(op: str, *matrices: SparseMatrix) -> list[Any]:
    """The matrices in one format: their own if they share a block shape, and otherwise CSR."""
    if len({(type(A), block_shape_of(A)) for A in matrices}) == 1:
        return list(matrices)
    return [to_csr(A, op) for A in matrices]
