"""Element-wise products, quotients and functions, none of which adds an entry."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import checks, host, scalar_checks
from jsparse._common.dtypes import accumulator_dtype
from jsparse._common.types import Shape
from jsparse._formats import slot_values, slots
from jsparse._formats.capacity import nan_unless
from jsparse._formats.matrix import SparseMatrix
from jsparse._formats.slots import Matrix
from jsparse._ops.algebra.convert import alike, sum_duplicates, to_csr
from jsparse._ops.algebra.indexing import take
from jsparse._ops.algebra.slot_maps import Entries, assemble, bound_unless_static, capacity_of
from jsparse._ops.assemble import values_at
from jsparse._primitives.index import Index
from jsparse._primitives.reductions import segments
from jsparse._primitives.sorting.search import find_slots
from jsparse._sharding.explicit import replicated, sharded_like


def times(op: str, A: Any, other: Any) -> Any:
    """`A * other` or `A / other`, broadcast as in NumPy."""
    if op == "/" and isinstance(other, SparseMatrix):
        raise TypeError(
            f"{op}: dividing by a sparse matrix divides by its zeros, which gives a full matrix. "
            "Use .to_dense(), or divide only the stored values with A.with_values(x / A.values)."
        )
    if not isinstance(other, SparseMatrix):
        other = checks.as_array(op, "the other operand", other)
    try:
        rows, cols = np.broadcast_shapes(A.shape, other.shape)
    except ValueError:
        raise ValueError(
            f"{op}: the shapes {A.shape} and {other.shape} do not broadcast to a matrix. To scale "
            "the columns, give a vector d, and for the rows d[:, None]. To change the stored "
            "values slot by slot, use A.with_values."
        ) from None
    if not isinstance(other, SparseMatrix):
        return _scaled(op, _broadcast(op, A, (rows, cols)), other)
    A, other = (other, A) if other.shape == (rows, cols) != A.shape else (A, other)
    A = _broadcast(op, A, (rows, cols))
    if other.shape != A.shape:
        A, other = to_csr(A, op), to_csr(other, op)
    first, second = alike(op, A, other)
    return _intersection(op, first, second)


def _broadcast(op: str, A: Any, shape: Shape) -> Any:
    for axis in (axis for axis in range(2) if A.shape[axis] != shape[axis]):
        A = take(to_csr(A, op), np.zeros(shape[axis], np.int32), axis)
    return A


def _scaled(op: str, A: Matrix, dense: jax.Array) -> Matrix:
    apply = jnp.multiply if op == "*" else jnp.true_divide
    if dense.size == 1:
        return A._map(lambda own: apply(own._clean_values(op), dense.reshape(())))
    stored, transposed = A._untransposed()
    dense = jnp.atleast_2d(host.unfoldable(dense))
    if transposed:
        return _scaled(op, stored, dense.T).T
    pattern, values = A.pattern, A._clean_values(op)
    if dense.shape == A.shape:
        factors = values_at(dense, pattern).reshape(values.shape)
    else:
        factors = _spread(
            pattern._index(op), replicated(dense), pattern.block_shape, len(dense) == 1
        )
        factors = jnp.broadcast_to(factors, (len(values), *pattern.block_shape)).reshape(
            values.shape
        )
    if op == "/" and pattern._may_have_padding:
        live = slot_values.per_slot(host.unfoldable(pattern._index(op).indices) >= 0, factors)
        factors = jnp.where(live, factors, 1)
    return A._unchecked(apply(values, sharded_like(factors, values)), pattern, A._is_gated)


@host.jit("block_shape", "by_column")
def _spread(index: Index, vector: jax.Array, block_shape: Shape, by_column: bool) -> jax.Array:
    """Padding reads no element, so an infinity at a node without edges reaches no gradient."""
    wide = vector.ravel().astype(accumulator_dtype(vector.dtype))
    factors = segments.spread(index, wide, block_shape[by_column], by_column=by_column)
    return jnp.expand_dims(factors, 1 if by_column else 2).astype(vector.dtype)


def _intersection(op: str, A: Matrix, B: Matrix) -> Matrix:
    """`B` may be a single row or column, which is looked up and not repeated."""
    fewer, more = sum_duplicates(A, op), sum_duplicates(B, op)
    if A.shape == B.shape and capacity_of(more) < capacity_of(fewer):
        fewer, more = more, fewer
    entries = Entries.of(op, fewer)
    xp, *places = host.numpy_or_jax(entries.rows, entries.cols)
    rows, cols = (
        xp.minimum(own, 0) if size == 1 else own
        for own, size in zip(places, more.shape, strict=True)
    )
    indptr, indices = more.pattern._rows(op)
    found = find_slots(indptr, indices, rows, cols)
    xp, found = host.numpy_or_jax(found)
    # Both factors are cleared where there is no partner, so that neither meets the other's NaN.
    others = host.to_device(replicated(more.values))[host.unfoldable(xp.maximum(found, 0))]
    factors = (slot_values.keep(found >= 0, own) for own in (entries.values, others))
    entries = entries._replace(values=jnp.multiply(*host.unfoldable(tuple(factors))))
    capacity = bound_unless_static((A, B), None, capacity_of(fewer))
    return assemble(op, type(A), entries.where(found >= 0), A.shape, capacity)


def power(A: Matrix, exponent: Any) -> Matrix:
    op = "**"
    number = scalar_checks.as_number(op, "the exponent", exponent, "finite")
    if not checks.is_traced(number) and number <= 0:
        raise ValueError(
            f"{op}: an exponent of {exponent} would fill the matrix. To raise only the stored "
            "values, use A.with_values(A.values ** p)."
        )
    return map_entries(op, A, lambda values: values**exponent)


def map_entries(op: str, A: Matrix, function: Callable[[jax.Array], jax.Array]) -> Matrix:
    scalar_checks.check_callable(op, "function", function, "(values)")
    stored, transposed = A._untransposed()
    if transposed:
        return map_entries(op, stored, function).T
    pattern, values = A.pattern, A._clean_values(op)
    is_plain = not (pattern._may_have_padding or pattern._may_have_duplicates)
    if not is_plain:
        values = slots.summed_duplicates(op, pattern, replicated(values))
        first = host.unfoldable(host.to_device(slots.is_first(slots.index_of(op, pattern))))
        # The other slots borrow an entry's value, at which the function has a derivative.
        borrowed = jax.lax.stop_gradient(values[first.argmax()])[None]
        values = jnp.where(slot_values.per_slot(first, values), values, borrowed)
    result = checks.as_array(op, "the function's result", function(values))
    if result.shape != values.shape:
        raise ValueError(
            f"{op}: the function must keep the shape {values.shape}, got {result.shape}."
        )
    result = _unless_filling(op, function, values, result)
    return A._unchecked(result if is_plain else slot_values.keep(first, result), pattern)


def _unless_filling(
    op: str, function: Callable[[jax.Array], jax.Array], values: jax.Array, result: jax.Array
) -> jax.Array:
    """Returns `result` if the function keeps 0. If only a trace shows that it does not, NaN."""
    with jax.ensure_compile_time_eval():
        at_zero = function(jnp.zeros((1, *values.shape[1:]), values.dtype))
    if checks.is_traced(at_zero):
        is_float = jnp.issubdtype(result.dtype, jnp.inexact)
        return nan_unless((at_zero == 0).all(), result) if is_float else result
    if np.any(np.asarray(at_zero) != 0):
        raise ValueError(
            f"{op}: the function does not keep 0 as it is, so it would fill the matrix. For a "
            "dense result, use .to_dense(). To change only the stored values, use "
            "A.with_values(function(A.values))."
        )
    return result
