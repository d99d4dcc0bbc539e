"""What most of the algebra comes to: find the new pattern, then gather or sum the values.

Indices that are concrete stay in NumPy, and so do the values that go with them if they can. Traced
values move through products with a matrix of ones, so that no derivative needs a scatter.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import checks, host, index_checks
from jsparse._common.dtypes import accumulator_dtype
from jsparse._common.types import Shape
from jsparse._formats import orders, slot_values
from jsparse._formats.compressed import CSR, with_capacity
from jsparse._formats.pattern import DynamicPattern
from jsparse._formats.slots import Matrix
from jsparse._ops.spmm import spmm
from jsparse._primitives.index import Index
from jsparse._primitives.sorting.counting_sort import counting_sort
from jsparse._primitives.tables import bags
from jsparse._sharding.explicit import replicated, reshaped


class Entries(NamedTuple):
    """A matrix's entries in any order, counting blocks. Padding is at (-1, -1)."""

    rows: Any
    cols: Any
    values: Any

    @classmethod
    def of(cls, op: str, A: Any) -> "Entries":
        stored, transposed = A._untransposed()
        rows, cols = stored.pattern._coordinates(op)
        values = replicated(stored._checked_values(op))
        if not transposed:
            return cls(rows, cols, values)
        _, values = host.numpy_or_jax(values=[values])
        return cls(cols, rows, values.swapaxes(1, 2) if values.ndim == 3 else values)

    def moved(self, rows: int, cols: int) -> "Entries":
        xp, *own = host.numpy_or_jax(self.rows, self.cols)
        rows, cols = (xp.where(a < 0, -1, a + by) for a, by in zip(own, (rows, cols), strict=True))
        return Entries(rows, cols, self.values)

    def where(self, keep: Any) -> "Entries":
        """The others become padding."""
        xp, keep, rows, cols = host.numpy_or_jax(keep, self.rows, self.cols)
        return Entries(xp.where(keep, rows, -1), xp.where(keep, cols, -1), self.values)

    @classmethod
    def joined(cls, *parts: "Entries") -> "Entries":
        rows, cols, values = zip(*parts, strict=True)
        xp, *indices = host.numpy_or_jax(*rows, *cols)
        dtype, (vp, *arrays) = jnp.result_type(*values), host.numpy_or_jax(values=values)
        if vp is jnp:  # a constant is on no mesh, which vmap needs of it to concatenate
            arrays = [jnp.where(jnp.array(True), own, jnp.zeros((), own.dtype)) for own in arrays]
        return cls(
            xp.concatenate(indices[: len(parts)]),
            xp.concatenate(indices[len(parts) :]),
            vp.concatenate([own.astype(dtype) for own in arrays]),
        )


def is_dynamic(*matrices: Any) -> bool:
    return any(A._untransposed()[0].pattern.is_dynamic for A in matrices)


def capacity_of(A: Any) -> int:
    return A._untransposed()[0].pattern.capacity


def block_shape_of(A: Any) -> Shape:
    stored, transposed = A._untransposed()
    return stored.pattern.block_shape[:: -1 if transposed else 1]


def assemble(
    op: str,
    kind: type[Matrix],
    entries: Entries,
    shape: Shape,
    capacity: int | None,
    *,
    merge: bool = False,
) -> Matrix:
    """Builds a matrix with sorted rows. With `merge`, entries at one position become their sum.

    Concrete positions and no `capacity` give a static pattern with no padding.
    """
    block_shape = entries.values.shape[1:] or (1, 1)
    shape, block_shape, grid = index_checks.shapes(op, shape, block_shape)
    index_checks.check_capacity(op, len(entries.rows))
    if not len(entries.rows):
        nowhere = np.full(1, -1, np.int32)
        entries = Entries(
            nowhere, nowhere, np.zeros((1, *entries.values.shape[1:]), entries.values.dtype)
        )
    if merge:
        indptr, indices, slots = distinct_positions(entries.rows, entries.cols, grid)
        values = sum_into(entries.values, slots, len(indices))
    else:
        xp, rows, cols = host.numpy_or_jax(entries.rows, entries.cols)
        indptr, order = orders.row_major(rows.astype(np.int32), cols.astype(np.int32), grid)
        order = order[: max(indptr[-1], 1)] if xp is np else order
        indices = cols[order].astype(np.int32)
        values = slot_values.reorder(entries.values, order, indices)
    return from_rows(op, kind, indptr, indices, values, shape, capacity)


