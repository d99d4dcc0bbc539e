"""Sums of two sparse matrices."""

from typing import Any

import jax
import jax.numpy as jnp

from jsparse._common import checks, host
from jsparse._formats.capacity import as_capacity, fitted_rows, guarded
from jsparse._formats.equality import have_same_slots
from jsparse._formats.matrix import SparseMatrix, check_sparse
from jsparse._formats.pattern import DynamicPattern, Pattern
from jsparse._formats.slots import Matrix
from jsparse._ops.algebra.convert import alike
from jsparse._ops.algebra.slot_maps import Entries, assemble, bound_unless_static, capacity_of
from jsparse._sharding.explicit import sharded_like, vary_together


def add(A: Matrix, B: SparseMatrix, *, capacity: int | None = None) -> Matrix:
    """Computes `A + B` on the union of the two patterns, with one entry at each position.

    Unlike `A + B`, it always makes room for the entries of both.

    Args:
      A: a `CSR` or a `BSR`.
      B: a matrix of the same shape. If the two differ in format or block shape, the sum is a `CSR`.
      capacity: the number of slots in the result, which is then dynamic. By default, static
        patterns give a static result of exact size, and others the sum of their capacities.

    Example:
      >>> A = jsparse.CSR.from_coo([0, 1], [1, 2], [1.0, 1.0], shape=(3, 3))
      >>> print(jsparse.add(A, A.T) @ jnp.ones(3))
      [1. 2. 1.]
    """
    op = "add"
    check_sparse(op, "A", A)
    check_sparse(op, "B", B)
    _check_shapes(op, A, B)
    first, second = alike(op, A, B)
    return _union(op, first, second, as_capacity(op, capacity))


def plus(op: str, A: Any, B: Any) -> Any:
    """`A + B` or `A - B`. Equal patterns keep their slots."""
    if not isinstance(B, SparseMatrix):
        if type(B) in (int, float) and B == 0:
            return A
        raise TypeError(
            f"{op}: a sparse matrix and {checks.describe(B)} would give a full matrix. For a dense "
            f"result, use .to_dense(). To change only the stored values, use .with_values()."
        )
    _check_shapes(op, A, B)
    A, B = alike(op, A, B)
    same = capacity_of(A) == capacity_of(B) and have_same_slots(A.pattern, B.pattern)

    if not checks.is_traced(same) and not same:
        return _by_position(op, A, B)
    values = host.unfoldable((A._checked_values(op), B._checked_values(op)))
    by_slot = A._unchecked(
        (jnp.add if op == "+" else jnp.subtract)(*values),
        A.pattern if A.pattern.is_dynamic else B.pattern,
    )
    return _in_same_capacity(op, A, B, by_slot, same) if checks.is_traced(same) else by_slot


def _by_position(op: str, A: Any, B: Any) -> Any:
    if op == "-":  # promote first, since negating wraps an unsigned type
        dtype = jnp.result_type(*(own._untransposed()[0].values for own in (A, B)))
        B = -B.astype(dtype)
    return _union(op, A, B, None)


def _in_same_capacity(op: str, A: Any, B: Any, by_slot: Any, same: Any) -> Any:
    """A loop may carry a sum of traced patterns, so it keeps their capacity even if they differ."""
    fix = "On traced patterns, jsparse.add(A, B) makes room for both."
    if not jnp.issubdtype(by_slot.dtype, jnp.inexact):
        raise TypeError(f"{op}: cannot tell whether the sum fits its capacity. {fix}")
    capacity, like = capacity_of(A), by_slot.values

    def outputs(values: jax.Array, pattern: Pattern, needed: jax.Array) -> Any:
        indices = jax.tree.map(lambda own: vary_together(own, same)[0], (pattern, needed))
        return vary_together(sharded_like(values.astype(like.dtype), like), same, like)[0], *indices

    def cut() -> Any:
        total = _by_position(op, A, B)
        rows = fitted_rows(total.pattern.indptr, total.pattern.indices, capacity)
        pattern = DynamicPattern._build(*rows, total.shape, total.pattern.block_shape)
        return outputs(total.values[:capacity], pattern, total.pattern.indptr[-1])

    def kept() -> Any:
        pattern = by_slot.pattern
        whole = DynamicPattern(pattern._index(op), pattern.shape, pattern.block_shape)
        return outputs(like, whole, jnp.int32(0))

    values, pattern, needed = jax.lax.cond(same, kept, cut)
    return by_slot._unchecked(guarded(op, values, needed, fix), pattern)


def _check_shapes(op: str, A: SparseMatrix, B: SparseMatrix) -> None:
    if A.shape != B.shape:
        raise ValueError(f"{op}: the matrices need the same shape, got {A.shape} and {B.shape}.")


def _union(op: str, A: Matrix, B: Matrix, capacity: int | None) -> Matrix:
    entries = Entries.joined(Entries.of(op, A), Entries.of(op, B))
    capacity = bound_unless_static((A, B), capacity, len(entries.rows))
    return assemble(op, type(A), entries, A.shape, capacity, merge=True)