def from_rows(
    op: str,
    kind: type[Matrix],
    indptr: Any,
    indices: Any,
    values: Any,
    shape: Shape,
    capacity: int | None,
) -> Matrix:
    block_shape = values.shape[1:] or (1, 1)
    values, pattern = with_capacity(op, indptr, indices, values, shape, block_shape, capacity)
    return kind._unchecked(host.to_device(values), pattern)


def distinct_positions(rows: Any, cols: Any, grid: Shape) -> tuple[Any, Any, Any]:
    """Returns sorted rows with each position once, and the slot of each given position, or -1."""
    xp, rows, cols = host.numpy_or_jax(rows, cols)
    starts, order = orders.row_major(rows.astype(np.int32), cols.astype(np.int32), grid)
    rows, cols = rows[order], cols[order].astype(np.int32)
    is_new = xp.pad((rows[1:] != rows[:-1]) | (cols[1:] != cols[:-1]), (1, 0), constant_values=True)
    before = xp.pad(xp.cumsum(is_new & (cols >= 0), dtype=np.int32), (1, 0))
    own = xp.where(cols >= 0, before[1:] - 1, -1)
    if xp is np:
        slots = np.empty_like(own)
        slots[order] = own
        return before[starts], cols[is_new][: max(before[-1], 1)], slots
    # Duplicates write the same column, and padding goes to a spare slot.
    indices = (
        jnp.full(len(cols) + 1, -1, jnp.int32).at[jnp.where(own < 0, len(cols), own)].set(cols)
    )
    return before[starts], indices[:-1], jnp.empty_like(own).at[order].set(own, unique_indices=True)


def incidence(offsets: Any, members: Any, owners: Any, dtype: Any) -> CSR:
    """The matrix of ones whose row `r` has the columns `members[offsets[r]:offsets[r + 1]]`.

    `owners` gives the row of each column, or -1. That saves sorting the entries by column.
    """
    size = len(owners)
    # Equal values can be read from any slots.
    index = Index(
        offsets,
        members,
        jnp.arange(size + 1, dtype=jnp.int32),
        owners,
        jnp.arange(size, dtype=jnp.int32),
    )
    return CSR._unchecked(
        jnp.ones(size, dtype), DynamicPattern(index, (len(offsets) - 1, size), (1, 1))
    )


def sum_into(values: Any, targets: Any, size: int) -> Any:
    """Adds each of `values` to the slot that `targets` names, or to none for -1."""
    offsets, order = counting_sort(targets, size)
    xp, offsets, order, values = host.numpy_or_jax(offsets, order, values=[values])
    if xp is not np:
        return _sum_runs(values, offsets, order, host.to_device(targets))
    # NumPy adds each run pairwise.
    used, sums = np.flatnonzero(np.diff(offsets)), np.zeros((size, *values.shape[1:]), values.dtype)
    terms = values[order[: offsets[-1]]].astype(accumulator_dtype(values.dtype), copy=False)
    sums[used] = np.add.reduceat(terms, offsets[used], dtype=terms.dtype) if len(used) else 0
    return sums


@host.jit()
def _sum_runs(
    values: jax.Array, offsets: jax.Array, order: jax.Array, targets: jax.Array
) -> jax.Array:
    ones = incidence(offsets, order, targets, values.dtype)
    sums = spmm(ones, _as_rows(values))
    return reshaped(sums, (len(sums), *values.shape[1:]), ())


def gather(values: Any, slots: Any) -> Any:
    """`values[slots]` for a vector of slots that may repeat, with zeros for -1."""
    xp, slots, values = host.numpy_or_jax(slots, values=[replicated(values)])
    if xp is np:
        return slot_values.without_padding(values[slots], slots)
    return _gather(values, slots.astype(jnp.int32))


@host.jit()
def _gather(values: jax.Array, slots: jax.Array) -> jax.Array:
    return reshaped(bags.take(_as_rows(values), slots), (len(slots), *values.shape[1:]), ())


def _as_rows(values: jax.Array) -> jax.Array:
    return reshaped(values, (len(values), math.prod(values.shape[1:])), ())


def bound_unless_static(
    matrices: tuple[Any, ...], capacity: int | None, bound: int, *indices: Any
) -> int | None:
    """The result's capacity: the one given, or else None if its pattern can be static."""
    if capacity is None and (is_dynamic(*matrices) or checks.is_traced(*indices)):
        return max(bound, 1)
    return capacity
